"""A rank of a task, and what all tasks need of it."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

TIMING_ROUNDS = 20
BATCH_SECONDS = 5e-3
# A graph has at least this many calls, so that its own launch does not count.
LEAST_CALLS = 8
# The library's promises for bf16. A bare matmul, with no sum across ranks, must keep that of `exact` mode.
EXACT_TOLERANCE, FAST_TOLERANCE = 8e-3, 4e-2

Work = Callable[[], object]


@dataclass
class Rank:
    ctx: Any
    device: torch.device
    # What `bytes_beside_pytorch` gave before the join.
    bytes_before: int

    @property
    def on_gpu(self) -> bool:
        """A rehearsal is on the CPU."""
        return bool(self.device.type == "cuda")

    def shrunk(self, *extents: int) -> list[int]:
        """A rehearsal takes small shapes."""
        return [extent if self.on_gpu else -(-extent // 128) for extent in extents]

    def noise(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return (scale * torch.randn(shape, device=self.device)).bfloat16()

    def print(self, row: dict[str, Any]) -> None:
        if self.ctx.rank == 0:
            print(json.dumps(row), flush=True)

    def wait(self) -> None:
        """For all work on the GPU, replays and PyTorch's own included."""
        if self.on_gpu:
            torch.cuda.synchronize()

    def worst(self, own: list[float]) -> list[float]:
        """Collective: the largest of each value over the ranks."""
        if self.ctx.size == 1:
            return own
        values = torch.tensor(own, dtype=torch.float64)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return list(values.tolist())

    def count_wrong(self, output: torch.Tensor, expected: torch.Tensor, tolerance: float) -> int:
        """Collective: on the rank that has the most."""
        self.ctx.synchronize()
        expected = expected.float()
        bound = tolerance * (expected.abs() + expected.square().mean().sqrt())
        return int(self.worst([int((~((output.float() - expected).abs() <= bound)).sum())])[0])

    def cold_copies(self, make: Callable[[], Any]) -> list[Any]:
        """So many weights that each has left the cache before its next turn."""
        weights = [make()]
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size if self.on_gpu else 0
        return weights + [make() for _ in range(4 * cache // weights[0].nbytes)]

    def time_in_graphs(self, **sides: Sequence[Work]) -> dict[str, float]:
        """Collective: the seconds of one call of each side, in a graph that goes through that side's calls."""
        passes = -(-LEAST_CALLS // min(map(len, sides.values())))
        times = self.median_seconds([self.captured([*calls] * passes) for calls in sides.values()])
        return {name: it / passes / len(sides[name]) for name, it in zip(sides, times, strict=True)}

    def captured(self, calls: list[Work]) -> Work:
        """The replay of a graph of `calls`. The first runs once before, to compile and connect."""

        def run_all() -> None:
            for call in calls:
                call()

        calls[0]()
        if not self.on_gpu:
            return run_all
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a query by the watchdog of PyTorch's NCCL backend would spoil the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run_all()
        replay: Work = graph.replay
        return replay

    def median_seconds(self, sides: list[Work]) -> list[float]:
        """Collective. The sides run in turns, and which goes first rotates. A sample is the slowest rank's."""

        def seconds(side: int, calls: int) -> float:
            # Ranks that started at different times would count each other's lateness.
            self.ctx.barrier()
            started = time.perf_counter()
            for _ in range(calls):
                sides[side]()
            self.wait()
            return (time.perf_counter() - started) / calls

        count = len(sides)
        for side in range(count):
            seconds(side, 1)
        calls = max(1, int(BATCH_SECONDS / self.worst([seconds(count - 1, 3)])[0]))
        samples: list[list[float]] = [[] for _ in sides]
        for turn in range(TIMING_ROUNDS):
            for side in range(turn, turn + count):
                samples[side % count].append(seconds(side % count, calls))
        self.ctx.synchronize()
        return [statistics.median(self.worst(own)) for own in samples]


def bytes_beside_pytorch(device: torch.device) -> int:
    """The device memory in use, by the driver's count, that PyTorch's allocator does not hold."""
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info(device)
    return int(total - free - torch.cuda.memory_reserved(device))
