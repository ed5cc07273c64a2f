"""Checks of the parallel layers, `parallelize` and `load`. Four ranks run them under torchrun.

The arguments are a folder to write in, and optionally the names of some checks.
"""

import contextlib
import copy
import datetime
import logging
import sys
import time
import unittest.mock
from pathlib import Path

import checkpoints
import coc_ops
import coc_ops.torch as ct
import pytest
import torch
import torch.distributed as dist
import transformers
from coc_ops.torch import ColumnParallelLinear, RowParallelLinear, load, parallelize
from families import (
    MASK,
    PROMPTS,
    SHAPE,
    VOCABULARY,
    assert_close,
    assert_same_gradients,
    assert_same_outputs,
    generated,
    own_part,
    randomised,
    tiny,
    weight_bytes,
)
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = {"sliding_window": 4}
FAMILIES = [
    ("llama", {"num_attention_heads": 9, "hidden_size": 36, "tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_key_value_heads": 6}),
    ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "num_key_value_heads": 2}),
    ("qwen3", {"num_attention_heads": 10, "num_key_value_heads": 5, "hidden_size": 40}),
    ("mistral", WINDOW | {"num_key_value_heads": 1}),
    ("gemma", {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 3}),
    ("gemma2", WINDOW | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    (
        "gemma3_text",
        WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 2},
    ),
]
CHECKS = {}


def check(*sizes):
    """The function gets a group of each of these sizes, and a new folder."""
    return lambda function: CHECKS.setdefault(function.__name__, (function, sizes)) and function


def sharded(whole, group):
    return parallelize(copy.deepcopy(whole), group)


def written(folder, group, write):
    if group.rank() == 0:
        write(folder)
    dist.barrier(group)
    return folder


@contextlib.contextmanager
def warnings_of_library():
    """Yields a function that returns their text."""
    with unittest.mock.patch.object(logging.getLogger("coc_ops"), "warning") as warn:
        yield lambda: "\n".join(call.args[0] % call.args[1:] for call in warn.call_args_list)


def fusions_of(model):
    """What each product of a forward pass does besides."""
    found = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            if op.namespace == "coc" and "matmul" in op.name():
                given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
                tensors = [key for key in ("residual", "norm_weight") if given.get(key) is not None]
                found.append(("gated",) if given.get("gated") else tuple(tensors))
            return op(*args, **kwargs)

    with torch.no_grad(), Recorder():
        model(PROMPTS)
    return found


@check(1, 3)
def layers_equal_the_unsharded_ones(group, _folder):
    torch.manual_seed(0)
    first, second, x = nn.Linear(6, 14), nn.Linear(7, 5), torch.randn(8, 2, 6, requires_grad=True)
    gate, up = first(x).chunk(2, -1)
    expected = second(nn.functional.silu(gate) * up)
    expected.square().sum().backward()
    rows = coc_ops.row_block(len(x), group.size(), group.rank())
    counts = [len(range(8)[coc_ops.row_block(8, group.size(), rank)]) for rank in range(group.size())]
    shards = [range(7)] if group.size() == 1 else [range(5), range(5, 5), range(5, 7)]
    for options, column_options, row_options in [
        ({}, {}, {}),
        ({"shards": shards}, {}, {}),
        ({}, {"gather_output": True}, {"input_is_parallel": False}),
        ({"sequence_parallel": True}, {}, {}),
    ]:
        options = options | {"group": group}
        column = ColumnParallelLinear.from_linear(
            first, gated=True, activation="silu", **options, **column_options
        )
        row = RowParallelLinear.from_linear(second, **options, **row_options)
        column, row = copy.deepcopy((column, row))
        own, keywords = (rows, {"counts": counts}) if row.sequence_parallel else (slice(None), {})
        given = x[own].detach().requires_grad_()
        output = row(column(given, **keywords))
        output.square().sum().backward()
        assert_close(output, expected[own])
        assert_close(given.grad, x.grad[own])
        for kind in ("weight", "bias"):
            halves = getattr(first, kind).grad.chunk(2)
            assert_close(getattr(column, kind).grad, torch.cat([half[column.features] for half in halves]))
        assert_close(row.weight.grad, second.weight.grad[:, row.features])
        assert_close(row.bias.grad, second.bias.grad)
        for layer in (column, row):
            layer.weight = ct.prepare(layer.weight, group=group)
            assert [name for name, _ in layer.named_parameters()] == ["bias"]
        assert_close(copy.deepcopy(row)(column(given, **keywords)), expected[own])


@check(2)
def new_layers_differ_in_their_shards_and_agree_in_their_bias(group, _folder):
    for seed in (0, group.rank()):
        torch.manual_seed(seed)
        for layer in (ColumnParallelLinear(64, 64, group=group), RowParallelLinear(64, 64, group=group)):
            weights, biases = (ct.all_gather(it.detach()[None], group=group) for it in layer.parameters())
            assert not torch.equal(*weights)
            assert torch.equal(*biases)
            assert 0.12 < weights.abs().max() <= 1 / 8
    torch.manual_seed(0)
    ColumnParallelLinear(3, 5, group=group)
    assert torch.equal(*ct.all_gather(torch.rand(1), group=group))


@check(2)
def layers_refuse_what_does_not_fit(group, _folder):
    for shards, words in [
        ([range(4)], "1 shards for 2 ranks"),
        ([range(1), range(2, 4)], "follow each other"),
        ([range(3), range(2, 4)], "each of 4 features once"),
        ([range(1), range(1, 3)], "each of 4 features once"),
    ]:
        with pytest.raises(ValueError, match=words):
            RowParallelLinear(4, 4, group=group, shards=shards)
    with pytest.raises(ValueError, match="as many gate as up"):
        ColumnParallelLinear(4, 5, group=group, gated=True)
    with pytest.raises(TypeError, match="Bilinear"):
        ColumnParallelLinear.from_linear(nn.Bilinear(2, 2, 2), group=group)
    layer = RowParallelLinear(4, 6, group=group, input_is_parallel=False)
    with pytest.raises(ValueError, match=r"is \[6, 2\], not \[6, 4\]"):
        layer.weight = ct.prepare(torch.ones(6, 4), group=group)
    with pytest.raises(ValueError, match="5 features, not all 4"):
        layer(torch.ones(5))


@check(2, 3, 4)
def families_equal_their_unsharded_models(group, folder):
    for number, (family, changes) in enumerate(FAMILIES):
        whole = tiny(family, **changes)
        with warnings_of_library() as warned:
            model = sharded(whole, group)
        assert not warned()
        assert not any(type(module) is nn.Linear for module in model.modules())
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == whole.config.tie_word_embeddings
        assert_same_outputs(model, whole)
        assert_same_gradients(model, whole)
        model.save_pretrained(folder / str(number), max_shard_size="20KB")
        torch.testing.assert_close(
            type(whole).from_pretrained(folder / str(number)).state_dict(), whole.state_dict(), rtol=0, atol=0
        )
        loaded = load(folder / str(number), group)
        torch.testing.assert_close(
            dict(loaded.named_parameters()), dict(model.named_parameters()), rtol=0, atol=0
        )
        loaded.set_attn_implementation(whole.config._attn_implementation)
        assert_same_outputs(loaded, whole)


@check(2)
def gates_and_norms_are_fused_and_compile(group, _folder):
    columns, gated = [()] * 3, ("gated",)
    for family, layer in [
        ("qwen3", [*columns, ("residual", "norm_weight"), gated, ("residual",)]),
        ("gemma2", [*columns, ("norm_weight",), gated, ("norm_weight",)]),
    ]:
        whole = tiny(family, num_key_value_heads=1, num_hidden_layers=1, attn_implementation="eager")
        model = sharded(whole, group)
        model(PROMPTS, output_hidden_states=True)
        assert fusions_of(model) == [*layer, ()], fusions_of(model)
        if family == "qwen3":
            assert_same_gradients(model, whole, torch.compile(model, backend="aot_eager", fullgraph=True))


@check(4)
def generate_works_as_it_is(group, _folder):
    whole = tiny("qwen3", eos_token_id=5)
    model = sharded(whole, group)
    for options in [
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
        {"num_beams": 3, "num_return_sequences": 2},
        {"use_cache": False},
    ]:
        assert generated(model, **options).tolist() == generated(whole, **options).tolist(), options

    for options in ({"do_sample": True}, {"do_sample": True, "num_beams": 2}):
        torch.manual_seed(0)
        expected, after = generated(whole, **options), torch.get_rng_state()
        seed = group.rank() // 2
        before = torch.manual_seed(seed).get_state()
        assert generated(model, **options).tolist() == expected.tolist()
        assert torch.equal(torch.get_rng_state(), before if seed else after)
    assert generated(model, max_time=0 if group.rank() == 1 else 100).shape == (2, 8)
    with pytest.raises(coc_ops.MismatchError, match="input_ids is .* on rank 2"):
        model.generate(input_ids=PROMPTS.flip(0) if group.rank() == 2 else PROMPTS, max_new_tokens=1)
    for token in (-1, VOCABULARY):
        with pytest.raises(IndexError):
            model(torch.tensor([[token]]))


@check(4)
def a_sharded_model_is_used_as_any_other(group, _folder):
    whole = tiny("qwen3", attn_implementation="eager", tie_word_embeddings=True)
    model = copy.deepcopy(whole)
    with torch.inference_mode():
        parallelize(model, group)
    assert parallelize(model, group) is model
    assert parallelize(model.model, group) is model.model
    asked = {"attention_mask": MASK, "output_hidden_states": True, "output_attentions": True}
    found, expected = model(PROMPTS, **asked), whole(PROMPTS, **asked)
    for name in ("hidden_states", "attentions"):
        assert_close(torch.stack(found[name]), torch.stack(expected[name]), name)

    copied = copy.deepcopy(model)
    nn.init.zeros_(model.lm_head.weight)
    copied.activation_checkpointing_enable()
    assert_same_gradients(copied.train(), whole)
    with torch.autocast("cpu"):
        mixed = copied(PROMPTS, labels=PROMPTS, use_cache=False)
    mixed.loss.backward()
    for logits in (mixed.logits, copied.eval().to(torch.bfloat16)(PROMPTS).logits):
        assert logits.dtype == torch.bfloat16
        error = torch.dist(logits.float(), whole(PROMPTS).logits)
        assert error < 2 * torch.dist(copy.deepcopy(whole).bfloat16()(PROMPTS).logits, whole(PROMPTS).logits)
    with pytest.raises(ValueError, match="cannot be resized"):
        model.resize_token_embeddings(100)


@check(2)
def a_shard_passes_for_neither_the_whole_nor_another(group, folder):
    whole = tiny("llama", num_key_value_heads=2, intermediate_size=36, mlp_bias=True)
    model = sharded(whole, group)
    torch.save(model.state_dict(), folder / str(group.rank()))
    dist.barrier(group)
    with pytest.raises(RuntimeError, match="size mismatch"):
        copy.deepcopy(whole).load_state_dict(model.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"q_proj.weight holds features \d+ to \d+ of 48, but this rank"):
        copy.deepcopy(model).load_state_dict(torch.load(folder / str(1 - group.rank())))
    for state in (torch.load(folder / str(group.rank())), whole.state_dict()):
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        model.load_state_dict(state)
        assert_same_outputs(model, whole)
    model.model.save_pretrained(folder / "base", state_dict=model.model.state_dict())
    torch.testing.assert_close(load_file(folder / "base/model.safetensors"), dict(whole.model.state_dict()))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@check(3)
def what_cannot_be_sharded_stays_whole_and_right(group, _folder):
    def subclassed(layer):
        layer.mlp.up_proj.__class__ = Doubled

    def hooked(layer):
        layer.self_attn.q_proj.register_forward_hook(lambda _module, _inputs, output: output.flip(-1))

    def wrapped(layer):
        layer.mlp.down_proj = nn.Sequential(layer.mlp.down_proj, nn.Tanh())

    def mixing(layer):
        layer.mlp.act_fn = nn.Softmax(-1)

    def pruned(layer):
        torch.nn.utils.parametrize.register_parametrization(layer.self_attn.o_proj, "weight", nn.ReLU())

    for change, kept in [
        (subclassed, "mlp.gate_proj"),
        (hooked, "self_attn.k_proj"),
        (wrapped, "mlp.up_proj"),
        (mixing, "mlp.up_proj"),
        (pruned, "self_attn.q_proj"),
    ]:
        whole = tiny("llama")
        change(whole.model.layers[1])
        with warnings_of_library() as warned:
            model = sharded(whole, group)
        assert type(model.model.layers[1].get_submodule(kept)) is nn.Linear
        assert (kept in warned()) == (group.rank() == 0)
        assert any(isinstance(module, RowParallelLinear) for module in model.model.layers[1].modules())
        assert_same_outputs(model, whole)
        assert_same_gradients(model, whole)

    unknown, across_heads = tiny("llama", tie_word_embeddings=True), tiny("olmo2")
    unknown._tp_plan |= {"model.layers.*.self_attn.k_proj": "diagonal", "lm_head": "diagonal"}
    across_heads._tp_plan |= tiny("llama")._tp_plan
    for whole in (unknown, across_heads):
        model = sharded(whole, group)
        assert type(model.model.layers[0].self_attn.q_proj) is nn.Linear
        assert_same_gradients(model, whole)


@check(3)
def layers_that_only_look_like_llamas_are_not_fused(group, folder):
    clamped, shifted = tiny("llama"), tiny("llama")
    clamped.model.layers[0].mlp.act_fn = nn.ReLU6()
    shifted.model.layers[0].post_attention_layernorm = nn.LayerNorm(48, bias=False)
    packed = tiny("gpt_neox", attn_implementation="eager", num_attention_heads=4, head_dim=12)
    attentions = [
        it(PROMPTS, output_attentions=True).attentions[0] for it in (sharded(packed, group), packed)
    ]
    assert_close(*attentions)
    scaled = tiny("granite", residual_multiplier=0.5)
    for whole in (
        clamped,
        shifted,
        scaled,
        tiny("olmo2"),
        tiny("phi3"),
        tiny("mixtral", intermediate_size=40),
    ):
        model = sharded(whole, group)
        assert isinstance(model.model.layers[0].self_attn.o_proj, RowParallelLinear)
        assert_same_outputs(model, whole)
        assert_same_gradients(model, whole)
    # transformers stacks the experts that Mixtral stores one by one.
    assert_same_outputs(load(written(folder, group, whole.save_pretrained), group), whole)


@check(2)
def hooks_and_wrappers_that_come_later_count(group, _folder):
    def halve(_module, _inputs, output):
        return (output[0] / 2, None) if isinstance(output, tuple) else output / 2

    for name in ("self_attn", "self_attn.o_proj", "post_attention_layernorm", "mlp", "mlp.down_proj"):
        whole = tiny("llama")
        model = sharded(whole, group)
        for one in (model, whole):
            first, second = one.model.layers
            first.get_submodule(name).register_forward_hook(halve)
            if name != "self_attn":
                second.set_submodule(name, nn.Sequential(second.get_submodule(name), nn.Tanh()))
        assert_same_outputs(model, whole)


@check(2)
def refusals_change_nothing_and_reach_all_ranks(group, _folder):
    whole = tiny("llama")
    with pytest.raises(ValueError, match="GPT2LMHeadModel has no tensor-parallel plan"):
        parallelize(tiny("gpt2"), group)
    model = copy.deepcopy(whole)
    with pytest.raises(
        coc_ops.Error if group.rank() == 0 else TypeError, match="transformers model, not str"
    ):
        parallelize(model if group.rank() == 0 else "a name", group)
    with pytest.raises(coc_ops.MismatchError, match=r"gate_proj.weight is .*\[37, 48\] on rank 0"):
        parallelize(model if group.rank() == 0 else tiny("llama", intermediate_size=38), group)
    assert type(model) is type(whole)
    torch.testing.assert_close(model.state_dict(), whole.state_dict())

    if group.rank() == 1:
        nn.init.normal_(model.lm_head.weight)
    with warnings_of_library() as warned:
        assert_same_outputs(parallelize(model, group), whole)
    assert ("lm_head.weight" in warned()) == (group.rank() == 0)


@check(2)
def a_model_can_be_sharded_after_a_part_of_it(group, _folder):
    whole = tiny("llama", num_key_value_heads=2, intermediate_size=36)
    model = copy.deepcopy(whole)
    parallelize(model.model, group)
    assert isinstance(parallelize(model, group).lm_head, ColumnParallelLinear)
    assert_same_gradients(model, whole)


@check(3)
def gemma_3_keeps_its_vision_tower(group, folder):
    """Its checkpoints' names are not the model's."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SHAPE,
        vision_config=vision | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=1,
        image_token_index=PROMPTS[0, 1].item(),
    )
    whole = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model = load(written(folder, group, whole.save_pretrained), group)
    assert "language_model.model.norm.weight" in load_file(folder / "model.safetensors")
    assert len(model.lm_head.weight) < VOCABULARY / 2
    assert isinstance(model.model.language_model.layers[0].self_attn.o_proj, RowParallelLinear)
    inputs = {"input_ids": PROMPTS[:1, :2], "pixel_values": torch.linspace(-1, 1, 48).view(1, 3, 4, 4)}
    assert_close(model(**inputs).logits, whole(**inputs).logits)
    assert_same_outputs(model, whole)


@check(4)
def the_world_is_the_default_group(_group, _folder):
    whole = tiny("llama")
    model = sharded(whole, None)
    assert_same_outputs(model, whole)
    assert parallelize(model, dist.group.WORLD) is model
    with pytest.raises(ValueError, match="over another group"):
        parallelize(model, dist.new_group())


@check(4)
def replicas_save_and_train_together(_group, folder):
    whole = tiny("llama", num_key_value_heads=2, intermediate_size=36)
    own, across = (dist.new_subgroups_by_enumeration(it)[0] for it in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    model = sharded(whole, own)
    for name in (str(dist.get_rank() // 2), "both"):
        model.save_pretrained(folder / name)
        dist.barrier()
        torch.testing.assert_close(
            type(whole).from_pretrained(folder / name).state_dict(), whole.state_dict()
        )
    with pytest.raises(ValueError, match="would take the shards of this model for copies"):
        nn.parallel.DistributedDataParallel(model)
    assert_same_gradients(model, whole, nn.parallel.DistributedDataParallel(model, process_group=across))


@check(2)
def what_would_take_the_ranks_out_of_step_is_refused(group, _folder):
    model = sharded(tiny("llama", attention_dropout=0.1), group)
    with pytest.raises(ValueError, match="cannot use continuous batching"):
        model.generate(PROMPTS[:1], max_new_tokens=2, cache_implementation="paged")
    with pytest.raises(ValueError, match="cannot initialise a sharded model"):
        model.init_weights()
    with pytest.raises(ValueError, match=r"have \[4, 2\] heads, so attention dropout"):
        model.train()(PROMPTS)
    assert not hasattr(model.model.layers[0].mlp, "act_fn")
    even = sharded(tiny("llama", attention_dropout=0.1, num_key_value_heads=2), group).train()
    torch.manual_seed(0)
    even(PROMPTS)
    assert torch.equal(*ct.all_gather(torch.rand(1), group=group))


@check(2)
def a_folder_that_was_saved_twice_gives_no_stale_weights(group, folder):
    old, new = tiny("llama"), tiny("llama")
    new.lm_head.weight.data.neg_()

    def twice(name, *sizes):
        def write(path):
            for model, size in zip((old, new), sizes):
                model.save_pretrained(path, max_shard_size=size)

        return written(folder / name, group, write)

    assert_same_outputs(load(twice("single", "20KB", "1GB"), group), new)
    with pytest.raises(ValueError, match="both model.safetensors and an index"):
        load(twice("sharded", "1GB", "20KB"), group)


@check(2)
def load_follows_the_checkpoint(group, folder):
    whole = tiny("llama", tie_word_embeddings=True).bfloat16()
    whole.generation_config.repetition_penalty = 1.5
    state = {name: tensor.clone() for name, tensor in whole.state_dict().items()}

    def loaded(name, tensors, **options):
        def write(path):
            whole.save_pretrained(path)
            save_file({key: it for key, it in tensors.items() if it is not None}, path / "model.safetensors")

        return load(written(folder / name, group, write), group, **options)

    model = loaded("both", state)
    assert (model.dtype, model.training, model.generation_config.repetition_penalty) == (
        torch.bfloat16,
        False,
        1.5,
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model = loaded("head", state | {"model.embed_tokens.weight": None}, dtype=torch.float32)
    assert_same_outputs(model, type(whole).from_pretrained(folder / "both", dtype=torch.float32))
    # Only the last rank's rows show that these two differ.
    state["lm_head.weight"][-1] += 1
    for name, parameter in (model := loaded("untied", state)).named_parameters(remove_duplicate=False):
        assert torch.equal(parameter, own_part(model, name, state))

    with pytest.raises(ValueError, match="lacks model.layers.1.mlp.up_proj.weight"):
        loaded("short", state | {"model.layers.1.mlp.up_proj.weight": None})
    with pytest.raises(ValueError, match=r"implies \[67, 48\], but lm_head is \[68, 48\]"):
        loaded("wide", state | {"lm_head.weight": torch.ones(68, 48)})
    with pytest.raises(ValueError, match="dtype must be"):
        load(folder / "both", group, torch.float64)
    with pytest.raises(coc_ops.Error if group.rank() == 0 else FileNotFoundError, match="neither a folder"):
        load(folder / ("both" if group.rank() == 0 else "absent"), group)
    with pytest.raises(ValueError, match="GPT2LMHeadModel has no tensor-parallel plan"):
        load(written(folder / "gpt2", group, tiny("gpt2").save_pretrained), group)


@check(4)
def load_runs_quantised_checkpoints(group, folder):
    """The test has written them into `folder`, since compressed-tensors would share that work among ranks."""
    pairs = torch.randint(VOCABULARY, (16, 2), generator=torch.Generator().manual_seed(0))
    for scheme in checkpoints.SCHEMES:
        model = load(folder / scheme, group)
        starts = {
            name: ct.all_gather(torch.tensor([module.features.start]), group=group).tolist()
            for name, module in model.named_modules()
            if isinstance(module, RowParallelLinear)
        }
        whole = checkpoints.meant(scheme, folder / scheme, starts)
        assert isinstance(model.model.layers[0].mlp.gate_up_proj.weight, coc_ops.PreparedWeight)
        with torch.no_grad():
            found, expected = copy.deepcopy(model)(pairs).logits, whole(pairs).logits
        errors = (found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        if whole.model.layers[0].mlp.up_proj._forward_pre_hooks:
            # A rounding error may change an input's code, and then all that follows in its sequence.
            assert errors.median() < 1e-4 and errors.max() < 0.2, (scheme, errors)
        else:
            assert_same_outputs(model, whole)
    with pytest.raises(ValueError, match="quantised weights cannot be saved"):
        model.save_pretrained(folder / "again")
    with pytest.raises(TypeError, match="cannot be pickled"):
        torch.save(model.state_dict(), folder / f"state-{group.rank()}")

    plan = {name: style for name, style in whole.config.base_model_tp_plan.items() if "mlp" in name}
    with unittest.mock.patch.object(type(whole.config), "base_model_tp_plan", plan):
        model = load(folder / "awq", group)
    assert model.model.layers[0].self_attn.q_proj.weight.shape == (96, 96)
    assert_same_outputs(model, checkpoints.meant("awq", folder / "awq", {}))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@check(2, 3, 4)
def smollm_gives_its_own_tokens(group, _folder):
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM)(
        "Once upon a time, there", return_tensors="pt"
    )
    options = {**prompt, "max_new_tokens": 12, "do_sample": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    size, expected = weight_bytes(model), [model.generate(**options).tolist() if group.rank() == 0 else None]
    dist.broadcast_object_list(expected, group=group, src=0)
    assert parallelize(model, group).generate(**options).tolist() == expected[0]
    before = bytes_read()
    model = load(SMOLLM, group, torch.float32)
    # It is stored in 16 bits.
    shares = weight_bytes(model) / size, (bytes_read() - before) / (size / 2)
    assert max(shares) < 1.15 / group.size(), shares
    assert model.generate(**options).tolist() == expected[0]


def main(root, *names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=200))
    groups = {size: dist.new_group(range(size)) for size in (1, 2, 3, 4)}
    for name in names or CHECKS:
        function, sizes = CHECKS[name]
        start = time.monotonic()
        for size in sizes:
            folder = Path(root, name, str(size))
            folder.mkdir(parents=True, exist_ok=True)
            if dist.get_rank() < size:
                function(groups[size], folder)
            dist.barrier()
        if dist.get_rank() == 0:
            print(f"{name} passed in {time.monotonic() - start:.1f} s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
