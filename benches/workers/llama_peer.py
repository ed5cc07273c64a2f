"""llama.cpp, through its C API.

llama_peer.py quantise SOURCE TARGET TYPE
llama_peer.py time FILE THREADS NEW_TOKENS PROMPT_TOKEN...

`time` answers each line of stdin with a line of JSON. It has, with flash attention and without,
the prefill speed, the decoding speed and the tokens.
"""

import ctypes
import json
import sys
import time
from typing import Any

import llama_cpp as api
import numpy

# Which is faster depends on the processor, and differs between prefill and decoding.
ATTENTIONS = [api.LLAMA_FLASH_ATTN_TYPE_ENABLED, api.LLAMA_FLASH_ATTN_TYPE_DISABLED]


def quantise(source: str, target: str, kind: str) -> None:
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)) != 0:
        sys.exit(f"{source} cannot be quantised")


def generate(context: Any, vocab: int, prompt: list[int], new_tokens: int) -> tuple[float, float, list[int]]:
    """Only llama.cpp's own calls are timed, so choosing a token costs it nothing."""
    api.llama_memory_clear(api.llama_get_memory(context), False)
    seconds: list[float] = []
    tokens: list[int] = []
    for _ in range(new_tokens):
        given = tokens[-1:] or prompt
        array = (api.llama_token * len(given))(*given)
        batch = api.llama_batch_get_one(array, len(given))
        started = time.perf_counter()
        status = api.llama_decode(context, batch)
        logits = api.llama_get_logits_ith(context, -1)
        seconds.append(time.perf_counter() - started)
        if status != 0:
            sys.exit(f"llama_decode returned {status}")
        tokens.append(int(numpy.ctypeslib.as_array(logits, (vocab,)).argmax()))
    return len(prompt) / seconds[0], (new_tokens - 1) / sum(seconds[1:]), tokens


def serve(file: str, threads: int, new_tokens: int, *prompt: int) -> None:
    params = api.llama_model_default_params()
    # A mapped file would not be on huge pages.
    params.load_mode, params.use_extra_bufts = api.LLAMA_LOAD_MODE_NONE, True
    model = api.llama_model_load_from_file(file.encode(), params) or sys.exit(f"{file} cannot be loaded")
    vocab, contexts = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), []
    for attention in ATTENTIONS:
        params = api.llama_context_default_params()
        params.n_ctx, params.flash_attn_type = len(prompt) + new_tokens, attention
        params.n_threads = params.n_threads_batch = threads
        contexts.append(api.llama_init_from_model(model, params) or sys.exit("no context can be made"))
        generate(contexts[-1], vocab, list(prompt), 2)
    for _ in sys.stdin:
        runs = [generate(context, vocab, list(prompt), new_tokens) for context in contexts]
        print(json.dumps(runs), flush=True)


if __name__ == "__main__":
    api.set_verbose(False)
    api.llama_backend_init()
    if sys.argv[1] == "quantise":
        quantise(*sys.argv[2:])
    else:
        serve(sys.argv[2], *map(int, sys.argv[3:]))
