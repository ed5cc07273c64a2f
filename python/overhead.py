"""Times calls that compute next to nothing, on one rank, beside PyTorch's own `mm`."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import coc_ops
import torch

ROUNDS, CALLS = 200, 200


def main() -> None:
    torch.set_num_threads(1)
    ctx = coc_ops.Context.from_env(threads=1)
    x, w, output = torch.ones(1, 8), torch.ones(8, 16), torch.empty(1, 16)
    parameter, tracked = torch.nn.Parameter(w), torch.empty(1, 16)
    prepared = ctx.prepare(w, "kn")
    arrays = x.numpy(), w.numpy(), output.numpy()
    calls: dict[str, Callable[[], object]] = {
        "torch.mm": lambda: torch.mm(x, w, out=output),
        "Context, PyTorch": lambda: ctx.matmul_all_reduce(x, w, output),
        "Context, prepared": lambda: ctx.matmul_all_reduce(x, prepared, output),
        "Context, grad mode": lambda: ctx.matmul_all_reduce(x, parameter, tracked),
        "Context, NumPy": lambda: ctx.matmul_all_reduce(*arrays),
        "lcal, PyTorch": lambda: coc_ops.lcal.matmul_all_reduce(x, w, None, output, 0, 1, "0"),
    }
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(calls, zip(*rounds)):
        print(f"{name:20}{min(seconds) / CALLS * 1e6:6.2f} us")


if __name__ == "__main__":
    main()
