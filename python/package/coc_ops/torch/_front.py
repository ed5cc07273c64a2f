"""From the arguments that a program gives to those of an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._native import PreparedWeight
from .._refusals import was_counted
from . import _dtensor, _groups, _library  # noqa: F401 (the last one registers the operators)
from ._call import Call, tensors_of
from ._dispatch import dispatch, is_direct
from ._kernel import run


def operands(weight: Tensor | PreparedWeight) -> tuple[Tensor, str | None]:
    """A call's `weight` and `packing`."""
    if type(weight) is PreparedWeight:
        return weight._operands
    if weight is None:
        raise TypeError("weight must be a PyTorch tensor or a PreparedWeight, not None")
    return weight, None


def division(
    group: str,
    dim: int,
    counts: Any,
    grid: list[int] | None = None,
    fuse: bool = True,
) -> tuple[int, Sequence[int] | None, list[int] | None, bool, int, int]:
    """A call's fields from `dim` on."""
    if counts is not None and not isinstance(counts, (list, tuple)):
        if not hasattr(counts, "tolist") or not getattr(counts, "is_cpu", True):
            raise TypeError(f"counts must be a list, or an array on the CPU, not {counts!r}")
        counts = counts.tolist()
    rank, size = _groups.place(group)
    return dim, counts, grid, fuse, rank, size


def apply(op: str, call: Call, weight: object = None) -> Any:
    """`weight` is as the program gave it."""
    if is_direct(call):
        # The library reads a prepared weight faster than the tensor that shares its memory.
        return run(op, call, weight if type(weight) is PreparedWeight else None)
    if any(isinstance(tensor, DTensor) for tensor in tensors_of(call).values()):
        call = _dtensor.local_call(op, call)
    return dispatch(op, call)


def fail(group: object, op: str, error: BaseException) -> None:
    """Tells the peers of a call that raised before its kernel ran. A call on fake tensors has no peers."""
    if not was_counted(error) and torch._guards.active_fake_mode() is None:
        _groups.fail(group, op, error)
