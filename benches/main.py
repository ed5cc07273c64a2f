"""Times coc-ops beside its peers, in interleaved rounds. Start it through benches/compare."""

import argparse
import importlib.metadata
import re
import sys
import tempfile

import fusion
import quantised
import report
from measure import ROOT, Results, output_of

PAGE = ROOT / "docs/performance.md"
# The CPU's tables that need no peer.
OWN_TABLES = {"fusion": fusion.text, "quantised": quantised.text}


def describe_machine(results: Results) -> str:
    info = results.ask_coc("info")[0]
    if info["stand_in"]:
        sys.exit("these libraries are stand-ins, whose timings mean nothing")
    peers = [f"PyTorch {importlib.metadata.version('torch')}"]
    if results.backend == "cpu":
        mpi = output_of(["mpirun", "--version"]).splitlines()[0].split()[-1]
        peers += [f"numpy {importlib.metadata.version('numpy')}", f"Open MPI {mpi}"]
    return f"{info['devices'][0]} ({', '.join(peers)})"


def publish(name: str, text: str, write: bool) -> None:
    """Prints the figures, and on request puts them in their place on the page."""
    print(text)
    if write:
        section = rf"(<!-- {name} figures -->\n).*?(<!-- end -->)"
        updated, found = re.subn(section, lambda it: it[1] + text + it[2], PAGE.read_text(), flags=re.DOTALL)
        if found != 1:
            sys.exit(f"{PAGE} has no place for the {name} figures")
        PAGE.write_text(updated)


def compare_with_peers(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as cache:
        results = Results(args.coc, args.backend, args.world_size, cache)
        machine = describe_machine(results)
        for number in range(1, args.rounds + 1):
            print(f"round {number} of {args.rounds}", file=sys.stderr)
            results.run_round()
    publish(args.backend, report.text(results, machine, args.rounds), args.write)
    if args.write:
        report.draw(results, PAGE.with_name(f"performance-{args.backend}.svg"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__)
    parser.add_argument("--coc", help=argparse.SUPPRESS)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    only = parser.add_mutually_exclusive_group()
    for name, what in [
        ("fusion", "what gates, norms and f32 inputs cost"),
        ("quantised", "quantised weights"),
    ]:
        about = f"measure only {what} on the CPU"
        only.add_argument(f"--{name}-only", dest="only", action="store_const", const=name, help=about)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.only and args.backend != "cpu":
        parser.error(f"--{args.only}-only measures the CPU")

    if not args.only:
        compare_with_peers(args)
    if args.backend == "cpu":
        for name in [args.only] if args.only else OWN_TABLES:
            publish(name, OWN_TABLES[name](args.world_size, args.rounds), args.write)


if __name__ == "__main__":
    main()
