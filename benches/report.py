"""The tables and the chart of docs/performance.md."""

from pathlib import Path

from measure import ALL_REDUCE, CPU_CASES, DTYPES, EMPTY, GPU_CASES, SWEEP, Case, Results

# Our speed over the faster peer's in f32, for f32 and for the 16-bit dtypes. All others are 1.
GOALS = {"1x2048x4096": (1.0, 2.5), "1x384x768": (1.4, 2.0), "8x2048x4096": (2.4, 3.0)}


def duration(seconds: float) -> str:
    # Rounded first, or 999.6 µs would print with an exponent.
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1.0, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:.3g} {unit}"


def judged(text: str, met: bool) -> str:
    return text if met else f"**{text}** (missed)"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def label(case: Case) -> str:
    return f"{case.op.replace('matmul', '').strip('_').replace('_', '-')} {case.shape}"


def speed_up(results: Results, case: Case, dtype: str) -> float:
    if results.backend == "cuda":
        peer = results.seconds["nccl", case, dtype]
    else:
        peer = min(results.seconds[name, case, "f32"] for name in ["numpy", "gloo"])
    return peer / results.seconds["nk seconds", case, dtype]


def beside_peers(results: Results) -> str:
    rows = []
    for case in CPU_CASES:
        for dtype in DTYPES:
            ratio, goal = speed_up(results, case, dtype), GOALS.get(case.shape, (1.0, 1.0))[dtype != "f32"]
            ours, torch = (duration(results.seconds[who, case, dtype]) for who in ["nk seconds", "gloo"])
            numpy = duration(results.seconds["numpy", case, dtype]) if dtype == "f32" else ""
            rows.append(
                [label(case), dtype, ours, numpy, torch, judged(f"{ratio:.2f}", ratio >= goal), f"{goal}"]
            )
    header = [
        "Op, MxKxN",
        "dtype",
        "coc-ops",
        "numpy + Open MPI",
        "PyTorch + gloo",
        "Speed over the f32 peer",
        "Goal",
    ]
    return table(header, rows)


def beside_itself(results: Results) -> str:
    rows = []
    for case in CPU_CASES:
        m, k, n = case.extents()
        for dtype in DTYPES:
            variants = ["nk seconds", "nk gemm_seconds", "nk unfused_seconds", "kn seconds"]
            ours, matmul, unfused, kn = (results.seconds[who, case, dtype] for who in variants)
            peak = 2 * m * k * n / ours / results.limits["peak_flops"]
            weight_rate = k * n * (4 if dtype == "f32" else 2) / ours / 1e9
            rows.append(
                [
                    label(case),
                    dtype,
                    judged(f"{peak:.0%}", peak >= 0.85 or m != 512),
                    f"{weight_rate:.0f}" if m <= 8 else "",
                    judged(f"{ours / matmul:.2f}", ours <= 1.05 * matmul or m != 512),
                    judged(f"{ours / unfused:.2f}", ours <= 1.05 * unfused),
                    judged(f"{kn / ours:.2f}", kn <= 1.15 * ours),
                ]
            )
    header = [
        "Op, MxKxN",
        "dtype",
        "Of FMA peak",
        "Weight GB/s",
        "Time / its matmul's",
        "Time / unfused",
        "`kn` / `nk`",
    ]
    return table(header, rows)


def by_rows(results: Results) -> str:
    cases, rows = [Case(ALL_REDUCE, shape) for shape in SWEEP], []
    for dtype in DTYPES:
        per_row = [results.seconds["nk seconds", case, dtype] / case.extents()[0] * 1e6 for case in cases]
        before = [per_row[0], *per_row[:-1]]
        rows.append(
            [
                dtype,
                *(judged(f"{now:.0f}", now <= 1.1 * was) for now, was in zip(per_row, before, strict=True)),
            ]
        )
    return table(["M", *(str(case.extents()[0]) for case in cases)], rows)


def text(results: Results, machine: str, rounds: int) -> str:
    method = f"Measured on {machine}, with {results.size} ranks; each figure is the best of {rounds} rounds."
    if results.backend == "cuda":
        rows = [
            [
                label(case),
                dtype,
                *(
                    duration(results.seconds[who, case, dtype])
                    for who in ["nk seconds", "nk unfused_seconds", "nccl"]
                ),
                f"{speed_up(results, case, dtype):.2f}",
            ]
            for case in GPU_CASES
            for dtype in DTYPES
        ]
        header = ["Op, MxKxN", "dtype", "coc-ops", "Unfused", "PyTorch + NCCL", "Speed over PyTorch"]
        return f"{method}\n\n![Speed over PyTorch](performance-cuda.svg)\n\n{table(header, rows)}"
    peak, bandwidth = results.limits["peak_flops"] / 1e9, results.limits["bytes_per_second"] / 1e9
    alone, together = (
        results.seconds["nk seconds", Case(op, EMPTY), "bf16"] for op in ["pure_matmul", ALL_REDUCE]
    )
    return "\n".join(
        [
            method,
            f"With all ranks' cores busy, one core peaks at {peak:.0f} GFLOP/s and reads memory at {bandwidth:.0f} GB/s.\n",
            "![Speed over the faster peer in f32](performance-cpu.svg)\n",
            "### Beside the peers\n",
            beside_peers(results),
            "### Beside the machine and itself\n",
            "The goals: at M = 512, 85% of peak and 1.05 times the matmul alone; always, 1.05 times the unfused plan,",
            "and 1.15 for `kn` weights.\n",
            beside_itself(results),
            "### Microseconds for each row of an all-reduce at Mx2048x4096\n",
            "The goal: no rise of more than 10% from one M to the next.\n",
            by_rows(results),
            "### The cost of a call\n",
            f"Validation and plan look-up take {judged(duration(alone), alone < 1e-6)}; the goal is 1 µs. With the",
            f"comparison across ranks, an empty all-reduce takes {duration(together)}.\n",
        ]
    )


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "coc-ops"})
    on_gpu = results.backend == "cuda"
    cases = GPU_CASES if on_gpu else CPU_CASES
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for index, dtype in enumerate(DTYPES):
        places = [row + (index - 1) * 0.28 for row in range(len(cases))]
        bars = axes.barh(places, [speed_up(results, case, dtype) for case in cases], height=0.26, label=dtype)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), [label(case) for case in cases])
    axes.invert_yaxis()
    axes.set_xlabel("Speed over " + ("PyTorch with NCCL" if on_gpu else "the faster peer in f32"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})
