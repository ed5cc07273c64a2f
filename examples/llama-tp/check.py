"""Compares llama-tp with transformers: its greedy tokens and perplexity in f32, and its decoding speed in bf16."""

import argparse
import copy
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from compress import MODEL, SCHEMES, compress, compress_smollm
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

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

# The start of Mark Twain's "The Adventures of Tom Sawyer", from Debian's golang-github-golang-snappy-dev.
TEXT = Path("/usr/share/gocode/src/github.com/golang/snappy/testdata/Mark.Twain-Tom.Sawyer.txt")
WINDOW = 512
# How far the logarithms of two perplexities in f32 may lie apart. Where inputs are quantised, a rounding error
# changes a code and then many more: a change of 1e-6 in one norm scatters either side's figure over 1%.
FLOAT_GAP, ROUNDED_GAP = 1e-4, 2.5e-2
# For each mode of --quantize, the most by which it may multiply the perplexity.
MOST_LOSS = {"int8": 1.05, "fp8": 1.03, "int4": 1.25}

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
# compressed-tensors' presets, with changes. Heads of 16 features cut through these groups and blocks.
STATIC = {"strategy": "tensor", "dynamic": False, "symmetric": False}
TINY_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("W4A16", {"weights": {"group_size": 32}}),
    "int4-asymmetric": ("W4A16_ASYM", {"weights": {"group_size": 32}}),
    "int8-packed": ("W8A16", {"weights": {"group_size": 32, "symmetric": False}}),
    "int8-dynamic": ("W8A8", {}),
    "int8-static": ("W8A8", {"input_activations": STATIC}),
    "fp8-static": ("FP8", {}),
    "fp8-dynamic": ("FP8_DYNAMIC", {}),
    "fp8-block": (
        "FP8_BLOCK",
        {"weights": {"block_structure": [64, 64]}, "input_activations": {"group_size": 64}},
    ),
}


def run(binary: str, model: str, ranks: int, dtype: str, *flags: str) -> Any:
    command = [
        binary,
        "--json",
        "--backend=cpu",
        f"--model={model}",
        f"--world-size={ranks}",
        f"--dtype={dtype}",
    ]
    return json.loads(
        subprocess.run([*command, *flags], check=True, stdout=subprocess.PIPE, timeout=900).stdout
    )


def llama_tp(binary: str, model: str, prompt: str, ranks: int, dtype: str, tokens: int, *flags: str) -> Any:
    return run(binary, model, ranks, dtype, f"--prompt={prompt}", f"--max-tokens={tokens}", *flags)


def scheme_of(name: str) -> Any:
    """Of a checkpoint that `compress` wrote, and otherwise None."""
    config = json.loads(Path(name, "config.json").read_text()) if Path(name).is_dir() else {}
    return (
        config["quantization_config"]["config_groups"]["group_0"] if "quantization_config" in config else None
    )


def load(name: str, dtype: torch.dtype) -> Any:
    """Quantised weights become floats, and inputs stay as they are."""
    if not scheme_of(name):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        # transformers rounds each weight to its scale's dtype, so it gets a copy with wide scales.
        stored = load_file(Path(name, "model.safetensors"))
        wide = {key: tensor.float() for key, tensor in stored.items() if key.endswith("_scale")}
        save_file(stored | wide, Path(folder, "model.safetensors"), {"format": "pt"})
        for file in Path(name).glob("*config.json"):
            shutil.copy(file, folder)
        config: Any = transformers.CompressedTensorsConfig
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, quantization_config=config(dequantize=True)
        )


def tokenizer_of(model: Any) -> Any:
    is_tiny = model.config.vocab_size == TINY_VOCAB
    return tiny_tokenizer() if is_tiny else transformers.AutoTokenizer.from_pretrained(MODEL)


def greedy(model: Any, prompt: list[int], tokens: int, **options: Any) -> list[int]:
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    output = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=tokens, **options)
    return [int(token) for token in output[0, len(prompt) :]]


def agrees(binary: str, name: str, prompts: Sequence[str], sizes: Sequence[int], tokens: int) -> bool:
    model = load(name, torch.float32)
    tokenizer = tokenizer_of(model)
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


def tiny_model(family: str, changes: dict[str, Any]) -> Any:
    """Its random weights are large, so that attention is sharp."""
    torch.manual_seed(0)
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **(TINY_SHAPE | changes)))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    return model


def variant_agrees(binary: str, folder: Path, family: str, changes: dict[str, Any]) -> bool:
    """Saves a tiny model over several files."""
    model = tiny_model(family, changes)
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


def rounded(
    x: torch.Tensor, inputs: Any, scale: torch.Tensor | None, zero: torch.Tensor | int
) -> torch.Tensor:
    """What a quantised linear makes of its input on one rank."""
    is_fp8, parts = inputs["type"] == "float", []
    for part in x.split(inputs.get("group_size") or x.shape[-1], -1):
        step = part.abs().amax(-1, keepdim=True) / (448 if is_fp8 else 127) if scale is None else scale
        if is_fp8:
            parts.append((part / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step)
        else:
            parts.append((((part / step).round() + zero).clamp(-128, 127) - zero) * step)
    return torch.cat(parts, -1)


def their_perplexity(name: str, text: Path) -> float:
    model, inputs = load(name, torch.float32), (scheme_of(name) or {}).get("input_activations")
    if inputs:
        stored = load_file(Path(name, "model.safetensors"))
        for linear in (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")):
            given = stored.get(f"{linear}.input_scale"), stored.get(f"{linear}.input_zero_point", 0)
            model.get_submodule(linear).register_forward_pre_hook(
                lambda _, x, given=given: rounded(x[0], inputs, *given)
            )
    windows = torch.tensor([tokenizer_of(model).encode(text.read_bytes().decode())]).split(WINDOW, 1)
    with torch.no_grad():
        loss = sum(float(model(ids, labels=ids).loss) * (ids.numel() - 1) for ids in windows)
    return math.exp(loss / sum(ids.numel() - 1 for ids in windows))


def our_perplexity(binary: str, name: str, text: Path, ranks: int, dtype: str, *flags: str) -> float:
    return float(run(binary, name, ranks, dtype, f"--perplexity={text}", *flags)["perplexity"])


def predicts_alike(binary: str, name: str, text: Path, sizes: Sequence[int]) -> bool:
    expected, inputs = their_perplexity(name, text), (scheme_of(name) or {}).get("input_activations")
    all_right = True
    for ranks in sizes:
        found = our_perplexity(binary, name, text, ranks, "f32")
        right = abs(math.log(found / expected)) <= (ROUNDED_GAP if inputs else FLOAT_GAP)
        verdict = "close" if right else "WRONG"
        print(
            f"{Path(name).name}, W={ranks}: perplexity {found:.4f}, theirs {expected:.4f}: {verdict}",
            flush=True,
        )
        all_right &= right
    return all_right


def schemes_agree(binary: str, root: Path) -> bool:
    """On a tiny model that compressed-tensors wrote. Its text is its own, so wrong weights would predict it badly."""
    model, text = tiny_model("llama", {"intermediate_size": 160, "attention_bias": True}), root / "text"
    own = model.generate(torch.tensor([[1]]), do_sample=True, max_new_tokens=WINDOW - 1)[0].tolist()
    text.write_text(" ".join(map(str, own + own[:30])))
    all_right = True
    for name, (preset, changes) in TINY_SCHEMES.items():
        compress(copy.deepcopy(model), preset, changes, root / name)
        tiny_tokenizer().save_pretrained(root / name)
        all_right &= predicts_alike(binary, str(root / name), text, [1, 4])
    return all_right


def checkpoint_agrees(binary: str, name: str, prompts: Sequence[str], tokens: int) -> bool:
    """Where inputs are quantised no reference gives the same tokens, so only the perplexity can tell."""
    right = predicts_alike(binary, name, TEXT, [1, 2, 3])
    return (
        right
        if scheme_of(name)["input_activations"]
        else agrees(binary, name, prompts, [1, 2, 3], tokens) and right
    )


def formats(root: Path) -> dict[str, tuple[str, list[str]]]:
    """Each one's model and flags. It writes the checkpoints that `root` lacks."""
    for preset in SCHEMES:
        if not (root / preset).exists():
            compress_smollm(preset, root / preset)
    modes = {f"--quantize {mode}": (MODEL, [f"--quantize={mode}"]) for mode in MOST_LOSS}
    return {"bf16": (MODEL, [])} | modes | {preset: (str(root / preset), []) for preset in SCHEMES}


def loses_little(binary: str, root: Path) -> bool:
    found = {}
    for label, (name, flags) in formats(root).items():
        found[label] = our_perplexity(binary, name, TEXT, 2, "bf16", *flags)
        print(
            f"{label}: perplexity {found[label]:.2f}, {found[label] / found['bf16']:.3f} times bf16's",
            flush=True,
        )
    return all(found[f"--quantize {mode}"] <= most * found["bf16"] for mode, most in MOST_LOSS.items())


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


def pin_to_idle_cores() -> bool:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if (idle := idle_share()) < 0.75:
        # Other work slows PyTorch's threads far more than our ranks, which would flatter the ratio.
        print(f"the speed check needs idle cores, but they are only {idle:.0%} idle")
        return False
    return True


def times_formats(binary: str, root: Path, tokens: int, rounds: int) -> bool:
    """Prints each format's median speed. They take turns, in bf16 on two ranks."""
    runs = formats(root)
    if not pin_to_idle_cores():
        return False
    rates: dict[str, list[float]] = {label: [] for label in runs}
    for _ in range(rounds):
        for label, (name, flags) in runs.items():
            rates[label].append(llama_tp(binary, name, STORY, 2, "bf16", tokens, *flags)["tokens_per_second"])
    for label, rate in rates.items():
        print(f"{label}: {statistics.median(rate):.1f} tokens/s ({min(rate):.1f} to {max(rate):.1f})")
    return True


def fast_enough(binary: str, tokens: int, rounds: int) -> bool:
    """Both sides take turns on the same two cores, and are timed from their first new token to their last."""
    if not pin_to_idle_cores():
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
    parser.add_argument(
        "checks",
        nargs="+",
        choices=[
            "tokens",
            "16-bit",
            "variants",
            "schemes",
            "quantised",
            "perplexity",
            "speed",
            "format-speed",
        ],
    )
    parser.add_argument(
        "--prompts",
        type=int,
        default=len(PROMPTS),
        help="how many the token check takes",
    )
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7, help="of the speed checks")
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
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if "variants" in args.checks:
            results += [variant_agrees(args.binary, root / name, *rest) for name, rest in VARIANTS.items()]
        if "schemes" in args.checks:
            results.append(schemes_agree(args.binary, root))
        if "quantised" in args.checks:
            names = [name for label, (name, _) in formats(root).items() if label in SCHEMES]
            results += [
                checkpoint_agrees(args.binary, name, PROMPTS[: args.prompts], args.max_tokens)
                for name in names
            ]
        if "perplexity" in args.checks:
            results += [predicts_alike(args.binary, MODEL, TEXT, [2]), loses_little(args.binary, root)]
        if "format-speed" in args.checks:
            results.append(times_formats(args.binary, root, args.max_tokens, args.rounds))
    if "speed" in args.checks:
        results.append(fast_enough(args.binary, args.max_tokens, args.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
