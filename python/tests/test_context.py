"""A context's set-up, its other methods, and mocked domains."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import coc_ops
import numpy as np
import pytest
from coc_ops.mock import MockDomains


def ones(*shape):
    return np.ones(shape, "f4")


def test_the_plain_collectives_with_uneven_blocks():
    whole = np.arange(35, dtype="f4").reshape(7, 5)

    def rank_main(ctx):
        rows, cols = (coc_ops.row_block(extent, ctx.size, ctx.rank) for extent in whole.shape)
        scaled = whole * (ctx.rank + 1)
        assert (ctx.all_gather(whole[rows], ones(7, 5)) == whole).all()
        assert (ctx.all_gather_columns(whole[:, cols], ones(7, 5)) == whole).all()
        assert (ctx.reduce_scatter(scaled, np.ones_like(whole[rows])) == 6 * whole[rows]).all()
        assert (ctx.all_reduce(scaled, ones(7, 5)) == 6 * whole).all()
        ctx.barrier()
        return rows

    assert MockDomains(3).run(rank_main) == [slice(0, 3), slice(3, 5), slice(5, 7)]


def test_reservations_are_compared_like_calls():
    def rank_main(ctx):
        grid = coc_ops.TP2DConfig(2, 1, True)
        ctx.reserve("matmul_all_reduce", ones(3, 4), 64, ones(3), weight_layout="nk", activation="silu")
        ctx.reserve("all_gather_matmul_reduce_scatter", ones(3, 4), 64, weight_layout="kn", tp2d_config=grid)
        ctx.reserve_collective("all_gather", ones(1, 4), 64)
        with pytest.raises(ValueError, match="unknown op"):
            ctx.reserve("matmul", ones(3, 4), 64, weight_layout="nk")
        with pytest.raises(ValueError, match="most_rows = -1"):
            ctx.reserve_collective("all_gather", ones(1, 4), -1)
        with pytest.raises(coc_ops.MismatchError):
            ctx.reserve("matmul_all_reduce", ones(3, 4), 64 + ctx.rank, weight_layout="nk")

    MockDomains(2).run(rank_main)


def test_ranks_may_store_their_weights_differently_tuned_or_not(monkeypatch, tmp_path):
    monkeypatch.setenv("COC_CACHE_DIR", str(tmp_path))
    x, w = ones(2, 4), np.arange(12, dtype="f4").reshape(4, 3)

    def rank_main(ctx):
        own = np.asfortranarray(w) if ctx.rank else w
        assert (ctx.matmul_all_reduce(x, own, ones(2, 3)) == 2 * x @ w).all()
        plan = ctx.tune("matmul_all_reduce", own, 2, weight_layout="kn")
        assert (ctx.matmul_all_reduce(x, own, ones(2, 3)) == 2 * x @ w).all()
        return plan

    first, second = MockDomains(2).run(rank_main)
    assert first == second != ""
    assert "matmul_all_reduce" in next(tmp_path.glob("*.json")).read_text()


@pytest.mark.parametrize(
    ("grid", "kind", "cause"),
    [
        (None, TypeError, "must be a TP2DConfig"),
        ((1, 1, True), TypeError, "must be a TP2DConfig"),
        (coc_ops.TP2DConfig(-1, 1, True), ValueError, "ag_dim = -1"),
        (coc_ops.TP2DConfig(2, 2, True), ValueError, "must equal the domain's size"),
    ],
)
def test_a_bad_grid_is_refused(grid, kind, cause):
    with pytest.raises(kind, match=cause):
        coc_ops.Context.from_env().all_gather_matmul_reduce_scatter(ones(2, 4), ones(4, 3), ones(2, 3), grid)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"threads": -1}, "threads"),
        ({"reduction": "sloppy"}, "unknown reduction"),
        ({"device": "cuda"}, "cuda:N"),
        ({"name": "x" * 1000}, "name"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        coc_ops.Context.from_env(**options)


@pytest.mark.parametrize(
    ("domain", "kind", "cause"),
    [
        ((2, 2, "a"), ValueError, "no rank 2"),
        ((-1, 2, "a"), ValueError, "rank = -1"),
        ((0, "2", "a"), TypeError, "size"),
        ((0, 2, 7), TypeError, "must be a str"),
    ],
)
def test_a_bad_domain_is_refused(domain, kind, cause):
    with pytest.raises(kind, match=cause):
        coc_ops.lcal.matmul_all_reduce(ones(2, 4), ones(4, 3), None, ones(2, 3), *domain)


def test_the_first_tensors_choose_the_backend_and_all_flops_count():
    with coc_ops.Context.from_env() as ctx:
        ctx.barrier()
        assert (ctx.backend, ctx.rank, ctx.size) == (None, 0, 1)
        ctx.pure_matmul(ones(2, 4), ones(4, 3), ones(2, 3))
        ctx.matmul_all_reduce(ones(1, 4), ones(4, 3), ones(1, 3))
        assert (ctx.backend, ctx.flops("pure_matmul"), ctx.flops()) == ("cpu", 48, 72)
    with pytest.raises(coc_ops.Error, match="has been closed"):
        ctx.barrier()


@pytest.mark.parametrize("refusing", [{0}, {1}, {0, 1}])
def test_a_refused_first_call_counts_before_there_is_a_backend(refusing):
    domain = uuid.uuid4().hex

    def rank_main(rank):
        output = np.zeros((2, 3), "f4")
        if rank in refusing:
            with pytest.raises(TypeError, match=f"on rank {rank}: input1"):
                coc_ops.lcal.matmul_all_reduce(None, None, None, None, rank, 2, domain)
        try:
            coc_ops.lcal.matmul_all_reduce(ones(2, 4), ones(4, 3), None, output, rank, 2, domain)
        except coc_ops.Error as error:
            assert f"rank {min(refusing)} refused its matmul_all_reduce: input1" in str(error)
        return output.max()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rank_main, range(2))) == ([8, 8] if len(refusing) == 2 else [0, 0])


def test_a_local_call_names_its_rank():
    with pytest.raises(ValueError, match="pure_matmul on rank 5: the output"):
        coc_ops.lcal.pure_matmul(ones(2, 4), ones(4, 3), None, ones(9, 9), 5, 8, "no peers")


def test_a_dropped_rank_is_recorded():
    mock = MockDomains(3).inject(2, 1, "drop")

    def rank_main(ctx):
        ctx.all_reduce(ones(4, 8))
        ctx.barrier()

    errors = mock.run(rank_main, return_exceptions=True)
    assert [(error.kind, error.rank_at_fault) for error in errors] == [("peer_failed", 2)] * 3
    assert [(call.op, call.error) for call in mock.calls(0)] == [
        ("all_reduce", None),
        ("barrier", "peer_failed"),
    ]


def test_a_run_raises_the_cause_rather_than_its_echo():
    with pytest.raises(ZeroDivisionError):
        MockDomains(2).run(lambda ctx: 1 / (1 - ctx.rank) and ctx.barrier())


def test_a_late_rank_is_a_timeout():
    with pytest.raises(coc_ops.Error, match="timed out") as caught:
        MockDomains(2, timeout=1).inject(1, 0, "delay", 2).run(coc_ops.Context.barrier)
    assert caught.value.kind == "timeout"


def test_abort_reaches_the_peers():
    def rank_main(ctx):
        ctx.status()
        ctx.barrier()
        if ctx.rank == 0:
            ctx.abort("out of requests")
        for call in (ctx.barrier, ctx.status, ctx.synchronize):
            with pytest.raises(coc_ops.Error, match="out of requests"):
                call()

    MockDomains(2).run(rank_main)


def test_a_batch_in_front_of_the_divided_sequence_is_refused():
    def rank_main(ctx):
        with pytest.raises(ValueError, match="the sequence must come before the batch"):
            ctx.all_gather_matmul(ones(2, 3, 4), ones(4, 5), ones(2, 6, 5))
        with pytest.raises(ValueError, match="the sequence must come before the batch"):
            ctx.reduce_scatter(ones(2, 6, 8)[..., ::2], ones(2, 3, 4))
        assert (ctx.all_gather_matmul(ones(3, 2, 4), ones(4, 5), ones(6, 2, 5)) == 4).all()
        assert (ctx.reduce_scatter(ones(1, 6, 4), ones(1, 3, 4)) == 2).all()

    MockDomains(2).run(rank_main)


def test_from_env_refuses_to_be_alone_in_a_distributed_job(monkeypatch):
    monkeypatch.setattr(coc_ops._members, "world", lambda: (1, 2))
    with pytest.raises(ValueError, match="torch.distributed has 2"):
        coc_ops.Context.from_env()
