"""An all-gather through a process group's store.

Unlike the group's collectives it needs no device, and cannot pair with one of the program's own.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

# No key holds this: posts start with "+", and greetings with a hexadecimal number.
_ABSENT = b"?"


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Board:
    """One rank's side of one join. A thread of the library's drives it.

    A store outlives joins that were given up, and under torchrun whole attempts. So each rank greets with a
    random number, and posts under the digest of all the greetings that it sees. A stale greeting gives a
    digest under which its rank never posts, and the others move on once that rank greets again.
    """

    def __init__(self, store: Store, members: list[int], rank: int, purpose: str, position: str) -> None:
        """Only joins of one `purpose` meet. They fail unless all ranks give the same `position`."""
        self._store, self._rank, self._ranks = store, rank, range(len(members))
        self._prefix = f"coc-ops/{purpose}/{_digest(members)}"
        self._greeting = f"{os.urandom(16).hex()} {position}".encode()
        self._greetings: list[bytes] = []
        self._round, self._own = 0, b""
        self._is_waiting = False

    def post(self, own: bytes) -> None:
        """Starts a round."""
        self._round, self._own = self._round + 1, b"+" + own
        self._is_waiting = True
        if self._round == 1:
            self._store.set(self._greeting_key(self._rank), self._greeting)
        else:
            self._store.set(self._keys()[self._rank], self._own)

    def collect(self) -> list[bytes] | None:
        """The round's posts, once all are there."""
        if self._round > 1:
            return self._take_posts()
        # A rank that has finished drops its greeting, so the posts must be looked for after the greetings.
        greetings = [self._peek(self._greeting_key(rank)) for rank in self._ranks]
        posts = self._take_posts() if self._greetings else None
        if posts is None:
            self._follow(greetings)
            return None
        self._drop_greeting()
        self._compare_positions()
        return posts

    def missing(self) -> str:
        keys = self._keys() if self._greetings else map(self._greeting_key, self._ranks)
        absent = (rank for rank, key in enumerate(keys) if not self._store.check([key]))
        return ", ".join(f"rank {rank}" for rank in absent) or "a rank"

    def withdraw(self) -> None:
        """Gives up the round, so that no peer takes this rank for present."""
        if self._is_waiting:
            self._drop_greeting()
            self._drop_post()

    def _greeting_key(self, rank: int) -> str:
        return f"{self._prefix}/greetings/{rank}"

    def _folder(self) -> str:
        return f"{self._prefix}/{_digest(self._greetings)}/{self._round}"

    def _keys(self) -> list[str]:
        folder = self._folder()
        return [f"{folder}/{rank}" for rank in self._ranks]

    def _peek(self, key: str) -> bytes:
        # `get` would wait for a key that has just been deleted.
        return bytes(self._store.compare_set(key, _ABSENT, _ABSENT))

    def _delete(self, *keys: str) -> None:
        # Not every store can delete.
        with contextlib.suppress(RuntimeError):
            for key in keys:
                self._store.delete_key(key)

    def _drop_greeting(self) -> None:
        key = self._greeting_key(self._rank)
        if self._peek(key) == self._greeting:
            self._delete(key)

    def _drop_post(self) -> None:
        if self._greetings:
            self._delete(self._keys()[self._rank])

    def _follow(self, greetings: list[bytes]) -> None:
        own = greetings[self._rank]
        if own == _ABSENT:
            # Another join of this process has come and gone meanwhile.
            self._store.set(self._greeting_key(self._rank), self._greeting)
        elif own == self._greeting and _ABSENT not in greetings and greetings != self._greetings:
            self._drop_post()
            self._greetings = greetings
            self._store.set(self._keys()[self._rank], self._own)

    def _take_posts(self) -> list[bytes] | None:
        keys = self._keys()
        if not self._store.check(keys):
            return None
        posts = [self._peek(key) for key in keys]
        if _ABSENT in posts:
            return None
        self._is_waiting = False
        readers = f"{self._folder()}/readers"
        if self._store.add(readers, 1) == len(keys):
            self._delete(readers, *keys)
        return [post[1:] for post in posts]

    def _compare_positions(self) -> None:
        first, *others = (greeting.decode().partition(" ")[2] for greeting in self._greetings)
        for rank, position in enumerate(others, 1):
            if position != first:
                raise RuntimeError(
                    f"the ranks are out of step: rank 0 joins {first}, but rank {rank} {position}"
                )
