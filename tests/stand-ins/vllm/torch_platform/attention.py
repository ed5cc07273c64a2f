"""Paged attention. A cache is `[pages, heads, page size, head size]`."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["cpu_attention_with_kv_cache", "cpu_attn_get_scheduler_metadata", "cpu_attn_reshape_and_cache"]


def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    """The native kernel's division of work among threads, which is not needed."""


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    page_size = key_cache.shape[2]
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            page, place = divmod(slot, page_size)
            key_cache[page, :, place] = key[token]
            value_cache[page, :, place] = value[token]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    **_: Any,
) -> None:
    bounds = query_start_loc.tolist()
    for pages, length, start, end in zip(block_table, seq_lens.tolist(), bounds, bounds[1:]):
        positions = torch.arange(length)
        page, place = pages[positions // key_cache.shape[2]], positions % key_cache.shape[2]
        operands = query[start:end], key_cache[page, :, place], value_cache[page, :, place]
        visible = positions <= positions[length - (end - start) :, None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(operand.transpose(0, 1) for operand in operands), visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
