"""vLLM's CPU platform, less its native library."""

import functools
import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import attention, batches

# vLLM's layers and compiler passes look these up, even where PyTorch computes in their place.
_NEVER_CALLED = (
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_quant",
)


@functools.cache
def _native_library() -> torch.library.Library:
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    for name in _NEVER_CALLED:
        library.define(f"{name}() -> ()")
    return library


class TorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On x86, vLLM's model runner needs Triton for CPUs.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        _native_library()

    @classmethod
    def get_attn_backend_cls(cls, *arguments: Any, **keywords: Any) -> str:
        # This module calls `import_kernels` before it defines its functions, so they are replaced here.
        from vllm import _cpu_ops

        for module in (attention, batches):
            vars(_cpu_ops).update({name: getattr(module, name) for name in module.__all__})
        return super().get_attn_backend_cls(*arguments, **keywords)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        compilation = vllm_config.compilation_config
        asked = compilation.mode
        super().check_and_update_config(vllm_config)
        # The CPU platform compiles one whole graph. GPUs take vLLM's own compiler, which splits the graph at
        # each attention and keeps a cache of its own.
        if "TORCH_PLATFORM_PIECEWISE" in os.environ:
            compilation.mode = asked

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        # As on GPUs. A compiled graph then calls the communicator too.
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "torch_platform.communicator.CountingCommunicator"
