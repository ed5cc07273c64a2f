"""Every causal model of the installed transformers, tiny and random, must be right when sharded, or be refused.

It takes some minutes, so `scripts/full-check transformers` runs it. The arguments are a folder to write in, and
optionally some families.
"""

import copy
import datetime
import logging
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from coc_ops.torch import RowParallelLinear, load, parallelize
from families import PROMPTS, SHAPE, assert_same_gradients, assert_same_outputs, generated, randomised
from safetensors.torch import load_file

# Grouped products need multiples of 16 bytes.
SMALL = SHAPE | {"intermediate_size": 40, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 20}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SMALL |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SMALL |= {"vocab_size_per_layer_input": SHAPE["vocab_size"], "hidden_size_per_layer_input": 8}
SMALL |= {"mamba_d_state": 8, "ssm_state_size": 8, "mamba_chunk_size": 8, "chunk_size": 8}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
VARIANTS = [
    {"num_hidden_layers": 4, "num_kv_shared_layers": 2},
    {"num_hidden_layers": 10, "num_kv_shared_layers": 2},
    {"num_key_value_heads": 6},
    {"head_dim": 128, "hidden_size": 768},
]
MOST_PARAMETERS = 10**7


def built(family, changes):
    """None if transformers itself cannot run the family at this size."""
    try:
        usual = transformers.AutoConfig.for_model(family).get_text_config()
        has = (SMALL | LATENT | changes).items()
        settings = {key: value for key, value in has if key in SHAPE or hasattr(usual, key)}
        if isinstance(getattr(type(usual), "head_dim", None), property):
            del settings["head_dim"]
        config = type(usual)(**settings)
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = randomised(transformers.AutoModelForCausalLM.from_config(config))
        # A recurrent model keeps its last state, which cannot be copied.
        tried = copy.deepcopy(model)
        generated(tried)
        return model if tried(PROMPTS, labels=PROMPTS, use_cache=False).loss.isfinite() else None
    except Exception:  # noqa: BLE001 (no code of ours has run)
        return None


def outcome(family, folder):
    whole = next(filter(None, (built(family, changes) for changes in VARIANTS)), None)
    if whole is None:
        return "not built at a tiny size"
    try:
        model = parallelize(copy.deepcopy(whole))
    except ValueError as error:
        if f"{type(whole).__name__} has no tensor-parallel plan" not in str(error):
            raise
        return "refused"
    assert_same_outputs(model, whole)
    assert_same_gradients(model, whole)
    whole.save_pretrained(folder / "whole")
    model.save_pretrained(folder / "gathered")
    stored = [load_file(folder / name / "model.safetensors") for name in ("gathered", "whole")]
    torch.testing.assert_close(*stored, rtol=0, atol=0)
    assert_same_outputs(load(folder / "whole"), whole)
    rows = [name for name, module in model.named_modules() if isinstance(module, RowParallelLinear)]
    parts = [
        part for part, word in (("attention", "att"), ("MLP", "mlp")) if any(word in row for row in rows)
    ]
    return f"right, with sharded {' and '.join(parts) or 'vocabulary or nothing'}"


def main(root, *families):
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("coc_ops").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    found = defaultdict(list)
    for family in families or transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            found[outcome(family, Path(root, family))].append(family)
        except Exception as error:
            raise AssertionError(f"{family} is wrong") from error
    if dist.get_rank() == 0:
        for kind, names in sorted(found.items()):
            print(f"{kind} ({len(names)}): {' '.join(names)}")
    assert any(kind.startswith("right") for kind in found)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
