"""Runs a function on ranks that are forked from this process, which spares each the imports."""

import multiprocessing
import os
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

import coc_ops
import numpy


def run_ranks(size: int, work: Callable[[Any], None]) -> None:
    """`work` gets a context of one thread. Each rank has a core of its own, if there are enough."""
    job, cores = uuid.uuid4().hex, sorted(os.sched_getaffinity(0))

    def run_rank(rank: int) -> None:
        if size <= len(cores):
            os.sched_setaffinity(0, [cores[rank]])
        os.environ.update(COC_JOB_ID=job, WORLD_SIZE=str(size), RANK=str(rank))
        with coc_ops.Context.from_env(device="cpu", threads=1, timeout=120) as ctx:
            work(ctx)

    ranks = [
        multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        sys.exit(1)


def seconds_by_rank(
    ctx: Any, call: Callable[[], object], calls: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Collective: all ranks start at once, and learn each one's mean time for a call."""
    ctx.barrier()
    started = clock()
    for _ in range(calls):
        call()
    own = numpy.array([(clock() - started) / calls])
    return list(ctx.all_gather(own, numpy.empty(ctx.size)))
