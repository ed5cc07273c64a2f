"""The ops as PyTorch operators, which compile, export, follow autocast and have gradients."""

from . import _backend
from ._functions import (
    all_gather,
    all_gather_columns,
    all_gather_matmul,
    all_gather_matmul_reduce_scatter,
    all_gather_matmul_v2,
    all_reduce,
    matmul_all_reduce,
    matmul_reduce_scatter,
    prepare,
    pure_matmul,
    reduce_scatter,
    replicated,
)
from ._groups import context
from ._linear import ColumnParallelLinear, RowParallelLinear
from ._models.load import load
from ._models.parallelize import parallelize

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "all_gather",
    "all_gather_columns",
    "all_gather_matmul",
    "all_gather_matmul_reduce_scatter",
    "all_gather_matmul_v2",
    "all_reduce",
    "context",
    "load",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "parallelize",
    "prepare",
    "pure_matmul",
    "reduce_scatter",
    "replicated",
]

_backend.register()
