"""Compares llama-tp with transformers: its greedy tokens in f32, and its decoding speed in bf16."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Once upon a time, in a small village by the sea, there lived"
PROMPTS = [
    STORY,
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n",
    "def fibonacci(n):\n",
    "Übersetze: 東京は日本の首都です。🙂",
    " ".join(f"Item {index} weighs {index * 7 % 31} kg." for index in range(60)),
]
# Two steps of each dtype at the size of the largest logits, which is 16 to 32.
LOGIT_ROUNDING = {"bf16": 2 * 2**-3, "f16": 2 * 2**-6}
LEAST_SPEED_UP = 3.0

TINY_VOCAB = 211
TINY_SHAPE = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 96,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "tied-head": (
        "llama",
        {"tie_word_embeddings": True, "head_dim": 24, "num_key_value_heads": 6},
    ),
    "llama3-rope": ("llama", {"rope_parameters": STRETCHED | LLAMA3}),
    "linear-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "qwen2-yarn": ("qwen2", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "mistral-window": ("mistral", {"sliding_window": 20, "num_key_value_heads": 1}),
    "mistral-layer-types": ("mistral", {"sliding_window": 20, "head_dim": 16}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "yarn-mscale": (
        "llama",
        {"rope_parameters": STRETCHED | {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "top-level-rope": (
        "llama",
        {"rope_parameters": STRETCHED | {"rope_type": "yarn", "mscale_all_dim": 2.0}},
    ),
    "only-head-stored": ("llama", {"tie_word_embeddings": True}),
    "repetition-penalty": ("llama", {"tie_word_embeddings": True}),
}
# What some variants' saved files are changed to, since transformers would not write them so.
EDITS: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral-layer-types": ("config.json", {"layer_types": ["full_attention", "sliding_attention"]}),
    "qwen2-window": ("config.json", {"layer_types": None}),
    "top-level-rope": (
        "config.json",
        {"original_max_position_embeddings": 256, "rope_scaling": {}, "attention_factor": 3.0},
    ),
    "repetition-penalty": ("generation_config.json", {"repetition_penalty": 1.5}),
}


def llama_tp(binary: str, model: str, prompt: str, ranks: int, dtype: str, tokens: int) -> Any:
    flags = {
        "model": model,
        "prompt": prompt,
        "world-size": ranks,
        "dtype": dtype,
        "max-tokens": tokens,
    }
    command = [
        binary,
        "--json",
        "--backend=cpu",
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=900).stdout)


def load(name: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def greedy(model: Any, prompt: list[int], tokens: int, **options: Any) -> list[int]:
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    output = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=tokens, **options)
    return [int(token) for token in output[0, len(prompt) :]]


def agrees(binary: str, name: str, prompts: Sequence[str], sizes: Sequence[int], tokens: int) -> bool:
    model = load(name, torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name) if name == MODEL else tiny_tokenizer()
    all_right = True
    for prompt in prompts:
        ids = tokenizer.encode(prompt)
        expected = greedy(model, ids, tokens)
        for ranks in sizes:
            report = llama_tp(binary, name, prompt, ranks, "f32", tokens)
            right = report["token_ids"] == expected
            if name == MODEL:
                right &= report["text"] == tokenizer.decode(expected, skip_special_tokens=True)
            verdict = "same" if right else f"WRONG: expected {expected}, got {report}"
            print(
                f"{Path(name).name}, W={ranks}, {len(ids)} + {len(expected)} tokens: {verdict}",
                flush=True,
            )
            all_right &= right
    return all_right


def stays_close(binary: str, tokens: int) -> bool:
    """Rounding to 16 bits may settle a near tie the other way, but no token may be a clear loser in f32."""
    model = load(MODEL, torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(STORY)
    all_right = True
    for dtype, allowed in LOGIT_ROUNDING.items():
        chosen = llama_tp(binary, MODEL, STORY, 2, dtype, tokens)["token_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + chosen])).logits[0, len(prompt) - 1 : -1]
        gap = float((logits.max(-1).values - logits[range(len(chosen)), chosen]).max())
        print(f"{dtype}: {len(chosen)} tokens, at most {gap:.3f} below the best logit ({allowed} allowed)")
        all_right &= gap <= allowed
    return all_right


def tiny_tokenizer() -> Any:
    """The word of token 7 is "7"."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(TINY_VOCAB)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapper: Any = transformers.PreTrainedTokenizerFast
    return wrapper(tokenizer_object=words)


def variant_agrees(binary: str, folder: Path, family: str, changes: dict[str, Any]) -> bool:
    """Saves a tiny random model over several files. Its weights are large, so that attention is sharp."""
    torch.manual_seed(0)
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **(TINY_SHAPE | changes)))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    if folder.name == "only-head-stored":
        model.config.save_pretrained(folder)
        weights = {name: weight for name, weight in model.state_dict().items() if "embed_tokens" not in name}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    else:
        model.save_pretrained(folder, max_shard_size="200KB")
    if folder.name in EDITS:
        file, edits = EDITS[folder.name]
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | edits))
    tiny_tokenizer().save_pretrained(folder)
    # Long enough for the prompt to take two passes.
    prompt = " ".join(str(int(token)) for token in torch.randint(TINY_VOCAB, (270,)))
    return agrees(binary, str(folder), [prompt], [4], 16)


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def tokens_per_second(self) -> float:
        return (len(self.times) - 2) / (self.times[-1] - self.times[1])


def idle_share() -> float:
    """Of this process's cores, over one second."""
    names = {f"cpu{core}" for core in os.sched_getaffinity(0)}

    def idle_seconds() -> float:
        rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")

    before = idle_seconds()
    time.sleep(1)
    return (idle_seconds() - before) / len(names)


def fast_enough(binary: str, tokens: int, rounds: int) -> bool:
    """Both sides take turns on the same two cores, and are timed from their first new token to their last."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if (idle := idle_share()) < 0.75:
        # Other work slows PyTorch's threads far more than our ranks, which would flatter the ratio.
        print(f"the speed check needs idle cores, but they are only {idle:.0%} idle")
        return False
    torch.set_num_threads(2)
    model = load(MODEL, torch.bfloat16)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(STORY)
    greedy(model, prompt, 8)
    ours, theirs = [], []
    for _ in range(rounds):
        clock = Clock()
        greedy(model, prompt, tokens, streamer=clock)
        theirs.append(clock.tokens_per_second())
        ours.append(llama_tp(binary, MODEL, STORY, 2, "bf16", tokens)["tokens_per_second"])
        print(
            f"llama-tp {ours[-1]:.1f} tokens/s, transformers {theirs[-1]:.1f}",
            flush=True,
        )
    our_rate, their_rate = statistics.median(ours), statistics.median(theirs)
    print(
        f"medians: llama-tp {our_rate:.1f} tokens/s, transformers {transformers.__version__} {their_rate:.1f}; "
        f"{our_rate / their_rate:.2f} times as fast (at least {LEAST_SPEED_UP} is required)"
    )
    return bool(our_rate >= LEAST_SPEED_UP * their_rate)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the path of llama-tp")
    parser.add_argument("checks", nargs="+", choices=["tokens", "16-bit", "variants", "speed"])
    parser.add_argument(
        "--prompts",
        type=int,
        default=len(PROMPTS),
        help="how many the token check takes",
    )
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7, help="of the speed check")
    args = parser.parse_args()
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # The references are small, and a second thread only slows them on a busy machine.
    torch.set_num_threads(1)

    results = []
    if "tokens" in args.checks:
        results.append(
            agrees(
                args.binary,
                MODEL,
                PROMPTS[: args.prompts],
                [1, 2, 3, 4],
                args.max_tokens,
            )
        )
    if "16-bit" in args.checks:
        results.append(stays_close(args.binary, args.max_tokens))
    if "variants" in args.checks:
        with tempfile.TemporaryDirectory() as root:
            for name, (family, changes) in VARIANTS.items():
                results.append(variant_agrees(args.binary, Path(root, name), family, changes))
    if "speed" in args.checks:
        results.append(fast_enough(args.binary, args.max_tokens, args.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
