"""Runs a group's collectives in order, without holding up a program that does not wait for them.

The library's calls on the CPU block. A collective therefore runs on the first thread that waits for it, which
is the fastest way. If none does so at once, it runs on a thread of the group's.
"""

from __future__ import annotations

import atexit
import collections
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from ..._errors import exception
from ..._native import Member
from ..._refusals import was_counted
from .calls import Call
from .dynamo import never_compiled

# How often the group's thread looks for work, and after how many looks in vain it ends.
_POLL_SECONDS, _IDLE_POLLS = 0.002, 50
# How long it leaves a collective to a thread that is about to wait for it.
_GRACE_SECONDS = 0.0005
# How long the interpreter's exit waits for collectives that the program has not waited for.
_EXIT_SECONDS = 10

_threads: weakref.WeakKeyDictionary[threading.Thread, Member] = weakref.WeakKeyDictionary()


def _start(member: Member, target: Callable[[], object]) -> None:
    thread = threading.Thread(target=target, name="coc-backend", daemon=True)
    thread.start()
    _threads[thread] = member


@never_compiled
class Work(dist.Work):  # type: ignore[misc]
    """A collective that has been issued."""

    def __init__(self, queue: Queue, call: Call) -> None:
        super().__init__()
        self._queue, self._call, self._is_completed = queue, call, False
        self._error: BaseException | None = None
        self._future: torch.futures.Future | None = None
        # It is held until the end. An Event would cost as much as a small collective.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def _run(self) -> None:
        try:
            # It does the same on whichever thread it runs, whatever modes that thread is in.
            with torch._C._InferenceMode(True), torch._C._DisableTorchDispatch():
                for step in self._call.steps:
                    step()
        except BaseException as error:
            self._error = error
            if not was_counted(error):
                # Otherwise this rank's next collective would pair with its peers' present one.
                self._queue.member.abort(f"{type(error).__name__}: {error}")
            if not isinstance(error, Exception):
                raise
        finally:
            self._call.steps.clear()
            self._is_completed = True
            self._unfinished.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout:
            self._queue.run_until(self)
        if not self._is_completed:
            if not self._unfinished.acquire(timeout=timeout.total_seconds() if timeout else -1):
                raise exception(f"timed out: the collective did not end within {timeout}", "timeout", None)
            self._unfinished.release()
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._is_completed

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._call.outputs

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            # C++ sees an error only if a callback raised it. The future's own callbacks may wait for further
            # collectives, as DDP's hooks do, so each future has a thread.
            start = torch.futures.Future()
            self._future = start.then(lambda _: self.result())
            _start(self._queue.member, lambda: start.set_result(None))
        return self._future


class Queue:
    """The collectives of a group that have not begun."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self._pending: collections.deque[Work] = collections.deque()
        # Whichever thread runs them holds `_turn`. `_served` is held while the group's thread exists.
        self._turn, self._served = threading.Lock(), threading.Lock()
        self._idle_polls, self._due = 0, 0.0

    def submit(self, call: Call, is_async: bool) -> Work:
        work = Work(self, call)
        if not self._pending:
            self._due = time.monotonic() + _GRACE_SECONDS
        self._pending.append(work)
        if not is_async:
            self.run_until(work)
        if not work._is_completed:
            self._idle_polls = 0
            if self._served.acquire(blocking=False):
                _start(self.member, self._serve)
        return work

    def run_until(self, work: Work) -> None:
        """Runs collectives up to `work`, unless another thread is running one."""
        if not work._is_completed and self._turn.acquire(blocking=False):
            try:
                while not work._is_completed:
                    self._pending.popleft()._run()
            finally:
                self._turn.release()

    def drain(self) -> None:
        with self._turn:
            while self._pending:
                self._pending.popleft()._run()

    def _serve(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._idle_polls += 1
            if self._pending:
                if time.monotonic() > self._due:
                    self.drain()
            elif self._idle_polls > _IDLE_POLLS:
                self._served.release()
                # A collective may have come just before the release.
                if not (self._pending and self._served.acquire(blocking=False)):
                    return


@atexit.register
def _end_threads() -> None:
    # A thread that is still inside PyTorch when the interpreter ends would abort the process.
    deadline = time.monotonic() + _EXIT_SECONDS
    threads = list(_threads.items())
    for thread, member in threads:
        thread.join(deadline - time.monotonic())
        if thread.is_alive():
            member.abort("the process is exiting")
    for thread, _ in threads:
        thread.join(1)
