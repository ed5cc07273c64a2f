"""The fused ops on GPUs, beside PyTorch's matmul and NCCL's collective in turn."""

import importlib.metadata
import json
import sys
from argparse import Namespace
from collections import defaultdict

from programs import WORKERS, build, objects_of, output_of
from report import Figures, draw_bars, duration, table

DTYPES = ["f32", "bf16", "f16"]
CASES = [
    ("matmul_all_reduce", "1x4096x8192"),
    ("matmul_all_reduce", "64x4096x8192"),
    ("matmul_all_reduce", "4096x4096x8192"),
    ("matmul_reduce_scatter", "4096x4096x8192"),
    ("all_gather_matmul", "4096x8192x4096"),
]


def measure(args: Namespace) -> Figures:
    coc, rounds = build("-p", "coc-cli", "--bin", "coc", "--features", "cuda"), args.rounds or 3
    [info] = objects_of(coc, "info", "--json", "--backend=cuda")
    if info["stand_in"]:
        sys.exit("these libraries are stand-ins, whose timings mean nothing")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={args.world_size}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # For each call and round: our seconds, the unfused plan's and the peer's.
    seconds: dict[tuple[str, str, str], list[tuple[float, float, float]]] = defaultdict(list)
    for _ in range(rounds):
        ours = {}
        for op, shape in CASES:
            flags = [
                f"--op={op}",
                f"--shape={shape}",
                f"--dtype={','.join(DTYPES)}",
                "--backend=cuda",
                "--json",
            ]
            for row in objects_of(coc, "bench", *flags, "--world-size", args.world_size):
                ours[op, shape, row["dtype"]] = row
        calls = [f"{':'.join(call)}:{row['weight_copies']}" for call, row in ours.items()]
        printed = output_of(*torchrun, WORKERS / "nccl_rank.py", *calls, OMP_NUM_THREADS="1")
        for (call, row), peer in zip(ours.items(), json.loads(printed.splitlines()[-1]), strict=True):
            seconds[call].append((row["seconds"], row["unfused_seconds"], peer))

    rows, speeds = [], defaultdict(list)
    for (op, shape, dtype), found in seconds.items():
        best = [min(side) for side in zip(*found, strict=True)]
        speeds[dtype].append(best[2] / best[0])
        rows.append([f"`{op}`", shape, dtype, *map(duration, best), f"{speeds[dtype][-1]:.2f}"])
    torch = importlib.metadata.version("torch")
    method = f"Measured on {info['devices'][0]}: {args.world_size} ranks, PyTorch {torch}, the best of {rounds} rounds."
    header = ["Op", "MxKxN", "dtype", "coc-ops", "Unfused", "PyTorch + NCCL", "Speed"]
    title, labels = "Speed over PyTorch with NCCL", [" ".join(case) for case in CASES]
    return Figures(
        f"{method}\n\n![{title}](performance-cuda.svg)\n\n{table(header, rows)}",
        draw=lambda: draw_bars("performance-cuda.svg", title, labels, speeds),
    )
