"""Times the ways to a sum across ranks, in turns.

Usage: sum_ranks.py ROUNDS RANKS...
For each number of ranks it prints a line of JSON, with the mean processor time of a rank in each way's best round.
"""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import coc_ops
import numpy
from forked import run_ranks, seconds_by_rank

# So small a K leaves the time to the collective.
M, K, N = 256, 16, 1024
CALLS_IN_A_TURN = 8


def run_rank(rounds: int, ctx: Any) -> None:
    summing = max(count for count in range(1, math.isqrt(ctx.size) + 1) if ctx.size % count == 0)
    # The squarest grid, with the longer side summing, so that two ranks have a sum too.
    gathering, summing = summing, ctx.size // summing
    grid, grid_rows = coc_ops.TP2DConfig(gathering, summing, True), M // ctx.size * ctx.size
    own = coc_ops.row_block(M, ctx.size, ctx.rank)
    shapes = [(M, K), (K, N), (M, N), (M, N), (own.stop - own.start, N), (grid_rows // summing, N)]
    x, weight, partial_sum, whole, block, grid_block = (numpy.ones(shape, numpy.float32) for shape in shapes)
    grid_x = x[: grid_rows // gathering]
    # Each with the value of all its results.
    ways: dict[str, tuple[Callable[[], Any], int]] = {
        "fused": (lambda: ctx.matmul_all_reduce(x, weight, whole), K * ctx.size),
        "fused_steps": (
            lambda: ctx.all_gather(ctx.matmul_reduce_scatter(x, weight, block), whole),
            K * ctx.size,
        ),
        "scatter": (lambda: ctx.matmul_reduce_scatter(x, weight, block), K * ctx.size),
        "grid": (lambda: ctx.all_gather_matmul_reduce_scatter(grid_x, weight, grid_block, grid), K * summing),
        "plain": (lambda: ctx.all_reduce(partial_sum, whole), ctx.size),
        "plain_steps": (lambda: ctx.all_gather(ctx.reduce_scatter(partial_sum, block), whole), ctx.size),
    }
    best = dict.fromkeys(ways, math.inf)
    for name, (call, value) in ways.items():
        whole.fill(0)
        if not (call() == value).all():
            sys.exit(f"{name} is wrong on rank {ctx.rank} of {ctx.size}")
    for _ in range(rounds):
        for name, (call, _) in ways.items():
            seconds = statistics.mean(seconds_by_rank(ctx, call, CALLS_IN_A_TURN, time.process_time))
            best[name] = min(best[name], seconds)
    if ctx.rank == 0:
        print(json.dumps({"size": ctx.size} | best), flush=True)


if __name__ == "__main__":
    for size in sys.argv[2:]:
        run_ranks(int(size), partial(run_rank, int(sys.argv[1])))
