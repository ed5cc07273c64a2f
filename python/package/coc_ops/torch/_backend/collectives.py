"""torch.distributed's collectives as calls of the library, on CPU tensors of any shape and strides.

A tensor counts as the flat list of its elements. The functions run under inference mode.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._native import Member, kernel

_PLANNING = True, False, 0


def all_reduce(member: Member, tensor: Tensor, average: bool) -> None:
    flat = _flat(tensor)
    kernel(member, "all_reduce", {"in_place": flat}, None, None, _PLANNING)
    _store(tensor, flat.div_(member.size) if average else flat)


def all_gather(member: Member, output: Tensor | Sequence[Tensor], input: Tensor) -> None:
    own = _flat(input)
    if isinstance(output, Tensor):
        whole = _flat(output)
        # FSDP gathers in place.
        _call(member, "all_gather", own.clone() if _overlap(own, whole) else own, whole)
        _store(output, whole)
    else:
        counts = [part.numel() for part in output]
        whole = own.new_empty(sum(counts))
        _call(member, "all_gather", own, whole, counts)
        for part, values in zip(output, whole.split(counts)):
            _store(part, values)


def reduce_scatter(member: Member, output: Tensor, input: Tensor | Sequence[Tensor], average: bool) -> None:
    if isinstance(input, Tensor):
        whole, counts = _flat(input), None
    else:
        whole, counts = torch.cat([_flat(part) for part in input]), [part.numel() for part in input]
    own = _flat(output)
    if _overlap(own, whole):
        own = torch.empty_like(own)
    _call(member, "reduce_scatter", whole, own, counts)
    _store(output, own.div_(member.size) if average else own)


def _call(member: Member, op: str, input: Tensor, output: Tensor, counts: list[int] | None = None) -> None:
    around = None if counts is None else (None, None, None, None, None, counts)
    kernel(member, op, {"input": input, "output": output}, None, around, _PLANNING)


def _flat(tensor: Tensor) -> Tensor:
    """The tensor's own memory if that holds its elements in order, and otherwise a copy."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous().view(-1)


def _store(tensor: Tensor, flat: Tensor) -> None:
    if flat.data_ptr() != tensor.data_ptr():
        # An expanded dimension has memory for one element.
        stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor[stored].copy_(flat.view(tensor.shape)[stored])


def _overlap(first: Tensor, second: Tensor) -> bool:
    return bool(-first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes)
