"""Builds and runs the programs that are timed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORKERS = ROOT / "benches/workers"
SCRATCH = tempfile.TemporaryDirectory()
# glibc then keeps what is freed, and asks for huge pages, as our own allocators do.
BEST_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000"


def environment(**variables: str) -> dict[str, str]:
    # These two force an old kernel on OpenBLAS, which would flatter us.
    slowing = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
    kept = {name: value for name, value in os.environ.items() if name not in slowing}
    # An empty cache keeps our side untuned.
    return kept | {"COC_CACHE_DIR": f"{SCRATCH.name}/cache", "OPENBLAS_NUM_THREADS": "1"} | variables


def output_of(*command: object, **variables: str) -> str:
    words, env = [str(word) for word in command], environment(**variables)
    ended = subprocess.run(
        words, cwd=ROOT, env=env, capture_output=True, text=True, timeout=3600, check=False
    )
    if ended.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def objects_of(*command: object, **variables: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(*command, **variables).splitlines()]


def build(*selection: str) -> Path:
    """The last file that cargo makes of the selected target."""
    print(f"building {' '.join(selection)}", file=sys.stderr)
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *selection]
    messages = objects_of(*command, PYO3_BUILD_EXTENSION_MODULE="1")
    return Path([it for it in messages if it["reason"] == "compiler-artifact"][-1]["filenames"][0])


@cache
def python_package(module: Path | None) -> str:
    """A folder for PYTHONPATH, with `coc_ops` around this native module or a newly built one."""
    package = Path(shutil.copytree(ROOT / "python/package", f"{SCRATCH.name}/package"))
    module = module or build("-p", "coc-python", "--features", "extension")
    shutil.copy(module, package / "coc_ops/_native.abi3.so")
    return str(package)


def cargo_bench(name: str, size: int, rounds: int) -> list[dict[str, Any]]:
    """The cases of a benchmark that is written in Rust."""
    return objects_of(build("-p", "coc-ops", "--bench", name), "--world-size", size, "--rounds", rounds)
