"""The model runner's bookkeeping, without speculative tokens.

`requests` gives each row of a batch its index in the runner's tables, and `bounds` the row's tokens.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _rows(requests: Tensor, bounds: Tensor) -> Iterator[tuple[int, int, slice, int]]:
    """Each row, with its request, its tokens and their number. A negative request is padding."""
    for row, request in enumerate(requests.tolist()):
        start, end = bounds[row : row + 2].tolist()
        if request >= 0:
            yield row, request, slice(start, end), end - start


def prepare_prefill_inputs_cpu(
    inputs: Tensor,
    upcoming: Tensor,
    requests: Tensor,
    bounds: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for _, request, tokens, count in _rows(requests, bounds):
        unread = history[request, computed[request] : prompt_lengths[request]]
        if len(unread):
            inputs[tokens] = unread[:count]
            upcoming[..., request] = unread[count] if count < len(unread) else 0


def prepare_pos_seq_lens_cpu(
    requests: Tensor, bounds: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for row, request, tokens, count in _rows(requests, bounds):
        positions[tokens] = computed[request] + torch.arange(count)
        lengths[row] = computed[request] + count


def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor,
    requests: Tensor,
    latest: Tensor,
    bounds: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_: Any,
) -> Tensor:
    """Returns the tokens whose logits are needed."""
    last = bounds[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    inputs[last[decoding]] = latest[requests[decoding]].flatten().to(inputs.dtype)
    return last


def gather_block_table_cpu(table: Tensor, output: Tensor, requests: Tensor, *_: Any) -> None:
    output[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    bounds: Tensor,
    positions: Tensor,
    page_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    for _, request, tokens, _ in _rows(requests, bounds) if enabled else ():
        own = positions[tokens]
        slots[tokens] = table[request, own // page_size] * page_size + own % page_size


def gumbel_sample_cpu(logits: Tensor, *_: Any) -> Tensor:
    return logits.argmax(-1)


def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    latest: Tensor,
    _penalties: Any,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected: Tensor,
    bounds: Tensor | None,
    history: Tensor,
    lengths: Tensor,
) -> None:
    if bounds is None:
        # An early stage of a pipeline has counted its tokens already.
        bounds = requests.new_zeros(len(requests) + 1)
    for row, request, _, count in _rows(requests, bounds):
        computed[request] += count
        if sampled_counts[row]:
            latest[request] = history[request, lengths[request]] = sampled[row, 0]
            lengths[request] += 1
