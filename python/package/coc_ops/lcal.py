"""The six functions of MindSpeed's `lcal` extension, with its argument names and order.

The processes of this host that give the same `commDomain` meet at their first collective call. A square
weight needs its layout stated, by `COC_SQUARE_WEIGHTS` or as a transposed view.
"""

from __future__ import annotations

from ._context import Tensor, TP2DConfig
from ._context import Weight as _Weight
from ._implicit import fail_in_named as _fail_in_named
from ._implicit import named as _named
from ._native import Member as _Member
from ._native import execute as _execute
from ._refusals import Arguments as _Arguments
from ._refusals import refuses_on_error as _refuses_on_error

__all__ = [
    "all_gather_matmul",
    "all_gather_matmul_reduce_scatter",
    "all_gather_matmul_v2",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "pure_matmul",
]


def _on_error(op: str, arguments: _Arguments, error: BaseException) -> None:
    name, rank = arguments.get("commDomain"), arguments.get("rank")
    size = arguments.get("rankSize", arguments.get("tpSize"))
    if not isinstance(name, str) and not (isinstance(rank, int) and isinstance(size, int)):
        # The arguments are out of place, so none of them tells the domain.
        name = None
    _fail_in_named(name, rank, size, op, error)


def _call(
    member: _Member,
    op: str,
    input1: Tensor,
    input2: _Weight,
    bias: Tensor | None,
    output: Tensor,
    gathered: Tensor | None = None,
    *,
    grid: TP2DConfig | None = None,
    layout: str | None = None,
) -> None:
    operands = {"input1": input1, "input2": input2, "bias": bias, "output": output, "comm_output": gathered}
    _execute(member, op, operands, (layout or "_as_mindspeed", None, False, grid), None)


@_refuses_on_error(_on_error)
def matmul_all_reduce(
    input1: Tensor,
    input2: _Weight,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = the sum of all ranks' products, plus the bias."""
    op = "matmul_all_reduce"
    _call(_named(commDomain, rank, rankSize, op), op, input1, input2, biasOpt, output)


@_refuses_on_error(_on_error)
def all_gather_matmul(
    input1: Tensor,
    input2: _Weight,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = the product of all ranks' stacked inputs, plus the bias."""
    op = "all_gather_matmul"
    _call(_named(commDomain, rank, rankSize, op), op, input1, input2, biasOpt, output)


@_refuses_on_error(_on_error)
def all_gather_matmul_v2(
    input1: Tensor,
    input2: _Weight,
    biasOpt: Tensor | None,
    output: Tensor,
    commOutput: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """As `all_gather_matmul`, and the stacked inputs go to `commOutput`."""
    op = "all_gather_matmul_v2"
    _call(_named(commDomain, rank, rankSize, op), op, input1, input2, biasOpt, output, commOutput)


@_refuses_on_error(_on_error)
def matmul_reduce_scatter(
    input1: Tensor,
    input2: _Weight,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = this rank's rows of the sum of all ranks' products, plus the bias."""
    op = "matmul_reduce_scatter"
    _call(_named(commDomain, rank, rankSize, op), op, input1, input2, biasOpt, output)


@_refuses_on_error(_on_error)
def pure_matmul(
    input1: Tensor,
    input2: _Weight,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = this rank's product, plus the bias. The other ranks need not call it."""
    op = "pure_matmul"
    _call(_named(commDomain, rank, rankSize, op), op, input1, input2, biasOpt, output)


@_refuses_on_error(_on_error)
def all_gather_matmul_reduce_scatter(
    input1: Tensor,
    input2: _Weight,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    tpSize: int,
    commDomain: str,
    agDim: int,
    rsDim: int,
    innerDimIsAg: bool,
) -> None:
    """Gathers along one axis of a grid of `tpSize` ranks, multiplies, and scatters a sum along the other."""
    op, grid = "all_gather_matmul_reduce_scatter", TP2DConfig(agDim, rsDim, innerDimIsAg)
    _call(_named(commDomain, rank, tpSize, op), op, input1, input2, biasOpt, output, grid=grid)
