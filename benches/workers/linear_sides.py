"""For each format of weight, our fused op and the peers' matmuls."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

K, N, GROUP = 2048, 4096, 128
# Each side's weights on each rank. Far more than any cache holds.
POOL_BYTES = 400_000_000

Call = Callable[[], Any]


def copies(weight_bytes: int) -> int:
    return -(-POOL_BYTES // weight_bytes)


def pool(weight_bytes: int, make_copy: Callable[[], Any]) -> Iterator[Any]:
    """Copies of a weight, in a cycle."""
    return itertools.cycle([make_copy() for _ in range(copies(weight_bytes))])


def rotating(weight_bytes: int, make_copy: Callable[[], Any], multiply: Callable[[Any], Any]) -> Call:
    """Each call takes the next copy, as it would a model's next layer."""
    weights = pool(weight_bytes, make_copy)
    return lambda: multiply(next(weights))


@dataclass
class Format:
    # The [N, K] values that the weight stands for, in the input's dtype.
    values: Any
    # Of the floats or codes alone.
    weight_bytes: int
    our_copy: Callable[[], Any]
    # Their calls for an input. Some pack their weights for its rows.
    peers: Callable[[Any], dict[str, Call]]
    layout: str = "nk"


def floats(ctx: Any, dtype: Any, layout: str | None = None) -> Format:
    """Without a layout, our weight is prepared."""
    w, mkldnn = (torch.rand(N, K) - 0.5).to(dtype), torch.ops.mkldnn
    has_onednn = {
        torch.float32: torch.backends.mkldnn.is_available,
        torch.bfloat16: mkldnn._is_mkldnn_bf16_supported,
        torch.float16: mkldnn._is_mkldnn_fp16_supported,
    }

    def peers(x: Any) -> dict[str, Call]:
        found = {"`F.linear`": rotating(w.nbytes, w.clone, lambda it: torch.nn.functional.linear(x, it))}
        if has_onednn[dtype]():
            found["oneDNN"] = rotating(
                w.nbytes,
                lambda: mkldnn._reorder_linear_weight(w, len(x)),
                lambda it: mkldnn._linear_pointwise.default(x, it, None, "none", [], ""),
            )
        if dtype == torch.float32:
            rows, output = x.numpy(), x.new_empty(len(x), N).numpy()
            found["OpenBLAS"] = rotating(
                w.nbytes, lambda: w.clone().numpy().T, lambda it: numpy.matmul(rows, it, out=output)
            )
        return found

    stored = w.T.contiguous() if layout == "kn" else w
    return Format(w, w.nbytes, stored.clone if layout else lambda: ctx.prepare(w), peers, layout or "nk")


def int8(ctx: Any, input_quant: str | None) -> Format:
    codes, scale = torch.randint(-127, 128, (N, K), dtype=torch.int8), ((1 + torch.rand(N)) / 512).bfloat16()
    onednn, wide_scale, zero_point = torch.ops.onednn, scale.float(), torch.zeros(N, dtype=torch.int64)

    def with_int8_inputs(x: Any) -> dict[str, Call]:
        # Inputs lie in [0, 1], so their codes are unsigned and need no zero point. That is oneDNN's fastest case.
        given = (x.float() * 127).round().to(torch.uint8)
        call = rotating(
            codes.nbytes,
            lambda: onednn.qlinear_prepack(codes, list(x.shape)),
            lambda it: onednn.qlinear_pointwise.default(
                given, 1 / 127, 0, it, wide_scale, zero_point, None, 1.0, 0, x.dtype, "none", [], ""
            ),
        )
        # Each copy's first call makes its primitive.
        for _ in range(POOL_BYTES // codes.nbytes + 1):
            call()
        return {"oneDNN": call}

    def with_float_inputs(x: Any) -> dict[str, Call]:
        multiply = torch.ops.aten._weight_int8pack_mm.default
        return {"ATen": rotating(codes.nbytes, codes.clone, lambda it: multiply(x, it, scale))}

    return Format(
        codes * scale[:, None],
        codes.nbytes,
        lambda: ctx.prepare(codes, scale=scale, input_quant=input_quant),
        with_int8_inputs if input_quant else with_float_inputs,
    )


def int4(ctx: Any) -> Format:
    codes = torch.randint(-7, 8, (N, K), dtype=torch.int8)
    scale, aten = ((1 + torch.rand(N, K // GROUP)) / 32).bfloat16(), torch.ops.aten
    packed = aten._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1)
    scales_and_zeros = torch.stack([scale.T, torch.zeros_like(scale.T)], 2).contiguous()

    def peers(x: Any) -> dict[str, Call]:
        call = rotating(
            packed.nbytes,
            lambda: (packed.clone(), GROUP, scales_and_zeros.clone()),
            lambda it: aten._weight_int4pack_mm_for_cpu.default(x, *it),
        )
        return {"ATen": call}

    return Format(
        codes * scale.repeat_interleave(GROUP, 1),
        packed.nbytes,
        lambda: ctx.prepare(codes, scale=scale, bits=4, block=(1, GROUP)),
        peers,
    )


FORMATS: dict[str, Callable[[Any], Format]] = {
    "bf16": lambda ctx: floats(ctx, torch.bfloat16),
    "W8A8": lambda ctx: int8(ctx, "int8"),
    "W4A16": int4,
    "f32": lambda ctx: floats(ctx, torch.float32),
    "f16": lambda ctx: floats(ctx, torch.float16),
    "bf16-nk": lambda ctx: floats(ctx, torch.bfloat16, "nk"),
    "bf16-kn": lambda ctx: floats(ctx, torch.bfloat16, "kn"),
    "W8A16": lambda ctx: int8(ctx, None),
}
