"""Small exchanges between the ranks. They go by the host, so a model can still move to a device afterwards."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from ..._errors import Error, exception
from .._groups import context


def exchange(own: Any, group: str) -> list[Any]:
    """Collective: every rank's value, which JSON must be able to hold."""
    return [json.loads(text) for text in context(group)._member.all_gather_bytes(json.dumps(own).encode())]


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())


def from_first_rank(tensor: torch.Tensor, group: str) -> torch.Tensor:
    """Collective: rank 0's values of `tensor`, on the host."""
    member = context(group)._member
    first = member.all_gather_bytes(_bytes_of(tensor) if member.rank == 0 else b"")[0]
    return torch.frombuffer(bytearray(first), dtype=tensor.dtype).view(tensor.shape)


def digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(_bytes_of(tensor)).hexdigest()[:16]


def check_same(own: dict[str, Any], group: str, call: str) -> None:
    """Collective: raises on all ranks unless each has the same things."""
    first, *others = exchange(own, group)
    for rank, other in enumerate(others, 1):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                found = f"{name} is {first.get(name)} on rank 0, but {other.get(name)} on rank {rank}"
                raise exception(f"{call} must be the same on all ranks: {found}", "mismatch", None)


@contextlib.contextmanager
def together(group: str, call: str) -> Iterator[None]:
    """Collective: if its body, which is local, raises on one rank, it raises on all."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Error):
            exchange(f"{type(error).__name__}: {error}", group)
        raise
    for rank, cause in enumerate(exchange(None, group)):
        if cause is not None:
            raise exception(f"{call} failed on rank {rank}: {cause}", "peer_failed", rank)
