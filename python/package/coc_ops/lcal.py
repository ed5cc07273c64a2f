"""The six functions of MindSpeed's `lcal` extension, with its argument names and order.

The processes of this host that give the same `commDomain` meet at their first collective call. A square
weight is taken as `[k, n]`, with a warning.
"""

from __future__ import annotations

from ._context import Tensor, TP2DConfig
from ._native import Rank as _Rank
from ._native import matmul as _matmul
from ._ranks import named as _named

__all__ = [
    "all_gather_matmul",
    "all_gather_matmul_reduce_scatter",
    "all_gather_matmul_v2",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "pure_matmul",
]


def _call(
    rank: _Rank,
    op: str,
    input1: Tensor,
    input2: Tensor,
    bias: Tensor | None,
    output: Tensor,
    comm_output: Tensor | None = None,
    grid: TP2DConfig | None = None,
) -> None:
    _matmul(rank, op, input1, (input2, bias, "_as_mindspeed", None, False, grid), output, comm_output)


def matmul_all_reduce(
    input1: Tensor,
    input2: Tensor,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = the sum of all ranks' products, plus the bias."""
    _call(_named(commDomain, rank, rankSize), "matmul_all_reduce", input1, input2, biasOpt, output)


def all_gather_matmul(
    input1: Tensor,
    input2: Tensor,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = the product of all ranks' stacked inputs, plus the bias."""
    _call(_named(commDomain, rank, rankSize), "all_gather_matmul", input1, input2, biasOpt, output)


def all_gather_matmul_v2(
    input1: Tensor,
    input2: Tensor,
    biasOpt: Tensor | None,
    output: Tensor,
    commOutput: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """As `all_gather_matmul`, and the stacked inputs go to `commOutput`."""
    _call(
        _named(commDomain, rank, rankSize),
        "all_gather_matmul_v2",
        input1,
        input2,
        biasOpt,
        output,
        commOutput,
    )


def matmul_reduce_scatter(
    input1: Tensor,
    input2: Tensor,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = this rank's rows of the sum of all ranks' products, plus the bias."""
    _call(_named(commDomain, rank, rankSize), "matmul_reduce_scatter", input1, input2, biasOpt, output)


def pure_matmul(
    input1: Tensor,
    input2: Tensor,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
) -> None:
    """`output` = this rank's product, plus the bias. The other ranks need not call it."""
    _call(_named(commDomain, rank, rankSize), "pure_matmul", input1, input2, biasOpt, output)


def all_gather_matmul_reduce_scatter(
    input1: Tensor,
    input2: Tensor,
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
    _call(_named(commDomain, rank, tpSize), op, input1, input2, biasOpt, output, grid=grid)
