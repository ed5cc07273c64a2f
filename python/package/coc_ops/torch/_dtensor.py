"""A DTensor stands for its local part."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from . import _groups
from ._call import GATHERS, Call, tensors_of

_SUMS_OF_X = ("all_reduce", "reduce_scatter")


def local_call(op: str, call: Call) -> Call:
    x, counts = call.x, call.counts
    if op in GATHERS and counts is None and isinstance(x, DTensor) and x.dim():
        axis = _axis("x", x, call.group)
        if axis is not None and x.placements[axis].is_shard(call.dim % x.dim()):
            counts = _chunks(x, axis, call)
    parts: dict[str, Any] = {name: _local(op, call, name, it) for name, it in tensors_of(call).items()}
    return call._replace(counts=counts, **parts)


def _axis(name: str, tensor: DTensor, group: str) -> int | None:
    """The axis of its mesh along which the group lies, or None if the group is the whole mesh."""
    mesh = tensor.device_mesh
    for axis in range(mesh.ndim):
        if _groups.have_same_ranks(group, mesh.get_group(axis).group_name):
            return axis
    if mesh.ndim > 1 and not group and mesh.size() == _groups.place(group)[1]:
        return None
    raise ValueError(f"{name} is a DTensor whose mesh has no axis with the group's ranks: pass group=")


def _chunks(x: DTensor, axis: int, call: Call) -> list[int] | None:
    """A DTensor is cut as by `torch.chunk`, so its last parts may be short."""
    dim = call.dim % x.dim()
    if sum(placement.is_shard(dim) for placement in x.placements) > 1:
        return None
    total, ranks = x.shape[dim], x.device_mesh.size(axis)
    most = (total + ranks - 1) // ranks
    return [max(0, min(most, total - rank * most)) for rank in range(ranks)]


def _local(op: str, call: Call, name: str, tensor: Tensor | None) -> Tensor | None:
    if not isinstance(tensor, DTensor):
        return tensor
    axis, placements = _axis(name, tensor, call.group), list(tensor.placements)
    if axis is None and op != "pure_matmul" and call.grid is None:
        raise ValueError(f"{name} is a DTensor on a mesh of several axes: pass the group of one as group=")
    for index, placement in enumerate(tensor.placements):
        if placement.is_partial():
            if not (name == "x" and op in _SUMS_OF_X and index == axis and placement.reduce_op == "sum"):
                raise ValueError(f"{name} is a DTensor that is {placement!r}, and {op} does not reduce it")
        elif placement.is_replicate() and _meets_shards(op, call, name, index, axis):
            placements[index] = Partial()
    return tensor.to_local(grad_placements=placements)


def _meets_shards(op: str, call: Call, name: str, index: int, axis: int | None) -> bool:
    """Whether each rank on an axis gets only a part of the gradient of an operand that they share."""
    if op == "pure_matmul" or index != axis:
        others = [
            it for it in (call.x, call.weight) if isinstance(it, DTensor) and index < len(it.placements)
        ]
        return call.grid is None and any(it.placements[index].is_shard() for it in others)
    return name in ("x", "weight")
