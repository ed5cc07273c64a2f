"""The features that each rank holds of a module's parameters, and the modules that hold such a shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._context import row_block
from .._native import PreparedWeight
from ._functions import all_gather, replicated


def even_shards(features: int, ranks: int) -> list[range]:
    return [range(features)[row_block(features, ranks, rank)] for rank in range(ranks)]


class Shard:
    """This rank's range of dimension `dim`. Neighbours' ranges may overlap, as those of a shared KV head do.

    A parameter may stack several `parts` along `dim`, such as a gate and an up, which are each divided so.
    """

    def __init__(self, shards: Sequence[range], rank: int, dim: int, parts: int = 1) -> None:
        self.dim, self.parts, self.rank = dim, parts, rank
        self.whole = 0
        # A feature that several ranks hold counts for the first.
        self.counts: list[int] = []
        for shard in shards:
            if not (
                isinstance(shard, range) and shard.step == 1 and 0 <= shard.start <= self.whole <= shard.stop
            ):
                raise ValueError(f"shards must be ranges that follow each other from 0, not {list(shards)}")
            self.counts.append(shard.stop - self.whole)
            self.whole = shard.stop
        self.start, self.stop = shards[rank].start, shards[rank].stop
        self.length = self.stop - self.start
        self.overlaps = self.counts != [len(shard) for shard in shards]
        self.is_uneven = len({len(shard) for shard in shards}) > 1

    def take(self, *wholes: torch.Tensor) -> torch.Tensor:
        """A copy of this rank's part of each of `wholes`, stacked."""
        parts = [whole.detach().narrow(self.dim, self.start, self.length) for whole in wholes]
        return torch.cat(parts, self.dim).contiguous()

    def gather(self, own: torch.Tensor, group: str) -> torch.Tensor:
        """Collective: the whole of which `own` is this rank's part."""
        count = self.counts[self.rank]
        first = own.narrow(self.dim, self.length - count, count)
        return all_gather(first, group=group, dim=self.dim, counts=self.counts)

    def shared(self, own: torch.Tensor, group: str) -> torch.Tensor:
        """The rows `own`, whose gradient is summed over the ranks that hold the same rows."""
        if not own.requires_grad:
            return own
        padding = (0, 0) * (own.dim() - 1) + (self.start, self.whole - self.stop)
        return replicated(torch.nn.functional.pad(own, padding), group=group)[self.start : self.stop]


class ShardedModule(torch.nn.Module):  # type: ignore[misc]
    """Its state dict has an entry `shard`, so that a shard passes for neither the whole nor another rank's."""

    group: str
    weight: Any
    _shard: Shard

    def _sharded_names(self) -> list[str]:
        has_sharded_bias = self._shard.dim == 0 and getattr(self, "bias", None) is not None
        return ["weight", "bias"] if has_sharded_bias else ["weight"]

    def _label(self) -> list[int]:
        return [self._shard.start, self._shard.stop, self._shard.whole]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, PreparedWeight):
            # Saving it raises, whereas a state dict without it would be saved as if it were complete.
            destination[f"{prefix}weight"] = self.weight
        if len(self._shard.counts) > 1:
            destination[f"{prefix}shard"] = torch.tensor(self._label(), device="cpu")

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        state, shard, errors = dict(state), self._shard, others[-1]
        label = state.pop(f"{prefix}shard", None)
        if label is not None and label.tolist() != self._label():
            words = "features {} to {} of {}"
            found, own = words.format(*label.tolist()), words.format(*self._label())
            errors.append(f"{prefix}weight holds {found}, but this rank has {own}")
            return
        if isinstance(state.get(f"{prefix}weight"), PreparedWeight):
            self.weight = state.pop(f"{prefix}weight")
        for key in [prefix + name for name in self._sharded_names() if prefix + name in state]:
            if state[key].shape[shard.dim :][:1] == (shard.parts * shard.whole,):
                state[key] = shard.take(*state[key].tensor_split(shard.parts, shard.dim))
        super()._load_from_state_dict(state, prefix, *others)
