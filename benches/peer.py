"""One rank of a peer: a matmul and a collective in turn, timed as `coc bench` times our ops.

Usage, under mpirun or torchrun: peer.py numpy|gloo|nccl OP:MxKxN:DTYPE...
Rank 0 prints the seconds of each call, as one line of JSON.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

BUDGET_SECONDS = 0.35
MOST_SAMPLES = 100


class Peer(Protocol):
    rank: int

    def prepare(self, op: str, m: int, k: int, n: int, dtype: str) -> Callable[[], object]: ...

    def wait(self) -> None: ...

    def slowest(self, seconds: float) -> float:
        """Collective, so it also lines the ranks up for the next sample."""

    def leave(self) -> None: ...


class NumpyWithMpi:
    def __init__(self) -> None:
        import numpy
        from mpi4py import MPI

        self.numpy: Any = numpy
        self.mpi: Any = MPI
        self.rank: int = MPI.COMM_WORLD.rank

    def prepare(self, op: str, m: int, k: int, n: int, dtype: str) -> Callable[[], object]:
        numpy, world = self.numpy, self.mpi.COMM_WORLD
        random = numpy.random.default_rng(self.rank)
        x, weight = (random.random(shape, dtype=numpy.float32) - 0.5 for shape in [(m, k), (n, k)])
        transposed, own_rows = weight.T, x[: m // world.size].copy()
        product, block = (numpy.empty((rows, n), numpy.float32) for rows in [m, m // world.size])

        def multiply() -> object:
            return numpy.matmul(x, transposed, out=product)

        calls: dict[str, Callable[[], object]] = {
            "matmul_all_reduce": lambda: world.Allreduce(self.mpi.IN_PLACE, multiply()),
            "matmul_reduce_scatter": lambda: world.Reduce_scatter_block(multiply(), block),
            "all_gather_matmul": lambda: (world.Allgather(own_rows, x), multiply()),
        }
        return calls[op]

    def wait(self) -> None:
        """Its calls have ended when they return."""

    def slowest(self, seconds: float) -> float:
        return float(self.mpi.COMM_WORLD.allreduce(seconds, op=self.mpi.MAX))

    def leave(self) -> None:
        """mpi4py does so at the exit."""


class Torch:
    def __init__(self, backend: str) -> None:
        import torch
        import torch.distributed

        self.torch: Any = torch
        self.device = "cpu"
        if backend == "nccl":
            self.device = f"cuda:{os.environ['LOCAL_RANK']}"
            torch.cuda.set_device(self.device)
        torch.set_num_threads(1)
        torch.distributed.init_process_group(backend)
        self.rank: int = torch.distributed.get_rank()

    def prepare(self, op: str, m: int, k: int, n: int, dtype: str) -> Callable[[], object]:
        torch, distributed = self.torch, self.torch.distributed
        kind = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[dtype]
        rows = m // distributed.get_world_size()
        shapes = [(m, k), (n, k), (rows, k), (m, n), (rows, n)]
        x, weight, own_rows, product, block = (
            (torch.rand(shape, device=self.device) - 0.5).to(kind) for shape in shapes
        )
        transposed = weight.t()

        def multiply() -> object:
            return torch.mm(x, transposed, out=product)

        calls: dict[str, Callable[[], object]] = {
            "matmul_all_reduce": lambda: distributed.all_reduce(multiply()),
            "matmul_reduce_scatter": lambda: distributed.reduce_scatter_tensor(block, multiply()),
            "all_gather_matmul": lambda: (distributed.all_gather_into_tensor(x, own_rows), multiply()),
        }
        return calls[op]

    def wait(self) -> None:
        if self.device != "cpu":
            self.torch.cuda.synchronize()

    def slowest(self, seconds: float) -> float:
        value = self.torch.tensor([seconds], dtype=self.torch.float64, device=self.device)
        self.torch.distributed.all_reduce(value, self.torch.distributed.ReduceOp.MAX)
        return float(value.item())

    def leave(self) -> None:
        # Otherwise gloo's threads sometimes abort the exit.
        self.torch.distributed.destroy_process_group()


def median_seconds(peer: Peer, call: Callable[[], object]) -> float:
    def sample(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        peer.wait()
        return peer.slowest((time.perf_counter() - started) / calls)

    peer.slowest(0.0)
    cold = sample(1)
    if cold > 10 * BUDGET_SECONDS:
        return cold
    calls = max(3, int(BUDGET_SECONDS / sample(1)))
    batch = -(-calls // MOST_SAMPLES)
    return statistics.median(sample(batch) for _ in range(calls // batch))


def main() -> None:
    name, *calls = sys.argv[1:]
    peer: Peer = NumpyWithMpi() if name == "numpy" else Torch(name)
    seconds = []
    for call in calls:
        op, shape, dtype = call.split(":")
        m, k, n = map(int, shape.split("x"))
        seconds.append(median_seconds(peer, peer.prepare(op, m, k, n, dtype)))
    peer.leave()
    if peer.rank == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
