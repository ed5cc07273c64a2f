"""Timings of a bare matmul on one card: in bf16, fp8 and int4."""

from functools import partial
from typing import Any

import torch

from ..llama import LARGE_LINEARS, PREFILL_ROWS, SMALL_LINEARS
from .rank import EXACT_TOLERANCE, Rank, Work

ROWS = [1, 16, 128, 1024, 4096, 8192]
INT4_GROUP = 128


def verified_row(
    rank: Rank, x: torch.Tensor, weight: Any, values: torch.Tensor, output: torch.Tensor
) -> dict[str, Any]:
    """The start of a shape's result. `values` are what `weight` stands for."""
    rank.ctx.pure_matmul(x, weight, output.fill_(torch.nan), weight_layout="nk")
    wrong = rank.count_wrong(output, x.float() @ values.float().T, EXACT_TOLERANCE)
    return {"op": "pure_matmul", "m": x.shape[0], "k": x.shape[1], "n": output.shape[1], "wrong": wrong}


def time_floats(rank: Rank, m: int, k: int, n: int) -> dict[str, Any]:
    x, weight = rank.noise(m, k), rank.noise(n, k)
    output, transposed = x.new_empty(m, n), weight.T
    row = verified_row(rank, x, weight, weight, output)
    sides: list[Work] = [
        lambda: rank.ctx.pure_matmul(x, weight, output, weight_layout="nk"),
        lambda: torch.mm(x, transposed, out=output),
    ]
    return row | dict(zip(["seconds", "pytorch_seconds"], rank.median_seconds(sides), strict=True))


def time_fp8(rank: Rank, m: int, k: int, n: int, per_channel: bool) -> dict[str, Any]:
    """Our call quantises its input and `_scaled_mm` does not. So PyTorch also gets a plain cast, which is the
    least that any quantiser does. Every row's scale is 1, so that both multiply the same codes."""
    fp8 = torch.float8_e4m3fn
    x_codes, codes = (
        (100 * torch.randn(rows, k, device=rank.device)).clamp(-448, 448).to(fp8) for rows in [m, n]
    )
    x = x_codes.bfloat16()
    x[:, 0] = 448
    scale = (1 + torch.rand(n if per_channel else 1, 1, device=rank.device)) / 1024
    weight = rank.ctx.prepare(codes, scale=scale, input_quant="fp8", input_scale=None if per_channel else 1.0)
    output, transposed = x.new_empty(m, n), codes.T
    row = verified_row(rank, x, weight, codes.float() * scale, output)
    # On the CPU, PyTorch takes only a scale for each tensor.
    has_vectors = per_channel and rank.on_gpu
    scales = (scale.new_ones(m, 1), scale.view(1, n)) if has_vectors else (scale.new_ones(()), scale[0, 0])

    def product() -> None:
        torch._scaled_mm(x_codes, transposed, *scales, out_dtype=output.dtype, out=output)

    def cast_and_product() -> None:
        x_codes.copy_(x)
        product()

    times = rank.median_seconds([lambda: rank.ctx.pure_matmul(x, weight, output), cast_and_product, product])
    row |= dict(zip(["seconds", "pytorch_seconds", "product_seconds"], times, strict=True))
    return row | {"scales": "channel x token" if per_channel else "tensor"}


def time_int4(rank: Rank, k: int, n: int) -> dict[str, Any]:
    """One row. A graph, as in an engine, goes through more copies of the weight than the cache holds."""
    codes = torch.randint(-8, 8, (n, k), dtype=torch.int8, device=rank.device)
    scale = (1 + torch.rand(n, k // INT4_GROUP, device=rank.device)) / 256
    x = rank.noise(1, k)
    output = x.new_empty(1, n)

    def prepare() -> Any:
        return rank.ctx.prepare(codes, scale=scale, block=(1, INT4_GROUP), bits=4)

    weights, peak = rank.cold_copies(prepare), None
    rank.ctx.reserve("pure_matmul", weights[0], 1)
    row = verified_row(rank, x, weights[0], codes * scale.repeat_interleave(INT4_GROUP, 1), output)
    if rank.on_gpu:
        gpu = torch.cuda.get_device_properties(rank.device)
        # The clock is in kHz, and each cycle has two transfers.
        peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    row |= rank.time_in_graphs(seconds=[partial(rank.ctx.pure_matmul, x, it, output) for it in weights])
    return row | {"bytes": weights[0].nbytes, "peak_bytes_per_second": peak}


def floats(rank: Rank) -> None:
    for m in ROWS:
        for k, n in SMALL_LINEARS:
            rank.print(time_floats(rank, *rank.shrunk(m, k, n)))


def fp8(rank: Rank) -> None:
    if rank.on_gpu and torch.cuda.get_device_capability(rank.device) < (8, 9):
        return rank.print({"skipped": "this GPU has no fp8"})
    for per_channel in [False, True]:
        for shape in SMALL_LINEARS:
            m, k, n = rank.shrunk(PREFILL_ROWS, *shape)
            rank.print(time_fp8(rank, m, k, n, per_channel))


def int4(rank: Rank) -> None:
    for k, n in LARGE_LINEARS:
        rank.print(time_int4(rank, k, *rank.shrunk(n)))
