"""Our whole `matmul_all_reduce` beside the peers' matmuls alone, and beside the memory limit."""

import importlib.metadata
import statistics
import sys
from argparse import Namespace
from dataclasses import dataclass

from programs import BEST_MALLOC, SCRATCH, WORKERS, objects_of, output_of, python_package
from report import Figures, at_least, draw_bars, duration, judged, measured_on, table

# Our speed over the fastest peer's.
GOALS = {"bf16": 1.0, "W8A8": 1.0, "W4A16": 1.25}
ROWS = [1, 4, 8, 16, 64, 512]
# Our rate of reading the weight, over the memory limit.
MEMORY_GOALS = {"bf16": 0.9, "W8A8": 0.9}
OTHERS = ["f32", "f16", "bf16-nk", "bf16-kn", "W8A16"]
OTHER_ROWS = [1, 8, 512]


@dataclass
class Case:
    """The seconds of a call are given for each round."""

    format: str
    rows: int
    ours: list[float]
    our_matmul: list[float]
    peers: dict[str, list[float]]
    weight_bytes: int
    # In bytes a second for each core, or None with many rows.
    memory_limit: float | None

    @property
    def peer(self) -> str:
        return min(self.peers, key=lambda name: min(self.peers[name]))

    @property
    def speed(self) -> float:
        return min(self.peers[self.peer]) / min(self.ours)

    def cells(self) -> list[str]:
        theirs, memory = self.peers[self.peer], ["", "", ""]
        if self.memory_limit:
            floor = self.weight_bytes / self.memory_limit
            share, alone = floor / min(self.ours), floor / min(self.our_matmul)
            met = share >= MEMORY_GOALS.get(self.format, 0)
            memory = [f"{self.memory_limit / 1e9:.1f}", judged(f"{share:.0%}", met), f"{alone:.0%}"]
        typical = statistics.median(their / our for our, their in zip(self.ours, theirs, strict=True))
        speeds = [at_least(self.speed, GOALS.get(self.format, 0)), f"{typical:.2f}"]
        times = [duration(min(self.ours)), duration(min(self.our_matmul)), self.peer, duration(min(theirs))]
        return [self.format, str(self.rows), *times, *speeds, *memory]


def measure(args: Namespace, formats: list[str], rows: list[int], rounds: int) -> tuple[list[Case], str]:
    limits = f"{SCRATCH.name}/limits.so"
    output_of("cc", "-O3", "-march=native", "-shared", "-fPIC", WORKERS / "limits.c", "-o", limits)

    def run(name: str, rows: list[int]) -> list[Case]:
        found = objects_of(
            *[sys.executable, WORKERS / "linear_ranks.py", limits, args.world_size, rounds],
            *[name, ",".join(map(str, rows))],
            PYTHONPATH=python_package(args.module),
            GLIBC_TUNABLES=BEST_MALLOC,
            THP_MEM_ALLOC_ENABLE="1",
            OMP_NUM_THREADS="1",
            MKL_NUM_THREADS="1",
            ONEDNN_CACHE_CONTEXT_UNSAFE="1",
        )
        return [Case(**case) for case in found]

    cases, rows = [], args.rows or rows
    for name in args.format or formats:
        # PyTorch caches an int8 primitive by its weight's address alone, so each M needs a process of its own.
        for some in [[count] for count in rows] if name == "W8A8" else [rows]:
            cases += run(name, some)
    torch, numpy = map(importlib.metadata.version, ["torch", "numpy"])
    least, most = (pick(len(case.ours) for case in cases) for pick in (min, max))
    count = most if least == most else f"{least} to {most}"
    method = measured_on(f"{args.world_size} ranks, PyTorch {torch}, numpy {numpy}, {count} rounds")
    header = [
        "Format",
        "M",
        "coc-ops",
        "Its matmul alone",
        "Fastest peer",
        "Its time",
        "Speed",
        "Median speed",
        "Memory, GB/s",
        "Of that",
        "Matmul alone",
    ]
    return cases, method + table(header, [case.cells() for case in cases])


def with_goals(args: Namespace) -> Figures:
    cases, text = measure(args, list(GOALS), ROWS, args.rounds or 50)
    speeds = {name: [case.speed for case in cases if case.format == name] for name in GOALS}
    columns = [f"M = {rows}" for rows in ROWS]
    summary = [[name, *(at_least(speed, goal) for speed in speeds[name])] for name, goal in GOALS.items()]
    title = "Speed of our matmul and all-reduce, over the fastest peer's matmul alone"
    return Figures(
        text,
        table(["Format", *columns], summary),
        lambda: draw_bars("performance-cpu.svg", title, columns, speeds),
    )


def without_goals(args: Namespace) -> Figures:
    return Figures(measure(args, OTHERS, OTHER_ROWS, args.rounds or 25)[1])
