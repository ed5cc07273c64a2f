"""The speed targets that need a card for each rank. They use all cards."""

import statistics

from .host import Host, Run
from .llama import HIDDEN, INTERMEDIATE, PREFILL_ROWS, shard
from .report import Row, micros

LEAST_SPEED_UP = 1.3
MOST_TIMES_NCCL = 0.5
MOST_RESERVE_SECONDS = 1.0
# Two timings of one plan differ by less than this.
MOST_TIMES_PLAIN = 1.03


def bench(host: Host, ops: str, k: int, n: int) -> Run:
    m = PREFILL_ROWS
    shape, calls = (f"{m // 128}x{k // 256}x{n // 256}", 3) if host.stand_in else (f"{m}x{k}x{n}", 100)
    arguments = ["bench", "--op", ops, "--dtype", "bf16", "--shape", shape, f"--iters={calls}"]
    return host.run_coc(arguments, host.spread(host.cards))


def overlap(host: Host, step: str) -> None:
    features = shard(INTERMEDIATE, host.cards)
    runs = [
        bench(host, "all_gather_matmul", HIDDEN, 2 * features),
        bench(host, "matmul_reduce_scatter,matmul_all_reduce", features, HIDDEN),
    ]
    rows, cells, judged = [row for run in runs for row in run.rows], [], []
    for row in rows:
        matmul, unfused, fused = row["gemm_seconds"], row["unfused_seconds"], row["seconds"]
        # Perfect overlap takes as long as the longer of the matmul and the collective.
        ratio, best = unfused / fused, unfused / max(matmul, unfused - matmul)
        in_reach = best >= LEAST_SPEED_UP
        if in_reach:
            judged.append(ratio)
        times = map(micros, [matmul, unfused, fused])
        cells.append([*times, f"{ratio:.3f}", f"{best:.3f}", "yes" if in_reach else "no", row["plan"]])
    headers = ["matmul (us)", "unfused (us)", "reserved (us)", "ratio", "best possible", "judged", "plan"]
    host.report.table(step, headers, rows, cells)
    host.report.details += [
        "The best possible ratio hides the shorter of the matmul and the collective (unfused less matmul)",
        f"behind the longer. A shape is judged only if that reaches {LEAST_SPEED_UP}.",
        "",
    ]
    if not host.can_judge_speed(step, runs):
        return
    left_out = f"perfect overlap could not reach {LEAST_SPEED_UP} on {len(rows) - len(judged)} of {len(rows)}"
    if not judged:
        return host.report.note("speed", step, "not judged", f"{left_out} shapes")
    mean = statistics.geometric_mean(judged)
    detail = f"{mean:.2f} times as fast in the geometric mean of {len(judged)} shapes; {left_out}"
    host.report.judge(step, mean >= LEAST_SPEED_UP, detail)


def all_reduce_with_norm(host: Host, step: str) -> None:
    run = host.run_torch("all-reduce", host.cards)
    ratios = [row["seconds"] / row["pytorch_seconds"] for row in run.rows]
    cells = [
        [micros(row["seconds"]), micros(row["pytorch_seconds"]), f"{ratio:.3f}", row["plan"]]
        for row, ratio in zip(run.rows, ratios, strict=True)
    ]
    host.report.table(step, ["ours (us)", "NCCL and a norm (us)", "ratio", "plan"], run.rows, cells)
    host.judge_ratios(step, run, MOST_TIMES_NCCL)


def proof(host: Host, step: str) -> None:
    """What `reserve` costs in time and memory, and whether its plans are worth having."""
    run = host.run_torch("reserve", host.cards)
    memory, reserves, calls = (
        [row for row in run.rows if row["kind"] == it] for it in ["memory", "reserve", "call"]
    )
    lines = [[row["after"], *(f"{row[key] / 2**20:.0f}" for key in ["reported", "taken"])] for row in memory]
    headers = ["after", "device_memory (MiB)", "taken, by the driver (MiB)"]
    host.report.bare_table(f"{step}: rank 0's memory", headers, lines)
    cells = [[f"{row['seconds']:.3f}", "yes" if row["connects"] else "no"] for row in reserves]
    host.report.table(f"{step}: its time", ["seconds", "makes connections"], reserves, cells)
    cells = [
        [
            micros(row["seconds"]),
            micros(row["plain_seconds"]),
            f"{times_plain(row):.3f}",
            row["plan"],
            row["reason"],
        ]
        for row in calls
    ]
    host.report.table(
        f"{step}: its plans", ["reserved (us)", "plain (us)", "ratio", "plan", "why"], calls, cells
    )
    if not host.can_judge_speed(step, [run]):
        return
    first, later = (max(row["seconds"] for row in reserves if row["connects"] == it) for it in [True, False])
    detail = (
        f"at most {later:.2f} s, against {MOST_RESERVE_SECONDS}; an op's first, which connects, {first:.2f} s"
    )
    host.report.judge(f"{step}, its time", later < MOST_RESERVE_SECONDS, detail)
    # The plain plan beside itself would only measure noise.
    ratios = [times_plain(row) for row in calls if not row["is_plain"]]
    if not ratios:
        return host.report.note("speed", f"{step}, its plans", "not judged", "every call took the plain plan")
    detail = f"the worst of {len(ratios)} calls on other plans takes {max(ratios):.3f} times as long as on the plain one"
    host.report.judge(f"{step}, its plans", max(ratios) <= MOST_TIMES_PLAIN, detail)


def times_plain(row: Row) -> float:
    return float(row["seconds"] / row["plain_seconds"])
