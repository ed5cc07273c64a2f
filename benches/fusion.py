"""The table of what a residual and norm, a gate, and an f32 input cost. `fusion.rs` measures it."""

from argparse import Namespace
from typing import Any

from programs import cargo_bench
from report import Figures, duration, judged, measured_on, table

GOAL = 1.05


def measure(args: Namespace) -> Figures:
    rounds = args.rounds or 2
    cases = cargo_bench("fusion", args.world_size, rounds)

    def ratio(case: dict[str, Any], name: str) -> str:
        return judged(f"{case[name]:.3f}", case[name] <= GOAL)

    rows = [
        [
            str(case["rows"]),
            case["dtype"],
            f"`{case['layout']}`",
            duration(case["all_reduce_seconds"]),
            ratio(case, "normed"),
            "" if case["dtype"] == "f32" else ratio(case, "f32_input"),
            duration(case["matmul_seconds"]),
            ratio(case, "gated"),
        ]
        for case in sorted(cases, key=lambda case: int(case["rows"]))
    ]
    header = [
        "M",
        "dtype",
        "Layout",
        "All-reduce",
        "With residual and norm",
        "With an f32 input",
        "Matmul",
        "Gated",
    ]
    return Figures(measured_on(f"{args.world_size} ranks, {rounds} rounds") + table(header, rows))
