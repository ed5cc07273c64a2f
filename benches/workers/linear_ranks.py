"""Times our fused op, the peers' matmuls and a plain read of memory, in turns in the same processes.

Usage: linear_ranks.py LIMITS_LIBRARY RANKS ROUNDS FORMAT M,...
It prints a line of JSON for each M.
"""

import ctypes
import json
import random
import sys
from collections.abc import Iterator
from functools import cache, partial
from statistics import median
from typing import Any

import torch
from forked import run_ranks, seconds_by_rank
from linear_sides import FORMATS, Call, Format, K, N, copies, pool

# A side's turn is short, since the speed of a shared host drifts within seconds.
TURN_SECONDS = 0.015
# Slow cases get fewer rounds.
CASE_SECONDS, LEAST_ROUNDS = 4.0, 5
MOST_ROWS_BOUND_BY_MEMORY = 8
READ_BYTES = 16 << 20
# Streams, lines to prefetch ahead, and the prefetches' locality, as limits.c takes them.
READ_PATTERNS = [
    (streams, *prefetch)
    for streams in [1, 2, 4, 16]
    for prefetch in [
        (0, -1),
        *((ahead, locality) for ahead in [16, 64, 128, 256, 512] for locality in [0, 2, 3]),
    ]
]


def take_turns(ctx: Any, sides: dict[str, Call], rounds: int, turn: float) -> dict[str, list[float]]:
    """For each round, the slowest rank's seconds for a call of each side."""
    best = {name: max(seconds_by_rank(ctx, call, 1)) for name, call in sides.items()}
    found: dict[str, list[float]] = {name: [] for name in sides}
    # No side always follows the same other one. All ranks draw the same order.
    orders = random.Random(0)
    for done in range(rounds):
        if done >= LEAST_ROUNDS and done * sum(max(turn, it) for it in best.values()) > CASE_SECONDS:
            break
        for name in orders.sample(list(sides), len(sides)):
            calls = max(1, round(turn / best[name]))
            found[name].append(max(seconds_by_rank(ctx, sides[name], calls)))
            best[name] = min(found[name])
    return found


@cache
def fastest_read(ctx: Any, library: str) -> Call:
    read_all = ctypes.CDLL(library).read_all
    read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3, ctypes.c_int]
    blocks = pool(READ_BYTES, torch.randint(256, (READ_BYTES,), dtype=torch.uint8).clone)

    def read(*pattern: int) -> None:
        read_all(next(blocks).data_ptr(), READ_BYTES // 64, *pattern)

    reads: dict[str, Call] = {str(pattern): partial(read, *pattern) for pattern in READ_PATTERNS}
    for kept, rounds in [(6, 7), (1, 25)]:
        found = take_turns(ctx, reads, rounds, TURN_SECONDS / 5)
        reads = {name: reads[name] for name in sorted(found, key=lambda name: median(found[name]))[:kept]}
    return reads.popitem()[1]


def check(name: str, output: Any, expected: Any) -> None:
    """Catches a side that is called wrongly. The tests, not this, hold our results to their tolerances."""
    error = float((torch.as_tensor(output)[-1].float() - expected).norm() / expected.norm())
    if not error < 0.03:
        sys.exit(f"the result of {name} is off by {error:.0%}")


def measure(
    ctx: Any, form: Format, weights: Iterator[Any], rows: int, read: Call | None, rounds: int
) -> dict[str, Any]:
    x = torch.rand(rows, K).to(form.values.dtype)
    output, expected, layout = x.new_empty(rows, N), form.values.float() @ x[-1].float(), form.layout
    sides = form.peers(x)
    for name, call in sides.items():
        check(name, call(), expected)
    sides["ours"] = lambda: ctx.matmul_all_reduce(x, next(weights), output, weight_layout=layout)
    check("coc-ops", sides["ours"](), ctx.size * expected)
    # A virtual machine's host may unmap memory that has lain idle. The peers' pools are new, but these two are not.
    for _ in range(copies(form.weight_bytes)):
        ctx.pure_matmul(x[:1], next(weights), output[:1], weight_layout=layout)
    if read:
        seconds_by_rank(ctx, read, copies(READ_BYTES))
    sides["matmul"] = lambda: ctx.pure_matmul(x, next(weights), output, weight_layout=layout)
    found = take_turns(ctx, sides | ({"read": read} if read else {}), rounds, TURN_SECONDS)
    limit = READ_BYTES / min(found.pop("read")) if read else None
    return {
        "ours": found.pop("ours"),
        "our_matmul": found.pop("matmul"),
        "peers": found,
        "weight_bytes": form.weight_bytes,
        "memory_limit": limit,
    }


def run_rank(library: str, rounds: int, name: str, all_rows: list[int], ctx: Any) -> None:
    # All ranks have the same operands, so the sum is a multiple of one rank's product.
    torch.manual_seed(0)
    form = FORMATS[name](ctx)
    weights = pool(form.weight_bytes, form.our_copy)
    for rows in all_rows:
        read = fastest_read(ctx, library) if rows <= MOST_ROWS_BOUND_BY_MEMORY else None
        found = measure(ctx, form, weights, rows, read, rounds)
        if ctx.rank == 0:
            print(json.dumps({"format": name, "rows": rows} | found), flush=True)


def main() -> None:
    library, size, rounds, name, rows = sys.argv[1:]
    all_rows = [int(count) for count in rows.split(",")]
    with torch.inference_mode():
        run_ranks(int(size), partial(run_rank, library, int(rounds), name, all_rows))


if __name__ == "__main__":
    main()
