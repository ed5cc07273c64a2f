"""The steps that judge results."""

import os
import re
import shutil

from .host import Environment, Host, Run, on_one_card

# compute-sanitizer starts its own lines with these signs. A memory error gives the kernel's address.
SANITIZER_REFUSAL = re.compile(
    r"^=+ (.*(?:Device not supported|Failed to initialize|Internal Sanitizer Error).*)$", re.MULTILINE
)
SANITIZER_FINDING = re.compile(r"^=+ +(?:Invalid |at .*0x)", re.MULTILINE)
PEER_CHECKS = ["check", "--filter", "peer"]


def conformance(host: Host, step: str, ranks: int) -> None:
    # Ranks on one card take turns on it, which leaves time for one dtype, and on four for one mode.
    shared = ranks > host.cards
    flags = (["--filter", "bf16"] if shared else []) + (
        ["--reduction", "fast"] if shared and ranks > 2 else []
    )
    step += f", on one card, `{' '.join(flags)}`" if shared else ""
    judge(host, step, host.run_coc(["check", *flags], host.spread(ranks)))


def package(host: Host, step: str, ranks: int) -> None:
    judge(host, step, host.run_torch("checks", ranks))


def peer_kernel(host: Host, step: str, ranks: list[Environment]) -> None:
    judge(host, step, host.run_coc(PEER_CHECKS, ranks), needed="graph")


def sanitized_peer_kernel(host: Host, step: str, ranks: int) -> None:
    """Each rank is a process with a sanitizer of its own, so a blocking launch cannot keep a peer's from starting."""
    options = ["--tool", "memcheck", "--kernel-name", "kns=coc_peer"]
    if run := sanitized(host, step, options, [*PEER_CHECKS, "--reduction", "fast"], on_one_card(ranks)):
        judge(host, step, run, needed="graph")


def sanitized_kernels(host: Host, step: str, tool: str, checks: str) -> None:
    """Runs the checks whose names contain `checks` under one of compute-sanitizer's tools."""
    arguments = ["check", "--reduction", "fast", "--filter", checks]
    if run := sanitized(host, step, ["--tool", tool], arguments, host.spread(1)):
        judge(host, step, run)


def sanitized(
    host: Host, step: str, options: list[str], arguments: list[str], ranks: list[Environment]
) -> Run | None:
    """`coc` under compute-sanitizer, or None if the step is skipped."""
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    tool = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if tool is None or host.stand_in:
        host.report.note("correctness", step, "skipped", "it needs a real GPU and the CUDA toolkit")
        return None
    # The library asks for things that may be refused, and handles that.
    options = [*options, "--report-api-errors", "no"] if "memcheck" in options else options
    run = host.run_coc(
        arguments, ranks, (tool, *options, "--target-processes", "all", "--error-exitcode", "1")
    )
    if (refusal := SANITIZER_REFUSAL.search(run.text)) and not SANITIZER_FINDING.search(run.text):
        host.report.note("correctness", step, "skipped", f"the tool cannot run here: {refusal[1]}")
        return None
    return run


def judge(host: Host, step: str, run: Run, needed: str = "") -> None:
    """For a command that prints a row for each check. One with `needed` in its name must have passed."""
    passed = [row["check"] for row in run.rows if row["outcome"] == "passed"]
    skipped = [row["detail"] for row in run.rows if row["outcome"] == "skipped"]
    bad = [row for row in run.rows if row["outcome"] not in ["passed", "skipped"]]
    summary = [f"{len(passed)} passed, {len(bad)} failed, {len(skipped)} skipped"]
    summary += [f"{row['check']}: {row['detail']}" for row in bad[:5]]
    summary += [f"skipped since {reason}" for reason in sorted(set(skipped))]
    summary += [run.fault, "it ran out of time" if run.out_of_time else ""]
    if bad or run.fault:
        word = "FAILED"
    elif run.out_of_time:
        word = "incomplete"
    elif any(needed in name for name in passed):
        word = "passed"
    else:
        word = "FAILED"
        summary += [needed and f'no check with "{needed}" in its name passed']
    host.report.note("correctness", step, word, "; ".join(filter(None, summary)))
