"""The two linears that enclose a tensor-parallel block whose ranks each hold a part of the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _ranks

if TYPE_CHECKING:
    import torch


def sequence_parallel_leading_matmul(
    x: torch.Tensor, ws: Sequence[torch.Tensor], *, fuse: bool, process_group: torch.distributed.ProcessGroup
) -> list[torch.Tensor]:
    """Gathers `x [s, ..., k]` along its first dimension, once, and multiplies it by each `w [k, n]`.

    Returns a tensor `[s * ranks, ..., n]` for each weight. It is differentiable, and needs no set-up.
    """
    from ._autograd import apply

    return list(apply(_ranks.in_group(process_group), True, fuse, x, ws))


def sequence_parallel_trailing_matmul(
    x: torch.Tensor, w: torch.Tensor, *, fuse: bool, process_group: torch.distributed.ProcessGroup
) -> torch.Tensor:
    """Sums the ranks' `x [s, ..., k] @ w [k, n]`, and returns this rank's part, `[s / ranks, ..., n]`.

    It is differentiable, and needs no set-up.
    """
    from ._autograd import apply

    return apply(_ranks.in_group(process_group), False, fuse, x, [w])[0]
