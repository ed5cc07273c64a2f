"""Tells from vLLM's own code whether the plugin can take the place of its row-parallel sum."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import operator
from types import FunctionType
from typing import Any

from .._errors import exception

_LINEAR = "vllm.model_executor.layers.linear"
_LORA = "vllm.lora.layers.row_parallel_linear"
_LOADER = "vllm.model_executor.model_loader.weight_utils"
_AFTER_LOADING = "process_weights_after_loading"
_SUM = "tensor_model_parallel_all_reduce"

# What RowParallelLinear.forward reads. Our forward follows these, and would ignore a new option.
_OPTIONS = {"bias", "input_is_parallel", "quant_method", "reduce_results", "return_bias", "skip_bias_add"}
_PLUMBING = {"apply", "apply_flattened", "contiguous", "partial", "split_tensor_along_last_dim"}
_RANKS = {"tp_rank", "tp_size", _SUM}


def check() -> None:
    """Raises unless every hook is as the plugin knows it. It changes nothing."""
    forward = _function(_LINEAR, "RowParallelLinear.forward")
    if unknown := sorted(set(forward.__code__.co_names) - _OPTIONS - _PLUMBING - _RANKS):
        raise _unknown(
            f"RowParallelLinear.forward, from {forward.__module__}, also uses {', '.join(unknown)}"
        )
    if list(inspect.signature(forward).parameters) != ["self", "input_"]:
        raise _unknown(f"RowParallelLinear.forward takes {inspect.signature(forward)}")
    for module, function, names in (
        (_LINEAR, "RowParallelLinear.forward", _OPTIONS | _RANKS),
        (_LINEAR, f"UnquantizedLinearMethod.{_AFTER_LOADING}", {"_cpu_skip_gemm_dispatch"}),
        (_LINEAR, "RowParallelLinear.__init__", {"input_size_per_partition"}),
        (_LOADER, "finalize_model_weights", {_AFTER_LOADING}),
        (_LORA, "RowParallelLinearWithLoRA.forward", {_SUM}),
        ("vllm.distributed", "GroupCoordinator.__init__", {"device", "device_group"}),
        ("vllm.envs", "compile_factors", {"environment_variables"}),
    ):
        code = _function(module, function).__code__
        if missing := sorted(names.difference(code.co_names, code.co_consts)):
            raise _unknown(f"{function} does not use {', '.join(missing)}")
    for function in ("get_tp_group", "model_parallel_is_initialized"):
        _function("vllm.distributed", function)
    _function("vllm.config", "get_current_vllm_config_or_none")
    if hasattr(_find(_LINEAR, "RowParallelLinear"), _AFTER_LOADING):
        raise _unknown(f"RowParallelLinear has a {_AFTER_LOADING} of its own")
    if any(field.name == "enable_sp" for field in dataclasses.fields(_find("vllm.config", "PassConfig"))):
        # It would scatter the residual at the embedding's sum, and find no later sum at which to go on.
        raise _unknown("its compiler has a sequence-parallel pass, which must see every row-parallel sum")
    if _find("vllm.envs", "VLLM_BATCH_INVARIANT"):
        raise exception(
            "COC_VLLM cannot be used with VLLM_BATCH_INVARIANT: a row's last bits may depend on the size of "
            "its batch in coc-ops. Unset one of them",
            "unsupported",
            None,
        )


def _find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        raise _unknown(f"{module}.{name} cannot be imported ({error})") from error


def _function(module: str, name: str) -> FunctionType:
    found = _find(module, name)
    if not isinstance(found, FunctionType):
        raise _unknown(f"{name} is not a plain function, but {found!r}")
    return found


def _unknown(reason: str) -> Exception:
    version = getattr(importlib.import_module("vllm"), "__version__", "of no version")
    return exception(
        f"COC_VLLM is on, but coc-ops does not know the hooks of vLLM {version}: {reason}. "
        "Use vLLM 0.36, or unset COC_VLLM",
        "unsupported",
        None,
    )
