"""Turns a model's tensor-parallel plan into each rank's features. It changes nothing."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from .._shard import ShardedModule, even_shards
from . import probes
from .modules import is_watched
from .weights import Weights

# Each works on whole activations, so it can be sharded by itself.
GATHERED, SPLIT, VOCABULARY = "colwise_gather_output", "rowwise_split_input", "embedding_rowwise"
COLUMN, ROW = "colwise", "rowwise"


@dataclass
class Cut:
    """One linear or embedding, and each rank's features of it."""

    name: str
    style: str
    shards: list[range]

    @property
    def dim(self) -> int:
        return 1 if self.style in (ROW, SPLIT) else 0


@dataclass
class Block:
    """Cuts that stand or fall together: those of an attention layer or an MLP, or one alone."""

    name: str
    cuts: list[Cut]
    heads: list[int] = field(default_factory=list)
    attributes: list[dict[str, int]] = field(default_factory=list)
    """What each rank's attention layer is told about its heads."""
    found: probes.Divisible | None = None
    gate: tuple[str, str, str] | None = None


@dataclass
class Plan:
    blocks: list[Block]
    whole: list[str]
    """The modules that the model's plan names, but that cannot be sharded."""


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def head_shards(heads: int, kv_heads: int, ranks: int) -> tuple[list[range], list[range]]:
    """Each rank's query heads and KV heads.

    transformers' attention needs equally many queries for each KV head. So a rank has either whole groups, or
    a part of one group, whose KV head it then shares.
    """
    group = heads // kv_heads
    if kv_heads >= ranks:
        kv = even_shards(kv_heads, ranks)
        return [range(own.start * group, own.stop * group) for own in kv], kv
    queries, kv = [], []
    for head, sharers in enumerate(even_shards(ranks, kv_heads)):
        for own in even_shards(group, len(sharers)):
            queries.append(range(head * group + own.start, head * group + own.stop))
            kv.append(range(head, head + 1))
    return queries, kv


def styles(model: torch.nn.Module) -> dict[str, str]:
    """The style of each module that the model's plan names."""
    found = _styles(model, "")
    if not found:
        raise ValueError(f"{type(model).__name__} has no tensor-parallel plan, so it cannot be sharded")
    return found


def _styles(model: torch.nn.Module, prefix: str) -> dict[str, str]:
    """A wrapper has the plans of the models within it."""
    own = vars(model).get("_tp_plan") or getattr(type(model), "_tp_plan", None)
    found: dict[str, str] = {}
    if not own:
        for name, child in model.named_children():
            found |= _styles(child, join(prefix, name))
        return found
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern, style in own.items():
        matcher = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
        found |= {join(prefix, name): style for name in names if matcher.fullmatch(name)}
    return found


def make(model: torch.nn.Module, ranks: int, weights: Weights) -> Plan:
    planned = styles(model)
    blocks: list[Block | None] = []
    paired: dict[str, dict[str, str]] = defaultdict(dict)
    for name, style in planned.items():
        if style in (COLUMN, ROW):
            parent, _, child = name.rpartition(".")
            paired[parent][child] = style
        elif style in (GATHERED, SPLIT, VOCABULARY):
            blocks.append(_alone(model, name, style, ranks, weights))

    by_class: dict[type, list[Block | None]] = defaultdict(list)
    for name, children in paired.items():
        module = model.get_submodule(name)
        if _is_plain_block(module, children):
            by_class[type(module)].append(_pair(module, name, children, ranks, weights))
    # Layers of one class may pass each other keys and values, so one that fails its probe keeps all whole.
    blocks += [block for alike in by_class.values() if all(alike) for block in alike]

    kept = _without_broken_ties(model, [block for block in blocks if block])
    done = {cut.name for block in kept for cut in block.cuts}
    done |= {join(block.name, name) for block in kept if block.found for name in block.found.shared}
    left = {name: model.get_submodule(name) for name in planned if name not in done}
    return Plan(kept, [name for name, module in left.items() if whole_parameters(module)])


def whole_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A part of the model may have been sharded before."""
    sharded = {
        it for module in model.modules() if isinstance(module, ShardedModule) for it in module.parameters()
    }
    return {name: it for name, it in model.named_parameters() if it not in sharded}


def _has_plain_weights(module: torch.nn.Module) -> bool:
    tensors = module.state_dict(keep_vars=True)
    return not is_watched(module) and all(
        name in ("weight", "bias") and type(tensor) is torch.nn.Parameter and tensor.is_floating_point()
        for name, tensor in tensors.items()
    )


def _is_plain_linear(module: torch.nn.Module) -> bool:
    return type(module) is torch.nn.Linear and _has_plain_weights(module)


def _is_plain_block(block: torch.nn.Module, children: dict[str, str]) -> bool:
    """A hook on anything within it would see only this rank's features."""
    _, *within = block.modules()
    is_plain = all(_is_plain_linear(block.get_submodule(name)) for name in children)
    return is_plain and "forward" not in vars(block) and not any(map(is_watched, within))


def _alone(model: torch.nn.Module, name: str, style: str, ranks: int, weights: Weights) -> Block | None:
    module = model.get_submodule(name)
    if style == VOCABULARY:
        is_plain = isinstance(module, torch.nn.Embedding) and _has_plain_weights(module)
        if not is_plain or isinstance(module, ShardedModule):
            return None
        if module.num_embeddings < ranks or not probes.is_lookup(module):
            return None
    elif not _is_plain_linear(module):
        return None
    shards = weights.input_shards(module, ranks) if style == SPLIT else even_shards(len(module.weight), ranks)
    return Block(name, [Cut(name, style, shards)])


def _pair(module: Any, name: str, children: dict[str, str], ranks: int, weights: Weights) -> Block | None:
    """Column-parallel linears, and the row-parallel one that their outputs reach."""
    rows = [child for child, style in children.items() if style == ROW]
    columns = [child for child, style in children.items() if style == COLUMN]
    if len(rows) != 1 or not columns:
        return None
    row, linears = rows[0], {child: module.get_submodule(child) for child in children}
    attributes: list[dict[str, int]] = []
    head_dim = getattr(module, "head_dim", None) or getattr(module, "head_size", 0)
    queries: list[range] = []
    if head_dim:
        heads = linears[row].in_features // head_dim
        kv_heads = heads // getattr(module, "num_key_value_groups", 1)
        if 0 < heads < ranks:
            return _around_whole(name, children, linears, ranks, weights)
        if not kv_heads:
            return None
        queries, kv = head_shards(heads, kv_heads, ranks)
        units = {child: kv if child in ("k_proj", "v_proj") else queries for child in children}
        attributes = [_told(module, len(own), len(own_kv)) for own, own_kv in zip(queries, kv)]
    else:
        units = dict.fromkeys(children, weights.input_shards(linears[row], ranks))

    shards = {}
    for child, linear in linears.items():
        width, rest = divmod(
            linear.in_features if child == row else linear.out_features, units[child][-1].stop
        )
        if rest:
            return None
        shards[child] = [range(own.start * width, own.stop * width) for own in units[child]]
    found = probes.divisible(module, head_dim, row, shards, attributes or [{}] * ranks)
    if not found:
        return None
    cuts = [Cut(join(name, child), children[child], shards[child]) for child in [*columns, row]]
    is_pair = len(columns) == 2 and not attributes and weights.can_join(*(linears[it] for it in columns))
    gate = probes.gate(module, tuple(columns), row) if is_pair else None
    return Block(name, cuts, [len(own) for own in queries], attributes, found, gate)


def _told(attention: torch.nn.Module, heads: int, kv_heads: int) -> dict[str, int]:
    counts = dict.fromkeys(["num_heads", "num_attention_heads"], heads)
    counts |= {"num_key_value_heads": kv_heads, "num_key_value_groups": heads // kv_heads}
    return {name: count for name, count in counts.items() if name in vars(attention)}


def _around_whole(
    name: str, children: dict[str, str], linears: dict[str, Any], ranks: int, weights: Weights
) -> Block:
    """With more ranks than heads, the weights are sharded and every rank attends with all heads."""
    return Block(
        name,
        [
            Cut(join(name, child), SPLIT, weights.input_shards(linear, ranks))
            if children[child] == ROW
            else Cut(join(name, child), GATHERED, even_shards(linear.out_features, ranks))
            for child, linear in linears.items()
        ],
    )


def _without_broken_ties(model: torch.nn.Module, blocks: list[Block]) -> list[Block]:
    """A parameter that has several names stays one. Only an embedding and a head can share theirs sharded."""
    holders = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[parameter].append(name.rpartition(".")[0])
    can_share = {block.name for block in blocks if block.cuts[0].style in (GATHERED, VOCABULARY)}

    def is_kept(cut: Cut) -> bool:
        module = model.get_submodule(cut.name)
        names = holders[module.weight]
        is_aliased = len({model.get_submodule(name) for name in names}) < len(names)
        has_own_bias = getattr(module, "bias", None) is None or len(holders[module.bias]) == 1
        return has_own_bias and (len(names) == 1 or (can_share.issuperset(names) and not is_aliased))

    return [block for block in blocks if all(map(is_kept, block.cuts))]
