"""Makes this process's members of domains, and has them leave when the interpreter exits."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from typing import TYPE_CHECKING

from . import _environment, _native
from ._store import StoreRendezvous

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_DEFAULT_TIMEOUT = 600

_living: weakref.WeakSet[_native.Member] = weakref.WeakSet()


def options(
    group: ProcessGroup | None = None,
    device: object = None,
    reduction: str = "fast",
    timeout: float | None = None,
    threads: int | None = None,
    checked: bool = False,
    exit_on_lost_work: bool | None = None,
) -> _native.JoinOptions:
    """What is not given comes from the environment, and the timeout then from `group`."""
    if timeout is None:
        timeout = _environment.timeout() or _timeout_of(group) or _DEFAULT_TIMEOUT
    checked = _environment.flag("COC_CHECKED", False) or checked
    if exit_on_lost_work is None:
        exit_on_lost_work = _environment.flag("COC_EXIT_ON_LOST_WORK", True)
    device = None if device is None else str(device)
    return _native.JoinOptions(device, reduction, timeout, threads, checked, exit_on_lost_work)


def _timeout_of(group: ProcessGroup | None) -> float | None:
    if group is None:
        return None
    try:
        seconds: float = group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    except (AttributeError, IndexError, RuntimeError):
        # Not every backend shows its options.
        return None
    return min(seconds, _environment.LONGEST_TIMEOUT) if seconds > 0 else None


def until_exit(member: _native.Member) -> _native.Member:
    _living.add(member)
    return member


def checked_group(group: ProcessGroup | None) -> ProcessGroup:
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


def new_in_group(
    group: ProcessGroup, choices: _native.JoinOptions, purpose: str, position: str = ""
) -> _native.Member:
    import torch.distributed as dist

    if hasattr(group, "get_group_store"):
        store = group.get_group_store()
    else:
        store = dist.distributed_c10d._get_process_group_store(group)
    rendezvous = StoreRendezvous(store, dist.get_process_group_ranks(group), group.rank(), purpose, position)
    return until_exit(_native.Member.from_store(rendezvous, group.rank(), group.size(), choices))


def world_group() -> ProcessGroup | None:
    """torch.distributed's default group, if the program has made one."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


def world() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torch.distributed knows them."""
    group = world_group()
    return None if group is None else (group.rank(), group.size())


def job_id() -> str:
    """Where torch.distributed's ranks met, which no other job shares. It is empty if that is unknown."""
    if world_group() is None:
        return ""
    import torch.distributed as dist

    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        # Ranks may name the store's host differently, as 0.0.0.0 and localhost. Its port is the job's own.
        return str(store.port)
    return os.path.realpath(store.path) if isinstance(store, dist.FileStore) else ""


@atexit.register
def _leave_all() -> None:
    # Otherwise peers whose device work is still queued would take this rank's exit for its death. An
    # exception here would not change the exit status, so lost work is left for the library to report.
    for member in list(_living):
        member.leave()
    _native.flush_logs()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.note_fork)
