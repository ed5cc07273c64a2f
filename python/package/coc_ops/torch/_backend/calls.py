"""Reads the arguments of a process group's methods, and finds out whether the library takes the call.

That rests only on what all ranks' calls share: the op, the dtype and the kind of tensor. Each function returns
None for a call that is not the library's, and raises if the arguments do not fit together.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._native import Member
from . import collectives

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SUM, _AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG


class Call(NamedTuple):
    steps: list[Callable[[], None]]
    outputs: list[Tensor]


def all_reduce(member: Member, options: Any, tensors: Any) -> Call | None:
    # Several tensors would be summed with one another too.
    return all_reduce_each(member, options, tensors) if _is_list_of_one(tensors) else None


def all_reduce_each(member: Member, options: Any, tensors: Any) -> Call | None:
    tensors, op = _on_cpu(tensors), options.reduceOp.op
    if not tensors or not _is_float_sum(op, tensors):
        return None
    return Call([partial(collectives.all_reduce, member, tensor, op == _AVG) for tensor in tensors], tensors)


def all_gather(member: Member, options: Any, outputs: Any, inputs: Any) -> Call | None:
    return all_gather_each(member, options, outputs, inputs) if _is_list_of_one(inputs) else None


def all_gather_single(member: Member, options: Any, output: Any, input: Any) -> Call | None:
    return all_gather_each(member, options, [output], [input])


def all_gather_by_rank(member: Member, options: Any, outputs: Any, inputs: Any) -> Call | None:
    """`outputs[r][i]` is rank r's `inputs[i]`."""
    if any(len(of_rank) != len(inputs) for of_rank in outputs):
        return None
    return all_gather_each(member, options, [list(parts) for parts in zip(*outputs)], inputs)


def all_gather_each(member: Member, _: Any, outputs: Any, inputs: Any) -> Call | None:
    pairs = _pairs("all_gather", member, inputs, outputs)
    if not pairs:
        return None
    written = [part for _, whole in pairs for part in ([whole] if isinstance(whole, Tensor) else whole)]
    return Call([partial(collectives.all_gather, member, whole, own) for own, whole in pairs], written)


def reduce_scatter(member: Member, options: Any, outputs: Any, inputs: Any) -> Call | None:
    return reduce_scatter_each(member, options, outputs, inputs) if _is_list_of_one(outputs) else None


def reduce_scatter_single(member: Member, options: Any, output: Any, input: Any) -> Call | None:
    return reduce_scatter_each(member, options, [output], [input])


def reduce_scatter_each(member: Member, options: Any, outputs: Any, inputs: Any) -> Call | None:
    op = options.reduceOp.op
    pairs = _is_float_sum(op, outputs) and _pairs("reduce_scatter", member, outputs, inputs)
    if not pairs:
        return None
    steps = [partial(collectives.reduce_scatter, member, own, whole, op == _AVG) for own, whole in pairs]
    return Call([*steps], [own for own, _ in pairs])


def barrier(member: Member, options: Any) -> Call | None:
    # A barrier on a device is also a wait for that device.
    return Call([member.barrier], []) if options.device is None or options.device.type == "cpu" else None


def _is_list_of_one(tensors: object) -> bool:
    return isinstance(tensors, (list, tuple)) and len(tensors) == 1


def _is_float_sum(op: object, tensors: list[Tensor]) -> bool:
    return op in (_SUM, _AVG) and all(tensor.dtype in _FLOATS for tensor in tensors)


def _on_cpu(tensors: Any) -> list[Tensor] | None:
    """Plain tensors for these, if all have their values in the host's memory."""
    plain = []
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            try:
                tensor = _torch.plain(tensor)
            except (AttributeError, ValueError):
                return None
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized:
            return None
        plain.append(tensor)
    return plain


def _pairs(op: str, member: Member, own_parts: Any, wholes: Any) -> list[tuple[Tensor, Any]] | None:
    """This rank's parts, each with all ranks' parts: those are one tensor, or a list of one for each rank."""
    if len(own_parts) != len(wholes):
        return None
    pairs = []
    for own, whole in zip(own_parts, wholes):
        is_joined = isinstance(whole, Tensor)
        plain = _on_cpu([own, whole] if is_joined else [own, *whole])
        if plain is None:
            return None
        own, *parts = plain
        _check_fit(op, member, own, parts, is_joined)
        pairs.append((own, parts[0] if is_joined else parts))
    return pairs


def _check_fit(op: str, member: Member, own: Tensor, parts: list[Tensor], is_joined: bool) -> None:
    rank, size, count = member.rank, member.size, own.numel()
    if is_joined and parts[0].numel() != count * size:
        fault = (
            f"the whole tensor must have {size} times this rank's {count} elements, not {parts[0].numel()}"
        )
    elif not is_joined and len(parts) != size:
        fault = f"the list must have a tensor for each of the {size} ranks, but has {len(parts)}"
    elif not is_joined and parts[rank].numel() != count:
        fault = f"this rank's tensor in the list must have {count} elements, not {parts[rank].numel()}"
    elif other := next((part.dtype for part in parts if part.dtype != own.dtype), None):
        fault = f"the tensors must have one dtype, but have {own.dtype} and {other}"
    else:
        return
    raise ValueError(f"{op} on rank {rank}: {fault}")
