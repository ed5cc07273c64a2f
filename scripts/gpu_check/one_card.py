"""The speed targets that one card can show."""

import statistics

from .host import Host
from .report import micros

MOST_TIMES_PYTORCH = 1.02
MOST_TIMES_SCALED_MM = 1.05
LEAST_BANDWIDTH = 0.75
LEAST_GAIN_ON_COMPILED = 1.1


def beside_pytorch(host: Host, step: str) -> None:
    run = host.run_torch("speed", 1)
    times = [(row["seconds"], row["pytorch_seconds"]) for row in run.rows]
    cells = [[micros(ours), micros(theirs), f"{ours / theirs:.3f}"] for ours, theirs in times]
    host.report.table(step, ["ours (us)", "PyTorch (us)", "ratio"], run.rows, cells)
    host.judge_ratios(step, run, MOST_TIMES_PYTORCH)


def fp8_beside_pytorch(host: Host, step: str) -> None:
    run = host.run_torch("fp8", 1)
    if run.rows and "skipped" in run.rows[0]:
        return host.report.note("speed", step, "skipped", run.rows[0]["skipped"])
    cells = []
    for row in run.rows:
        ours, theirs, product = row["seconds"], row["pytorch_seconds"], row["product_seconds"]
        cells.append([row["scales"], *map(micros, [ours, theirs, product]), f"{ours / theirs:.3f}"])
    headers = ["scales", "ours (us)", "cast and _scaled_mm (us)", "_scaled_mm alone (us)", "ratio"]
    host.report.table(step, headers, run.rows, cells)
    host.judge_ratios(step, run, MOST_TIMES_SCALED_MM)


def int4_bandwidth(host: Host, step: str) -> None:
    run = host.run_torch("int4", 1)
    cells = [[micros(row["seconds"]), f"{row['bytes'] / row['seconds'] / 1e9:.0f}"] for row in run.rows]
    host.report.table(step, ["ours (us)", "GB/s"], run.rows, cells)
    if host.can_judge_speed(step, [run]):
        rate = sum(row["bytes"] for row in run.rows) / sum(row["seconds"] for row in run.rows)
        peak = run.rows[0]["peak_bytes_per_second"]
        detail = f"{rate / peak:.1%} of the memory's {peak / 1e9:.0f} GB/s, against {LEAST_BANDWIDTH:.0%}"
        host.report.judge(step, rate >= LEAST_BANDWIDTH * peak, detail)


def beside_compiled(host: Host, step: str) -> None:
    """A gated call and a normed one are judged apart, so that neither can make up for the other."""
    run = host.run_torch("decode", 1)
    cells = []
    for row in run.rows:
        ours, theirs, product = row["seconds"], row["pytorch_seconds"], row["product_seconds"]
        cells.append([row["with"], *map(micros, [ours, theirs, product]), f"{theirs / ours:.3f}"])
    headers = ["with", "ours (us)", "compiled (us)", "torch.mm alone (us)", "speed-up"]
    host.report.table(step, headers, run.rows, cells)
    if not host.can_judge_speed(step, [run]):
        return
    for kind in ["a gate", "a norm"]:
        rows = [row for row in run.rows if row["with"] == kind]
        gain, best = (
            statistics.geometric_mean(row["pytorch_seconds"] / row[key] for row in rows)
            for key in ["seconds", "product_seconds"]
        )
        detail = (
            f"{gain:.3f} times as fast in the geometric mean of {len(rows)} shapes, against "
            f"{LEAST_GAIN_ON_COMPILED}; PyTorch's matmul alone is {best:.3f} times as fast"
        )
        host.report.judge(f"{step}, with {kind}", gain >= LEAST_GAIN_ON_COMPILED, detail)
