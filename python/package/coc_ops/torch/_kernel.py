"""Runs an op on real tensors, below PyTorch's dispatcher."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code

from .. import _native
from .._context import TP2DConfig
from .._native import PreparedWeight
from .._torch import set_eval_frame
from . import _groups
from ._call import DIVIDING, SCATTERS, Call, blocks, counts_of, divided_dim, new_results
from ._packed import checked_panels, is_in_panels, packing_named


def run(op: str, call: Call, prepared: PreparedWeight | None = None) -> Any:
    """`prepared` is the weight that `call.weight` stands for, if that is at hand."""
    # Between two compiled graphs, Dynamo would compile what this calls.
    dynamo = set_eval_frame(None)
    try:
        member = _groups.member(call.group, op)
        output, second = new_results(op, call)
        if call.residual is not None and call.residual.shape != output.shape:
            raise ValueError(f"residual is {list(call.residual.shape)}, but must be {list(output.shape)}")
        weight = prepared or _weight_of(call)
        if op in DIVIDING:
            _run_divided(member, op, call, weight, output, second)
        else:
            _launch(member, op, call, weight, call.x, output, second, call.counts)
    except BaseException as error:
        _groups.fail(call.group, op, error)
        raise
    finally:
        set_eval_frame(dynamo)
    return output if second is None else (output, second)


skip_code(run.__code__)


def _weight_of(call: Call) -> object:
    weight = call.weight
    if call.packing is None or weight is None:
        return weight
    if is_in_panels(call.packing):
        return checked_panels(weight, call.packing), None
    # `torch.export.load` does not align its constants.
    return weight.clone() if weight.data_ptr() % 64 else weight, packing_named(call.packing)


def _run_divided(
    member: _native.Member, op: str, call: Call, weight: object, output: Tensor, second: Tensor | None
) -> None:
    """The library divides rows, so the divided dimension must come first."""
    if call.rank != member.rank or call.size != member.size:
        raise ValueError(
            f"the call was traced for rank {call.rank} of {call.size}, but this is rank {member.rank} of "
            f"{member.size}: each rank must compile or export for itself"
        )
    x, dim = call.x, call.dim and divided_dim(op, call)
    if call.counts is not None:
        extent = x.shape[dim] if x.dim() else 1
        if extent != (sum(call.counts) if op in SCATTERS else call.counts[call.rank]):
            raise ValueError(f"counts is {list(call.counts)}, but x has {extent} along dimension {dim}")
    if not dim:
        _launch(member, op, call, weight, x, output, second, _row_counts(op, call, x.shape))
    elif op == "all_gather" and dim == x.dim() - 1:
        counts = None if call.counts is None else _unless_even(call.counts)
        _launch(member, "all_gather_columns", call, weight, x, output, None, counts)
    else:
        x, moved = x.movedim(dim, 0), [it if it is None else it.movedim(dim, 0) for it in (output, second)]
        packed = [it if it is None else it.contiguous() for it in moved]
        _launch(member, op, call, weight, x, packed[0], packed[1], _row_counts(op, call, x.shape), dim)
        for result, copy in zip(moved, packed):
            if result is not None and result is not copy:
                result.copy_(copy)


def _row_counts(op: str, call: Call, shape: torch.Size) -> Sequence[int] | None:
    if call.grid is not None or (call.counts is None and len(shape) <= 2):
        return call.counts
    batch = math.prod(shape[1:-1])
    return _unless_even([count * batch for count in counts_of(op, call, shape[0] if shape else 1)])


def _unless_even(counts: Sequence[int]) -> Sequence[int] | None:
    """On a device, only a call without counts overlaps its matmul and its collective."""
    return None if list(counts) == blocks(sum(counts), len(counts)) else counts


def _launch(
    member: _native.Member,
    op: str,
    call: Call,
    weight: object,
    x: Tensor,
    output: Tensor,
    second: Tensor | None,
    counts: Sequence[int] | None,
    moved_dim: int = 0,
) -> None:
    _, _, bias, residual, norm_weight, _, _, activation, gated, uneven, eps, offset = call[:12]
    operands = {"input": x, "weight": weight, "bias": bias, "output": output}
    if residual is not None:
        residual = second
    elif second is not None:
        operands["gathered"] = second
    grid = None if call.grid is None else TP2DConfig(call.grid[0], call.grid[1], bool(call.grid[2]))
    around = gated, residual, norm_weight, eps, offset, counts
    planning = call.fuse, uneven is None, moved_dim
    _native.kernel(member, op, operands, ("nk", activation, uneven, grid), around, planning)
