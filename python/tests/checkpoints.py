"""Writes quantised checkpoints of a tiny model, and gives the float model that each one stands for."""

import copy
import math

import torch
from check import TINY_SCHEMES, load, rounded, scheme_of
from compress import compress
from families import tiny
from safetensors.torch import load_file, save_file

GROUP = 32
SCHEMES = [*TINY_SCHEMES, "gptq", "awq", "fp8"]


def float_model():
    return tiny("llama", hidden_size=96, head_dim=16, intermediate_size=160, attention_bias=True)


def packed(codes, order=range(8)):
    """Eight codes of each row to a word."""
    nibbles = codes.int().unflatten(1, (-1, 8))[..., list(order)]
    return (nibbles << 4 * torch.arange(8)).sum(-1).int().contiguous()


def quantised(weight, method):
    """The stored tensors by the ends of their names, and the weight that they mean."""
    if method == "fp8":
        scale = torch.max_pool2d(weight.abs()[None], GROUP, ceil_mode=True)[0] / 448
        steps = scale.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[: len(weight)]
        codes = (weight / steps).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale}, codes.float() * steps
    groups = weight.unflatten(1, (-1, GROUP))
    scale = (groups.abs().amax(-1, keepdim=True) / 6).half()
    zero = 7 + torch.arange(scale.numel()).view(scale.shape) % 3
    codes = (groups / scale).round() + zero
    meant, codes, zero = ((codes - zero) * scale).flatten(1), codes.flatten(1), zero[..., 0].T
    if method == "gptq":
        stored = {"qweight": packed(codes).T.contiguous(), "qzeros": packed(zero - 1)}
    else:
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {"qweight": packed(codes.T, order), "qzeros": packed(zero, order)}
    return stored | {"scales": scale[..., 0].T.contiguous()}, meant


def write(scheme, folder):
    """The model that it means goes into the subfolder `meant`."""
    model = float_model()
    if scheme in TINY_SCHEMES:
        compress(model, *TINY_SCHEMES[scheme], folder)
        state = load(str(folder), torch.float32).state_dict()
        model = float_model()
        model.load_state_dict({name: state[name] for name in model.state_dict()})
    else:
        state = model.state_dict()
        for name, module in model.model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                stored, module.weight.data = quantised(state.pop(f"{name}.weight"), scheme)
                state |= {f"{name}.{end}": tensor for end, tensor in stored.items()}
        config = copy.deepcopy(model.config)
        settings = {"bits": 4, "group_size": GROUP, "sym": False, "zero_point": True, "version": "gemm"}
        if scheme == "fp8":
            settings = {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
        config.quantization_config = settings | {"quant_method": scheme}
        config.save_pretrained(folder)
        save_file(state, folder / "model.safetensors")
    model.save_pretrained(folder / "meant")


def meant(scheme, folder, starts):
    """It quantises its inputs as ranks do whose input features of each linear begin at `starts[name]`."""
    model = load(str(folder / "meant"), torch.float32)
    inputs = {"type": "float", "group_size": GROUP} if scheme == "fp8" else None
    inputs = scheme_of(str(folder))["input_activations"] if scheme in TINY_SCHEMES else inputs
    stored = load_file(folder / "model.safetensors")

    def quantise_input(name, x):
        given = stored.get(f"{name}.input_scale"), stored.get(f"{name}.input_zero_point", 0)
        firsts, size = starts.get(name, [0]), inputs.get("group_size")
        parts = [
            # A cut inside a group makes the groups smaller.
            rounded(part, inputs | {"group_size": size and math.gcd(size, first)}, *given)
            for first, part in zip(firsts, x.tensor_split(firsts[1:], -1))
            if part.numel()
        ]
        return torch.cat(parts, -1)

    for name, module in model.model.named_modules(prefix="model"):
        if inputs and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given, name=name: quantise_input(name, *given))
    return model
