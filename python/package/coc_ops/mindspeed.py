"""What `mindspeed.ops.lcal_functional` exports, and `install`, which puts this module in its place."""

from __future__ import annotations

import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any

from . import _implicit, lcal
from ._context import Gathered, Output, Tensor, TP2DConfig, Weight
from ._refusals import Arguments, refuses_on_error

__all__ = ["CoCConfig", "TP2DConfig", "coc_ops", "install"]

_REPLACED = "mindspeed.ops.lcal_functional"

# MindSpeed's modules that call these ops. All pass a weight as `torch.nn.Linear` holds it, in both directions.
_LAYERS = (
    "coc_parallel_linears_all_reduce_fused",
    "coc_parallel_linears_sequence_parallel_fused",
    "linear_2d_split_along_first_dim",
)
_LAYOUTS = {"forward": "nk", "backward": "kn"}


def install() -> None:
    """Makes `mindspeed.ops.lcal_functional` this module, so that MindSpeed's own layers run on these ops.

    Call it on every rank before anything imports that module, which MindSpeed does in a layer's first call.
    """
    own = sys.modules[__name__]
    if sys.modules.get(_REPLACED, own) is not own:
        raise RuntimeError(
            f"{_REPLACED} has been imported already, and whatever imported it would keep MindSpeed's own ops: "
            "call coc_ops.mindspeed.install() at the top of the program"
        )
    package, _, name = _REPLACED.rpartition(".")
    sys.modules[_REPLACED] = own
    try:
        # `from ... import` needs only the entry above, and `import a.b.c` this attribute too.
        setattr(importlib.import_module(package), name, own)
    except BaseException as error:
        # The program may yet add MindSpeed to its path.
        if not (isinstance(error, ModuleNotFoundError) and error.name == "mindspeed"):
            del sys.modules[_REPLACED]
            raise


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


def _layout_of_caller() -> str | None:
    """The weight's layout if one of MindSpeed's layers makes the call. A square weight could not tell it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    is_layer = module.startswith("mindspeed.") and module.endswith(_LAYERS)
    return _LAYOUTS.get(frame.f_code.co_name) if is_layer else None


def _call(*arguments: Any, **keywords: Any) -> None:
    lcal._call(*arguments, **keywords, layout=_layout_of_caller())


class CoCOperations:
    """The six ops of `coc_ops.Context`, on Megatron's tensor-parallel group, which it joins on first use.

    Outside MindSpeed's own layers, a square weight needs its layout stated, by `COC_SQUARE_WEIGHTS` or as a
    transposed view.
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
