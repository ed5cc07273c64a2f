"""Shards a model in place."""

from __future__ import annotations

import inspect
import logging
import re
from collections import Counter
from typing import Any, TypeVar

import torch

from .._groups import Group, context, name_of, place
from .._linear import ColumnParallelLinear, RowParallelLinear
from .._shard import Shard, ShardedModule
from . import layers, plan, probes, ranks
from .model import ShardedGenerator, ShardedModel
from .modules import extend
from .plan import Block, Cut, Plan
from .weights import Weights, parameter

_Model = TypeVar("_Model", bound=torch.nn.Module)
_SAMPLES = 1024
_log = logging.getLogger("coc_ops")


def parallelize(model: _Model, group: Group = None) -> _Model:
    """Collective: shards a transformers model in place by its own tensor-parallel plan, and returns it.

    Heads and features need not divide evenly, and a layer that cannot be sharded stays whole. Afterwards all
    ranks of `group` call the model with the same inputs, and get the same outputs.
    """
    group, weights = name_of(group), Weights()
    with ranks.together(group, "parallelize"):
        is_sharded = _is_sharded(model, group)
        made = Plan([], []) if is_sharded else plan.make(model, place(group)[1], weights)
    check_same(model, made, group, "the model of parallelize")
    if not is_sharded:
        _take_first_ranks_values(model, group)
        with ranks.together(group, "parallelize"):
            apply(model, made, group, weights)
            _release_checkpoint(model)
    return model


def _release_checkpoint(model: torch.nn.Module) -> None:
    """Norm weights and biases from `from_pretrained` would keep the whole checkpoint mapped."""
    with torch.inference_mode(False):
        for held in model.parameters():
            if (
                type(held) is torch.nn.Parameter
                and held.dim() == 1
                and held.is_cpu
                and not held.is_inference()
            ):
                held.data = held.detach().clone()


def _is_sharded(model: Any, group: str) -> bool:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    name = type(model).__name__
    if any(hasattr(it, "device_mesh") for it in model.parameters()):
        raise ValueError(f"this {name} has DTensors, so it is sharded already: load it without a tp_plan")
    groups = {module.group for module in model.modules() if isinstance(module, ShardedModule)}
    # The world has two names.
    if any(context(other)._member is not context(group)._member for other in groups):
        raise ValueError(f"this {name} is sharded already, over another group")
    return bool(groups) and not plan.make(model, place(group)[1], Weights()).blocks


def check_same(model: torch.nn.Module, made: Plan, group: str, call: str) -> None:
    """Collective: ranks whose plans differ would wait for each other in different layers."""
    tensors = {name: f"{it.dtype} {list(it.shape)}" for name, it in plan.whole_parameters(model).items()}
    cuts = {cut.name: f"sharded as {cut.style}" for block in made.blocks for cut in block.cuts}
    ranks.check_same(tensors | cuts | dict.fromkeys(made.whole, "kept whole"), group, call)


def _take_first_ranks_values(model: torch.nn.Module, group: str) -> None:
    """Collective: ranks that were not seeded alike have drawn different values for new layers."""
    held = {
        name: it.detach()
        for name, it in plan.whole_parameters(model).items()
        if type(it) is torch.nn.Parameter and not it.is_meta and it.numel()
    }
    samples = (it.flatten()[:: it.numel() // _SAMPLES | 1] for it in held.values())
    digests = ranks.exchange([ranks.digest(sample) for sample in samples], group)
    differing = [name for name, *found in zip(held, *digests) if len(set(found)) > 1]
    with torch.inference_mode():
        for name in differing:
            held[name].copy_(ranks.from_first_rank(held[name], group))
    _warn(group, "the ranks had different values, and now have those of rank 0, in %s", differing)


def _warn(group: str, message: str, names: list[str]) -> None:
    if names and place(group)[0] == 0:
        kinds = Counter(re.sub(r"\.\d+\b", ".*", name) for name in names)
        alone = {re.sub(r"\.\d+\b", ".*", name): name for name in names}
        _log.warning(message, ", ".join(alone[it] if n == 1 else f"{it} ({n})" for it, n in kinds.items()))


def apply(model: torch.nn.Module, made: Plan, group: str, weights: Weights) -> None:
    """Each whole weight is freed as its shard takes its place."""
    holders = Counter(id(it) for _, it in model.named_parameters(remove_duplicate=False))
    sharder = _Sharder(model, group, weights, {it for it in model.parameters() if holders[id(it)] > 1})
    # Parameters that are made in inference mode could never be trained.
    with torch.inference_mode(False):
        for block in made.blocks:
            sharder.shard(block)
    rows = {it.name: _last(it.cuts[-1].name) for it in made.blocks if it.found and it.found.ends_in_row}
    for name, module in model.named_modules():
        attention, mlp = plan.join(name, "self_attn"), plan.join(name, "mlp")
        if attention in rows and mlp in rows:
            _fuse(module, (rows[attention], rows[mlp]))
        if hasattr(type(module), "save_pretrained"):
            extend(
                module, ShardedGenerator if hasattr(module, "generate") else ShardedModel, _coc_group=group
            )
    _warn(group, "these cannot be sharded, and stay whole on every rank: %s", made.whole)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


class _Sharder:
    def __init__(self, model: torch.nn.Module, group: str, weights: Weights, tied: set[torch.Tensor]) -> None:
        self.model, self.group, self.weights, self.rank = model, group, weights, place(group)[0]
        self.tied: dict[torch.Tensor, Any] = dict.fromkeys(tied)

    def shard(self, block: Block) -> None:
        module, cuts = self.model.get_submodule(block.name), block.cuts
        if cuts[0].style == plan.VOCABULARY:
            self._embedding(module, Shard(cuts[0].shards, self.rank, 0))
            return
        if block.gate:
            gate, up, activation = block.gate
            parts = [getattr(module, gate), getattr(module, up)]
            joined, cuts = self._linear(parts, cuts[0], gated=True, activation=activation), cuts[-1:]
            # The activation goes too, since a hook on it would never be called.
            for name in module._modules.keys() - {_last(cuts[0].name)}:
                delattr(module, name)
            module.gate_up_proj = joined
            extend(module, layers.FusedGate, _coc_parts=(gate, up), _coc_row=_last(cuts[0].name))
        for cut in cuts:
            parent = self.model.get_submodule(cut.name.rpartition(".")[0])
            setattr(parent, _last(cut.name), self._linear([self.model.get_submodule(cut.name)], cut))
        for name in block.found.shared if block.found else ():
            extend(module.get_submodule(name), layers.SharedByRanks, _coc_group=self.group)
        if block.attributes:
            vars(module).update(block.attributes[self.rank])
            if hasattr(module, "config"):
                extend(module, layers.HeadShard, _coc_group=self.group, _coc_heads=block.heads)

    def _weight(self, modules: list[Any], shard: Shard) -> Any:
        whole = modules[0].weight
        if whole not in self.tied:
            return self.weights.take(modules, shard)
        if self.tied[whole] is None:
            self.tied[whole] = self.weights.take(modules, shard)
        return self.tied[whole]

    def _embedding(self, module: Any, shard: Shard) -> None:
        module.weight, padding = self._weight([module], shard), module.padding_idx
        padding = padding - shard.start if padding in range(shard.start, shard.stop) else None
        extend(module, layers.VocabularyShard, group=self.group, _shard=shard, padding_idx=padding)

    def _linear(self, parts: list[Any], cut: Cut, **options: Any) -> torch.nn.Module:
        first, shard = parts[0], Shard(cut.shards, self.rank, cut.dim, len(parts))
        shape = first.in_features, first.out_features * len(parts)
        options |= {"bias": False, "group": self.group, "device": "meta"}
        layer: Any
        if cut.dim == 0:
            layer = ColumnParallelLinear(*shape, gather_output=cut.style == plan.GATHERED, **options)
        else:
            layer = RowParallelLinear(*shape, input_is_parallel=cut.style == plan.ROW, **options)
        # The constructor would refuse shards that share a KV head.
        layer._shard = shard
        layer.weight = self._weight(parts, shard)
        if first.bias is not None:
            layer.bias = parameter([part.bias for part in parts], shard) if cut.dim == 0 else first.bias
        return layer.train(first.training)


def _fuse(layer: Any, rows: tuple[str, str]) -> None:
    order = probes.layer_norms(layer, layers.NORM_ORDERS)
    if not order or not isinstance(layer.self_attn, layers.HeadShard):
        return
    fused = order[2:3] if order[1] is None else order[1::2]
    norms = {name: probes.rms_norm(getattr(layer, name)) for name in fused if name}
    if all(norms.values()):
        classes = {name: type(getattr(layer, name)) for name in ["self_attn", "mlp", *norms]}
        # A keyword that the layer's caller may leave out can be one that its attention requires.
        own = inspect.signature(layer.forward).parameters
        defaults = {name: None for name in ("attention_mask", "position_embeddings") if name in own}
        found = {"order": order, "rows": rows, "norms": norms, "classes": classes, "defaults": defaults}
        extend(layer, layers.FusedLayer, **{f"_coc_{name}": value for name, value in found.items()})
