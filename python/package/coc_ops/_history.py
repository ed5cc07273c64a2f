"""What autograd is told of an op that has no gradient: a backward pass through its output raises."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from ._regions import Region, written_by


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Marks `target` as computed from `sources`. A pass that asks only for their gradients needs the edges."""

    @staticmethod
    def forward(ctx: Any, op: str, target: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.op = op
        ctx.mark_dirty(target)
        ctx.set_materialize_grads(False)
        return target

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"coc_ops: {ctx.op} has no gradient, but a backward pass has reached a tensor that it wrote. Use "
            "coc_ops.torch, which has gradients, or call it inside a torch.autograd.Function of your own, or "
            "under torch.no_grad()"
        )


_NODE = _NoGradient._backward_cls
# A view that once required grad always does, so its buffer must too. This is its source if it has no other.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
# For each buffer that is written through views, a weak reference to the node of its last write.
_last_writes = WeakIdKeyDictionary()


class Origins:
    """The tensors that a prepared weight was made from, and the leaves of their graphs.

    They are held weakly, so that they can be freed. Nobody can ask for the gradient of one that has gone.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        found, seen = list(tensors), set()
        nodes = [_traceable(tensor).grad_fn for tensor in tensors]
        found += [tensor._base for tensor in tensors if tensor._base is not None]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                found += [node.variable] if isinstance(node, torch._C._functions.AccumulateGrad) else []
                nodes += [earlier for earlier, _ in node.next_functions]
        self._references = [TensorWeakRef(tensor) for tensor in {id(it): it for it in found}.values()]

    def tracked(self) -> list[torch.Tensor]:
        tensors = (reference() for reference in self._references) if torch.is_grad_enabled() else ()
        return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def _buffer(output: torch.Tensor) -> torch.Tensor:
    return output if output._base is None else output._base


def check_output(output: torch.Tensor) -> None:
    """For an output that requires grad while grad mode is on."""
    buffer = _buffer(output)
    if (buffer if buffer.requires_grad else output).is_leaf:
        raise ValueError(
            "it is a leaf that requires grad, or a view of one, which autograd does not let change in "
            "place: pass its detach(), or call under torch.no_grad()"
        )
    if buffer is not output and output.output_nr:
        raise ValueError(
            "it is one of several views that `chunk`, `split` or `unbind` took of a tensor that requires grad, "
            "which autograd does not let change in place: pass a slice, or call under torch.no_grad()"
        )


def record(op: str, output: torch.Tensor, sources: Sequence[torch.Tensor], in_place: bool) -> None:
    """`op` has written `output`. Of the other tensors that it read, `sources` require grad.

    With `in_place` it has read the output's old values too, so their history stays.
    """
    buffer = _buffer(output)
    if buffer.is_inference() or output.numel() == 0 < buffer.numel():
        return
    is_marked = isinstance(buffer.grad_fn, _NODE)
    if not torch.is_grad_enabled():
        if is_marked and not in_place:
            with torch.inference_mode(False), torch.enable_grad():
                record(op, output, (), in_place)
        return
    is_known = in_place and is_marked and not sources
    sources = [_traceable(source) for source in sources]
    if buffer is not output:
        # Autograd would otherwise refuse any later use of a view from `chunk`, or one made under `no_grad`.
        torch._C._autograd._set_creation_meta(output, torch._C._autograd.CreationMeta.DEFAULT)
        sources = sources or [_ANCHOR]
    if in_place:
        if not is_known:
            _NoGradient.apply(op, buffer, *sources)
    elif output.nbytes == buffer.nbytes:
        if buffer.requires_grad:
            _forget(buffer)
        if sources:
            _NoGradient.apply(op, buffer, *sources)
    else:
        _record_part(op, buffer, Region.of(output), sources)
    # A view takes over its buffer's history, and lets go of the old one, only when it is asked for it.
    _ = output.grad_fn


def _traceable(source: torch.Tensor) -> torch.Tensor:
    try:
        _ = source.grad_fn
    except RuntimeError:
        # A view from `chunk` or `no_grad` has no usable history once its base was changed in place.
        return _buffer(source)
    return source


def _forget(buffer: torch.Tensor) -> None:
    buffer.detach_()
    # A look-up makes a weak reference, which is slow, and most programs write through no view.
    if _last_writes:
        _last_writes.pop(buffer, None)


def _link(op: str, *tensors: torch.Tensor) -> torch.Tensor:
    """An empty tensor that holds the present history of `tensors`."""
    return _NoGradient.apply(op, torch.empty(0, device="cpu"), *tensors)


def _parts(op: str, buffer: torch.Tensor) -> dict[Region | None, torch.Tensor]:
    """The history of each region's values. The one under the key None may apply to any element."""
    last = _last_writes[buffer]() if buffer.requires_grad and buffer in _last_writes else None
    if last is None:
        return {None: _link(op, buffer)}
    node, parts = buffer.grad_fn, dict(last.parts)
    # What PyTorch's operators have written in place since may come from anywhere in the buffer's past.
    while node is not last:
        region = written_by(node, buffer)
        if region is None:
            return {None: _link(op, buffer)}
        node, parts[region] = node.next_functions[0][0], _link(op, buffer)
    return parts


def _record_part(op: str, buffer: torch.Tensor, region: Region, sources: Sequence[torch.Tensor]) -> None:
    """Records a write to a part of `buffer`. Unlike autograd, it drops the history of overwritten values."""
    parts, own = _parts(op, buffer), _link(op, *sources)
    if any(old and (region.covers(old) or old.covers(region)) for old in parts):
        parts = {old: part for old, part in parts.items() if not (old and region.covers(old))}
        _forget(buffer)
        _NoGradient.apply(op, buffer, own, *parts.values())
    else:
        _NoGradient.apply(op, buffer, own)
    parts[region], buffer.grad_fn.parts = own, parts
    _last_writes[buffer] = weakref.ref(buffer.grad_fn)
