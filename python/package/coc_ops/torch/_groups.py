"""Process groups by name, since only a name can be an argument of an operator. The world's is empty."""

from __future__ import annotations

import contextlib
from typing import Union

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.device_mesh import DeviceMesh

from .. import _implicit, _members, _native, _refusals
from .._context import Context

Group = Union[dist.ProcessGroup, DeviceMesh, str, None]  # noqa: UP007 (it is evaluated, and `|` needs Python 3.10)

_world = dist.distributed_c10d._world


def name_of(group: Group) -> str:
    if group is None:
        return ""
    if isinstance(group, str):
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"a mesh of {group.ndim} axes is not a group: pass one axis, such as mesh['tp']")
        group = group.get_group()
    name: str = (group if isinstance(group, dist.ProcessGroup) else _members.checked_group(group)).group_name
    if not name:
        raise ValueError("the process group has no name: make it with torch.distributed.new_group")
    return name


def _resolve(name: str) -> dist.ProcessGroup | None:
    """None stands for the launcher's ranks, in a program that does not use torch.distributed."""
    return _resolve_process_group(name) if name else _world.default_pg


def member(name: str, op: str) -> _native.Member:
    group = _resolve(name)
    return _implicit.launched() if group is None else _implicit.in_group(group, op)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def place(name: str) -> tuple[int, int]:
    """This rank and the group's size. It contacts nobody."""
    group = _resolve(name)
    if group is None:
        launched = _implicit.launched()
        return launched.rank, launched.size
    return group.rank(), group.size()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def have_same_ranks(name: str, other: str) -> bool:
    return bool(dist.get_process_group_ranks(_resolve(name)) == dist.get_process_group_ranks(_resolve(other)))


def shared_ranks(name: str, other: dist.ProcessGroup) -> set[int]:
    return {*dist.get_process_group_ranks(_resolve(name))} & {*dist.get_process_group_ranks(other)}


def fail(group: object, op: str, error: BaseException) -> None:
    """Tells the peers that a call raised `error`, unless the library has."""
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        group = group.get_group()
    if not group and _world.default_pg is None:
        with contextlib.suppress(_implicit.NoLauncher):
            _refusals.refuse(_implicit.launched(), op, error)
    # A process outside the group has no peers to tell.
    elif group is not dist.GroupMember.NON_GROUP_MEMBER:
        _implicit.fail_in_group(lambda: _resolve(group) if isinstance(group, str) else group, op, error)


def context(group: Group = None) -> Context:
    """The context on which the ops of `group` run, for its `flops`, `reserve`, `synchronize` and so on."""
    found = Context.__new__(Context)
    found._member = member(name_of(group), "pure_matmul")
    return found
