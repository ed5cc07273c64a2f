"""Times calls that compute next to nothing, on one rank, beside PyTorch's own `mm`."""

from __future__ import annotations

import sys
import timeit
from collections.abc import Callable

import coc_ops.torch
import torch

ROUNDS, CALLS = 200, 200


def main() -> None:
    torch.set_num_threads(1)
    ctx = coc_ops.Context.from_env(threads=1)
    x, w, output = torch.ones(1, 8), torch.ones(8, 16), torch.empty(1, 16)
    parameter, tracked = torch.nn.Parameter(w), torch.empty(1, 16)
    prepared = ctx.prepare(w, "kn")
    arrays = x.numpy(), w.numpy(), output.numpy()
    nk, ops = w.t().contiguous(), coc_ops.torch
    calls: dict[str, Callable[[], object]] = {
        "torch.mm": lambda: torch.mm(x, w, out=output),
        "Context, PyTorch": lambda: ctx.matmul_all_reduce(x, w, output),
        "Context, prepared": lambda: ctx.matmul_all_reduce(x, prepared, output),
        "Context, grad mode": lambda: ctx.matmul_all_reduce(x, parameter, tracked),
        "Context, NumPy": lambda: ctx.matmul_all_reduce(*arrays),
        "lcal, PyTorch": lambda: coc_ops.lcal.matmul_all_reduce(x, w, None, output, 0, 1, "0"),
        "coc_ops.torch": lambda: ops.matmul_all_reduce(x, nk),
        "coc_ops.torch, prepared": lambda: ops.matmul_all_reduce(x, prepared),
        "torch.ops.coc": lambda: torch.ops.coc.matmul_all_reduce.default(x, nk),
    }
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls.values()] for _ in range(ROUNDS)]
    best = {name: min(seconds) / CALLS * 1e6 for name, seconds in zip(calls, zip(*rounds))}
    for name, microseconds in best.items():
        print(f"{name:25}{microseconds:6.2f} us")
    pairs = [("coc_ops.torch", "Context, PyTorch"), ("coc_ops.torch, prepared", "Context, prepared")]
    if any(best[ours] > 2 * best[direct] for ours, direct in pairs):
        sys.exit("a call of coc_ops.torch costs more than twice a direct one")


if __name__ == "__main__":
    main()
