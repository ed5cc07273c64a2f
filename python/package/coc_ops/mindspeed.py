"""What `mindspeed.ops.lcal_functional` exports: `from coc_ops.mindspeed import coc_ops`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from . import _implicit
from ._context import Gathered, Output, Tensor, TP2DConfig, Weight
from ._refusals import Arguments, refuses_on_error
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


def _tensor_parallel_group() -> Any:
    group = _parallel_state().get_tensor_model_parallel_group()
    if group is None:
        raise ValueError("Megatron has no tensor-parallel group yet: call initialize_model_parallel first")
    return group


def _on_error(op: str, arguments: Arguments, error: BaseException) -> None:
    config = getattr(arguments.get("self"), "comm_config", None) if op == "all_gather_matmul_v2" else None
    if config is None:
        _implicit.fail_in_group(_tensor_parallel_group, op, error)
    else:
        name, rank, size = (getattr(config, field, None) for field in ("comm_domain", "rank_id", "rank_size"))
        _implicit.fail_in_named(name, rank, size, op, error)


class CoCOperations:
    """The six ops of `coc_ops.Context`, on Megatron's tensor-parallel group, which it joins on first use.

    A square weight needs its layout stated, by `COC_SQUARE_WEIGHTS` or as a transposed view.
    """

    def __init__(self) -> None:
        self.comm_config: CoCConfig | None = None

    def set_comm_config(self, config: CoCConfig | None) -> None:
        """Moves `all_gather_matmul_v2`, and no other op, to this domain until it is set again."""
        self.comm_config = config

    @refuses_on_error(_on_error)
    def pure_matmul(
        self, input1: Tensor, input2: Weight, output: Output, bias: Tensor | None = None
    ) -> Output:
        op = "pure_matmul"
        _call(_implicit.in_group(_tensor_parallel_group(), op), op, input1, input2, bias, output)
        return output

    @refuses_on_error(_on_error)
    def matmul_all_reduce(
        self, input1: Tensor, input2: Weight, output: Output, bias: Tensor | None = None
    ) -> Output:
        op = "matmul_all_reduce"
        _call(_implicit.in_group(_tensor_parallel_group(), op), op, input1, input2, bias, output)
        return output

    @refuses_on_error(_on_error)
    def matmul_reduce_scatter(
        self, input1: Tensor, input2: Weight, output: Output, bias: Tensor | None = None
    ) -> Output:
        op = "matmul_reduce_scatter"
        _call(_implicit.in_group(_tensor_parallel_group(), op), op, input1, input2, bias, output)
        return output

    @refuses_on_error(_on_error)
    def all_gather_matmul(
        self, input1: Tensor, input2: Weight, output: Output, bias: Tensor | None = None
    ) -> Output:
        op = "all_gather_matmul"
        _call(_implicit.in_group(_tensor_parallel_group(), op), op, input1, input2, bias, output)
        return output

    @refuses_on_error(_on_error)
    def all_gather_matmul_v2(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        comm_output: Gathered,
        bias: Tensor | None = None,
    ) -> tuple[Output, Gathered]:
        op, config = "all_gather_matmul_v2", self.comm_config
        if config is None:
            member = _implicit.in_group(_tensor_parallel_group(), op)
        else:
            member = _implicit.named(config.comm_domain, config.rank_id, config.rank_size, op)
        _call(member, op, input1, input2, bias, output, comm_output)
        return output, comm_output

    @refuses_on_error(_on_error)
    def all_gather_matmul_reduce_scatter(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        tp2d_config: TP2DConfig,
        bias: Tensor | None = None,
    ) -> Output:
        op = "all_gather_matmul_reduce_scatter"
        member = _implicit.in_group(_tensor_parallel_group(), op)
        _call(member, op, input1, input2, bias, output, grid=tp2d_config)
        return output


coc_ops = CoCOperations()
