"""Timings of a decoder's fused calls beside what `torch.compile` makes of them, with both in CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..llama import DECODE_ROWS, HIDDEN, NORM_EPS, SMALL_LINEARS
from .rank import FAST_TOLERANCE, Rank


def gate(x: Tensor, weight: Tensor) -> Tensor:
    gates, ups = (x @ weight.T).chunk(2, -1)
    return torch.nn.functional.silu(gates) * ups


def add_and_norm(result: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    total = result + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPS) * gain.float()
    return normed.to(total.dtype), total


def multiply_and_norm(x: Tensor, weight: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    return add_and_norm(x @ weight.T, residual, gain)


def compiled(rank: Rank, function: Callable[..., object]) -> Callable[..., object]:
    """For one shape, which gives the compiler its best chance. It raises rather than run any part eagerly."""
    torch.compiler.reset()
    # Inductor's code for a CPU would take most of a rehearsal's time, and show nothing.
    backend = "inductor" if rank.on_gpu else "aot_eager"
    result: Callable[..., object] = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    return result


def time_linear(rank: Rank, m: int, k: int, n: int, is_gated: bool) -> dict[str, Any]:
    x, residual, gain = rank.noise(m, k), rank.noise(m, n), rank.noise(n)
    weights = rank.cold_copies(lambda: rank.noise(n, k, scale=k**-0.5))
    keywords: dict[str, Any] = {"weight_layout": "nk"}
    if is_gated:
        keywords |= {"activation": "silu", "gated": True}
        expected, theirs = gate(x.float(), weights[0].float()), partial(compiled(rank, gate), x)
    else:
        keywords |= {"residual": residual, "norm_weight": gain, "norm_eps": NORM_EPS}
        expected = multiply_and_norm(x.float(), weights[0].float(), residual.float(), gain)[0]
        theirs = partial(compiled(rank, multiply_and_norm), x, residual=residual, gain=gain)
    output, product = x.new_full(expected.shape, torch.nan), x.new_empty(m, n)

    def ours(weight: Tensor) -> None:
        rank.ctx.pure_matmul(x, weight, output, **keywords)

    rank.ctx.reserve("pure_matmul", weights[0], m, **keywords)
    ours(weights[0])
    row = {"op": "pure_matmul", "m": m, "k": k, "n": n, "with": "a gate" if is_gated else "a norm"}
    row["wrong"] = rank.count_wrong(output, expected, FAST_TOLERANCE)
    return row | rank.time_in_graphs(
        seconds=[partial(ours, weight) for weight in weights],
        pytorch_seconds=[partial(theirs, weight) for weight in weights],
        product_seconds=[partial(torch.mm, x, weight.T, out=product) for weight in weights],
    )


def linears(rank: Rank) -> None:
    _, attention_output, gate_and_up, down = SMALL_LINEARS
    for m in DECODE_ROWS:
        for shape in [gate_and_up, attention_output, down]:
            k, n = rank.shrunk(*shape)
            rank.print(time_linear(rank, m, k, n, is_gated=shape == gate_and_up))


def time_all_reduce(rank: Rank, nccl: Any, m: int, n: int) -> dict[str, Any]:
    x, residual, gain = rank.noise(m, n), rank.noise(m, n), rank.noise(n)
    output, total, norm = torch.full_like(x, torch.nan), x.float(), compiled(rank, add_and_norm)
    keywords = {"residual": residual, "norm_weight": gain, "norm_eps": NORM_EPS}

    def ours() -> None:
        rank.ctx.all_reduce(x, output, **keywords)

    def theirs() -> None:
        dist.all_reduce(x, group=nccl)
        norm(x, residual, gain)

    dist.all_reduce(total, group=nccl)
    expected = add_and_norm(total, residual.float(), gain)[0]
    # Two libraries' collectives must not be on the GPU at once, so each side's have ended before the other's begin.
    rank.wait()
    rank.ctx.reserve_collective("all_reduce", x, max(DECODE_ROWS), **keywords)
    ours()
    row = {
        "op": "all_reduce",
        "m": m,
        "k": 0,
        "n": n,
        "wrong": rank.count_wrong(output, expected, FAST_TOLERANCE),
    }
    row["plan"] = rank.ctx.explain_collective("all_reduce", x, m, **keywords).plan
    # NCCL sums in place, which would soon take anything else to infinity.
    x.zero_()
    return row | rank.time_in_graphs(seconds=[ours], pytorch_seconds=[theirs])


def all_reduce(rank: Rank) -> None:
    nccl = dist.new_group(backend="nccl" if rank.on_gpu else "gloo")
    for m in DECODE_ROWS:
        rank.print(time_all_reduce(rank, nccl, m, *rank.shrunk(HIDDEN)))
