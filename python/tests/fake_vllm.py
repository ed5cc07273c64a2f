"""The parts of vLLM 0.36 that the plugin touches. This one module stands for all of vLLM's."""

import dataclasses
import importlib.metadata
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

MODULES = (
    "config",
    "distributed",
    "envs",
    "lora.layers.row_parallel_linear",
    "model_executor.layers.linear",
    "model_executor.model_loader.weight_utils",
    "plugins",
)

__version__ = "0.36.0"
VLLM_BATCH_INVARIANT = False
environment_variables = {"VLLM_TARGET_DEVICE": lambda: "cpu"}
plugins_loaded = False
tp_group = None


def install():
    this = sys.modules[__name__]
    for path in MODULES:
        name = "vllm"
        sys.modules[name] = this
        for part in path.split("."):
            name += f".{part}"
            sys.modules[name] = globals()[part] = this


def load_general_plugins():
    global plugins_loaded
    if not plugins_loaded:
        plugins_loaded = True
        for point in importlib.metadata.distribution("coc-ops").entry_points:
            if point.group == "vllm.general_plugins":
                point.load()()


def compile_factors():
    return {name: value() for name, value in environment_variables.items()}


def get_current_vllm_config_or_none():
    return SimpleNamespace(scheduler_config=SimpleNamespace(max_num_batched_tokens=128))


def finalize_model_weights(model):
    for module in model.modules():
        if hook := getattr(module, "process_weights_after_loading", None):
            hook()


@dataclasses.dataclass
class PassConfig:
    fuse_allreduce_rms: bool = True


class GroupCoordinator:
    def __init__(self, device_group):
        self.device_group, self.device_communicator, self.sums = device_group, self, 0
        self.rank_in_group, self.world_size = device_group.rank(), device_group.size()
        self.device = torch.device("cpu")

    def barrier(self):
        dist.barrier(self.device_group)


def get_tp_group():
    return tp_group


def model_parallel_is_initialized():
    return tp_group is not None


def tensor_model_parallel_all_reduce(partial):
    tp_group.sums += 1
    dist.all_reduce(partial, group=tp_group.device_group)
    return partial


def split_tensor_along_last_dim(tensor, parts):
    return tensor.chunk(parts, -1)


class UnquantizedLinearMethod:
    def process_weights_after_loading(self, layer):
        if not getattr(layer, "_cpu_skip_gemm_dispatch", False):
            layer.packed, layer.weight = layer.weight.data, torch.nn.Parameter(torch.empty(0))

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, getattr(layer, "packed", layer.weight), bias)


class RowParallelLinear(torch.nn.Module):
    input_is_parallel = reduce_results = return_bias = True
    skip_bias_add = False

    def __init__(self, k, n, bias=True, params_dtype=None, disable_tp=False, **options):
        super().__init__()
        vars(self).update(options)
        self.tp_rank, self.tp_size = (0, 1) if disable_tp else (tp_group.rank_in_group, tp_group.world_size)
        self.output_size, self.input_size_per_partition = n, k // self.tp_size
        self.params_dtype = params_dtype or torch.float32
        self.quant_method = UnquantizedLinearMethod()
        self.weight = torch.nn.Parameter(torch.empty(n, k // self.tp_size, dtype=params_dtype))
        self.bias = torch.nn.Parameter(torch.empty(n, dtype=params_dtype)) if bias else None

    def forward(self, input_):
        x = (
            input_
            if self.input_is_parallel
            else split_tensor_along_last_dim(input_, self.tp_size)[self.tp_rank]
        )
        y = self.quant_method.apply(self, x, None if self.tp_rank or self.skip_bias_add else self.bias)
        if self.tp_size > 1 and self.reduce_results:
            y = tensor_model_parallel_all_reduce(y)
        return (y, self.bias if self.skip_bias_add else None) if self.return_bias else y


class RowParallelLinearWithLoRA:
    def forward(self, partial):
        return tensor_model_parallel_all_reduce(partial)
