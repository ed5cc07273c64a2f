"""What the modules of a sharded model do differently. Each is a mixin for the module's own class."""

from __future__ import annotations

from typing import Any

import torch

from .._functions import all_gather, all_reduce, replicated
from .._linear import RowParallelLinear
from .._shard import ShardedModule
from .modules import Overlay, call_without, is_watched

# The norms before and after the attention, and before and after the MLP: as in Llama, and as in Gemma 2.
NORM_ORDERS: list[tuple[str | None, ...]] = [
    ("input_layernorm", None, "post_attention_layernorm", None),
    (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
]


class VocabularyShard(ShardedModule):
    """An embedding of which each rank holds some tokens. The others add zeros, so the sum is exact."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        shard = self._shard
        is_other = (tokens < shard.start) | (tokens >= shard.stop)
        # A token outside the vocabulary must be out of range on every rank.
        is_unknown = (tokens < 0) | (tokens >= shard.whole)
        own = (tokens - shard.start).masked_fill(is_other, 0).masked_fill(is_unknown, shard.length)
        return all_reduce(super().forward(own).masked_fill(is_other[..., None], 0), group=self.group)


class SharedByRanks(torch.nn.Module):  # type: ignore[misc]
    """Such as the norm of each head: it sees only this rank's heads, so the ranks sum its gradients."""

    _coc_group: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        shared = {
            name: replicated(it, group=self._coc_group) for name, it in self.named_parameters(recurse=False)
        }
        return self._coc_base.forward(Overlay(self, shared), *args, **kwargs)


def _records_attention(attention: Any, keywords: dict[str, Any]) -> bool:
    return bool(keywords.get("output_attentions", attention.config.output_attentions))


def _drops_weights(attention: Any) -> bool:
    found = (getattr(attention, name, 0) for name in ("attention_dropout", "attn_dropout", "dropout"))
    return any(getattr(it, "p", it) for it in found)


class HeadShard(torch.nn.Module):  # type: ignore[misc]
    """An attention layer with some of the heads. `output_attentions` still gives all."""

    _coc_group: str
    _coc_heads: list[int]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training and len(set(self._coc_heads)) > 1 and _drops_weights(self):
            raise ValueError(
                f"the ranks have {self._coc_heads} heads, so attention dropout would take their random "
                "generators out of step: train without it, or on ranks that divide the heads evenly"
            )
        # `self` may be an Overlay, which `super` would refuse.
        result = self._coc_base.forward(self, *args, **kwargs)
        if not isinstance(result, tuple) or result[1] is None or not _records_attention(self, kwargs):
            return result
        weights = all_gather(result[1], group=self._coc_group, dim=1, counts=self._coc_heads)
        return result[0], weights, *result[2:]


class FusedGate(torch.nn.Module):  # type: ignore[misc]
    """An MLP whose gate and up are one linear, `gate_up_proj`, which also applies the activation."""

    _coc_parts: tuple[str, str]
    _coc_row: str

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self, self._coc_row)(self.gate_up_proj(x))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for kind in ("weight", "bias"):
            keys = [f"{prefix}{part}.{kind}" for part in self._coc_parts]
            if all(key in state for key in keys):
                state[f"{prefix}gate_up_proj.{kind}"] = torch.cat([state.pop(key) for key in keys])
        super()._load_from_state_dict(state, prefix, *others)


class FusedLayer(torch.nn.Module):  # type: ignore[misc]
    """A decoder layer whose sums across the ranks also add the residual, or apply the norm, that follows."""

    _coc_order: tuple[Any, ...]
    _coc_rows: tuple[str, str]
    _coc_norms: dict[str, dict[str, float]]
    _coc_classes: dict[str, type]
    _coc_defaults: dict[str, object]

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or not self._coc_is_as_found() or _records_attention(self._modules["self_attn"], kwargs):
            return super().forward(hidden_states, *args, **kwargs)
        children, (attention_row, mlp_row) = self._modules, self._coc_rows
        before_attention, after_attention, before_mlp, after_mlp = self._coc_order
        attention, mlp = children["self_attn"], children["mlp"]
        output, down = attention._modules[attention_row], mlp._modules[mlp_row]

        x, keywords = children[before_attention](hidden_states), {**self._coc_defaults, **kwargs}
        heads = call_without(attention, attention_row, hidden_states=x, **keywords)[0]
        if after_attention is None:
            x, h = output(heads, residual=hidden_states, **self._coc_norm(before_mlp))
        else:
            h = hidden_states + output(heads, **self._coc_norm(after_attention))
            x = children[before_mlp](h)
        features = call_without(mlp, mlp_row, x)
        if after_mlp is None:
            return down(features, residual=h)[0]
        return h + down(features, **self._coc_norm(after_mlp))

    def _coc_norm(self, name: str) -> dict[str, Any]:
        return {"norm_weight": self._modules[name].weight, **self._coc_norms[name]}

    def _coc_is_as_found(self) -> bool:
        """Whether nothing would miss the fusion: a hook, or a wrapper that has taken a module's place."""
        children = self._modules
        for name, found in self._coc_classes.items():
            if type(children[name]) is not found or is_watched(children[name]):
                return False
        for name, row in zip(("self_attn", "mlp"), self._coc_rows):
            linear = children[name]._modules[row]
            if type(linear) is not RowParallelLinear or is_watched(linear):
                return False
        return True
