"""Times coc-ops beside its peers, in interleaved rounds. Start it through benches/compare."""

import argparse
import importlib.metadata
import re
import sys
import tempfile

import report
from measure import ROOT, Results, output_of


def describe_machine(results: Results) -> str:
    info = results.ask_coc("info")[0]
    if info["stand_in"]:
        sys.exit("these libraries are stand-ins, whose timings mean nothing")
    peers = [f"PyTorch {importlib.metadata.version('torch')}"]
    if results.backend == "cpu":
        mpi = output_of(["mpirun", "--version"]).splitlines()[0].split()[-1]
        peers += [f"numpy {importlib.metadata.version('numpy')}", f"Open MPI {mpi}"]
    return f"{info['devices'][0]} ({', '.join(peers)})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__)
    parser.add_argument("--coc", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as cache:
        results = Results(args.coc, args.backend, args.world_size, cache)
        machine = describe_machine(results)
        for number in range(1, args.rounds + 1):
            print(f"round {number} of {args.rounds}", file=sys.stderr)
            results.run_round()
    text = report.text(results, machine, args.rounds)
    print(text)
    if args.write:
        page = ROOT / "docs/performance.md"
        section = rf"(<!-- {args.backend} figures -->\n).*?(<!-- end -->)"
        updated, found = re.subn(section, lambda it: it[1] + text + it[2], page.read_text(), flags=re.DOTALL)
        if found != 1:
            sys.exit(f"{page} has no place for the {args.backend} figures")
        report.draw(results, page.with_name(f"performance-{args.backend}.svg"))
        page.write_text(updated)


if __name__ == "__main__":
    main()
