"""Times coc-ops beside its peers, in interleaved rounds. docs/performance.md has the method."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import all_reduce
import cuda
import fusion
import linears
import llama
import quantised
from report import Figures

CPU_PARTS: dict[str, Callable[[argparse.Namespace], Figures]] = {
    "linears": linears.with_goals,
    "formats": linears.without_goals,
    "llama": llama.measure,
    "all-reduce": all_reduce.measure,
    "fusion": fusion.measure,
    "quantised": quantised.measure,
}
FORMATS = {"linears": list(linears.GOALS), "formats": linears.OTHERS, "llama": list(llama.FORMATS)}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--backend", choices=["cpu", "cuda"], default="cpu")
    add("--only", nargs="+", choices=CPU_PARTS, help="the CPU's parts to run [default: all]")
    add("--write", action="store_true", help="update docs/performance.md, its chart and the README")
    add("--world-size", type=count, default=2, help="the ranks, in all parts but all-reduce [default: 2]")
    add("--rounds", type=count, help="[default: each part's own]")
    add("--format", nargs="+", choices=sorted(set().union(*FORMATS.values())), help="of one part")
    add("--rows", nargs="+", type=count, metavar="M", help="of linears and formats")
    add("--ranks", nargs="+", type=count, metavar="W", help="of all-reduce")
    add("--llama-tp", type=file, metavar="FILE", help="time this llama-tp, and build none")
    add("--module", type=file, metavar="FILE", help="time this libcoc_python.so, and build none")
    args = parser.parse_args()
    if args.backend == "cuda" and args.only:
        parser.error("--only names parts of the CPU's figures")
    if args.write and (args.format or args.rows or args.ranks):
        parser.error("--write needs whole tables, so it takes no --format, --rows or --ranks")
    if args.backend == "cpu" and args.world_size > len(os.sched_getaffinity(0)):
        parser.error(f"--world-size {args.world_size} needs a core for each rank")
    for name in args.format or []:
        if not args.only or any(name not in FORMATS.get(part, []) for part in args.only):
            parts = " or ".join(part for part in FORMATS if name in FORMATS[part])
            parser.error(f"--format {name} needs --only {parts}")
    return args


def main() -> None:
    args = parse()
    parts = {name: CPU_PARTS[name] for name in args.only or CPU_PARTS}
    for name, measure in ({"cuda": cuda.measure} if args.backend == "cuda" else parts).items():
        figures = measure(args)
        print(f"## {name}\n\n{figures.text}", flush=True)
        if args.write:
            figures.write(name)


if __name__ == "__main__":
    main()
