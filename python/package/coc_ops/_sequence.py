"""The two linears that enclose a tensor-parallel block whose ranks each hold a part of the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _implicit
from ._native import PreparedWeight
from ._refusals import Arguments, refuses_on_error

if TYPE_CHECKING:
    import torch


def _on_error(name: str, arguments: Arguments, error: BaseException) -> None:
    import torch.distributed as dist

    # A process outside the group has no peers to tell.
    if arguments.get("process_group") is not dist.GroupMember.NON_GROUP_MEMBER:
        op = "all_gather_matmul" if "leading" in name else "matmul_reduce_scatter"
        _implicit.fail_in_group(lambda: arguments["process_group"], op, error)


@refuses_on_error(_on_error)
def sequence_parallel_leading_matmul(
    x: torch.Tensor,
    ws: Sequence[torch.Tensor | PreparedWeight],
    *,
    fuse: bool,
    process_group: torch.distributed.ProcessGroup,
    uneven: bool = True,
) -> list[torch.Tensor]:
    """Gathers `x [s, ..., k]` along its first dimension, once, and multiplies it by each `w [k, n]`.

    Returns a tensor `[s * ranks, ..., n]` for each weight. It is differentiable, and needs no set-up.
    `uneven=False` states that all ranks' shards have one size, which Ascend's fused kernels need.
    With a prepared weight there is no gradient, and a backward pass raises.
    """
    from ._autograd import Layer, apply

    return list(apply(Layer(process_group, True, bool(fuse), bool(uneven)), x, ws))


@refuses_on_error(_on_error)
def sequence_parallel_trailing_matmul(
    x: torch.Tensor,
    w: torch.Tensor | PreparedWeight,
    *,
    fuse: bool,
    process_group: torch.distributed.ProcessGroup,
    uneven: bool = True,
) -> torch.Tensor:
    """Sums the ranks' `x [s, ..., k] @ w [k, n]`, and returns this rank's part, `[s / ranks, ..., n]`.

    It is differentiable, and needs no set-up. `uneven` and a prepared weight are as for the leading linear.
    """
    from ._autograd import Layer, apply

    return apply(Layer(process_group, False, bool(fuse), bool(uneven)), x, [w])[0]
