"""A rank's processor time in an all-reduce, beside our own scatter and gather, as the ranks grow in number."""

import sys
from argparse import Namespace

from programs import WORKERS, objects_of, python_package
from report import Figures, duration, judged, measured_on, table

SIZES = [2, 4, 8, 16, 32, 64, 128]
GOAL = 1.3


def measure(args: Namespace) -> Figures:
    rounds = args.rounds or 7
    command = [sys.executable, WORKERS / "sum_ranks.py", rounds, *(args.ranks or SIZES)]

    def ratio(seconds: float, baseline: float) -> str:
        return judged(f"{seconds / baseline:.2f}", seconds <= GOAL * baseline)

    rows = [
        [
            str(found["size"]),
            duration(found["fused_steps"]),
            ratio(found["fused"], found["fused_steps"]),
            duration(found["scatter"]),
            f"{found['grid'] / found['scatter']:.2f}",
            duration(found["plain_steps"]),
            ratio(found["plain"], found["plain_steps"]),
        ]
        for found in objects_of(*command, PYTHONPATH=python_package(args.module))
    ]
    fused = [
        "`matmul_reduce_scatter` + `all_gather`",
        "`matmul_all_reduce`",
        "`matmul_reduce_scatter`",
        "The 2D op",
    ]
    header = ["Ranks", *fused, "`reduce_scatter` + `all_gather`", "`all_reduce`"]
    return Figures(measured_on(f"the best of {rounds} rounds") + table(header, rows))
