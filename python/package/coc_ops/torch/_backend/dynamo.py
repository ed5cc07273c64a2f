"""Has Dynamo treat a process group that is written in Python as it does PyTorch's own."""

from __future__ import annotations

import inspect
from typing import TypeVar

import torch
import torch.distributed as dist

_Class = TypeVar("_Class", bound=type)
_frames = torch._C._dynamo.eval_frame


class ProcessGroupType(type(dist.ProcessGroup)):  # type: ignore[misc]
    """Dynamo in PyTorch 2.11 knows a group by `type(group) in (ProcessGroup, ...)`, which a subclass fails."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dist.ProcessGroup

    __hash__ = type.__hash__


def never_compiled(cls: _Class) -> _Class:
    """Keeps Dynamo out of the methods, and of all that they call, when a compiled function calls them.

    `torch.compiler.disable` would add microseconds to each call.
    """
    skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(cls).values()):
        _frames.set_code_exec_strategy(method.__code__, skip)
    return cls
