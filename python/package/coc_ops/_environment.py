"""The environment variables that the package reads. Each is honoured, or refused by name."""

from __future__ import annotations

import os

LONGEST_TIMEOUT = 30 * 24 * 3600

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def word(name: str, choices: tuple[str, ...]) -> str | None:
    """One of `choices`, in any letter case, or None if the variable is unset or blank."""
    given = os.environ.get(name, "")
    value = given.strip().lower()
    if value and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {given!r}")
    return value or None


def flag(name: str, default: bool) -> bool:
    value = word(name, _ON + _OFF)
    return default if value is None else value in _ON


def timeout() -> float | None:
    given = os.environ.get("COC_TIMEOUT", "")
    if not given.strip():
        return None
    try:
        seconds = float(given)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= LONGEST_TIMEOUT:
        raise ValueError(f"COC_TIMEOUT must be a number of seconds, above 0 and up to 30 days, not {given!r}")
    return seconds
