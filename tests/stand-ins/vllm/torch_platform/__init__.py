"""Runs vLLM 0.36's CUDA wheel on a CPU, with PyTorch in place of the CPU kernels that the wheel lacks.

It serves greedy decoding with full causal attention, and nothing else.
"""


def register() -> str:
    return "torch_platform.platform.TorchPlatform"
