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
    from .torch._front import fail

    op = "all_gather_matmul" if "leading" in name else "matmul_reduce_scatter"
    if "process_group" in arguments:
        fail(arguments["process_group"], op, error)
    else:
        _implicit.fail_in_group(lambda: arguments["process_group"], op, error)


@refuses_on_error(_on_error)
def sequence_parallel_leading_matmul(
    x: torch.Tensor,
    ws: Sequence[torch.Tensor | PreparedWeight],
    *,
    fuse: bool,
    process_group: torch.distributed.ProcessGroup,
    uneven: bool | None = None,
) -> list[torch.Tensor]:
    """Gathers `x [s, ..., k]` along its first dimension, once, and multiplies it by each `w [k, n]`.

    Returns a tensor `[s * ranks, ..., n]` for each weight. It is differentiable, and needs no set-up.
    `uneven` states whether the ranks' shards differ in size. Without it, ranks on NPUs compare them in each call.
    """
    from .torch._sequence import leading

    return leading(x, ws, process_group, fuse, uneven)


@refuses_on_error(_on_error)
def sequence_parallel_trailing_matmul(
    x: torch.Tensor,
    w: torch.Tensor | PreparedWeight,
    *,
    fuse: bool,
    process_group: torch.distributed.ProcessGroup,
    uneven: bool | None = None,
) -> torch.Tensor:
    """Sums the ranks' `x [s, ..., k] @ w [k, n]`, and returns this rank's part, `[s / ranks, ..., n]`.

    It is differentiable, and needs no set-up. `uneven` is as for the leading linear.
    """
    from .torch._sequence import trailing

    return trailing(x, w, process_group, fuse, uneven)
