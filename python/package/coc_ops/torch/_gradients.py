"""The backward pass of every op.

The ranks together compute one model. A result that is the same on all ranks has its whole gradient on each, and so
has a bias or a norm weight that ranks share. The forward pass stays fused: where a gradient needs the sums from before
an activation or a norm, they are computed again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from . import _epilogue
from ._call import GATHERS, ON_GRID, SCATTERS, TENSORS, Call, counts_of, divided_dim
from ._dispatch import invoke
from ._packed import is_in_panels, out_of_panels


class Wanted(NamedTuple):
    x: bool
    weight: bool
    bias: bool
    residual: bool
    norm_weight: bool


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Takes a call's tensors, its op, the rest of the call, and a function that runs it."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, ctx.op, ctx.call, run = arguments
        results = run()
        ctx.set_materialize_grads(False)
        output, h = results if isinstance(results, tuple) else (results, None)
        ctx.output = output.shape, output.dtype, output.device
        ctx.given = [None if it is None else (it.shape, it.dtype) for it in tensors]
        x, weight, bias, residual, norm_weight = tensors
        computes_again = _epilogue.activates(ctx.call) or (norm_weight is not None and residual is None)
        if not (computes_again or ctx.needs_input_grad[1]):
            # Nothing reads the values, so they can be freed, or changed in place.
            x = x.new_empty(()).expand(x.shape)
        ctx.save_for_backward(
            x, weight, bias, None if residual is None or norm_weight is None else h, norm_weight
        )
        return results

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, second: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        nodes = iter(ctx.next_functions)
        wanted = Wanted(*(given is not None and is_wanted(next(nodes)[0]) for given in ctx.given))
        saved = ctx.saved_tensors
        if gradient is None:
            shape, dtype, device = ctx.output
            gradient = torch.zeros(shape, dtype=dtype, device=device)
        with torch.no_grad(), torch._C._DisableAutocast():
            found = _gradients(ctx.op, Call(*saved, *ctx.call[TENSORS:]), gradient, second, wanted)
            found = [
                it.reshape(given[0]).to(given[1]) if wants and it is not None else None
                for it, given, wants in zip(found, ctx.given, wanted)
            ]
        return (*once(found, (gradient, second, *saved)), None, None, None)


def is_wanted(node: Any) -> bool:
    """Whether this backward pass needs what flows to `node`. One that names its inputs may not."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # PyTorch does not answer for a leaf that `torch.autograd.grad` asks for.
        return True


class _Once(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise RuntimeError("coc_ops: the ops are differentiable once, so their gradient has no gradient")


def once(gradients: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """With `create_graph`, makes a second pass raise where it would otherwise miss what came from `sources`."""
    if not torch.is_grad_enabled():
        return gradients
    return [it if it is None else _Once.apply(it, *sources) for it in gradients]


def _gradients(op: str, call: Call, gradient: Tensor, second: Tensor | None, wanted: Wanted) -> list[Any]:
    """In the order of the call's tensors. `call.residual` is h here, if a norm has read it."""
    h, norm_weight, of_norm_weight = call.residual, call.norm_weight, None
    bare = call._replace(residual=None, norm_weight=None, norm_eps=None, norm_offset=0.0)
    bare = bare._replace(activation=None, gated=False, output_dtype=torch.float32)
    sums = functools.cache(lambda: invoke(op.removesuffix("_v2"), bare))

    if norm_weight is not None:
        h = _epilogue.activated(call, sums()) if h is None else h
        gradient, of_norm_weight = _epilogue.pulled_back(
            functools.partial(_epilogue.normed, call), gradient, h, norm_weight
        )
        if op in SCATTERS and wanted.norm_weight:
            of_norm_weight = invoke("all_reduce", Call(of_norm_weight, group=call.group))
    if second is not None and op != "all_gather_matmul_v2":
        gradient, second = gradient + second, None
    of_residual = gradient
    if not (wanted.x or wanted.weight or wanted.bias):
        return [None, None, None, of_residual, of_norm_weight]

    if _epilogue.activates(call):
        (gradient,) = _epilogue.pulled_back(functools.partial(_epilogue.activated, call), gradient, sums())
    if call.weight is None:
        return [_of_collective(op, call, gradient), None, None, of_residual, of_norm_weight]
    of_x, of_weight, of_bias = _of_linear(op, call, gradient, wanted)
    if second is not None and wanted.x:
        # The gathered input is there to meet more shards, so each rank has a part of its gradient.
        of_x = of_x + _divided("reduce_scatter", op, call)(second)
    return [of_x, of_weight, of_bias, of_residual, of_norm_weight]


def _divided(other: str, op: str, call: Call) -> Callable[..., Any]:
    """A function that runs the gather or scatter `other` with the blocks of `call`."""
    counts = None if op == ON_GRID else counts_of(op, call, call.x.shape[call.dim])
    like = Call(call.x, group=call.group, dim=call.dim, counts=counts, rank=call.rank, size=call.size)
    return lambda x, **keywords: invoke(other, like._replace(x=x, **keywords))


def _of_collective(op: str, call: Call, gradient: Tensor) -> Tensor:
    if op == "all_reduce":
        return gradient
    if op == "reduce_scatter":
        return _divided("all_gather", op, call)(gradient.to(call.x.dtype))
    dim = divided_dim(op, call)
    counts = counts_of(op, call, call.x.shape[dim] if call.x.dim() else 1)
    return gradient.narrow(dim, sum(counts[: call.rank]), counts[call.rank])


def _of_linear(op: str, call: Call, gradient: Tensor, wanted: Wanted) -> tuple[Any, Any, Any]:
    x, weight = call.x, call.weight
    assert weight is not None
    dtype = weight.dtype if call.packing is None or is_in_panels(call.packing) else x.dtype
    if is_in_panels(call.packing) and wanted.x:
        weight = out_of_panels(weight, call.packing)
    elif call.packing is not None and wanted.x:
        weight = torch.ops.coc.unpack(weight, call.packing, call.group, dtype)
    gradient, of_x = gradient.to(dtype), None
    back = {"weight": weight.t(), "uneven": call.uneven, "fuse": call.fuse, "output_dtype": x.dtype}
    for_parameters = wanted.weight or wanted.bias

    if op in GATHERS:
        if wanted.weight:
            x = _divided("all_gather", op, call)(x.to(dtype))
        if wanted.x:
            of_x = _divided("matmul_reduce_scatter", op, call)(gradient, **back)
    elif op in SCATTERS:
        if wanted.x and for_parameters:
            of_x, gradient = _divided("all_gather_matmul_v2", op, call)(gradient, **back)
        elif wanted.x:
            of_x = _divided("all_gather_matmul", op, call)(gradient, **back)
        else:
            gradient = _divided("all_gather", op, call)(gradient)
    elif call.grid is not None:
        gathering, scattering, inner_gathers = call.grid
        if wanted.x:
            of_x = _divided(op, op, call)(gradient, grid=[scattering, gathering, 1 - inner_gathers], **back)
        along = functools.partial(torch.ops.coc.gather_along_axis, group=call.group, dim=call.dim)
        if wanted.weight:
            x = along(x.to(dtype), ranks=gathering, is_inner=bool(inner_gathers))
        if for_parameters:
            gradient = along(gradient, ranks=scattering, is_inner=not inner_gathers)
    elif wanted.x:
        of_x = invoke("pure_matmul", Call(gradient, weight.t(), group=call.group, output_dtype=x.dtype))

    of_weight = _rows(gradient).t() @ _rows(x.to(dtype)) if wanted.weight else None
    return of_x, of_weight, _rows(gradient).sum(0, dtype=torch.float32) if wanted.bias else None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


class Replicated(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return invoke("all_reduce", Call(gradient, group=ctx.group)), None
