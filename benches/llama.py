"""`llama-tp` beside llama.cpp, on one model and prompt."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from programs import BEST_MALLOC, WORKERS, build, environment, objects_of, output_of
from report import Figures, at_least, measured_on, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 256, 64
# The prompt repeats it, and so does the model, so no end token comes.
SENTENCE = "A body at rest stays at rest, and a body in motion stays in motion, unless a force acts on it. "
# The tokens that end the prompt's last sentence. After them, quantised models may part ways.
SURE_TOKENS = 8
# Our formats, each with its peer's.
FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PREFILL_GOAL, DECODING_GOAL = 1.0, 1.2


class Run(NamedTuple):
    """Speeds are in tokens a second."""

    prefill: float
    decoding: float
    tokens: list[int]


def gguf_file(model: str, kind: str) -> Path:
    """Made once, by llama.cpp's converter and quantiser."""
    tools = Path(os.environ["LLAMA_CPP_DIR"])
    path = tools / f"models/{MODEL.split('/')[1]}-{kind}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}")
        if kind == "BF16":
            command = [tools / "convert_hf_to_gguf.py", model, "--outtype=bf16", "--outfile", unfinished]
        else:
            command = [WORKERS / "llama_peer.py", "quantise", gguf_file(model, "BF16"), unfinished, kind]
        output_of(sys.executable, *command)
        unfinished.rename(path)
    return path


@contextmanager
def peer_runs(file: Path, threads: int, prompt: list[int]) -> Iterator[Iterator[list[Run]]]:
    """Each item is a round of llama.cpp's, with a run for each of its settings."""
    words = [sys.executable, WORKERS / "llama_peer.py", "time", file, threads, NEW_TOKENS, *prompt]
    env = environment(GLIBC_TUNABLES=BEST_MALLOC, OMP_PROC_BIND="true")
    pipe = subprocess.PIPE
    with subprocess.Popen([str(word) for word in words], env=env, stdin=pipe, stdout=pipe, text=True) as peer:

        def run_round() -> list[Run]:
            assert peer.stdin and peer.stdout
            print(file=peer.stdin, flush=True)
            line = peer.stdout.readline() or sys.exit(f"llama.cpp failed on {file}")
            return [Run(*run) for run in json.loads(line)]

        yield iter(run_round, None)


def our_run(program: Path, model: str, size: int, name: str, prompt: str) -> Run:
    flags = ["--model", model, "--backend=cpu", "--world-size", size, "--max-tokens", NEW_TOKENS, "--json"]
    [found] = objects_of(
        program, *flags, "--prompt", prompt, "--dtype=bf16", *[f"--quantize={name}"] * (name != "bf16")
    )
    if found["prompt_tokens"] != PROMPT_TOKENS:
        sys.exit(f"llama-tp read {found['prompt_tokens']} tokens, not {PROMPT_TOKENS}")
    return Run(PROMPT_TOKENS / found["prefill_seconds"], found["tokens_per_second"], found["token_ids"])


def physical_cores(cores: set[int]) -> list[int]:
    """One hardware thread of each core."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return list({Path(siblings.format(core)).read_text(): core for core in sorted(cores)}.values())


def measure(args: Namespace) -> Figures:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    program = args.llama_tp or build("-p", "llama-tp", "--bin", "llama-tp")
    model = snapshot_download(
        MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns=["*/*"]
    )
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokens = tokenizer.encode(SENTENCE * PROMPT_TOKENS).ids[:PROMPT_TOKENS]
    threads, rounds, given = args.world_size, args.rounds or 8, os.sched_getaffinity(0)
    # Both sides inherit the same cores, one for each rank or thread.
    os.sched_setaffinity(0, physical_cores(given)[:threads])
    rows, summary = [], []
    for name in args.format or FORMATS:
        ours, theirs = [], []
        with peer_runs(gguf_file(model, FORMATS[name]), threads, tokens) as peer:
            for _ in range(rounds):
                theirs += next(peer)
                ours.append(our_run(program, model, args.world_size, name, tokenizer.decode(tokens)))
        chosen = [run.tokens for run in ours + theirs]
        if any(len(it) != NEW_TOKENS or it[:SURE_TOKENS] != chosen[0][:SURE_TOKENS] for it in chosen):
            sys.exit(f"in {name} a run stopped early or chose other tokens: {chosen}")
        rows.append([name, FORMATS[name]])
        summary.append([name, FORMATS[name]])
        for speed, goal in [("prefill", PREFILL_GOAL), ("decoding", DECODING_GOAL)]:
            our, their = (max(getattr(run, speed) for run in runs) for runs in [ours, theirs])
            rows[-1] += [f"{our:.0f}", f"{their:.0f}", at_least(our / their, goal)]
            summary[-1].append(at_least(our / their, goal))
    os.sched_setaffinity(0, given)
    version = Path(os.environ["LLAMA_CPP_DIR"]).parents[1].name.split("-")[1]
    method = measured_on(f"{args.world_size} ranks, llama-cpp-python {version}, the best of {rounds} rounds")
    sides = ["`llama-tp`", "llama.cpp"]
    header = [
        *sides,
        "Prefill, tokens/s",
        "llama.cpp's",
        "Speed",
        "Decoding, tokens/s",
        "llama.cpp's",
        "Speed",
    ]
    return Figures(method + table(header, rows), table([*sides, "Prefill", "Decoding"], summary))
