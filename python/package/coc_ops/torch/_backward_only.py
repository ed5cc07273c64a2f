"""Two operators that only a backward pass calls. A tracer must not look into them."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _groups
from ._call import Call
from ._kernel import run
from ._packed import packing_named

_PROBED_COLUMNS = 1024


def unpack(weight: Tensor, packing: str, group: str, dtype: torch.dtype) -> Tensor:
    """A quantised weight's values, `[N, K]`. Only the backend knows its layout, so it multiplies an identity."""
    known = packing_named(packing)
    (n, k), at = known.shape, known.input_scale_at
    step = one = torch.ones((), device=weight.device)
    probe_dtype = dtype
    if at is not None:
        # A static input holds only multiples of its scale, and with a zero point of 127 no positive one.
        scale, zero_point = weight[0, at : at + 8].view(torch.float32)
        step = scale * torch.where(zero_point > 0, -one, one)
        probe_dtype = torch.bfloat16 if dtype == torch.float16 else dtype
    values = weight.new_empty((k, n), dtype=dtype)
    for first in range(0, k, _PROBED_COLUMNS):
        part = values[first : first + _PROBED_COLUMNS]
        probe = weight.new_zeros((len(part), k), dtype=probe_dtype)
        probe.diagonal(first).copy_(step)
        call = Call(probe, weight, group=group, packing=packing, output_dtype=torch.float32)
        part.copy_(run("pure_matmul", call) / step)
    return values.t()


def fake_unpack(weight: Tensor, packing: str, group: str, dtype: torch.dtype) -> Tensor:
    n, k = packing_named(packing).shape
    return weight.new_empty((k, n), dtype=dtype).t()


def gather_along_axis(x: Tensor, group: str, dim: int, ranks: int, is_inner: bool) -> Tensor:
    """Stacks the tensors of the `ranks` on one axis of the 2D op's grid. Other ranks' may differ in width."""
    rank, size = _groups.place(group)
    like = Call(x, group=group, rank=rank, size=size)
    counts = run("all_gather", like._replace(x=torch.tensor([x.numel()], device=x.device))).tolist()
    parts = run("all_gather", like._replace(x=x.reshape(-1), counts=counts)).split(counts)
    apart = size // ranks
    own = parts[rank - rank % ranks :][:ranks] if is_inner else parts[rank % apart :: apart]
    return torch.cat([part.view(x.shape) for part in own], dim).contiguous()


def fake_gather_along_axis(x: Tensor, group: str, dim: int, ranks: int, is_inner: bool) -> Tensor:
    shape = [*x.shape]
    shape[dim] *= ranks
    return x.new_empty(shape)
