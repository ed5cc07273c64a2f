"""The arguments that all of `torch.ops.coc` take, and the tensors that each op returns for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ._packed import is_in_panels

GATHERS = ("all_gather_matmul", "all_gather_matmul_v2", "all_gather")
SCATTERS = ("matmul_reduce_scatter", "reduce_scatter")
ON_GRID = "all_gather_matmul_reduce_scatter"
DIVIDING = frozenset((*GATHERS, *SCATTERS, ON_GRID))
WITH_RESIDUAL = ("pure_matmul", "matmul_all_reduce", "all_reduce", *SCATTERS)

SCHEMA = (
    "Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? residual=None, Tensor? norm_weight=None, "
    "str group='', str? packing=None, str? activation=None, bool gated=False, bool? uneven=False, "
    "float? norm_eps=None, float norm_offset=0.0, ScalarType? output_dtype=None, int dim=0, "
    "SymInt[]? counts=None, int[]? grid=None, bool fuse=True, int rank=0, int size=1"
)
TENSORS: Final = 5


class Call(NamedTuple):
    """As `SCHEMA`. The first `TENSORS` fields are the tensors."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    group: str = ""
    # With it, `weight` is a prepared weight's memory. That of a quantised one starts with "{N}x".
    packing: str | None = None
    activation: str | None = None
    gated: bool = False
    # None has the ranks compare their shards, where the backend can gain from equal ones.
    uneven: bool | None = False
    norm_eps: float | None = None
    norm_offset: float = 0.0
    output_dtype: torch.dtype | None = None
    dim: int = 0
    counts: Sequence[int] | None = None
    # ag_dim, rs_dim and inner_dim_is_ag.
    grid: Sequence[int] | None = None
    fuse: bool = True
    # Shapes depend on these, so they must be in the graph, or a compiler's cache would serve another rank's.
    rank: int = 0
    size: int = 1


_TENSOR_NAMES = Call._fields[:TENSORS]


def tensors_of(call: Call) -> dict[str, Tensor | None]:
    # Dynamo in PyTorch 2.6 cannot slice a named tuple.
    return dict(zip(_TENSOR_NAMES, call))


def divided_dim(op: str, call: Call) -> int:
    """`dim`, counted from the first."""
    rank, dim = max(call.x.dim(), 1 if op == "all_gather" else 0), call.dim
    if not -rank <= dim < rank:
        raise ValueError(f"dim is {dim}, but x has {call.x.dim()} dimensions")
    if dim % rank == rank - 1 and (call.weight is not None or call.norm_weight is not None):
        raise ValueError(f"dim is {dim}, but that dimension of x {list(call.x.shape)} holds its features")
    return dim % rank


def blocks(total: int, ranks: int) -> list[int]:
    """As `row_block`, with no branch on a symbolic `total`."""
    return [(total + (ranks - 1 - rank)) // ranks for rank in range(ranks)]


def counts_of(op: str, call: Call, extent: int) -> Sequence[int]:
    """Each rank's part of the divided dimension, of which this rank's `x` has `extent`."""
    if call.counts is None:
        return [extent] * call.size if op in GATHERS else blocks(extent, call.size)
    if len(call.counts) != call.size:
        raise ValueError(f"counts has {len(call.counts)} entries, but there are {call.size} ranks")
    return call.counts


def _divide(op: str, call: Call, shape: list[int]) -> None:
    dim = divided_dim(op, call)
    if not shape:
        shape.append(1)
    if call.grid is not None:
        gathering, scattering, _ = call.grid
        if min(gathering, scattering) < 1 or shape[dim] * gathering % scattering:
            raise ValueError(
                f"rs_dim is {scattering}, but must divide ag_dim = {gathering} times the {shape[dim]} rows of x"
            )
        shape[dim] = shape[dim] * gathering // scattering
    elif op in SCATTERS:
        shape[dim] = counts_of(op, call, shape[dim])[call.rank]
    else:
        shape[dim] = shape[dim] * call.size if call.counts is None else sum(counts_of(op, call, shape[dim]))
    if call.counts is not None and any(isinstance(count, int) and count < 0 for count in call.counts):
        raise ValueError(f"counts cannot be negative, but are {list(call.counts)}")


def new_results(op: str, call: Call) -> tuple[Tensor, Tensor | None]:
    """The output, and h or the gathered input if the call has one.

    It checks only what the shapes rest on. The kernel checks the rest, since there the peers learn of a refusal.
    """
    x, weight, residual = call.x, call.weight, call.residual
    shape, second = [*x.shape], None
    if op in DIVIDING:
        _divide(op, call, shape)
    if residual is not None:
        second = residual.clone(memory_format=torch.contiguous_format)
    elif op == "all_gather_matmul_v2":
        second = x.new_empty(shape)
    if weight is not None:
        extents = weight.shape
        if len(extents) != 2 or not shape:
            raise ValueError(f"expected x [..., K] and a weight [N, K], but got {shape} and {list(extents)}")
        packing = call.packing
        features = extents[0] if packing is None or is_in_panels(packing) else int(packing.partition("x")[0])
        shape[-1] = features // 2 if call.gated else features
    if call.output_dtype is None and shape:
        # PyTorch parses this form a microsecond faster.
        return x.new_empty(*shape), second
    return x.new_empty(shape, dtype=call.output_dtype), second
