"""Where the weights of a model's shards come from."""

from __future__ import annotations

from typing import Any

import torch

from .._shard import Shard, even_shards


class Weights:
    """The model's own parameters. `load` has a subclass that reads a checkpoint."""

    def input_shards(self, linear: torch.nn.Linear, ranks: int) -> list[range]:
        return even_shards(linear.in_features, ranks)

    def can_join(self, first: torch.nn.Linear, second: torch.nn.Linear) -> bool:
        kinds = [
            [(it.shape, it.dtype, it.device, it.requires_grad) for it in linear.parameters()]
            for linear in (first, second)
        ]
        return kinds[0] == kinds[1]

    def take(self, modules: list[torch.nn.Module], shard: Shard) -> Any:
        """This rank's `shard` of each module's weight, stacked: a parameter, or a prepared weight."""
        return parameter([module.weight for module in modules], shard)


def parameter(wholes: list[torch.Tensor], shard: Shard) -> torch.nn.Parameter:
    return torch.nn.Parameter(shard.take(*wholes), wholes[0].requires_grad)
