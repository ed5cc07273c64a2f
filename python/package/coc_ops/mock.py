"""Domains for your own tests: all ranks in one process, with a record of their calls and faults on demand.

The calls compute real results, on the CPU.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, overload

from . import _members, _native
from ._context import Context
from ._errors import Error

__all__ = ["MockDomains", "RecordedCall"]

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class RecordedCall:
    """A call that a rank made. Shapes are (rows, columns), as stored; `error` is the kind of its failure.

    A call that is `preparing` only reserved or tuned for its op. `dtype` is the input's, and `output_dtype`
    is None unless it differs.
    """

    op: str
    dtype: str | None
    input: tuple[int, int] | None
    weight: tuple[int, int] | None
    output: tuple[int, int] | None
    error: str | None
    preparing: bool
    output_dtype: str | None = None
    gated: bool = False
    residual: tuple[int, int] | None = None
    norm_weight: tuple[int, int] | None = None
    counts: tuple[int, ...] | None = None


class MockDomains:
    """`size` mocked ranks. Their record lasts until the next run."""

    def __init__(self, size: int, *, timeout: float | None = None) -> None:
        self._mock = _native.Mock(size)
        self._options = _members.options(device="cpu", timeout=timeout, threads=1)

    def inject(
        self, rank: int, call: int, fault: Literal["delay", "drop", "fail"], seconds: float = 0
    ) -> MockDomains:
        """At its call number `call`, counted from 0, `rank` is `seconds` late, drops out, or fails."""
        self._mock.inject(rank, call, fault, seconds)
        return self

    @overload
    def run(self, rank_main: Callable[[Context], _Result]) -> list[_Result]: ...

    @overload
    def run(
        self, rank_main: Callable[[Context], _Result], *, return_exceptions: bool
    ) -> list[_Result | BaseException]: ...

    def run(self, rank_main: Callable[[Context], _Result], *, return_exceptions: bool = False) -> object:
        """Runs `rank_main` for each rank, on a thread of its own, and returns the results by rank.

        Once all have ended it raises a rank's exception, preferring one that does not merely report a
        peer's. With `return_exceptions`, exceptions take the place of results.
        """
        members = [_members.until_exit(member) for member in self._mock.members(self._options)]
        results: list[object] = [None] * len(members)
        raised: list[BaseException] = []

        def run_rank(member: _native.Member) -> None:
            try:
                with Context(member) as context:
                    results[member.rank] = rank_main(context)
            except BaseException as error:  # noqa: BLE001 (it is handed to the caller)
                results[member.rank] = error
                raised.append(error)

        threads = [threading.Thread(target=run_rank, args=(member,), daemon=True) for member in members]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException:
            for member in members:
                member.abort("the run was interrupted")
            raise
        if raised and not return_exceptions:
            raise min(raised, key=lambda error: isinstance(error, Error) and error.kind == "peer_failed")
        return results

    def calls(self, rank: int) -> list[RecordedCall]:
        """The calls that `rank` has made, in order."""
        return [RecordedCall(**call) for call in self._mock.calls(rank)]
