"""The domains of the calls that take no context: one for each process group, and one for each name."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _native, _ranks, _turns
from ._errors import Error

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# How many collectives torch.distributed has run on a group and on the world, where their backends tell.
_Counts = tuple["int | None", "int | None"]

_ANY_GROUP, _ANY_NAME = object(), object()
_REJOIN = ". The group's domain is joined again after a torch.distributed.barrier(group) on all its ranks"

_lock = threading.RLock()
_by_name: dict[tuple[str, int, int], _native.Rank] = {}
_by_group: weakref.WeakKeyDictionary[ProcessGroup, _native.Rank] = weakref.WeakKeyDictionary()
# The groups whose domain has failed, and the counts when a call last said so.
_failed: weakref.WeakKeyDictionary[ProcessGroup, tuple[_native.Rank, _Counts]] = weakref.WeakKeyDictionary()
# The op and the cause of failed calls that did not tell their domain, by the ranks or names in question.
_owed: dict[object, tuple[str, str]] = {}


def in_group(group: ProcessGroup | None, op: str) -> _native.Rank:
    """The rank on which to call `op` in `group`. It meets its peers at its first collective."""
    try:
        rank = _by_group[group]
    except (KeyError, TypeError):
        group = _ranks.checked_group(group)
        with _lock:
            rank = _by_group.get(group) or _renewed(group)
    if _owed:
        _take_owed_turns(rank, op, _ANY_GROUP)
    return rank


def _renewed(group: ProcessGroup) -> _native.Rank:
    position = "for the first time"
    if group in _failed:
        rank, before = _failed[group]
        # Ranks learn of a failure in different calls, and then retry or go on. Only a collective that all
        # have made since shows where they are in step again.
        moved = [it for it in zip(("group", "world"), _counts(group), before) if it[1] != it[2]]
        if not moved:
            return rank
        rank.close()
        position = f"after the {moved[0][0]}'s collective {moved[0][1]}"
    rank = _by_group[group] = _ranks.new_in_group(group, _ranks.options(group), "implicit", position)
    _failed.pop(group, None)
    return rank


def _counts(group: ProcessGroup) -> _Counts:
    def count(group: Any) -> int | None:
        try:
            return int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return None

    return count(group), count(_ranks.world_group())


def _note_error(group: ProcessGroup, rank: _native.Rank, error: BaseException) -> None:
    if not rank.has_failed:
        return
    counts = _counts(group)
    with _lock:
        _failed[group] = rank, counts
        _by_group.pop(group, None)
    if isinstance(error, Error) and counts[0] is not None:
        error.args = (f"{error}{_REJOIN}",)


def _group_ranks() -> list[tuple[ProcessGroup, _native.Rank]]:
    with _lock:
        return [*_by_group.items(), *((group, rank) for group, (rank, _) in _failed.items())]


def fail_in_group(find_group: Callable[[], ProcessGroup | None], op: str, error: BaseException) -> None:
    """Takes the turn of a call that raised `error`, unless it has had it."""
    try:
        group = _ranks.checked_group(find_group())
        known = dict(_group_ranks()).get(group) if _turns.took_turn(error) else None
        rank = known or in_group(group, op)
    except Exception:  # noqa: BLE001 (the call's own error says why)
        rank = None
    if rank is None:
        _owe([rank for _, rank in _group_ranks()], _ANY_GROUP, op, error)
        return
    try:
        _turns.refuse(rank, op, error)
    finally:
        _note_error(group, rank, error)


def named(name: str, rank: int, size: int, op: str) -> _native.Rank:
    """The same for the processes of this host that give `name`."""
    try:
        found = _by_name[name, rank, size]
    except (KeyError, TypeError):
        if not isinstance(name, str):
            raise TypeError(f"a domain's name must be a str, not {name!r}") from None
        options = _ranks.options(_ranks.world_group())
        made = _native.Rank.on_host(name, rank, size, _ranks.world(), _ranks.job_id(), options)
        found = _by_name.setdefault((name, rank, size), _ranks.until_exit(made))
    if _owed:
        _take_owed_turns(found, op, name, _ANY_NAME)
    return found


def fail_in_named(name: Any, rank: Any, size: Any, op: str, error: BaseException) -> None:
    """As `fail_in_group`. What the call did not give is None."""
    if _turns.took_turn(error):
        return
    try:
        found = named(name, rank, size, op)
    except Exception:  # noqa: BLE001 (the call's own error says why)
        found = None
    if found is None:
        ranks = [known for key, known in list(_by_name.items()) if name is None or key[0] == str(name)]
        _owe(ranks, _ANY_NAME if name is None else str(name), op, error)
    else:
        _turns.refuse(found, op, error)


def _owe(ranks: list[_native.Rank], unborn: object, op: str, error: BaseException) -> None:
    """The call was meant for one of `ranks`, or without any for the next domain that is `unborn`."""
    if op == "pure_matmul":
        return
    if len(ranks) == 1:
        _turns.refuse(ranks[0], op, error)
    else:
        # To wait for the peers of several domains now could deadlock.
        keys: list[object] = [*ranks] if ranks else [unborn]
        _owed.update(dict.fromkeys(keys, (op, str(error))))


def _take_owed_turns(rank: _native.Rank, next_op: str, *keys: object) -> None:
    for key in () if next_op == "pure_matmul" else (rank, *keys):
        if owed := _owed.pop(key, None):
            # The program has had this error. If it closes the domain, the next call says so.
            with contextlib.suppress(ValueError):
                _native.refuse(rank, owed[0], ValueError(owed[1]))


def synchronize() -> None:
    """Waits for the work of the calls that take no context, and raises if any of it failed.

    On a device, their outputs count once this has passed.
    """
    errors = []
    for group, rank in [*_group_ranks(), *((None, rank) for rank in list(_by_name.values()))]:
        try:
            if group is not None and rank.has_failed:
                with _lock:
                    rank = _by_group.get(group) or _renewed(group)
            rank.synchronize()
        except Error as error:
            errors.append(error)
            if group is not None:
                _note_error(group, rank, error)
    if errors:
        raise errors[0]


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    for known in (_by_name, _by_group, _failed, _owed):
        known.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
