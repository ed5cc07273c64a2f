"""Prepared weights as arguments of an operator: a tensor that shares their memory, and their packing in words.

A graph takes the tensor as an input, so one compiled layer serves all weights of a format.
"""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._native import Packing

# How the packing of a float weight on the CPU starts. Its tensor is [N, K] with the elements in another order, which
# is the same on all machines, but depends on the dtype.
_PANEL = 32
_PANELS = f"panels of {_PANEL} in "

_packings: dict[str, Packing] = {}


def operands(
    capsule: object, is_kn: bool, in_panels: bool, packing: Packing | None
) -> tuple[torch.Tensor, str | None]:
    # The weight keeps the tensor, so it must not belong to the tracer or the mode that first asked for it.
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        memory = torch.utils.dlpack.from_dlpack(capsule)
        if in_panels:
            return memory.view(memory.shape[::-1]) if is_kn else memory, f"{_PANELS}{memory.dtype}"
        if packing is None:
            return memory.t() if is_kn else memory, None
    _packings[str(packing)] = packing
    return memory, str(packing)


def is_in_panels(packing: str | None) -> bool:
    return packing is not None and packing.startswith(_PANELS)


def checked_panels(weight: torch.Tensor, packing: str | None) -> torch.Tensor:
    if packing != f"{_PANELS}{weight.dtype}":
        raise ValueError(f"the weight ({packing}) was cast to {weight.dtype}: cast it before you prepare it")
    return weight.contiguous()


def out_of_panels(weight: torch.Tensor, packing: str | None) -> torch.Tensor:
    (n, k), run = weight.shape, 2 if weight.dtype == torch.bfloat16 else 1
    panels = checked_panels(weight, packing).view(n // _PANEL, k // run, _PANEL, run)
    return panels.transpose(1, 2).reshape(n, k)


def packing_named(words: str) -> Packing:
    try:
        return _packings[words]
    except KeyError:
        raise ValueError(
            f"the weight ({words}) was prepared in another process, and its layout may suit only that one: "
            "prepare it again, and trace the model again"
        ) from None
