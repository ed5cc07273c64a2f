"""What the native half asks of PyTorch and torch_npu. It is imported once the program has PyTorch."""

from __future__ import annotations

import sys

import torch
from torch import _C

# torch_npu's formats whose memory is what the strides say: NCHW, NHWC, ND and NCDHW.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)
_FRACTAL_NZ = 29

_forward_ad, _fx = torch.autograd.forward_ad, torch.fx._symbolic_trace
# The newer function leaves out the tracing that another thread's torch.compile does.
_is_fx_tracing = getattr(_fx, "is_fx_symbolic_tracing", None) or _fx.is_fx_tracing

set_eval_frame = _C._dynamo.eval_frame.set_eval_frame
note_write = torch.autograd.graph.increment_version


def check_untraced() -> tuple[bool, bool]:
    """Raises if something records PyTorch's operators, since it would miss ours.

    Returns whether grad mode is on, and whether tensors may have tangents.
    """
    if _C._len_torch_dispatch_stack() and (mode := _dispatch_mode()):
        observer = f"the dispatch mode {type(mode).__name__}"
    elif _C._len_torch_function_stack() and (mode := _function_mode()):
        observer = f"the function mode {type(mode).__name__}"
    elif _C._are_functorch_transforms_active():
        observer = "a torch.func transform"
    elif _C._is_tracing():
        observer = "torch.jit.trace"
    elif _is_fx_tracing():
        observer = "torch.fx's tracer"
    else:
        return _C.is_grad_enabled(), _forward_ad._current_level >= 0
    raise RuntimeError(
        f"coc_ops cannot be called under {observer}, which would not see the call: use coc_ops.torch"
    )


def _dispatch_mode() -> object:
    # Selective checkpointing runs the program again, and our calls with it.
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return next((mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"), None)


def _function_mode() -> object:
    from torch.utils._device import DeviceContext

    # A default device is a mode too, but records nothing.
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return next((mode for mode in modes if not isinstance(mode, DeviceContext)), None)


def check_no_tangent(tensor: torch.Tensor) -> None:
    if _forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError("coc_ops has no forward-mode derivative, but a tensor has a tangent")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """For a subclass, the plain tensor whose memory holds its values."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    while collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        remedy = "its to_local()" if hasattr(tensor, "to_local") else "the plain tensor that it stands for"
        raise ValueError(
            f"it has no memory that holds its values, being a {type(tensor).__name__}; pass {remedy}"
        )
    # A subclass may redefine `shape` or `data_ptr`, so they are read from an alias.
    with _C.DisableTorchFunctionSubclass():
        alias = torch.Tensor.detach(tensor)
    if alias.shape != tensor.shape or alias.dtype != tensor.dtype:
        raise ValueError(
            f"it is a {type(tensor).__name__} that stores {list(tensor.shape)} of {tensor.dtype} as "
            f"{list(alias.shape)} of {alias.dtype}; pass the plain tensor that it stands for"
        )
    return alias


def element_of(tensor: torch.Tensor) -> tuple[str, int]:
    """The name and the size of a dtype that the library lacks."""
    if tensor.is_quantized:
        raise TypeError(f"it is {tensor.dtype}, whose scale is not in its elements; pass its int_repr()")
    return str(tensor.dtype).removeprefix("torch."), tensor.element_size()


def device_of(tensor: torch.Tensor) -> tuple[bool, int]:
    """Whether it is on an NPU rather than a GPU, and that device's ordinal."""
    device = tensor.device
    if device.type == "cuda":
        return False, device.index
    if device.type != "npu":
        raise ValueError(f"it is on {device}, but must be on cpu, cuda or npu")

    import torch_npu

    layout = int(torch_npu.get_npu_format(tensor))
    if layout not in _PLAIN_NPU_FORMATS:
        name = "FRACTAL_NZ" if layout == _FRACTAL_NZ else f"number {layout}"
        raise ValueError(
            f"its NPU format is {name}, but must be ND: convert it with torch_npu.npu_format_cast(tensor, 2)"
        )
    return True, device.index


def cuda_stream(ordinal: int) -> int:
    if not torch.cuda.is_initialized():
        return 0
    # The public way builds a Stream object, which takes longer than the rest of a call.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(ordinal) if raw else torch.cuda.current_stream(ordinal).cuda_stream)


def npu_stream(ordinal: int) -> int:
    # torch_npu launches its operators from a queue on another thread. Reading `npu_stream` waits until
    # that queue is empty, so the handle must be read afresh for each call.
    handle = torch.npu.current_stream(ordinal).npu_stream
    if not handle:
        raise RuntimeError("torch_npu could not empty its task queue")
    return int(handle)


def synchronize(device: str) -> None:
    """Waits for all work on `device`. It raises during a capture, which a wait would spoil."""
    vendor = getattr(torch, device.partition(":")[0])
    if vendor.is_current_stream_capturing():
        raise RuntimeError("a graph is being captured")
    vendor.synchronize(device)


def packed(tensor: torch.Tensor, with_contents: bool) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if with_contents:
        _copy(copy, tensor.detach())
    return copy


def unpack(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        _copy(tensor.detach(), copy)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    try:
        target.copy_(source)
    except NotImplementedError:
        # PyTorch cannot copy its integers of fewer than 8 bits, which take a byte each.
        target.view(torch.uint8).copy_(source.view(torch.uint8))
