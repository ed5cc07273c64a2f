"""A call that fails before it reaches the library still counts."""

import inspect

import coc_ops
import pytest
import ranks
from coc_ops import lcal, mindspeed
from coc_ops.mock import MockDomains
from test_context import ones

COLLECTIVES = [
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
    "all_gather_matmul_v2",
    "all_gather_matmul_reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_gather_columns",
    "reduce_scatter",
    "barrier",
    "reserve",
    "reserve_collective",
    "tune",
    "save_case",
]


@pytest.mark.parametrize("method", COLLECTIVES)
def test_a_bad_keyword_reaches_the_peers(method):
    def rank_main(ctx):
        with pytest.raises(TypeError, match="async_op"):
            getattr(ctx, method)(async_op=False)
        # All refused, so the domain is still usable.
        assert (ctx.all_reduce(ones(4)) == 2).all()
        if ctx.rank == 1:
            with pytest.raises(TypeError, match="async_op"):
                getattr(ctx, method)(async_op=False)
        with pytest.raises(coc_ops.Error, match="rank 1 refused.*async_op"):
            ctx.all_reduce(ones(4))

    MockDomains(2).run(rank_main)


def test_a_call_counts_once_and_a_local_one_not_at_all():
    def rank_main(ctx):
        with pytest.raises(TypeError):
            ctx.all_reduce(None) if ctx.rank else ctx.all_reduce()
        if ctx.rank == 1:
            with pytest.raises(TypeError):
                ctx.pure_matmul()
            with pytest.raises(TypeError):
                ctx.tune("pure_matmul")
        assert (ctx.all_reduce(ones(4)) == 2).all()

    MockDomains(2).run(rank_main)


def test_signatures_stay_readable():
    assert list(inspect.signature(coc_ops.Context.all_gather).parameters) == [
        "self",
        "input",
        "output",
        "counts",
    ]
    assert "commDomain" in inspect.signature(lcal.pure_matmul).parameters


def bad_calls(rank):
    operands = ones(2, 4), ones(4, 3), None, ones(2, 3)

    def v2(name):
        mindspeed.coc_ops.set_comm_config(mindspeed.CoCConfig(rank, 2, name))
        mindspeed.coc_ops.all_gather_matmul_v2(*operands[:2])

    mistakes = [
        # The first does not tell its domain, and this process has none yet.
        lambda name: lcal.matmul_all_reduce(*operands, rank, 2),
        lambda name: lcal.matmul_all_reduce(*operands, rank, 2, name, async_op=False),
        lambda name: lcal.matmul_all_reduce(*operands, None, 2, name),
        lambda name: lcal.matmul_all_reduce(*operands[1:], rank, 2, name),
        v2,
    ]
    for number, mistake in enumerate(mistakes):
        name = str(number)
        if number > 0:
            lcal.matmul_all_reduce(*operands, rank, 2, name)
        if rank == 1:
            with pytest.raises(TypeError):
                mistake(name)
        with pytest.raises(coc_ops.Error, match="rank 1 refused"):
            lcal.matmul_all_reduce(*operands, rank, 2, name)


def test_the_calls_without_a_context_count_too():
    ranks.run(bad_calls, 2)
