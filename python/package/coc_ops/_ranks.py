"""This process's ranks: how each meets its peers, and their end when the interpreter's comes."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

_lock = threading.Lock()
_living: weakref.WeakSet[_native.Rank] = weakref.WeakSet()
_by_group: weakref.WeakKeyDictionary[ProcessGroup, _native.Rank] = weakref.WeakKeyDictionary()
_by_name: dict[tuple[str, int, int], _native.Rank] = {}


def options(
    device: object = None,
    reduction: str = "fast",
    timeout: float | None = None,
    threads: int | None = None,
    checked: bool = False,
) -> _native.Options:
    if timeout is None:
        seconds = os.environ.get("COC_TIMEOUT") or "60"
        try:
            timeout = float(seconds)
        except ValueError:
            raise ValueError(f"COC_TIMEOUT must be a number of seconds, not {seconds!r}") from None
    checked = checked or os.environ.get("COC_CHECKED", "0") not in ("", "0")
    return _native.Options(None if device is None else str(device), reduction, timeout, threads, checked)


def until_exit(rank: _native.Rank) -> _native.Rank:
    _living.add(rank)
    return rank


class _Board:
    """An all-gather through a group's store.

    Unlike the group's collectives it needs no device, never blocks, and cannot pair with one of the
    program's own.
    """

    def __init__(self, store: Store, members: list[int], rank: int) -> None:
        self._store, self._rank, self._size = store, rank, len(members)
        self._prefix = f"coc-ops/{members[0]}-{members[-1]}"
        self._round = 0

    def _key(self, round_: int, rank: int) -> str:
        return f"{self._prefix}/{round_}/{rank}"

    def post(self, own: bytes) -> None:
        """Starts a round."""
        if self._round == 0:
            # Joins pair up by number. A rank that only ever multiplies alone must not use one up.
            self._prefix += f"/{self._store.add(f'{self._prefix}/joins/{self._rank}', 1)}"
        self._round += 1
        self._store.set(self._key(self._round, self._rank), own)
        if self._round > 2:
            # All have posted since that round, so all have read it. Not every store can delete.
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(self._key(self._round - 2, self._rank))

    def collect(self) -> list[bytes] | None:
        """The round's posts, once all are there."""
        keys = [self._key(self._round, rank) for rank in range(self._size)]
        return [self._store.get(key) for key in keys] if self._store.check(keys) else None

    def missing(self) -> str:
        ranks = (rank for rank in range(self._size) if not self._store.check([self._key(self._round, rank)]))
        return ", ".join(f"rank {rank}" for rank in ranks) or "a rank"


def _checked_group(group: ProcessGroup | None) -> ProcessGroup:
    import torch.distributed as dist

    if group is None:
        if not dist.is_initialized():
            raise ValueError("torch.distributed has no default process group: call init_process_group first")
        return dist.group.WORLD
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of the process group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a torch.distributed.ProcessGroup, not {type(group).__name__}")
    return group


def new_in_group(group: ProcessGroup | None, choices: _native.Options) -> _native.Rank:
    import torch.distributed as dist

    group = _checked_group(group)
    if hasattr(group, "get_group_store"):
        store = group.get_group_store()
    else:
        store = dist.distributed_c10d._get_process_group_store(group)
    board = _Board(store, dist.get_process_group_ranks(group), group.rank())
    return until_exit(_native.Rank.on_board(board, group.rank(), group.size(), choices))


def in_group(group: ProcessGroup | None) -> _native.Rank:
    """The rank that calls with no set-up share on `group`. It meets its peers at its first collective."""
    try:
        return _by_group[group]
    except (KeyError, TypeError):
        group = _checked_group(group)
    with _lock:
        if group not in _by_group:
            _by_group[group] = new_in_group(group, options())
        return _by_group[group]


def world() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torch.distributed knows them."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def synchronize() -> None:
    """Waits for the work of the calls that take no context, and raises if any of it failed.

    On a device, their outputs count once this has passed.
    """
    for rank in [*_by_group.values(), *_by_name.values()]:
        rank.synchronize()


def named(name: str, rank: int, size: int) -> _native.Rank:
    """The same for the processes of this host that give `name`."""
    try:
        return _by_name[name, rank, size]
    except KeyError:
        if not isinstance(name, str):
            raise TypeError(f"a domain's name must be a str, not {name!r}") from None
    made = until_exit(_native.Rank.on_host(name, rank, size, world(), options()))
    return _by_name.setdefault((name, rank, size), made)


@atexit.register
def _leave_all() -> None:
    # Otherwise peers whose device work is still queued would take this rank's exit for its death.
    for rank in list(_living):
        rank.close()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _native.note_fork()
    _by_group.clear()
    _by_name.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
