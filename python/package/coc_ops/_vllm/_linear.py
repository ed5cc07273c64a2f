"""Puts our ops under vLLM's row-parallel linear.

The class is changed in place. vLLM's `register_oot` takes one replacement for a class, which a platform such
as vllm-ascend claims after the plugins have loaded, and it misses subclasses. Both call this `forward`.
"""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.lora.layers import row_parallel_linear as lora
from vllm.model_executor.layers import linear

from .. import __version__
from ..torch import all_reduce, context, matmul_all_reduce

_vllm_forward = linear.RowParallelLinear.forward
# For each process group, the kinds of layer that its domain has room for.
_reserved: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


def install() -> None:
    linear.RowParallelLinear.forward = forward
    linear.RowParallelLinear.process_weights_after_loading = reserve
    # What is not fused takes vLLM's forward, or its LoRA wrapper's, up to the sum.
    linear.tensor_model_parallel_all_reduce = lora.tensor_model_parallel_all_reduce = _all_reduce
    # On a CPU, vLLM otherwise packs the weight for its own kernel and empties it. This kind of property
    # can still be assigned to.
    keeps_weight = functools.cached_property(_fuses)
    keeps_weight.__set_name__(linear.RowParallelLinear, "_cpu_skip_gemm_dispatch")
    linear.RowParallelLinear._cpu_skip_gemm_dispatch = keeps_weight
    # vLLM keys its compiled graphs by the values in this table, and copies its variables to Ray's workers.
    envs.environment_variables["COC_VLLM"] = _cache_key
    logging.getLogger("vllm.coc_ops").info("coc-ops %s sums the row-parallel linears", __version__)


def forward(self: Any, input_: Any) -> Any:
    if not _fuses(self):
        return _vllm_forward(self, input_)
    x = input_ if self.input_is_parallel else input_.tensor_split(self.tp_size, -1)[self.tp_rank]
    # Every rank holds the bias. vLLM adds rank 0's before the sum, and we add each rank's after it.
    added, returned = _biases(self)
    output = matmul_all_reduce(x, self.weight, added, group=_group(), uneven=False)
    return (output, returned) if self.return_bias else output


def reserve(self: Any) -> None:
    """Joins the domain and allocates, before vLLM sizes its KV cache and captures graphs with no warm-up.

    vLLM calls it on all ranks after it has loaded or reloaded the weights.
    """
    config = get_current_vllm_config_or_none()
    if config is None or not _sums(self):
        return
    group, rows = get_tp_group(), config.scheduler_config.max_num_batched_tokens
    n, k, has_bias = self.output_size, self.input_size_per_partition, _biases(self)[0] is not None
    kind = rows, n, k, has_bias, self.params_dtype, _fuses(self)
    reserved = _reserved.setdefault(group.device_group, set())
    if kind in reserved:
        return
    # Ranks may take very different times to load, and vLLM's own wait is longer than a device's deadline.
    group.barrier()
    # The layer's own tensors may have been offloaded to the host.
    zeros = functools.partial(torch.zeros, dtype=self.params_dtype, device=group.device)
    domain = context(group.device_group)
    # A layer that is fused now needs the plain sum too, if it is wrapped for LoRA.
    domain.reserve_collective("all_reduce", zeros(1, n), rows)
    if _fuses(self):
        domain.reserve(
            "matmul_all_reduce", zeros(n, k), rows, zeros(n) if has_bias else None, weight_layout="nk"
        )
    reserved.add(kind)


def _biases(layer: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The bias that is added, and the one that is returned."""
    return (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)


def _sums(layer: Any) -> bool:
    return bool(layer.reduce_results and layer.tp_size > 1)


def _fuses(layer: Any) -> bool:
    """Whether the layer sums a plain product. Models change these attributes after they have made it."""
    return bool(
        _sums(layer)
        # A subclass has a kernel of its own, and may keep the weight in that kernel's format, such as NZ.
        and type(layer.quant_method) is linear.UnquantizedLinearMethod
        # vLLM has emptied it if the layer did not sum when it was loaded.
        and layer.weight.dim() == 2
    )


def _all_reduce(partial: torch.Tensor) -> torch.Tensor:
    return all_reduce(partial, group=_group())


def _group() -> str:
    name: str = get_tp_group().device_group.group_name
    return name


def _cache_key() -> str:
    # A graph holds the group's name, which another job may give to other ranks.
    return f"{__version__} {_group() if model_parallel_is_initialized() else ''}"
