"""xformers' sequence-parallel linears on the operators. Their weights are `[K, N]`, or prepared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._native import PreparedWeight
from ._call import Call
from ._front import apply, division, operands
from ._groups import Group, name_of


def _calls(x: Tensor, ws: Sequence[Any], group: Group, fuse: bool, uneven: bool | None) -> list[Call]:
    """A call for each weight."""
    if not isinstance(ws, (list, tuple)):
        raise TypeError(f"ws must be a list of weights, not {type(ws).__name__}")
    for tensor in (x, *(w for w in ws if type(w) is not PreparedWeight)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"x and the weights must be PyTorch tensors, not {type(tensor).__name__}")
    shapes = [[w.k, w.n] if type(w) is PreparedWeight else list(w.shape) for w in ws]
    if x.dim() < 2 or not ws or any(len(shape) != 2 for shape in shapes):
        raise ValueError(f"expected x [s, ..., k] and weights [k, n], but got {list(x.shape)} and {shapes}")
    name, calls = name_of(group), []
    around = None, False, None if uneven is None else bool(uneven), None, 0.0, None
    for w in ws:
        weight, packing = operands(w if type(w) is PreparedWeight else w.t())
        calls.append(
            Call(
                x,
                weight,
                None,
                None,
                None,
                name,
                packing,
                *around,
                *division(name, 0, None, None, bool(fuse)),
            )
        )
    return calls


def _train_together(weights: list[Tensor]) -> bool:
    alike = (w.requires_grad and w.shape[1] == weights[0].shape[1] for w in weights)
    return torch.is_grad_enabled() and all(alike) and not any(isinstance(w, DTensor) for w in weights)


def leading(x: Tensor, ws: Sequence[Any], group: Group, fuse: bool, uneven: bool | None) -> list[Tensor]:
    first, *others = _calls(x, ws, group, fuse, uneven)
    if not others:
        return [apply("all_gather_matmul", first)]
    weights: list[Any] = [call.weight for call in (first, *others) if call.packing is None]
    if len(weights) == len(ws) and _train_together(weights):
        # With one weight, autograd keeps this rank's part of `x` and not the whole.
        output = apply("all_gather_matmul", first._replace(weight=torch.cat(weights)))
        parts = output.split([weight.shape[0] for weight in weights], -1)
        return [part.clone(memory_format=torch.contiguous_format) for part in parts]
    output, gathered = apply("all_gather_matmul_v2", first)
    local = (Call(gathered, it.weight, group=it.group, packing=it.packing) for it in others)
    return [output, *(apply("pure_matmul", call) for call in local)]


def trailing(x: Tensor, w: Any, group: Group, fuse: bool, uneven: bool | None) -> Tensor:
    (call,) = _calls(x, [w], group, fuse, uneven)
    if x.shape[0] % call.size:
        raise ValueError(
            f"x is {list(x.shape)}, but the {call.size} ranks must divide its first dimension: "
            "the sequence must come first"
        )
    return apply("matmul_reduce_scatter", call)
