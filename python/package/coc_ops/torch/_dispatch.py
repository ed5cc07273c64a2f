"""Calls an operator: through PyTorch's dispatcher, or directly where that would only take longer."""

from __future__ import annotations

from typing import Any

import torch
from torch import _C, Tensor
from torch.compiler import is_compiling

from ._call import TENSORS, Call, tensors_of
from ._kernel import run

_PLAIN = (Tensor, torch.nn.Parameter)
_forward_ad = torch.autograd.forward_ad
_is_profiling = _C._autograd._profiler_enabled


def invoke(op: str, call: Call) -> Any:
    return run(op, call) if is_direct(call) else dispatch(op, call)


def is_direct(call: Call) -> bool:
    return not is_compiling() and needs_only_kernel(call) and not _is_profiling()


def dispatch(op: str, call: Call) -> Any:
    for name, tensor in tensors_of(call).items():
        if not isinstance(tensor, (Tensor, torch.fx.Proxy)) and (tensor is not None or name == "x"):
            raise TypeError(f"{name} must be a PyTorch tensor, not {type(tensor).__name__}")
    overloads = getattr(torch.ops.coc, op)
    return (overloads.default if call.residual is None else overloads.residual)(*call)


def needs_only_kernel(call: Call) -> bool:
    """Whether no subclass, mode, transform, tracer, autocast or autograd has a part in the call."""
    is_recording = _C.is_grad_enabled()
    for tensor in call[:TENSORS]:
        if tensor is not None and (type(tensor) not in _PLAIN or (is_recording and tensor.requires_grad)):
            return False
    return not (
        call.x is None
        or call.x.is_meta
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
        or _C._is_any_autocast_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or _forward_ad._current_level >= 0
    )
