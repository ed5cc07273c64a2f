"""The report, which is rewritten whenever a verdict is added."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Row = dict[str, Any]
Topic = Literal["correctness", "speed"]


@dataclass
class Verdict:
    topic: Topic
    step: str
    word: str
    detail: str


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.title = "GPU check"
        self.started = time.monotonic()
        self.verdicts: list[Verdict] = []
        self.details: list[str] = []
        # The steps that have not ended, so that a report that is cut short cannot read as a pass.
        self.pending = ["host"]
        self.durations: list[str] = []

    def note(self, topic: Topic, step: str, word: str, detail: str) -> None:
        print(f"{word:10} {step}: {detail}", file=sys.stderr, flush=True)
        self.verdicts.append(Verdict(topic, step, word, detail))
        self.write()

    def judge(self, step: str, is_met: bool, detail: str) -> None:
        """A speed target."""
        self.note("speed", step, "passed" if is_met else "MISSED", detail)

    def finish(self, step: str, seconds: float) -> None:
        self.pending.remove(step)
        self.durations.append(f"{step}: {seconds:.0f} s")
        self.write()

    def table(self, title: str, headers: list[str], rows: list[Row], cells: list[list[str]]) -> None:
        """Adds each row's op and shape, and then its `cells`."""
        shapes = ([str(row[key]) for key in ["op", "m", "k", "n"]] for row in rows)
        lines = [[*shape, *own] for shape, own in zip(shapes, cells, strict=True)]
        self.bare_table(title, ["op", "M", "K", "N", *headers], lines)

    def bare_table(self, title: str, headers: list[str], lines: list[list[str]]) -> None:
        self.details += [f"## {title}", "", *map(table_line, [headers, ["---"] * len(headers), *lines]), ""]

    def overall(self, topic: Topic) -> str:
        """The worst verdict of the topic."""
        words = {verdict.word for verdict in self.verdicts if verdict.topic == topic}
        words |= {"incomplete"} if self.pending else set()
        return next(
            (word for word in ["FAILED", "MISSED", "incomplete", "passed"] if word in words), "not judged"
        )

    def write(self) -> None:
        lines = [f"# {self.title}", ""]
        lines += [f"{time.strftime('%Y-%m-%d %H:%M')}, {time.monotonic() - self.started:.0f} s.", ""]
        lines += [f"Correctness: {self.overall('correctness')}. Speed: {self.overall('speed')}.", ""]
        lines += [f"Not finished: {'; '.join(self.pending)}.", ""] if self.pending else []
        lines += ["| Topic | Step | Verdict | Detail |", "|---|---|---|---|"]
        lines += [table_line([it.topic, it.step, it.word, it.detail]) for it in self.verdicts]
        lines += ["", f"Time taken: {'; '.join(self.durations)}."] if self.durations else []
        self.path.write_text("\n".join([*lines, "", *self.details]))


def table_line(cells: list[str]) -> str:
    return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |"


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"
