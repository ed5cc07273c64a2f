"""Times greedy decoding of SmolLM2-135M through `parallelize`, through `tp_plan="auto"`, and in one process.

Run it under torchrun with two ranks, on two idle cores. The ways take turns. transformers cannot divide the
model's 9 heads, so every way gets a copy with 12, whose fourth KV group is zeros.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import warnings
from pathlib import Path
from typing import Any

import coc_ops.torch
import torch
import torch.distributed as dist
import transformers
from check import MODEL, STORY, Clock, greedy, pin_to_idle_cores

OURS, ALONE = "parallelize", "one process, two threads"
# How many times as fast as these `parallelize` must be.
TARGETS = {"tp_plan over gloo": 1.8, ALONE: 1.0}
Auto = transformers.AutoModelForCausalLM


def save_padded(folder: Path) -> None:
    model = Auto.from_pretrained(MODEL)
    model.config.num_attention_heads, model.config.num_key_value_heads = 12, 4
    padded, state = Auto.from_config(model.config), model.state_dict()
    for name, weight in padded.state_dict().items():
        weight.zero_()[tuple(map(slice, state[name].shape))] = state[name]
    padded.save_pretrained(folder)


def models(folder: Path, dtype: torch.dtype) -> dict[str, Any]:
    planned = Auto.from_pretrained(folder, dtype=dtype, tp_plan="auto")
    backend = dist.get_backend(planned.lm_head.weight.device_mesh.get_group())
    return {
        OURS: coc_ops.torch.parallelize(Auto.from_pretrained(folder, dtype=dtype)),
        f"tp_plan over {backend}": planned,
        ALONE: Auto.from_pretrained(folder, dtype=dtype) if dist.get_rank() == 0 else None,
    }


def rates(ways: dict[str, Any], tokens: int, rounds: int) -> dict[str, list[float]]:
    """Each way's tokens a second on rank 0, from its first new token to its last. The first round warms up."""
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).encode(STORY)
    found: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):
        chosen = {}
        for name, model in ways.items():
            # A rank that has no part sleeps here.
            dist.barrier()
            if model is not None:
                torch.set_num_threads(2 if name == ALONE else 1)
                clock = Clock()
                chosen[name] = greedy(model, prompt, tokens, min_new_tokens=tokens, streamer=clock)
                found[name].append(clock.tokens_per_second())
        if ways[OURS].dtype == torch.float32 and any(it != chosen[OURS] for it in chosen.values()):
            sys.exit(f"the tokens differ: {chosen}")
    dist.barrier()
    return {name: all_rounds[1:] for name, all_rounds in found.items()}


def meets_targets(dtype: str, found: dict[str, list[float]]) -> bool:
    medians = {name: statistics.median(rate) for name, rate in found.items()}
    for name, rate in found.items():
        line = f"{dtype}, {name}: {medians[name]:.1f} tokens/s ({min(rate):.1f} to {max(rate):.1f})"
        if name != OURS:
            line += f"; {OURS} is {medians[OURS] / medians[name]:.2f} times as fast"
        print(line + (f" (at least {TARGETS[name]} is required)" if name in TARGETS else ""), flush=True)
    return all(medians[OURS] >= TARGETS.get(name, 0) * median for name, median in medians.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the padded model")
    parser.add_argument("--backend", choices=["gloo", "coc"], default="gloo", help="of tp_plan")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    dist.init_process_group(args.backend)
    if dist.get_rank() == 0:
        save_padded(args.folder)
    dist.barrier()
    if dist.get_rank() == 0 and not pin_to_idle_cores():
        return 1
    dist.barrier()

    results = []
    for dtype in args.dtypes:
        found = rates(models(args.folder, getattr(torch, dtype)), args.tokens, args.rounds)
        results.append(dist.get_rank() != 0 or meets_targets(dtype, found))
    dist.destroy_process_group()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
