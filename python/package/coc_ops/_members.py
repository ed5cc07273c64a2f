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
    from torch.distributed import ProcessGroup, Store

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
    unfused: bool | None = None,
    reserve_on_first_use: bool = False,
) -> _native.JoinOptions:
    """What is not given comes from the environment, and the timeout then from `group`."""
    if timeout is None:
        timeout = _environment.timeout() or _timeout_of(group) or _DEFAULT_TIMEOUT
    checked = _environment.flag("COC_CHECKED", False) or checked
    if exit_on_lost_work is None:
        exit_on_lost_work = _environment.flag("COC_EXIT_ON_LOST_WORK", True)
    if unfused is None:
        unfused = _environment.flag("COC_UNFUSED", False)
    device = None if device is None else str(device)
    return _native.JoinOptions(
        device, reduction, timeout, threads, checked, exit_on_lost_work, unfused, reserve_on_first_use
    )


def _timeout_of(group: ProcessGroup | None) -> float | None:
    if group is None:
        return None
    try:
        backend = group._get_backend(group._device_types[0]) if hasattr(group, "_device_types") else group
        seconds: float = backend.options._timeout.total_seconds()
    except (AttributeError, IndexError, RuntimeError):
        # Not every backend shows its options.
        return None
    return min(seconds, _environment.LONGEST_TIMEOUT) if seconds > 0 else None


def until_exit(member: _native.Member) -> _native.Member:
    _living.add(member)
    return member


def checked_group(group: ProcessGroup | None) -> ProcessGroup:
    import torch
    import torch.distributed as dist

    if group is None:
        if not dist.is_initialized():
            raise ValueError("torch.distributed has no default process group: call init_process_group first")
        return dist.group.WORLD
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of the process group")
    # A group that was built directly may be a bare backend, such as a ProcessGroupGloo.
    if not isinstance(group, (dist.ProcessGroup, torch._C._distributed_c10d.Backend)):
        raise TypeError(f"expected a torch.distributed.ProcessGroup, not {type(group).__name__}")
    return group


def new_in_group(
    group: ProcessGroup, choices: _native.JoinOptions, purpose: str, position: str = ""
) -> _native.Member:
    from torch.distributed.distributed_c10d import _world

    if _is_fake(group):
        raise ValueError(
            "the process group is a fake one, so its other ranks do not exist and cannot be joined"
        )
    rank, size, store = group.rank(), group.size(), _store_of(group)
    if store is None:
        from ._collective_rendezvous import CollectiveRendezvous

        rendezvous: object = CollectiveRendezvous(group)
    else:
        ranks = list(_world.pg_group_ranks.get(group, range(size)))
        rendezvous = StoreRendezvous(store, ranks, rank, purpose, position)
    return until_exit(_native.Member.from_store(rendezvous, rank, size, choices))


def _is_fake(group: ProcessGroup) -> bool:
    from torch._C._distributed_c10d import FakeProcessGroup

    backends = [group._get_backend(device) for device in getattr(group, "_device_types", ())]
    return any(isinstance(it, FakeProcessGroup) for it in (group, *backends))


def _store_of(group: ProcessGroup) -> Store | None:
    import torch.distributed as dist

    # A subclass written in Python may not know its store, and one that was built directly is not registered.
    own = group.get_group_store() if hasattr(group, "get_group_store") else None
    store = own or dist.distributed_c10d._world.pg_map.get(group, (None, None))[1]
    # The MPI backend's is of the abstract class, and holds nothing.
    return None if type(_innermost(store)) is dist.Store else store


def _innermost(store: Store) -> Store:
    import torch.distributed as dist

    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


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

    store = _innermost(dist.distributed_c10d._get_default_store())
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
