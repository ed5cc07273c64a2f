"""Registers `torch.ops.coc`: each op's kernel, and its rules for fake tensors, autograd and autocast."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import _C
from torch._dynamo.eval_frame import skip_code
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.utils.flop_counter import register_flop_formula

from .._torch import check_no_tangent
from . import _backward_only
from ._call import GATHERS, ON_GRID, SCHEMA, TENSORS, WITH_RESIDUAL, Call, new_results
from ._dispatch import needs_only_kernel
from ._gradients import Differentiable
from ._kernel import run
from ._packed import is_in_panels, out_of_panels

_LIBRARY = torch.library.Library("coc", "FRAGMENT")
_NO_TENSORS: dict[str, Any] = dict.fromkeys(Call._fields[:TENSORS])
_LOCAL = (torch.Tag.pt2_compliant_tag,)
# Tracers run any other operator for real if its inputs are constants, and ranks need not trace at the same time.
_COLLECTIVE = (*_LOCAL, torch.Tag.nondeterministic_seeded)
_CAST = (torch.float32, torch.float16, torch.bfloat16)


def _kernel(op: str, *arguments: Any) -> Any:
    return run(op, Call(*arguments))


def _fake(op: str, *arguments: Any, **keywords: Any) -> Any:
    output, second = new_results(op, Call(*arguments, **keywords))
    return output if second is None else (output, second)


def _autograd(op: str, overload: Any, keys: _C.DispatchKeySet, *arguments: Any) -> Any:
    call = Call(*arguments)
    if needs_only_kernel(call):
        return run(op, call)

    def forward() -> Any:
        # Under a checkpoint, the compiler must keep a collective's result: PyTorch 2.11 fails to repeat one.
        marks = {} if op == "pure_matmul" else torch.fx.traceback.get_current_meta()
        recompute = marks.pop("recompute", None)
        try:
            with _C._AutoDispatchBelowAutograd():
                return overload.redispatch(keys & _C._after_autograd_keyset, *arguments)
        finally:
            if recompute is not None:
                marks["recompute"] = recompute

    tensors = [tensor for tensor in call[:TENSORS] if tensor is not None]
    for tensor in tensors:
        check_no_tangent(tensor)
    if _C.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return Differentiable.apply(*call[:TENSORS], op, call._replace(**_NO_TENSORS), forward)
    return forward()


def _autocast(overload: Any, *arguments: Any) -> Any:
    """As for `torch.nn.functional.linear`. The residual and the norm weight may stay f32."""
    call = Call(*arguments)
    dtype = torch.get_autocast_dtype(call.x.device.type)
    with _C._DisableAutocast():
        if is_in_panels(call.packing) and call.weight is not None and call.weight.dtype != dtype:
            # The order within a panel depends on the dtype.
            call = call._replace(weight=out_of_panels(call.weight, call.packing), packing=None)
        linear = (it.to(dtype) if it is not None and it.dtype in _CAST else it for it in call[:3])
        return overload(*linear, *call[3:])


def _flops(op: str, *arguments: Any, out_val: Any, **keywords: Any) -> int:
    call, output = Call(*arguments, **keywords), out_val[0] if isinstance(out_val, (tuple, list)) else out_val
    rows = math.prod((output if op in GATHERS else call.x).shape[:-1]) * (call.grid[0] if call.grid else 1)
    return 2 * rows * call.x.shape[-1] * output.shape[-1] * (2 if call.gated else 1)  # type: ignore[no-any-return]


def _register(op: str, overload_name: str, results: int) -> None:
    name = f"{op}.{overload_name}".removesuffix(".default")
    returns = ", ".join(["Tensor"] * results)
    _LIBRARY.define(f"{name}({SCHEMA}) -> ({returns})", tags=_LOCAL if op == "pure_matmul" else _COLLECTIVE)
    overload = getattr(getattr(torch.ops.coc, op), overload_name)
    _LIBRARY.impl(name, functools.partial(_kernel, op), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, functools.partial(_autograd, op, overload), "Autograd", with_keyset=True)
    torch.library.register_fake(f"coc::{name}", functools.partial(_fake, op), lib=_LIBRARY)
    if "matmul" in op:
        for key in ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1"):
            _LIBRARY.impl(name, functools.partial(_autocast, overload), key)
    if op != "pure_matmul":
        _keep_in_order(overload)


def _keep_in_order(overload: Any) -> None:
    """Each rank compiles its own graph. If one dropped, merged or moved a collective, the calls would not pair."""
    _register_effectful_op(overload, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(overload)


def _register_backward_only(kernel: Any, fake: Any, tags: tuple[Any, ...]) -> None:
    _LIBRARY.define(torch.library.infer_schema(kernel, mutates_args=(), op_name=kernel.__name__), tags=tags)
    _LIBRARY.impl(kernel.__name__, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"coc::{kernel.__name__}", fake, lib=_LIBRARY)


for _function in (_kernel, _autograd, _autocast):
    skip_code(_function.__code__)
for _op in (*WITH_RESIDUAL, *GATHERS, ON_GRID):
    _register(_op, "default", 2 if _op == "all_gather_matmul_v2" else 1)
    if _op in WITH_RESIDUAL:
        _register(_op, "residual", 2)
    # This comes last, since a new overload changes the key of the formula.
    if "matmul" in _op:
        register_flop_formula(getattr(torch.ops.coc, _op), get_raw=True)(functools.partial(_flops, _op))
_register_backward_only(_backward_only.unpack, _backward_only.fake_unpack, _LOCAL)
_register_backward_only(_backward_only.gather_along_axis, _backward_only.fake_gather_along_axis, _COLLECTIVE)
_keep_in_order(torch.ops.coc.gather_along_axis.default)
