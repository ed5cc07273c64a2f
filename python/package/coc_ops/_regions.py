"""The parts of a buffer that writes through its views have reached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Region(NamedTuple):
    """Where a view lies in its buffer's storage, in elements."""

    start: int
    end: int
    # Its shape and strides, unless it is contiguous.
    gaps: object

    @classmethod
    def of(cls, view: torch.Tensor) -> Region:
        start, axes = view.storage_offset(), tuple(zip(view.shape, view.stride()))
        end = start + 1 + sum((extent - 1) * stride for extent, stride in axes)
        return cls(start, end, None if view.is_contiguous() else axes)

    def covers(self, other: Region) -> bool:
        return self == other or (self.gaps is None and self.start <= other.start and other.end <= self.end)


class _Sliced(Exception):
    """Its arguments are those of `as_strided`."""


class _Probe(torch.Tensor):  # type: ignore[misc]
    """A gradient with no memory. It stops a node at the first operator that is not a copy."""

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if operator in (aten.new_empty_strided.default, aten.copy_.default):
            return args[0]
        raise _Sliced(*args[1:]) if operator is aten.as_strided.default else RuntimeError(operator)


def written_by(node: Any, buffer: torch.Tensor) -> Region | None:
    """The region that `node` records an in-place operator on, or None if it may be all of `buffer`."""
    if node is None or node.name() != "torch::autograd::CopySlices":
        return None
    # The node keeps its view private, but its first step is to take the same view of the gradient.
    try:
        node(torch.Tensor._make_subclass(_Probe, torch.empty(0, device="meta")))
    except _Sliced as sliced:
        shape, strides, offset = sliced.args
        view = buffer.detach().as_strided(shape, strides, buffer.storage_offset() + offset)
        return Region.of(view) if view.numel() else None
    except RuntimeError:
        pass
    return None
