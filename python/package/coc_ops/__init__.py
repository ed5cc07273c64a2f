"""Tensor-parallel linear layers as one call: a matmul fused with its collective.

Tensors are PyTorch's, or any other DLPack producer's. Importing this package does not import PyTorch.
"""

from . import _native, lcal, mindspeed, mock
from ._answers import DeviceMemory, Explanation
from ._context import Context, TP2DConfig, row_block
from ._errors import Error, MismatchError
from ._implicit import synchronize
from ._native import PreparedWeight
from ._sequence import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

__version__: str = _native.VERSION

__all__ = [
    "Context",
    "DeviceMemory",
    "Error",
    "Explanation",
    "MismatchError",
    "PreparedWeight",
    "TP2DConfig",
    "lcal",
    "mindspeed",
    "mock",
    "row_block",
    "sequence_parallel_leading_matmul",
    "sequence_parallel_trailing_matmul",
    "synchronize",
]
