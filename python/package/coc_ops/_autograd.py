"""The sequence-parallel linears as a node of PyTorch's autograd. It allocates; the library computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _implicit, _native, _torch
from ._native import PreparedWeight

Tensors = tuple[torch.Tensor, ...]


class Layer(NamedTuple):
    group: torch.distributed.ProcessGroup
    is_leading: bool
    fuse: bool
    uneven: bool

    def op(self, is_forward: bool) -> str:
        return "all_gather_matmul" if self.is_leading == is_forward else "matmul_reduce_scatter"


def _shape(w: torch.Tensor | PreparedWeight) -> list[int]:
    return [w.k, w.n] if isinstance(w, PreparedWeight) else list(w.shape)


def _output_rows(ranks: int, is_leading: bool, x: torch.Tensor, ws: Sequence[Any]) -> int:
    if not isinstance(ws, (list, tuple)):
        raise TypeError(f"ws must be a list of weights, not {type(ws).__name__}")
    for tensor in (x, *(w for w in ws if not isinstance(w, PreparedWeight))):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"x and the weights must be PyTorch tensors, not {type(tensor).__name__}")
        _torch.check_no_tangent(tensor)
    shapes = [_shape(w) for w in ws]
    if x.dim() < 2 or not ws or any(len(shape) != 2 or shape[0] != x.shape[-1] for shape in shapes):
        raise ValueError(f"expected x [s, ..., k] and weights [k, n], but got {list(x.shape)} and {shapes}")
    rows: int = x.shape[0]
    if is_leading:
        return rows * ranks
    if rows % ranks:
        raise ValueError(
            f"x is {list(x.shape)}, but the {ranks} ranks must divide its first dimension: "
            "the sequence must come first"
        )
    return rows // ranks


def _is_wanted(node: Any) -> bool:
    """Whether this backward pass needs what flows to `node`. One that names its inputs may not."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # PyTorch does not answer for a leaf that `torch.autograd.grad` asks for.
        return True


def _empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def _forward(member: _native.Member, layer: Layer, rows: int, x: torch.Tensor, ws: Sequence[Any]) -> Tensors:
    outputs = tuple(_empty(x, (rows, *x.shape[1:-1], _shape(w)[1])) for w in ws)
    _native.sequence_parallel(member, layer[1:], x, ws, (), outputs)
    return outputs


class _SequenceParallel(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, member: _native.Member, layer: Layer, rows: int, x: torch.Tensor, *ws: Any
    ) -> Tensors:
        ctx.layer = layer
        ctx.save_for_backward(x, *ws)
        return _forward(member, layer, rows, x, ws)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """With `create_graph`, the gradients are marked like any op's outputs, so a second pass raises."""
        layer: Layer = ctx.layer
        try:
            member, (x, *ws) = _implicit.in_group(layer.group, layer.op(False)), ctx.saved_tensors
            for_x, *for_ws = (_is_wanted(node) for node, _ in ctx.next_functions)
            gradients = [_empty(x, x.shape) if for_x else None]
            gradients += [torch.empty_like(w) if wanted else None for w, wanted in zip(ws, for_ws)]
            _native.sequence_parallel(member, layer[1:], x, ws, grad_outputs, gradients)
        except BaseException as error:
            _implicit.fail_in_group(lambda: layer.group, layer.op(False), error)
            raise
        return (None, None, None, *gradients)


def apply(layer: Layer, x: torch.Tensor, ws: Sequence[Any]) -> Tensors:
    member = _implicit.in_group(layer.group, layer.op(True))
    # PyTorch pauses a tracer inside a node, so the check must come before it.
    _torch.check_untraced()
    rows = _output_rows(member.size, layer.is_leading, x, ws)
    if any(isinstance(w, PreparedWeight) for w in ws):
        # Outside the node, the outputs are marked like any op's, so that a backward pass raises.
        return _forward(member, layer, rows, x, ws)
    outputs: Tensors = _SequenceParallel.apply(member, layer, rows, x, *ws)
    return outputs
