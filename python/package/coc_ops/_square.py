"""The layout of a square weight in MindSpeed's interface, which has no argument for it."""

from __future__ import annotations

import sys
from types import FrameType

from . import _environment

_VARIABLE = "COC_SQUARE_WEIGHTS"


def layout(extent: int) -> str:
    stated = _environment.word(_VARIABLE, ("linear", "kn"))
    if stated is None:
        raise ValueError(
            f"input2 is square, [{extent}, {extent}], so its shape cannot tell its layout. Set "
            f"{_VARIABLE}=linear if square weights are passed as torch.nn.Linear holds them, as MindSpeed's "
            f"layers do ([n, k] forward, and so [k, n] backward), or {_VARIABLE}=kn if every call means "
            "input1 @ input2. For one call, pass weight.t() of an [n, k] weight"
        )
    return "kn" if stated == "kn" or _is_backward() else "nk"


def _is_backward() -> bool:
    torch = sys.modules.get("torch")
    if torch is None or torch._C._current_graph_task_id() < 0:
        return False
    # Activation checkpointing runs forward passes inside a backward pass, so the nearest caller decides.
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in ("forward", "backward", "recompute_fn"):
        frame = frame.f_back
    if frame and frame.f_code.co_name != "backward":
        return False
    if torch.is_grad_enabled() or "Checkpoint" in type(torch._C._current_autograd_node()).__name__:
        raise ValueError(
            f"input2 is square, and with {_VARIABLE}=linear this call could compute a gradient or repeat a "
            "forward pass: pass a transposed view, which always means input1 @ input2"
        )
    return True
