"""Linear layers whose weight is divided among the ranks of a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._context import Activation
from .._native import PreparedWeight
from ._functions import (
    all_gather,
    all_gather_matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
    pure_matmul,
    replicated,
)
from ._groups import Group, name_of, place
from ._shard import Shard, ShardedModule, even_shards

if TYPE_CHECKING:
    from typing import Self


class ParallelLinear(ShardedModule):
    """`in_features` and `out_features` are the whole layer's, and `weight` is this rank's `[N, K]` shard."""

    bias: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        group: Group,
        shards: Sequence[range] | None,
        device: Any,
        dtype: torch.dtype | None,
        dim: int,
        parts: int,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.group = in_features, out_features, name_of(group)
        if min(in_features, out_features) < 0:
            raise ValueError(f"a layer cannot have {in_features} inputs and {out_features} outputs")
        if out_features % parts:
            raise ValueError(f"a gated layer has as many gate as up features, so not {out_features} in all")
        rank, size = place(self.group)
        shape = [out_features // parts, in_features]
        shards = even_shards(shape[dim], size) if shards is None else shards
        if len(shards) != size:
            raise ValueError(f"there are {len(shards)} shards for {size} ranks")
        self._shard = Shard(shards, rank, dim, parts)
        if self._shard.whole != shape[dim] or self._shard.overlaps:
            raise ValueError(
                f"the shards must hold each of {shape[dim]} features once, but are {list(shards)}"
            )
        shape[dim] = parts * self._shard.length
        self.weight = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", torch.nn.Parameter(self.weight.new_empty(shape[0])) if bias else None)
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, **options: Any) -> Self:
        """A layer with a copy of this rank's shard of `linear`. `options` are the constructor's keywords."""
        if type(linear).forward is not torch.nn.Linear.forward:
            raise TypeError(f"expected a torch.nn.Linear with its own forward, not {type(linear).__name__}")
        moved = {key: options.pop(key, None) for key in ("device", "dtype")}
        layer = cls(
            linear.in_features, linear.out_features, linear.bias is not None, device="meta", **options
        )
        shard = layer._shard
        for name in ["weight"] if linear.bias is None else ["weight", "bias"]:
            whole = getattr(linear, name)
            is_sharded = name in layer._sharded_names()
            own = shard.take(*whole.tensor_split(shard.parts)) if is_sharded else whole.detach().clone()
            setattr(layer, name, torch.nn.Parameter(own.to(**moved), whole.requires_grad))
        layer.train(linear.training)
        return layer

    @property
    def features(self) -> slice:
        """Those of the divided features that this rank holds."""
        return slice(self._shard.start, self._shard.stop)

    def reset_parameters(self) -> None:
        """Draws the weight from the distribution that `torch.nn.Linear` uses, and zeroes the bias."""
        if self.weight.is_meta:
            return
        # Ranks that are seeded alike must draw different shards, and stay alike.
        seed = int(torch.randint(2**31, (), device="cpu"))
        generator = torch.Generator(self.weight.device).manual_seed(seed + self._shard.start)
        bound = max(self.in_features, 1) ** -0.5
        with torch.no_grad():
            self.weight.uniform_(-bound, bound, generator=generator)
            if self.bias is not None:
                self.bias.zero_()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight" and isinstance(value, PreparedWeight):
            shape = [self.out_features, self.in_features]
            shape[self._shard.dim] = self._shard.parts * self._shard.length
            if [value.n, value.k] != shape:
                raise ValueError(f"this rank's weight is {shape}, not {[value.n, value.k]}")
            self._parameters.pop(name, None)
        super().__setattr__(name, value)

    def _is_uneven(self, weight: object) -> bool:
        # Quantised shards of one size may still differ in their groups.
        return self._shard.is_uneven or isinstance(weight, PreparedWeight)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"features={self._shard.start}:{self._shard.stop}"
        )


class ColumnParallelLinear(ParallelLinear):
    """A linear layer whose output features are divided among the ranks.

    It takes the same input on all ranks, or with `sequence_parallel` each rank's part of the first dimension.
    It returns this rank's features, or with `gather_output` all of them. If it is `gated`, the first half of
    its `out_features` is the gate, and it returns `activation(gate) * up`. `shards` has each rank's range of
    the features that it returns, in place of the even ones.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        shards: Sequence[range] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        parts = 2 if gated else 1
        super().__init__(in_features, out_features, bias, group, shards, device, dtype, dim=0, parts=parts)
        self.gather_output, self.sequence_parallel = gather_output, sequence_parallel
        self.activation, self.gated = activation, gated

    def forward(self, input: torch.Tensor, **keywords: Any) -> torch.Tensor:
        """`keywords` go to the op, such as `dim` and `counts` under sequence parallelism."""
        weight, bias, shard, group = self.weight, self.bias, self._shard, self.group
        if shard.overlaps and torch.is_grad_enabled():
            weight = weight if isinstance(weight, PreparedWeight) else shard.shared(weight, group)
            bias = None if bias is None else shard.shared(bias, group)
        op: Any
        if self.sequence_parallel:
            op, keywords["uneven"] = all_gather_matmul, self._is_uneven(weight)
        else:
            op, input = pure_matmul, replicated(input, group=group)
        own = op(input, weight, bias, group=group, activation=self.activation, gated=self.gated, **keywords)
        return all_gather(own, group=group, dim=-1, counts=shard.counts) if self.gather_output else own


class RowParallelLinear(ParallelLinear):
    """A linear layer whose input features are divided among the ranks. Each holds the whole bias.

    It takes this rank's features, or without `input_is_parallel` all of them. It returns the sum over the
    ranks, or with `sequence_parallel` this rank's part of the sum's first dimension. `shards` has each rank's
    range of the input features, in place of the even ones.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        input_is_parallel: bool = True,
        sequence_parallel: bool = False,
        shards: Sequence[range] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, group, shards, device, dtype, dim=1, parts=1)
        self.input_is_parallel, self.sequence_parallel = input_is_parallel, sequence_parallel

    def forward(self, input: torch.Tensor, **keywords: Any) -> Any:
        """`keywords` go to the op. With `residual`, the result is `(output, h)`."""
        weight, shard = self.weight, self._shard
        if not self.input_is_parallel:
            if input.shape[-1] != self.in_features:
                raise ValueError(f"the input has {input.shape[-1]} features, not all {self.in_features}")
            input = replicated(input, group=self.group)[..., shard.start : shard.stop]
        op = matmul_reduce_scatter if self.sequence_parallel else matmul_all_reduce
        return op(input, weight, self.bias, group=self.group, uneven=self._is_uneven(weight), **keywords)
