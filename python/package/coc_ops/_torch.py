"""What the native half asks of PyTorch and torch_npu. It is imported once the program has PyTorch."""

from __future__ import annotations

import torch

# torch_npu's formats whose memory is what the strides say: NCHW, NHWC, ND and NCDHW.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)
_FRACTAL_NZ = 29

note_write = torch.autograd.graph.increment_version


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


def packed(tensor: torch.Tensor, with_contents: bool) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach()) if with_contents else copy


def unpack(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(copy)
