"""Tiny random models of transformers' families, and their comparison with a sharded copy."""

import torch
import transformers
from coc_ops.torch import ColumnParallelLinear, RowParallelLinear

VOCABULARY = 67
# Nothing here divides by 2, 3 and 4 alike.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": VOCABULARY - 2,
}
PROMPTS = torch.randint(VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))
PROMPTS[0, -2] = SHAPE["pad_token_id"]
MASK = (torch.arange(7) >= torch.tensor([[0], [3]])).long()


def randomised(model):
    """Large weights make attention sharp, and every bias and norm counts."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2, generator=generator)
    return model.eval()


def tiny(family, **changes):
    config = transformers.AutoConfig.for_model(family, **(SHAPE | changes))
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def generated(model, **options):
    return model.generate(
        PROMPTS, attention_mask=MASK, **({"max_new_tokens": 6, "do_sample": False} | options)
    )


def assert_close(found, expected, name=""):
    """By the f32 tolerance of one op, five times over for a model's chain of them."""
    size = float(expected.detach().square().mean().sqrt()) if expected.numel() else 0
    torch.testing.assert_close(
        found, expected, rtol=1e-4, atol=1e-4 * size, msg=lambda text: f"{name}: {text}"
    )


@torch.no_grad()
def assert_same_outputs(model, whole):
    assert_close(model(PROMPTS).logits, whole(PROMPTS).logits, type(whole).__name__)
    assert generated(model).tolist() == generated(whole).tolist()


def own_part(model, name, wholes):
    """What the sharded `model` should hold as `name`, of the unsharded model's tensors `wholes`."""
    path, _, kind = name.rpartition(".")
    module, parent = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    if isinstance(module, RowParallelLinear):
        return wholes[name][:, module.features] if kind == "weight" else wholes[name]
    if isinstance(module, ColumnParallelLinear):
        parts = [name.replace("gate_up_proj", it) for it in parent._coc_parts] if module.gated else [name]
        return torch.cat([wholes[part][module.features] for part in parts])
    if f"{path}.shard" in model.state_dict():
        return wholes[name][slice(*model.state_dict()[f"{path}.shard"][:2].tolist())]
    return wholes[name]


def assert_same_gradients(model, whole, forward=None):
    """`forward` stands for the call of `model`."""
    losses = []
    for one, call in ((model, model if forward is None else forward), (whole, whole)):
        one.zero_grad()
        losses.append(call(PROMPTS, labels=PROMPTS, use_cache=False).loss)
        losses[-1].backward()
    assert_close(*losses)
    gradients = {name: it.grad for name, it in whole.named_parameters()}
    largest = max(float(it.abs().max()) for it in gradients.values() if it is not None)
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            assert gradients[name] is None, name
        else:
            # Some gradients, such as that of a key's bias, are what is left when large terms cancel.
            expected = own_part(model, name, gradients)
            torch.testing.assert_close(parameter.grad, expected, rtol=1e-4, atol=2e-5 * largest, msg=name)


def weight_bytes(model):
    weights = {getattr(module, "weight", None) for module in model.modules()} | set(model.parameters())
    return sum(weight.nbytes for weight in weights if weight is not None)
