"""This host's GPUs, and commands that run on them as ranks."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .report import Report, Row

MOST_RANKS = 8
# It is shorter than most steps, so that a hang is the library's own error and names the rank.
WAIT_SECONDS = 30
# A rank that is compiling, or runs under the sanitizer, keeps its peers waiting for longer.
PATIENT = {"COC_TIMEOUT": "90"}
# How long a killed rank may take to leave the GPU, where it would disturb the next step.
EXIT_SECONDS = 2
# A step sets these itself or must run without them.
NOT_INHERITED = {"COC_CHECKED", "COC_UNFUSED", "NCCL_HOSTID"}

Environment = dict[str, str]


@dataclass
class Run:
    """What all ranks of one command printed. `fault` is empty unless one failed before the deadline."""

    rows: list[Row]
    text: str
    fault: str
    out_of_time: bool


class Host:
    def __init__(self, coc: str, python: str, report: Report) -> None:
        self.coc, self.python, self.report = coc, python, report
        self.deadline = 0.0
        self.cards = 0
        self.stand_in = False

    def find(self) -> bool:
        """Whether there is a GPU to check."""
        run = self.run([self.coc, "info", "--backend", "cuda", "--json"], [{}])
        info = run.rows[0] if run.rows else {}
        if not info.get("available"):
            self.report.note("correctness", "host", "FAILED", info.get("reason") or run.fault or "no answer")
            return False
        self.cards, self.stand_in = min(len(info["devices"]), MOST_RANKS), info["stand_in"]
        if self.stand_in:
            self.report.title = "A rehearsal on stand-ins: no GPU ran, and no timing means anything"
        found = [f"{len(info['devices'])} x {info['devices'][0]}", *info["libraries"]]
        self.report.note("correctness", "host", "stand-in" if self.stand_in else "found", "; ".join(found))
        return True

    def spread(self, ranks: int) -> list[Environment]:
        """A card for each rank. With too few, all share one through NCCL, which must take them for hosts."""
        if ranks <= self.cards:
            return [place(rank, ranks, card=rank) for rank in range(ranks)]
        sockets = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
        sockets |= {"NCCL_RAS_ENABLE": "0", "NCCL_DEBUG": "WARN"}
        return [own | sockets | {"NCCL_HOSTID": f"rank-{own['RANK']}"} for own in on_one_card(ranks)]

    def run_coc(self, arguments: list[str], ranks: list[Environment], wrapper: tuple[str, ...] = ()) -> Run:
        command = [*wrapper, self.coc, *arguments, "--backend", "cuda", "--json"]
        return self.run(command, ranks, PATIENT if wrapper else {})

    def run_torch(self, task: str, ranks: int) -> Run:
        # PyTorch cannot run on the stand-ins, so a rehearsal has its tensors on the CPU.
        worker = str(Path(__file__).parents[1] / "gpu_check_torch.py")
        command = [self.python, worker, task, "--device", "cpu" if self.stand_in else "cuda"]
        # Inductor's pool of processes takes longer to start than these few kernels take to compile.
        settings = PATIENT | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return self.run(command, self.spread(ranks), settings)

    def run(self, command: list[str], ranks: list[Environment], settings: Environment | None = None) -> Run:
        """Starts `command` once for each rank, and ends all that it started by the step's deadline."""
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            tempfile.TemporaryFile("a+", errors="replace") as output,
            tempfile.TemporaryFile("a+", errors="replace") as errors,
        ):
            common = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
            common |= {"COC_TIMEOUT": str(WAIT_SECONDS)} | (settings or {})
            # Stand-ins are as slow as the host is busy.
            common |= {"COC_TIMEOUT": "600"} if self.stand_in else {}
            # With an empty cache every proof really runs, and the user's own cache stays as it is.
            common |= {"COC_JOB_ID": f"gpu-check-{uuid.uuid4().hex}", "COC_CACHE_DIR": folder}
            statuses = self.statuses(command, [common | own for own in ranks], output, errors)
            printed, complaints = lines_of(output), lines_of(errors)
        rows = [row for row in map(as_row, printed) if row is not None]
        said = [line for line in printed if as_row(line) is None]
        fault = f"exit statuses {statuses}" if any(statuses) else ""
        if fault or None in statuses:
            heading = f"## `{' '.join(command)}`: {fault or 'out of time'}"
            # The sanitizer's first finding is the cause, and so is a traceback's last line.
            self.report.details += [heading, "", "```", *said[:40], *complaints[-60:], "```", ""]
        return Run(rows, "\n".join(said + complaints), fault, None in statuses)

    def statuses(
        self, command: list[str], environments: list[Environment], output: IO[str], errors: IO[str]
    ) -> list[int | None]:
        """Each process's exit status, or None if it was still running at the deadline."""
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for own in environments:
                processes.append(
                    subprocess.Popen(command, env=own, stdout=output, stderr=errors, start_new_session=True)
                )
            wait_until(self.deadline, processes)
            return [process.poll() for process in processes]
        finally:
            for process in processes:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            wait_until(time.monotonic() + EXIT_SECONDS, processes)

    def can_judge_speed(self, step: str, runs: list[Run]) -> bool:
        """A timed call that is wrong, or fails, counts against correctness."""
        rows = [row for run in runs for row in run.rows]
        faults = [f"{row['op']} at M = {row['m']}: {row['wrong']} wrong" for row in rows if row.get("wrong")]
        faults += [run.fault for run in runs if run.fault]
        if faults:
            self.report.note("correctness", step, "FAILED", "; ".join(faults[:5]))
        elif any(run.out_of_time for run in runs) or not rows:
            self.report.note("speed", step, "incomplete", f"{len(rows)} shapes were timed before it ended")
        elif self.stand_in:
            self.report.note("speed", step, "stand-in", f"{len(rows)} shapes ran")
        else:
            return True
        return False

    def judge_ratios(self, step: str, run: Run, most: float) -> None:
        if self.can_judge_speed(step, [run]):
            ratios = [row["seconds"] / row["pytorch_seconds"] for row in run.rows]
            mean = statistics.geometric_mean(ratios)
            detail = (
                f"{mean:.3f} times as long in the geometric mean of {len(ratios)} shapes, against "
                f"{most}; the worst is {max(ratios):.3f}"
            )
            self.report.judge(step, mean <= most, detail)


def place(rank: int, ranks: int, card: int) -> Environment:
    return {"RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_RANK": str(card)}


def on_one_card(ranks: int) -> list[Environment]:
    """Such ranks have no NCCL, and reach each other only through the peer kernel."""
    return [place(rank, ranks, card=0) for rank in range(ranks)]


def wait_until(deadline: float, processes: list[subprocess.Popen[bytes]]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(max(deadline - time.monotonic(), 0))


def lines_of(file: IO[str]) -> list[str]:
    file.seek(0)
    return file.read().splitlines()


def as_row(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None
