"""One rank of PyTorch with NCCL: a matmul and a collective in turn, timed as `coc bench` times our ops.

Usage, under torchrun: nccl_rank.py OP:MxKxN:DTYPE:WEIGHT_COPIES...
Rank 0 prints the seconds of each call, as one line of JSON.
"""

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

BUDGET_SECONDS = 0.35
MOST_SAMPLES = 100


def prepare(op: str, shape: str, dtype: str, copies: str) -> Callable[[], object]:
    m, k, n = map(int, shape.split("x"))
    kind = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[dtype]
    rows = m // dist.get_world_size()
    shapes = [(m, k), (n, k), (rows, k), (m, n), (rows, n)]
    x, weight, own_rows, product, block = ((torch.rand(it, device="cuda") - 0.5).to(kind) for it in shapes)
    weights = itertools.cycle([weight.clone().t() for _ in range(int(copies))])

    def multiply() -> object:
        return torch.mm(x, next(weights), out=product)

    calls: dict[str, Callable[[], object]] = {
        "matmul_all_reduce": lambda: dist.all_reduce(multiply()),
        "matmul_reduce_scatter": lambda: dist.reduce_scatter_tensor(block, multiply()),
        "all_gather_matmul": lambda: (dist.all_gather_into_tensor(x, own_rows), multiply()),
    }
    return calls[op]


def slowest(seconds: float) -> float:
    """Collective, so it also lines the ranks up for the next sample."""
    value = torch.tensor([seconds], dtype=torch.float64, device="cuda")
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value.item())


def median_seconds(call: Callable[[], object]) -> float:
    def sample(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return slowest((time.perf_counter() - started) / calls)

    sample(1)
    calls = max(3, int(BUDGET_SECONDS / sample(1)))
    batch = -(-calls // MOST_SAMPLES)
    return statistics.median(sample(batch) for _ in range(calls // batch))


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    seconds = [median_seconds(prepare(*call.split(":"))) for call in sys.argv[1:]]
    if dist.get_rank() == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
