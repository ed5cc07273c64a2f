"""The domains of the calls that take no context: one for each process group, and one for each name."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _members, _native, _refusals
from ._errors import Error

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# How many collectives torch.distributed has run on a group and on the world, where their backends tell.
_Counts = tuple["int | None", "int | None"]

_ANY_GROUP, _ANY_NAME = object(), object()
# No named domain has a size of 0.
_LAUNCHED = ("", 0, 0)
_REJOIN = ". The group's domain is joined again after a torch.distributed.barrier(group) on all its ranks"

_lock = threading.RLock()
_by_name: dict[tuple[str, int, int], _native.Member] = {}
_by_group: weakref.WeakKeyDictionary[ProcessGroup, _native.Member] = weakref.WeakKeyDictionary()
# The groups whose domain has failed, with their counts at the last call that reported the failure.
_failed: weakref.WeakKeyDictionary[ProcessGroup, tuple[_native.Member, _Counts]] = weakref.WeakKeyDictionary()
# Refusals that are yet to be sent, as (op, cause), because the failed call did not tell its domain. The
# key is a member that it may have been meant for, or else the name or kind of the next domain that is made.
_owed: dict[object, tuple[str, str]] = {}


def _options(group: ProcessGroup | None = None) -> _native.JoinOptions:
    """These calls have no set-up, so on a device they reserve by themselves."""
    return _members.options(group, reserve_on_first_use=True)


def in_group(group: ProcessGroup | None, op: str) -> _native.Member:
    """This rank's member of the domain of `group`, for a call of `op`. It joins at its first collective."""
    try:
        member = _by_group[group]
    except (KeyError, TypeError):
        group = _members.checked_group(group)
        with _lock:
            member = _by_group.get(group) or _renewed(group)
    if _owed:
        _refuse_owed(member, op, _ANY_GROUP)
    return member


def _renewed(group: ProcessGroup) -> _native.Member:
    """A new member for `group`, or the failed one while the ranks are not known to be in step."""
    position = "for the first time"
    if group in _failed:
        member, before = _failed[group]
        # Ranks learn of a failure in different calls, and then retry or go on. Only a collective that all
        # have made since shows where they are in step again.
        moved = [it for it in zip(("group", "world"), _counts(group), before) if it[1] != it[2]]
        if not moved:
            return member
        member.close()
        position = f"after the {moved[0][0]}'s collective {moved[0][1]}"
    member = _by_group[group] = _members.new_in_group(group, _options(group), "implicit", position)
    _failed.pop(group, None)
    return member


def _counts(group: ProcessGroup) -> _Counts:
    def count(group: Any) -> int | None:
        try:
            return int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return None

    return count(group), count(_members.world_group())


def _note_error(group: ProcessGroup, member: _native.Member, error: BaseException) -> None:
    if not member.has_failed:
        return
    counts = _counts(group)
    with _lock:
        _failed[group] = member, counts
        _by_group.pop(group, None)
    if isinstance(error, Error) and counts[0] is not None:
        error.args = (f"{error}{_REJOIN}",)


def _group_members() -> list[tuple[ProcessGroup, _native.Member]]:
    with _lock:
        return [*_by_group.items(), *((group, member) for group, (member, _) in _failed.items())]


def fail_in_group(find_group: Callable[[], ProcessGroup | None], op: str, error: BaseException) -> None:
    """Refuses a call that raised `error`, unless the library has counted it already."""
    try:
        group = _members.checked_group(find_group())
        known = dict(_group_members()).get(group) if _refusals.was_counted(error) else None
        member = known or in_group(group, op)
    except Exception:  # noqa: BLE001 (the call's own error says why)
        member = None
    if member is None:
        _owe([member for _, member in _group_members()], _ANY_GROUP, op, error)
        return
    try:
        _refusals.refuse(member, op, error)
    finally:
        _note_error(group, member, error)


def named(name: str, rank: int, size: int, op: str) -> _native.Member:
    """As `in_group`, for the processes of this host that give `name`."""
    try:
        found = _by_name[name, rank, size]
    except (KeyError, TypeError):
        if not isinstance(name, str):
            raise TypeError(f"a domain's name must be a str, not {name!r}") from None
        options = _options(_members.world_group())
        made = _native.Member.on_host(name, rank, size, _members.world(), _members.job_id(), options)
        found = _by_name.setdefault((name, rank, size), _members.until_exit(made))
    if _owed:
        _refuse_owed(found, op, name, _ANY_NAME)
    return found


class NoLauncher(ValueError):
    """Nothing tells this process who its peers are."""


def launched() -> _native.Member:
    """As `in_group`, for the ranks that a launcher started. Without a launcher, this process is alone."""
    found = _by_name.get(_LAUNCHED)
    if found is None:
        made = _native.Member.from_env("coc_ops.torch", _options())
        if made.size == 1 and multiprocessing.parent_process() is not None:
            # It may be one rank of `torch.multiprocessing.spawn`, and would return its partial as the sum.
            raise NoLauncher("torch.distributed has no default process group: call init_process_group first")
        found = _by_name.setdefault(_LAUNCHED, _members.until_exit(made))
    return found


def fail_in_named(name: Any, rank: Any, size: Any, op: str, error: BaseException) -> None:
    """As `fail_in_group`. What the call did not give is None."""
    if _refusals.was_counted(error):
        return
    try:
        found = named(name, rank, size, op)
    except Exception:  # noqa: BLE001 (the call's own error says why)
        found = None
    if found is None:
        members = [known for key, known in list(_by_name.items()) if name is None or key[0] == str(name)]
        _owe(members, _ANY_NAME if name is None else str(name), op, error)
    else:
        _refusals.refuse(found, op, error)


def _owe(members: list[_native.Member], next_domain: object, op: str, error: BaseException) -> None:
    """Refuses a call that was meant for one of `members`, or, if there are none, for `next_domain`."""
    if op == "pure_matmul":
        return
    if len(members) == 1:
        _refusals.refuse(members[0], op, error)
    else:
        # Waiting for the peers of several domains could deadlock, so each is told at its next call.
        keys: list[object] = [*members] if members else [next_domain]
        _owed.update(dict.fromkeys(keys, (op, str(error))))


def _refuse_owed(member: _native.Member, next_op: str, *keys: object) -> None:
    for key in () if next_op == "pure_matmul" else (member, *keys):
        if owed := _owed.pop(key, None):
            # The program has had this error. If it closes the domain, the next call says so.
            with contextlib.suppress(ValueError):
                _native.refuse(member, owed[0], ValueError(owed[1]))


def synchronize() -> None:
    """Waits for the work of the calls that take no context, and raises if any of it failed.

    On a device, their outputs count once this has passed.
    """
    errors = []
    for group, member in [*_group_members(), *((None, member) for member in list(_by_name.values()))]:
        try:
            if group is not None and member.has_failed:
                with _lock:
                    member = _by_group.get(group) or _renewed(group)
            member.synchronize()
        except Error as error:
            errors.append(error)
            if group is not None:
                _note_error(group, member, error)
    if errors:
        raise errors[0]


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    for known in (_by_name, _by_group, _failed, _owed):
        known.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
