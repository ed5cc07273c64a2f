"""The layout of a square weight in MindSpeed's interface, which has no argument for it."""

from __future__ import annotations

import sys
from types import FrameType

from . import _environment

_VARIABLE = "COC_SQUARE_WEIGHTS"
_RECOMPUTATION = ("torch.utils.checkpoint", "recompute_fn")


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
    # Activation checkpointing runs forward passes inside a backward pass, so the callers must tell.
    frame: FrameType | None = sys._getframe()
    in_forward = False
    while frame and frame.f_code.co_name not in ("backward", "_engine_run_backward"):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _RECOMPUTATION:
            return False
        in_forward |= frame.f_code.co_name == "forward"
        frame = frame.f_back
    # If no node's `backward` is on the stack, the caller is a hook, which could make either kind of call.
    if frame and not frame.f_globals.get("__name__", "").startswith("torch.autograd"):
        is_checkpoint = "Checkpoint" in type(torch._C._current_autograd_node()).__name__
        if is_checkpoint and in_forward:
            return False
        if not (is_checkpoint or in_forward or torch.is_grad_enabled()):
            return True
    raise ValueError(
        f"input2 is square, and with {_VARIABLE}=linear this call could compute a gradient or repeat a "
        "forward pass: pass a transposed view, which always means input1 @ input2"
    )
