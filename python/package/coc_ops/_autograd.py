"""The sequence-parallel linears as a node of PyTorch's autograd. It allocates; the library computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from . import _native

Tensors = tuple[torch.Tensor, ...]


@contextmanager
def _taking_turn(rank: _native.Rank, gathers: bool) -> Iterator[None]:
    """A call that fails here still takes its turn, so that its peers are told."""
    try:
        yield
    except BaseException as error:  # noqa: BLE001 (`refuse` raises it)
        _native.refuse(rank, "all_gather_matmul" if gathers else "matmul_reduce_scatter", error)


def _output_rows(ranks: int, is_leading: bool, x: torch.Tensor, ws: Sequence[torch.Tensor]) -> int:
    if not isinstance(ws, (list, tuple)):
        raise TypeError(f"ws must be a list of weights, not {type(ws).__name__}")
    for tensor in (x, *ws):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"x and the weights must be PyTorch tensors, not {type(tensor).__name__}")
    if x.dim() < 2 or not ws or any(w.dim() != 2 or w.shape[0] != x.shape[-1] for w in ws):
        shapes = [list(w.shape) for w in ws]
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


class _SequenceParallel(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, rank: _native.Rank, is_leading: bool, fuse: bool, rows: int, x: torch.Tensor, *ws: Any
    ) -> Tensors:
        with _taking_turn(rank, is_leading):
            ctx.layer = rank, is_leading, fuse
            ctx.save_for_backward(x, *ws)
            outputs = tuple(x.new_empty((rows, *x.shape[1:-1], w.shape[1])) for w in ws)
        _native.sequence_parallel(rank, is_leading, fuse, x, ws, (), outputs)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rank, is_leading, fuse = ctx.layer
        with _taking_turn(rank, not is_leading):
            x, *ws = ctx.saved_tensors
            gradients = (x.new_empty(x.shape), *map(torch.empty_like, ws))
        _native.sequence_parallel(rank, is_leading, fuse, x, ws, grad_outputs, gradients)
        return (None, None, None, None, *gradients)


def apply(
    rank: _native.Rank, is_leading: bool, fuse: bool, x: torch.Tensor, ws: Sequence[torch.Tensor]
) -> Tensors:
    with _taking_turn(rank, is_leading):
        arguments = rank, is_leading, bool(fuse), _output_rows(rank.size, is_leading, x, ws)
    outputs: Tensors = _SequenceParallel.apply(*arguments, x, *ws)
    return outputs
