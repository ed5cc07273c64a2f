"""Writes a model as a compressed-tensors checkpoint, with that package. Weights are rounded to the nearest code."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors import LoggerConfig, configure_logger
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The package's presets, with changes. It needs whole groups, and SmolLM2's 576 features are no multiple of 128.
SCHEMES: dict[str, dict[str, Any]] = {
    "W8A8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {},
    "W4A16": {"weights": {"group_size": 64}},
}


# It warns of every partial block, though it handles them.
configure_logger(LoggerConfig(disabled=True))


def block_of(weights: Any, shape: torch.Size) -> list[int]:
    """The output and the input features that share a scale."""
    rows = shape[0] if weights.strategy == "tensor" else 1
    return list(weights.block_structure or [rows, weights.group_size or shape[1]])


def set_scales(linear: Any, of: str, arguments: Any, least: torch.Tensor, most: torch.Tensor) -> None:
    for part, values in zip(["scale", "zero_point"], calculate_qparams(least, most, arguments), strict=True):
        parameter = getattr(linear, f"{of}_{part}")
        parameter.data = values.reshape(parameter.shape).to(parameter.dtype)


def compress(model: Any, preset: str, changes: dict[str, Any], folder: Path) -> None:
    """Changes `model`. Its LM head stays in floats, and static input scales are measured on a few tokens."""
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme |= {part: scheme[part] | settings for part, settings in changes.items()}
    linears = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear)]
    inputs: dict[Any, torch.Tensor] = {}
    hooks = [it.register_forward_pre_hook(lambda linear, x: inputs.update({linear: x[0]})) for it in linears]
    with torch.no_grad():
        model(torch.arange(64)[None])
    for hook in hooks:
        hook.remove()

    apply_quantization_config(
        model, QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head"]), show_progress=False
    )
    for linear in linears:
        applied: Any = linear.quantization_scheme
        weight, block = linear.weight.detach(), block_of(applied.weights, linear.weight.shape)
        least, most = (
            sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
        )
        set_scales(linear, "weight", applied.weights, least, most)
        if hasattr(linear, "input_scale"):
            set_scales(linear, "input", applied.input_activations, *torch.aminmax(inputs[linear]))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def compress_smollm(preset: str, folder: Path) -> None:
    compress(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16),
        preset,
        SCHEMES[preset],
        folder,
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} The model is {MODEL}.")
    parser.add_argument("scheme", choices=SCHEMES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    compress_smollm(args.scheme, args.folder)
