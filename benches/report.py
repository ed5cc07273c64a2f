"""Formats figures, and puts them in their places in the docs."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from programs import ROOT

PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"


@dataclass
class Figures:
    """What one part has measured."""

    text: str
    # The README's short form.
    summary: str | None = None
    draw: Callable[[], None] | None = None

    def write(self, part: str) -> None:
        for page, text in [(PAGE, self.text), (README, self.summary)]:
            if text is not None:
                replace(page, part, text)
        if self.draw:
            self.draw()


def replace(page: Path, part: str, text: str) -> None:
    section = rf"(<!-- {part} figures -->\n).*?(<!-- end -->)"
    updated, found = re.subn(section, lambda it: it[1] + text + it[2], page.read_text(), flags=re.DOTALL)
    if found != 1:
        sys.exit(f"{page} has no place for the {part} figures")
    page.write_text(updated)


def measured_on(details: str) -> str:
    """The sentence that starts the figures of a CPU part."""
    facts = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), flags=re.MULTILINE))
    name = facts.get("model name", os.uname().machine)
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    forced = f", forced to {isa} kernels" if (isa := os.environ.get("COC_CPU_ISA")) else ""
    return f"Measured on {name} with {len(os.sched_getaffinity(0))} cores{forced}: {details}.\n\n"


def duration(seconds: float) -> str:
    # Rounded first, or 999.6 µs would print with an exponent.
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1.0, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:.3g} {unit}"


def judged(text: str, met: bool) -> str:
    return text if met else f"**{text}** (missed)"


def at_least(ratio: float, goal: float) -> str:
    return judged(f"{ratio:.2f}", ratio >= goal)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def draw_bars(file: str, title: str, groups: list[str], series: dict[str, list[float]]) -> None:
    """Each series has a ratio for each group."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "coc-ops"})
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes, step = figure.subplots(), 0.84 / len(series)
    for index, (name, ratios) in enumerate(series.items()):
        places = [group + (index - (len(series) - 1) / 2) * step for group in range(len(groups))]
        bars = axes.barh(places, ratios, height=0.93 * step, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.set_xlabel(title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    figure.savefig(PAGE.with_name(file), metadata={"Date": None})
