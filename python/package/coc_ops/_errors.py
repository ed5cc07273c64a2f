"""The library's errors as exceptions."""

from __future__ import annotations


class Error(RuntimeError):
    """A failure other than this rank's own bad arguments, which raise ValueError or TypeError."""

    __module__ = "coc_ops"

    kind: str = ""
    """unsupported, unavailable, setup, mismatch, peer_failed, timeout, aborted, out_of_memory or backend."""

    rank_at_fault: int | None = None
    """The first rank known to have died, failed or been late, if the fault lies with one."""


class MismatchError(Error, ValueError):
    """The ranks' calls do not fit together."""

    __module__ = "coc_ops"


def exception(message: str, kind: str, rank_at_fault: int | None) -> Exception:
    if kind == "invalid_argument":
        return ValueError(message)
    if kind == "io":
        return OSError(message)
    error = MismatchError(message) if kind == "mismatch" else Error(message)
    error.kind, error.rank_at_fault = kind, rank_at_fault
    return error
