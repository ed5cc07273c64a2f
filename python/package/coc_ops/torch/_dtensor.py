"""A DTensor stands for its local part."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from . import _groups
from ._call import GATHERS, Call, tensors_of

_SUMS_OF_X = ("all_reduce", "reduce_scatter")
_SUMS_OF_PRODUCTS = ("matmul_all_reduce", "matmul_reduce_scatter")


def local_call(op: str, call: Call) -> Call:
    x, weight = call.x, call.weight
    changes: dict[str, Any] = {}
    for name, tensor in tensors_of(call).items():
        if isinstance(tensor, DTensor):
            changes[name] = _local(op, call, name, tensor)
    if op in GATHERS and call.counts is None and isinstance(x, DTensor):
        axis = _axis("x", x, call.group)
        if axis is not None and x.placements[axis].is_shard():
            changes["counts"] = _chunks(x, axis, call)
    if isinstance(weight, DTensor) and call.uneven is False:
        mesh, placements = weight.device_mesh, enumerate(weight.placements)
        if any(it.is_shard() and weight.shape[it.dim] % mesh.size(axis) for axis, it in placements):
            changes["uneven"] = True
    return call._replace(**changes)


def replicated_part(x: DTensor, group: str) -> Tensor:
    axis, placements = _axis("x", x, group), list(x.placements)
    if axis is None or not placements[axis].is_replicate() or any(it.is_partial() for it in placements):
        raise ValueError(f"x must be replicated along the group's axis, but it is {x.placements}")
    placements[axis] = Partial()
    return x.to_local(grad_placements=placements)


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


def _local(op: str, call: Call, name: str, tensor: DTensor) -> Tensor:
    axis, placements = _axis(name, tensor, call.group), list(tensor.placements)
    if axis is None and op != "pure_matmul" and call.grid is None:
        raise ValueError(f"{name} is a DTensor on a mesh of several axes: pass the group of one as group=")
    if axis is not None and call.grid is None:
        _check_placement(op, call, name, tensor, placements[axis])
    for index, placement in enumerate(tensor.placements):
        if placement.is_partial():
            if not (name == "x" and op in _SUMS_OF_X and index == axis and placement.reduce_op == "sum"):
                raise ValueError(f"{name} is a DTensor that is {placement!r}, and {op} does not reduce it")
            # Each term of a sum has the sum's whole gradient.
            placements[index] = Replicate()
        elif placement.is_replicate() and _meets_shards(op, call, name, index, axis):
            placements[index] = Partial()
    return tensor.to_local(grad_placements=placements)


def _check_placement(op: str, call: Call, name: str, tensor: DTensor, placement: Any) -> None:
    """Refuses a placement on the group's axis under which the op would not be that of the whole tensors."""
    fault, has_plain_operand = None, not (isinstance(call.x, DTensor) and isinstance(call.weight, DTensor))
    if placement.is_shard():
        if name == "x" and op in GATHERS and placement.dim != call.dim % tensor.dim():
            fault = f"but dim is {call.dim}"
        elif name in ("x", "weight") and op in _SUMS_OF_PRODUCTS and placement.dim != tensor.dim() - 1:
            fault = f"but {op} sums over parts of the last dimension"
        elif name == "weight" and call.gated and placement.dim == 0:
            fault = "but each rank needs its part of the gate and of the up: pass such a plain tensor"
    elif op == "pure_matmul" and has_plain_operand and tensor.requires_grad and torch.is_grad_enabled():
        fault = "so beside a plain tensor its gradient may be whole or partial: pass its replicated() or to_local()"
    if fault:
        raise ValueError(f"{name} is a DTensor that is {placement!r}, {fault}")


def _meets_shards(op: str, call: Call, name: str, index: int, axis: int | None) -> bool:
    """Whether each rank on an axis gets only a part of the gradient of an operand that they share."""
    if op == "pure_matmul" or index != axis:
        others = [
            it for it in (call.x, call.weight) if isinstance(it, DTensor) and index < len(it.placements)
        ]
        return call.grid is None and any(it.placements[index].is_shard() for it in others)
    return name in ("x", "weight")
