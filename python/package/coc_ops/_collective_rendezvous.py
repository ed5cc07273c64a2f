"""An all-gather of bytes through a process group's own all-gather, for a group that has no store."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import torch
import torch.distributed as dist


class CollectiveRendezvous:
    """Takes a `StoreRendezvous`'s place.

    The library's thread drives it only while the program waits in a collective call, so all ranks use the
    group at the same point among the program's own collectives.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        # The library's thread has no current device.
        self._group, self._device = group, _device_of(group)
        self._round: Iterator[list[bytes] | None] = iter(())

    def post(self, own: bytes) -> None:
        """Starts a round."""
        self._round = self._exchange(own)

    def collect(self) -> list[bytes] | None:
        """The round's posts, once all are there."""
        return next(self._round)

    def missing(self) -> str:
        return "a rank"

    def withdraw(self) -> None:
        """A collective cannot be taken back."""

    def _exchange(self, own: bytes) -> Iterator[list[bytes] | None]:
        lengths = [length for (length,) in (yield from self._all_gather([len(own)], torch.int64))]
        posts = yield from self._all_gather(list(own.ljust(max(1, *lengths))), torch.uint8)
        yield [bytes(post[:length]) for post, length in zip(posts, lengths)]

    def _all_gather(self, values: list[int], dtype: torch.dtype) -> Generator[None, None, list[list[int]]]:
        own = torch.tensor(values, dtype=dtype, device=self._device)
        parts = [torch.empty_like(own) for _ in range(self._group.size())]
        work = self._group.allgather([parts], [own], dist.distributed_c10d.AllgatherOptions())
        # A thread that is left inside `wait` can abort the exit. But a subclass's work need not tell its end.
        is_subclass = (
            isinstance(self._group, dist.ProcessGroup) and type(self._group) is not dist.ProcessGroup
        )
        while not (is_subclass or work.is_completed()):
            yield
        work.wait()
        return [part.tolist() for part in parts]


def _device_of(group: dist.ProcessGroup) -> torch.device:
    if isinstance(group, dist.ProcessGroup):
        kinds = [device.type for device in group._device_types]
    else:
        kinds = dist.Backend.backend_capability.get(group.name(), [])
    if not kinds or "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())
