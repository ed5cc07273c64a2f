"""The ops as functions. Each returns new tensors, and changes none.

`x` is `[..., K]`, and a weight is `[N, K]` or prepared. `group` is a process group or its name, by default the world.
The other keywords mean what they do in `coc_ops.Context`. With a `residual`, the result is `(output, h)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._context import Activation, Layout, TP2DConfig
from .._native import PreparedWeight
from .._refusals import Arguments, refuses_on_error
from . import _groups
from ._call import ON_GRID, Call
from ._dtensor import replicated_part
from ._front import apply, division, fail, operands
from ._gradients import Replicated
from ._groups import Group, name_of


def _on_error(op: str, arguments: Arguments, error: BaseException) -> None:
    fail(arguments.get("group"), op, error)


_collective = refuses_on_error(_on_error)


@_collective
def pure_matmul(
    x: Tensor,
    weight: Tensor | PreparedWeight,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    activation: Activation | None = None,
    uneven: bool = False,
    gated: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    norm_offset: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> Any:
    """`x` times the weight. The other ranks need not call it, so an `x` that they share needs `replicated`."""
    tensor, packing = operands(weight)
    around = activation, gated, uneven, norm_eps, norm_offset, output_dtype
    call = Call(x, tensor, bias, residual, norm_weight, name_of(group), packing, *around)
    return apply("pure_matmul", call, weight)


@_collective
def matmul_all_reduce(
    x: Tensor,
    weight: Tensor | PreparedWeight,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    activation: Activation | None = None,
    uneven: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    norm_offset: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> Any:
    """The sum over all ranks of `x` times the weight. The bias is added once, after the sum."""
    tensor, packing = operands(weight)
    around = activation, False, uneven, norm_eps, norm_offset, output_dtype
    call = Call(x, tensor, bias, residual, norm_weight, name_of(group), packing, *around)
    return apply("matmul_all_reduce", call, weight)


@_collective
def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor | PreparedWeight,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    dim: int = 0,
    counts: Sequence[int] | Tensor | None = None,
    activation: Activation | None = None,
    uneven: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    norm_offset: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> Any:
    """This rank's block along `dim` of what `matmul_all_reduce` gives."""
    (tensor, packing), name = operands(weight), name_of(group)
    around = activation, False, uneven, norm_eps, norm_offset, output_dtype
    call = Call(x, tensor, bias, residual, norm_weight, name, packing, *around, *division(name, dim, counts))
    return apply("matmul_reduce_scatter", call, weight)


@_collective
def all_gather_matmul(
    x: Tensor,
    weight: Tensor | PreparedWeight,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    dim: int = 0,
    counts: Sequence[int] | Tensor | None = None,
    activation: Activation | None = None,
    uneven: bool = False,
    gated: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """All ranks' `x`, joined along `dim`, times the weight. Parts that differ in length need `counts`."""
    (tensor, packing), name = operands(weight), name_of(group)
    around = activation, gated, uneven, None, 0.0, output_dtype
    call = Call(x, tensor, bias, None, None, name, packing, *around, *division(name, dim, counts))
    return apply("all_gather_matmul", call, weight)


@_collective
def all_gather_matmul_v2(
    x: Tensor,
    weight: Tensor | PreparedWeight,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    dim: int = 0,
    counts: Sequence[int] | Tensor | None = None,
    activation: Activation | None = None,
    uneven: bool = False,
    gated: bool = False,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """As `all_gather_matmul`, and the joined `x` too, for more shards: the ranks' gradients of it are summed."""
    (tensor, packing), name = operands(weight), name_of(group)
    around = activation, gated, uneven, None, 0.0, output_dtype
    call = Call(x, tensor, bias, None, None, name, packing, *around, *division(name, dim, counts))
    results: tuple[Tensor, Tensor] = apply("all_gather_matmul_v2", call, weight)
    return results


@_collective
def all_gather_matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor | PreparedWeight,
    bias: Tensor | None = None,
    *,
    tp2d_config: TP2DConfig,
    group: Group = None,
    dim: int = 0,
    activation: Activation | None = None,
    uneven: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Joins the gather group's `x` along `dim`, multiplies, and keeps a block of the scatter group's sum."""
    (tensor, packing), name = operands(weight), name_of(group)
    around = activation, False, uneven, None, 0.0, output_dtype
    grid = [tp2d_config.ag_dim, tp2d_config.rs_dim, 1 if tp2d_config.inner_dim_is_ag else 0]
    call = Call(x, tensor, bias, None, None, name, packing, *around, *division(name, dim, None, grid))
    return apply(ON_GRID, call, weight)


@_collective
def all_reduce(
    x: Tensor,
    *,
    group: Group = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    norm_offset: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> Any:
    """The sum of all ranks' `x`."""
    around = None, False, False, norm_eps, norm_offset, output_dtype
    return apply("all_reduce", Call(x, None, None, residual, norm_weight, name_of(group), None, *around))


@_collective
def reduce_scatter(
    x: Tensor,
    *,
    group: Group = None,
    dim: int = 0,
    counts: Sequence[int] | Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    norm_offset: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> Any:
    """This rank's block along `dim` of the sum of all ranks' `x`."""
    name, around = name_of(group), (None, False, False, norm_eps, norm_offset, output_dtype)
    call = Call(x, None, None, residual, norm_weight, name, None, *around, *division(name, dim, counts))
    return apply("reduce_scatter", call)


@_collective
def all_gather(
    x: Tensor, *, group: Group = None, dim: int = 0, counts: Sequence[int] | Tensor | None = None
) -> Tensor:
    """All ranks' `x`, of any dtype, joined along `dim`. Parts that differ in length need `counts`."""
    name, around = name_of(group), (None, False, False, None, 0.0, None)
    return apply(
        "all_gather", Call(x, None, None, None, None, name, None, *around, *division(name, dim, counts))
    )


@_collective
def all_gather_columns(
    x: Tensor, *, group: Group = None, counts: Sequence[int] | Tensor | None = None
) -> Tensor:
    """`all_gather` along the last dimension, as an LM head needs."""
    return all_gather(x, group=group, dim=-1, counts=counts)


def replicated(x: Tensor, *, group: Group = None) -> Tensor:
    """`x`, which is the same on all ranks, for use with each rank's own shard: its gradients are summed."""
    if not (torch.is_grad_enabled() and x.requires_grad):
        return x
    name = name_of(group)
    return replicated_part(x, name) if isinstance(x, DTensor) else Replicated.apply(x, name)


def prepare(
    w: Tensor,
    weight_layout: Layout = "nk",
    scale: Tensor | SupportsFloat | None = None,
    zero_point: Tensor | SupportsIndex | None = None,
    block: Sequence[int] | None = None,
    bits: int | None = None,
    input_quant: str | None = None,
    input_scale: Tensor | SupportsFloat | None = None,
    input_zero_point: Tensor | SupportsIndex | None = None,
    *,
    group: Group = None,
) -> PreparedWeight:
    """As `Context.prepare`. It is local, and the weight that it returns has no gradient."""
    arguments = w, weight_layout, scale, zero_point, block, bits, input_quant, input_scale, input_zero_point
    with torch.no_grad():
        return _groups.context(group).prepare(*arguments)
