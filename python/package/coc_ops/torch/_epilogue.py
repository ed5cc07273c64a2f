"""The gate, the activations and the norm in PyTorch's own operators, which a backward pass differentiates."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ._call import Call

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


def _activation(call: Call) -> str:
    return (call.activation or "none").strip().lower()


def activates(call: Call) -> bool:
    return call.gated or _activation(call) != "none"


def activated(call: Call, sums: Tensor) -> Tensor:
    function = ACTIVATIONS[_activation(call)]
    if not call.gated:
        return function(sums)
    half = sums.shape[-1] // 2
    return function(sums[..., :half]) * sums[..., half:]


def normed(call: Call, h: Tensor, weight: Tensor) -> Tensor:
    scale = torch.rsqrt(h.square().mean(-1, keepdim=True) + call.norm_eps)
    return h * scale * (call.norm_offset + weight.reshape(-1))


def pulled_back(function: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `function`'s inputs, in f32."""
    with torch.enable_grad():
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        gradients: tuple[Tensor, ...] = torch.autograd.grad(function(*leaves), leaves, gradient.float())
    return gradients
