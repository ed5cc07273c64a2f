"""Runs vLLM with the plugin and without, and compares its tokens with transformers'.

scripts/full-check.d/vllm starts it in an empty folder: `make` writes the models there, and `check` needs no network.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Once upon a time, in a small village by the sea, there lived", "def fibonacci(n):\n", "Paris is"]
NEW_TOKENS = 24
RANKS = 2
PATIENCE = 1800
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # vLLM would keep a core for each rank's scheduler, and a small machine would have none left.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_CACHE_ROOT": os.path.abspath("cache"),
    "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("inductor"),
}


def save_reference(name: str, model: Any, prompts: list[list[int]]) -> None:
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    tokens = [model.generate(torch.tensor([it]), **greedy)[0, len(it) :].tolist() for it in prompts]
    Path(name, "reference.json").write_text(json.dumps({"prompts": prompts, "tokens": tokens}))


def make_smollm() -> None:
    """vLLM cannot divide its 9 heads, so it gets a fourth group of zeros. The tokens are the original's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    weights = model.state_dict()
    for name, weight in weights.items():
        if ".self_attn." in name:
            dim = int("o_proj" in name)
            weights[name] = torch.cat([weight, torch.zeros_like(weight.chunk(3, dim)[0])], dim)
    model.save_pretrained("smollm", state_dict=weights)
    save_reference("smollm", model, transformers.AutoTokenizer.from_pretrained(SMOLLM)(PROMPTS).input_ids)
    model.config.update({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    model.config.save_pretrained("smollm")


def make_tiny(name: str, quantised: bool) -> None:
    """A random model whose linears all have a bias. If `quantised`, their weights are fp8.

    vLLM runs Llama with transformers' code. For Granite it has its own, which it compiles ahead of time.
    """
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    rest = {"vocab_size": 256, "attention_bias": True, "mlp_bias": True, "attention_multiplier": 0.2}
    model = transformers.GraniteForCausalLM(transformers.GraniteConfig(head_dim=32, **shape, **rest))
    packed = {}
    for path, linear in model.model.named_modules(prefix="model"):
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data.normal_(std=0.1)
            linear.bias.data.normal_(std=0.3)
            if quantised:
                scale = linear.weight.data.abs().amax(1, keepdim=True) / 448
                codes = (linear.weight.data / scale).to(torch.float8_e4m3fn)
                linear.weight.data = codes.float() * scale
                packed |= {f"{path}.weight": codes, f"{path}.weight_scale": scale}
    model.save_pretrained(name)
    save_reference(name, model, [torch.randint(256, [length]).tolist() for length in (1, 7, 40)])
    if quantised:
        file = Path(name, "model.safetensors")
        save_file(load_file(file) | packed, file)
        weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
        model.config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }
        model.config.save_pretrained(name)


class Probe:
    """vLLM adds these methods to its workers."""

    def counts(self: Any) -> dict[str, int]:
        import coc_ops.torch
        from vllm.compilation.counter import compilation_counter
        from vllm.distributed import get_tp_group

        group = get_tp_group()
        modules = self.get_model().modules()
        return {
            "flops": coc_ops.torch.context(group.device_group).flops(),
            "joined": coc_ops.torch.context(group.device_group).backend is not None,
            "vllm_sums": group.device_communicator.sums,
            "compiled": any(vars(it).get("compiled") or vars(it).get("aot_compiled_fn") for it in modules),
            "pieces": compilation_counter.num_piecewise_graphs_seen,
            "loaded": compilation_counter.num_aot_artifacts_loaded,
        }

    def check_layers(self: Any) -> None:
        import vllm_layers
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self.vllm_config):
            vllm_layers.check_layers()


def serve(name: str, options: str) -> None:
    """One engine's life. It writes its tokens, and each worker's counts before and after them."""
    import vllm

    keywords = json.loads(options)
    calls = keywords.pop("calls", [])
    engine = vllm.LLM(
        name,
        dtype="float32",
        tensor_parallel_size=RANKS,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=4,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=128 << 20,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"custom_ops": ["none"], "compile_sizes": []},
        worker_extension_cls="vllm_check.Probe",
        **keywords,
    )
    for call in calls:
        engine.collective_rpc(call)
    prompts = json.loads(Path(name, "reference.json").read_text())["prompts"]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    before = engine.collective_rpc("counts")
    outputs = engine.generate([{"prompt_token_ids": it} for it in prompts], greedy, use_tqdm=False)
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    Path("result.json").write_text(json.dumps([tokens, before, engine.collective_rpc("counts")]))


def start(name: str, options: dict[str, Any], **variables: str) -> subprocess.CompletedProcess[str]:
    Path("result.json").unlink(missing_ok=True)
    return subprocess.run(
        [sys.executable, "-m", "vllm_check", "serve", name, json.dumps(options)],
        env=os.environ | VARIABLES | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def run(name: str, mode: str, *, plugin: bool = True, cached: bool = False, **options: Any) -> None:
    """`mode` is eager, whole for one graph from Inductor, or piecewise for vLLM's own compiler."""
    variables = {"COC_VLLM": str(int(plugin))} | (
        {"TORCH_PLATFORM_PIECEWISE": "1"} if mode == "piecewise" else {}
    )
    process = start(name, options | {"enforce_eager": mode == "eager"}, **variables)
    assert process.returncode == 0, process.stdout
    tokens, before, after = json.loads(Path("result.json").read_text())
    reference = json.loads(Path(name, "reference.json").read_text())
    assert tokens == reference["tokens"], f"vLLM gave {tokens}, and transformers {reference['tokens']}"

    config = transformers.AutoConfig.from_pretrained(name)
    stages = options.get("pipeline_parallel_size", 1)
    layers = config.num_hidden_layers // stages
    rows = sum(len(prompt) + NEW_TOKENS - 1 for prompt in reference["prompts"])
    k = (config.num_attention_heads * config.head_dim + config.intermediate_size) // RANKS
    fused = plugin and not hasattr(config, "quantization_config") and not options.get("enable_lora")
    flops = 2 * rows * k * config.hidden_size * layers * fused
    assert len(after) == RANKS * stages
    for rank, (old, new) in enumerate(zip(before, after)):
        # The first stage sums its embeddings, and each layer has two row-parallel linears.
        sums = NEW_TOKENS * ((rank < RANKS) + (0 if plugin else 2 * layers))
        found = new["flops"] - old["flops"], new["vllm_sums"] - old["vllm_sums"]
        assert found == (flops, sums), f"worker {rank}: {found} FLOPs and sums of vLLM's, not {flops, sums}"
        # An eager engine on a CPU has no warm-up, so only the loading can have joined the domain.
        assert old["joined"] == plugin, f"worker {rank}: {old}"
        graphs = new["compiled"], new["loaded"]
        assert graphs == (mode != "eager", cached), f"worker {rank}: {new}\n{process.stdout}"
        assert cached or (new["pieces"] > 1) == (mode == "piecewise"), f"worker {rank}: {new}"
    case = f"{name}, {mode}, plugin {'on' if plugin else 'off'}{', cached' * cached} {options or ''}"
    print(f"{case.strip()}: transformers' {sum(map(len, tokens))} tokens, {flops} FLOPs a worker", flush=True)


def check_cache() -> None:
    """Each engine finds the other setting's graphs in the cache, and must take only its own."""
    for cached in (False, True):
        for plugin in (False, True):
            run("biases", "piecewise", plugin=plugin, cached=cached)


def check_refusal() -> None:
    process = start("biases", {}, COC_VLLM="1", VLLM_BATCH_INVARIANT="1")
    assert process.returncode, process.stdout
    assert "coc_ops.Error: COC_VLLM cannot be used with VLLM_BATCH_INVARIANT" in process.stdout, (
        process.stdout
    )
    print("the plugin's refusal stops vLLM", flush=True)


CHECKS = {
    "eager": lambda: run("smollm", "eager"),
    "piecewise": lambda: run("smollm", "piecewise"),
    "whole": lambda: run("smollm", "whole"),
    "layers": lambda: run("biases", "eager", calls=["check_layers", "reload_weights"]),
    "quantised": lambda: run("fp8", "eager"),
    "quantised-piecewise": lambda: run("fp8", "piecewise"),
    "lora": lambda: run("biases", "eager", enable_lora=True),
    "pipeline": lambda: run("biases", "eager", pipeline_parallel_size=2),
    "cache": check_cache,
    "refusal": check_refusal,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["make", "check", "serve"])
    parser.add_argument("arguments", nargs="*", help=f"for check, any of {', '.join(CHECKS)}")
    given = parser.parse_args()
    if given.step == "make":
        make_smollm()
        make_tiny("biases", quantised=False)
        make_tiny("fp8", quantised=True)
    elif given.step == "serve":
        serve(*given.arguments)
    elif unknown := set(given.arguments) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}. There are {', '.join(CHECKS)}")
    else:
        for name in given.arguments or CHECKS:
            CHECKS[name]()


if __name__ == "__main__":
    main()
