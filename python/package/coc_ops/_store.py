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

# No key holds this: posts start with "+", and nonces with a hexadecimal number.
_ABSENT = b"?"


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class StoreRendezvous:
    """One rank's side of one join. A thread of the library's drives it.

    A store outlives joins that were given up, and under torchrun whole attempts. So each rank publishes a
    random nonce, and posts under the digest of all the nonces that it sees. A stale nonce gives a digest
    under which its rank never posts, and the others move on once that rank publishes a new one.
    """

    def __init__(self, store: Store, global_ranks: list[int], rank: int, purpose: str, position: str) -> None:
        """Only joins of one `purpose` meet. They fail unless all ranks give the same `position`."""
        self._store, self._rank, self._ranks = store, rank, range(len(global_ranks))
        self._prefix = f"coc-ops/{purpose}/{_digest(global_ranks)}"
        self._nonce = f"{os.urandom(16).hex()} {position}".encode()
        self._nonces: list[bytes] = []
        self._round, self._own = 0, b""
        self._is_waiting = False

    @property
    def token(self) -> str:
        """Once a round has ended, a name that the ranks share, and that no other join has had."""
        return _digest(self._nonces)

    def post(self, own: bytes) -> None:
        """Starts a round."""
        self._round, self._own = self._round + 1, b"+" + own
        self._is_waiting = True
        if self._round == 1:
            self._store.set(self._nonce_key(self._rank), self._nonce)
        else:
            self._store.set(self._keys()[self._rank], self._own)

    def collect(self) -> list[bytes] | None:
        """The round's posts, once all are there."""
        if self._round > 1:
            return self._take_posts()
        # A rank that has finished drops its nonce, so the posts must be looked for after the nonces.
        nonces = [self._peek(self._nonce_key(rank)) for rank in self._ranks]
        posts = self._take_posts() if self._nonces else None
        if posts is None:
            self._follow(nonces)
            return None
        self._drop_nonce()
        self._compare_positions()
        return posts

    def missing(self) -> str:
        keys = self._keys() if self._nonces else map(self._nonce_key, self._ranks)
        absent = (rank for rank, key in enumerate(keys) if not self._store.check([key]))
        return ", ".join(f"rank {rank}" for rank in absent) or "a rank"

    def withdraw(self) -> None:
        """Gives up the round, so that no peer takes this rank for present."""
        if self._is_waiting:
            self._drop_nonce()
            self._drop_post()

    def _nonce_key(self, rank: int) -> str:
        return f"{self._prefix}/nonces/{rank}"

    def _folder(self) -> str:
        return f"{self._prefix}/{self.token}/{self._round}"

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

    def _drop_nonce(self) -> None:
        key = self._nonce_key(self._rank)
        if self._peek(key) == self._nonce:
            self._delete(key)

    def _drop_post(self) -> None:
        if self._nonces:
            self._delete(self._keys()[self._rank])

    def _follow(self, nonces: list[bytes]) -> None:
        own = nonces[self._rank]
        if own == _ABSENT:
            # Another join of this process has replaced this rank's nonce, and then deleted it.
            self._store.set(self._nonce_key(self._rank), self._nonce)
        elif own == self._nonce and _ABSENT not in nonces and nonces != self._nonces:
            self._drop_post()
            self._nonces = nonces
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
        first, *others = (nonce.decode().partition(" ")[2] for nonce in self._nonces)
        for rank, position in enumerate(others, 1):
            if position != first:
                raise RuntimeError(
                    f"the ranks are out of step: rank 0 joins {first}, but rank {rank} {position}"
                )
