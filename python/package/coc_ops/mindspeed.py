"""What `mindspeed.ops.lcal_functional` exports: `from coc_ops.mindspeed import coc_ops`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from . import _native, _ranks
from ._context import Gathered, Output, Tensor, TP2DConfig
from .lcal import _call

__all__ = ["CoCConfig", "TP2DConfig", "coc_ops"]


@dataclass
class CoCConfig:
    """A domain of this host, as `coc_ops.lcal` names one."""

    rank_id: int
    rank_size: int
    comm_domain: str


@functools.cache
def _parallel_state() -> Any:
    try:
        from megatron.core import mpu
    except ImportError:
        try:
            from megatron.core import parallel_state as mpu
        except ImportError as error:
            raise ImportError(
                "coc_ops.mindspeed runs on Megatron's tensor-parallel group, but megatron.core cannot be "
                "imported. Without Megatron, use coc_ops.Context.from_process_group"
            ) from error
    return mpu


def _tensor_parallel_rank() -> _native.Rank:
    group = _parallel_state().get_tensor_model_parallel_group()
    if group is None:
        raise ValueError("Megatron has no tensor-parallel group yet: call initialize_model_parallel first")
    return _ranks.in_group(group)


class CoCOperations:
    """The six ops of `coc_ops.Context`, on Megatron's tensor-parallel group, which it joins on first use.

    A square weight is taken as `[k, n]`, with a warning.
    """

    def __init__(self) -> None:
        self.comm_config: CoCConfig | None = None

    def set_comm_config(self, config: CoCConfig | None) -> None:
        """Moves `all_gather_matmul_v2`, and no other op, to this domain until it is set again."""
        self.comm_config = config

    def pure_matmul(
        self, input1: Tensor, input2: Tensor, output: Output, bias: Tensor | None = None
    ) -> Output:
        _call(_tensor_parallel_rank(), "pure_matmul", input1, input2, bias, output)
        return output

    def matmul_all_reduce(
        self, input1: Tensor, input2: Tensor, output: Output, bias: Tensor | None = None
    ) -> Output:
        _call(_tensor_parallel_rank(), "matmul_all_reduce", input1, input2, bias, output)
        return output

    def matmul_reduce_scatter(
        self, input1: Tensor, input2: Tensor, output: Output, bias: Tensor | None = None
    ) -> Output:
        _call(_tensor_parallel_rank(), "matmul_reduce_scatter", input1, input2, bias, output)
        return output

    def all_gather_matmul(
        self, input1: Tensor, input2: Tensor, output: Output, bias: Tensor | None = None
    ) -> Output:
        _call(_tensor_parallel_rank(), "all_gather_matmul", input1, input2, bias, output)
        return output

    def all_gather_matmul_v2(
        self,
        input1: Tensor,
        input2: Tensor,
        output: Output,
        comm_output: Gathered,
        bias: Tensor | None = None,
    ) -> tuple[Output, Gathered]:
        config = self.comm_config
        if config is None:
            rank = _tensor_parallel_rank()
        else:
            rank = _ranks.named(config.comm_domain, config.rank_id, config.rank_size)
        _call(rank, "all_gather_matmul_v2", input1, input2, bias, output, comm_output)
        return output, comm_output

    def all_gather_matmul_reduce_scatter(
        self,
        input1: Tensor,
        input2: Tensor,
        output: Output,
        tp2d_config: TP2DConfig,
        bias: Tensor | None = None,
    ) -> Output:
        op = "all_gather_matmul_reduce_scatter"
        _call(_tensor_parallel_rank(), op, input1, input2, bias, output, grid=tp2d_config)
        return output


coc_ops = CoCOperations()
