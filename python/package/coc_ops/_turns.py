"""A call that fails before it reaches the library still takes its turn.

Otherwise this rank's next call would pair with its peers' present one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import _native

_Function = TypeVar("_Function", bound=Callable[..., object])
Arguments = dict[str, Any]


def takes_turn(on_error: Callable[[str, Arguments, BaseException], None]) -> Callable[[_Function], _Function]:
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


def took_turn(error: BaseException) -> bool:
    return hasattr(error, _native.TOOK_TURN)


def refuse(rank: _native.Rank, op: object, error: BaseException) -> None:
    """Takes the call's turn and raises, unless the library has seen the call."""
    if not took_turn(error):
        _native.refuse(rank, op, error)
