"""The table of what a residual and norm, a gate, and an f32 input cost. `fusion.rs` measures it."""

import json
import tempfile
from typing import Any

from measure import output_of
from report import duration, judged, table

GOAL = 1.05


def text(size: int, rounds: int) -> str:
    arguments = ["--world-size", str(size), "--rounds", str(rounds)]
    command = ["cargo", "bench", "-p", "coc-ops", "--bench", "fusion", "--", *arguments]
    # An empty cache keeps every call untuned.
    with tempfile.TemporaryDirectory() as cache:
        found = json.loads(output_of(command, COC_CACHE_DIR=cache))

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
        for case in sorted(found["cases"], key=lambda case: int(case["rows"]))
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
    method = f"Measured on {found['machine']}, with {size} ranks, over {rounds} rounds."
    return f"{method}\n\n{table(header, rows)}"
