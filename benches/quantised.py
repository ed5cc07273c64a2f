"""The table of quantised weights beside bf16. `quantised.rs` measures it."""

from argparse import Namespace
from typing import Any

from programs import cargo_bench
from report import Figures, at_least, duration, measured_on, table


def goal(case: dict[str, Any], rows: int) -> float:
    """The least speed over bf16, or 0 if there is no goal."""
    if case["codes"] == "int8" and (rows == 1 or (rows == 512 and case["input"] == "int8")):
        return 1.7
    return 2.7 if (case["codes"], case["group"], rows) == ("int4", 128, 1) else 0.0


def name(case: dict[str, Any]) -> str:
    if case["group"] is None:
        scales = "per channel"
    elif case["block_rows"] == 1:
        scales = f"groups of {case['group']}"
    else:
        scales = f"blocks of {case['block_rows']}x{case['group']}"
    return f"{case['codes']}, {scales}" + (", zero points" if case["has_zero_point"] else "")


def measure(args: Namespace) -> Figures:
    rounds = args.rounds or 3
    cases = cargo_bench("quantised", args.world_size, rounds)

    def cell(case: dict[str, Any], found: dict[str, Any]) -> str:
        speed = at_least(found["speed"], goal(case, found["rows"]))
        return f"{duration(found['seconds'])}, {speed}"

    rows = [
        [
            name(case),
            case["input"] or "bf16",
            f"{case['size']:.2f}",
            *(cell(case, it) for it in case["by_rows"]),
        ]
        for case in cases
    ]
    plain = cases[0]["by_rows"]
    first = ["bf16", "bf16", "1", *(duration(it["bf16_seconds"]) for it in plain)]
    header = ["Weight", "Input", "Size", *(f"M = {it['rows']}" for it in plain)]
    return Figures(measured_on(f"{args.world_size} ranks, {rounds} rounds") + table(header, [first, *rows]))
