"""Tells the peers of a call that raised before it reached the library.

The call must still count. Otherwise this rank's next call would pair with its peers' present one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import _native

_Function = TypeVar("_Function", bound=Callable[..., object])
Arguments = dict[str, Any]
_OnError = Callable[[str, Arguments, BaseException], None]


def refuses_on_error(on_error: _OnError) -> Callable[[_Function], _Function]:
    """If the function raises, even over its signature, `on_error` gets its name, arguments and exception."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def guarded(*args: object, **kwargs: object) -> object:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                arguments = {**kwargs, **dict(zip(inspect.signature(function).parameters, args))}
                on_error(function.__name__, arguments, error)
                raise

        return cast("_Function", guarded)

    return decorate


def was_counted(error: BaseException) -> bool:
    return hasattr(error, _native.COUNTED)


def refuse(member: _native.Member, op: object, error: BaseException) -> None:
    """Counts the call as refused and raises, unless the library has counted it already."""
    if not was_counted(error):
        _native.refuse(member, op, error)
