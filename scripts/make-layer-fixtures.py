#!/usr/bin/env python3
"""Computes, with PyTorch, what tests/layers expects of the unsharded layers.

small FILE    writes the fixtures that are kept as tests/layers/fixtures.safetensors
check FILE    fails unless FILE holds those fixtures
gpt2 FOLDER   links GPT-2's checkpoint there, with the input and output of its first attention block
"""

import argparse
import math
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Fixtures = dict[str, Tensor]


def noise(seed: int, shape: tuple[int, ...], bits: int) -> Tensor:
    """Integers of `bits` bits that no library's generator decides. `Array::bits` repeats this."""
    state = torch.arange(math.prod(shape)) + seed * 7919
    for _ in range(3):
        state = (state * 1103515245 + 12345) % 2**31
        state ^= state >> 15
    return (state % 2**bits).reshape(shape).double()


def values(seed: int, *shape: int) -> Tensor:
    """Values in [-1, 1) that f16 and bf16 hold exactly."""
    return (noise(seed, shape, 6) / 32 - 1).requires_grad_()


def with_gradients(tensors: Fixtures) -> Fixtures:
    gradients = {f"grad_{name}": tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}
    return tensors | gradients


def linears(x: Tensor, parameters: list[tuple[Tensor, Tensor, Tensor]]) -> Fixtures:
    """Both passes of linears on one input. Each has a [K, N] weight, a bias and its output's gradient."""
    tensors, outputs = {"input": x}, {}
    for index, (weight, bias, grad_output) in enumerate(parameters):
        output = x @ weight + bias
        output.backward(grad_output)
        tensors |= {f"weight{index}": weight, f"bias{index}": bias}
        outputs |= {f"output{index}": output, f"grad_output{index}": grad_output}
    return with_gradients(tensors) | outputs


def small_linears(*widths: int) -> Fixtures:
    parameters = [(values(n, 11, n), values(n + 20, n), values(n + 40, 7, 2, n)) for n in widths]
    return linears(values(0, 7, 2, 11), parameters)


def awkward_linears(k: int, *widths: int) -> Fixtures:
    """Zeros and ones on a batch of 2 x 1023. Only two weighted sums of each result are kept."""

    def ones(seed: int, *shape: int) -> Tensor:
        return noise(seed, shape, 1).requires_grad_()

    parameters = [
        (ones(3 * index + 1, k, n), ones(3 * index + 2, n), ones(3 * index + 3, 2, 1023, n))
        for index, n in enumerate(widths)
    ]
    results = linears(ones(0, 2, 1023, k), parameters)
    return {
        name: torch.stack([(tensor * noise(seed, tensor.shape, 8)).sum() for seed in (100, 101)]).long()
        for name, tensor in results.items()
    }


def attention(query: int, kv: int, causal: bool, scale: float | None) -> Fixtures:
    """Both passes of attention on [3, 5, 6], with heads of 4 features and [K, N] weights."""
    tensors = {"input": values(0, 3, 5, 6)}
    for seed, (name, heads) in enumerate([("q", query), ("k", kv), ("v", kv)]):
        tensors[f"{name}_weight"] = values(seed + 1, 6, heads, 4)
        tensors[f"{name}_bias"] = values(seed + 4, heads, 4)
        projected = torch.einsum("bsk,khd->bshd", tensors["input"], tensors[f"{name}_weight"])
        tensors[name] = projected + tensors[f"{name}_bias"]
    q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    context = scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    tensors |= {
        "context": context.transpose(1, 2),
        "o_weight": values(7, query, 4, 6),
        "o_bias": values(8, 6),
    }
    for tensor in tensors.values():
        tensor.retain_grad()
    output = tensors["context"].flatten(2) @ tensors["o_weight"].flatten(0, 1) + tensors["o_bias"]
    grad_output = values(9, 3, 5, 6)
    output.backward(grad_output)
    return with_gradients(tensors) | {"output": output, "grad_output": grad_output}


def products() -> Fixtures:
    a, b = values(0, 2, 3, 4, 5), values(1, 2, 3, 5, 6)
    qkv, weights = values(2, 2, 5, 3 * 3 * 4), values(3, 2, 3, 5, 5)
    q, k, v = qkv.reshape(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4)
    scores, context = q @ k.mT / 8, (weights @ v).transpose(1, 2).flatten(2)
    return {"a": a, "b": b, "ab": a @ b, "qkv": qkv, "scores": scores, "weights": weights, "context": context}


def small() -> Fixtures:
    groups = {
        "leading": small_linears(5, 9, 2),
        "trailing": small_linears(6),
        "awkward_leading": awkward_linears(511, 257, 514),
        "awkward_trailing": awkward_linears(257, 511),
        "products": products(),
        "heads_5_5": attention(5, 5, causal=False, scale=None),
        "heads_9_3": attention(9, 3, causal=True, scale=None),
        "heads_2_1": attention(2, 1, causal=True, scale=0.25),
    }
    return {
        f"{group}.{name}": (tensor.float() if tensor.is_floating_point() else tensor).detach().contiguous()
        for group, tensors in groups.items()
        for name, tensor in tensors.items()
    }


def gpt2(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import GPT2Model

    name, seen = "openai-community/gpt2", {}
    model = GPT2Model.from_pretrained(name, attn_implementation="eager").eval()
    block = model.get_submodule("h.0")
    block.get_submodule("ln_1").register_forward_hook(lambda _, __, output: seen.update(input=output))
    block.get_submodule("attn").register_forward_hook(lambda _, __, output: seen.update(output=output[0]))
    with torch.no_grad():
        model(noise(0, (2, 37), 15).long())
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in seen.items()}, folder / "attention.safetensors")
    (folder / "model.safetensors").unlink(missing_ok=True)
    (folder / "model.safetensors").symlink_to(hf_hub_download(name, "model.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["small", "check", "gpt2"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "small":
        save_file(small(), arguments.path)
    elif arguments.action == "check":
        torch.testing.assert_close(load_file(arguments.path), small(), rtol=1e-6, atol=1e-9)
    else:
        gpt2(arguments.path)


if __name__ == "__main__":
    main()
