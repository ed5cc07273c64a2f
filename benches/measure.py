"""Runs `coc` and the peers in turn, and keeps each one's best round."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
DTYPES = ["f32", "bf16", "f16"]
ALL_REDUCE = "matmul_all_reduce"
SWEEP = [f"{1 << power}x2048x4096" for power in range(10)]
# A product with no elements leaves only validation and the plan's look-up.
EMPTY = "0x64x64"


class Case(NamedTuple):
    op: str
    shape: str

    def extents(self) -> list[int]:
        return [int(extent) for extent in self.shape.split("x")]


CPU_CASES = [
    Case(ALL_REDUCE, "1x2048x4096"),
    Case(ALL_REDUCE, "1x384x768"),
    Case(ALL_REDUCE, "8x2048x4096"),
    Case(ALL_REDUCE, "512x2048x4096"),
    Case("matmul_reduce_scatter", "512x2048x4096"),
    Case("all_gather_matmul", "512x4096x2048"),
    Case(ALL_REDUCE, "1024x384x768"),
]
GPU_CASES = [
    Case(ALL_REDUCE, "1x4096x8192"),
    Case(ALL_REDUCE, "64x4096x8192"),
    Case(ALL_REDUCE, "4096x4096x8192"),
    Case("matmul_reduce_scatter", "4096x4096x8192"),
    Case("all_gather_matmul", "4096x8192x4096"),
]


def output_of(command: list[str], **variables: str) -> str:
    # These two force an old kernel on OpenBLAS, which would flatter us.
    slowing = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
    environment = {name: value for name, value in os.environ.items() if name not in slowing} | variables
    ended = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800, check=False
    )
    if ended.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def cargo_bench(name: str, size: int, rounds: int) -> tuple[list[dict[str, Any]], str]:
    """The cases of a benchmark that takes turns, and a sentence on where they were measured."""
    arguments = ["--world-size", str(size), "--rounds", str(rounds)]
    command = ["cargo", "bench", "-p", "coc-ops", "--bench", name, "--", *arguments]
    # An empty cache keeps every call untuned.
    with tempfile.TemporaryDirectory() as cache:
        found = json.loads(output_of(command, COC_CACHE_DIR=cache))
    return found["cases"], f"Measured on {found['machine']}, with {size} ranks, over {rounds} rounds."


@dataclass
class Results:
    """The best seconds by who ran, case and dtype. `who` is a peer, or a layout and a variant of ours."""

    coc: str
    backend: str
    size: int
    cache: str
    seconds: dict[tuple[str, Case, str], float] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)

    def keep(self, who: str, case: Case, dtype: str, seconds: float) -> None:
        self.seconds[who, case, dtype] = min(seconds, self.seconds.get((who, case, dtype), seconds))

    def ask_coc(self, *arguments: str) -> list[dict[str, Any]]:
        # An empty cache keeps our side untuned.
        lines = output_of(
            [self.coc, *arguments, "--json", "--backend", self.backend], COC_CACHE_DIR=self.cache
        )
        return [json.loads(line) for line in lines.splitlines()]

    def run_ours(self, case: Case, layout: str, dtypes: Iterable[str], *flags: str) -> None:
        call = [
            "--op",
            case.op,
            "--shape",
            case.shape,
            "--dtype",
            ",".join(dtypes),
            "--weight-layout",
            layout,
        ]
        for row in self.ask_coc("bench", *call, "--world-size", str(self.size), "--threads", "1", *flags):
            for variant in ["seconds", "unfused_seconds", "gemm_seconds"]:
                self.keep(f"{layout} {variant}", case, row["dtype"], row[variant])

    def run_peer(self, peer: str, cases: list[Case], dtypes: list[str]) -> None:
        if peer == "numpy":
            as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
            launcher = ["mpirun", *as_root, "--oversubscribe", "-n", str(self.size), sys.executable]
        else:
            launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={self.size}"]
            launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        calls = [(case, dtype) for case in cases for dtype in dtypes]
        command = [*launcher, "benches/peer.py", peer, *(f"{c.op}:{c.shape}:{dtype}" for c, dtype in calls)]
        printed = output_of(command, OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        for (case, dtype), seconds in zip(calls, json.loads(printed.splitlines()[-1]), strict=True):
            self.keep(peer, case, dtype, seconds)

    def run_limits(self) -> None:
        """One copy on each rank's core at once, since the cores share memory and power."""
        built = output_of(
            ["cargo", "bench", "-p", "coc-ops", "--bench", "limits", "--no-run", "--message-format=json"]
        )
        program = [path for line in built.splitlines() if (path := json.loads(line).get("executable"))][-1]
        copies = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(self.size)]
        found = [json.loads(copy.communicate(timeout=120)[0]) for copy in copies]
        for name in found[0]:
            self.limits[name] = max(self.limits.get(name, 0.0), min(one[name] for one in found))

    def run_round(self) -> None:
        if self.backend == "cuda":
            for case in GPU_CASES:
                self.run_ours(case, "nk", DTYPES)
            self.run_peer("nccl", GPU_CASES, DTYPES)
            return
        self.run_limits()
        for case in CPU_CASES:
            self.run_peer("numpy", [case], ["f32"])
            self.run_ours(case, "nk", DTYPES)
            self.run_ours(case, "kn", DTYPES)
        self.run_peer("gloo", CPU_CASES, DTYPES)
        for case in (Case(ALL_REDUCE, shape) for shape in SWEEP):
            if case not in CPU_CASES:
                self.run_ours(case, "nk", DTYPES, "--iters", "7")
        self.run_ours(Case("pure_matmul", EMPTY), "nk", ["bf16"], "--iters", "300000")
        self.run_ours(Case(ALL_REDUCE, EMPTY), "nk", ["bf16"], "--iters", "300000")
