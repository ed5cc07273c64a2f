"""Quantised weights in the six ops, against float64 PyTorch."""

import math
import os
import re
from pathlib import Path

import coc_ops
import pytest
import torch
from coc_ops.mock import MockDomains
from test_block import GATHERS, OPS, Call, run_and_check
from test_prepare import spread

FP8 = torch.float8_e4m3fn
# That of fast mode, by the input's dtype.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
MATMULS = [op for op in OPS if "matmul" in op]


def rounded(x, group, input_quant=None, input_scale=None, input_zero_point=0, nudge=1, **_):
    """What the product sees of `x`. A `nudge` shows which elements lie at a tie."""
    if input_quant is None:
        return x.double()
    parts = []
    for part in x.double().split(group, 1):
        scale = input_scale or part.abs().amax(1, keepdim=True) / {"int8": 127, "fp8": 448}[input_quant]
        ratio = (nudge * part / scale).nan_to_num(0)
        if input_quant == "fp8":
            codes = ratio.clamp(-448, 448).to(FP8).double()
        else:
            codes = (ratio.round() + input_zero_point).clamp(-128, 127) - input_zero_point
        parts.append(scale * codes)
    return torch.cat(parts, 1)


class Weights:
    """A random format, with an `[n, k]` weight for each rank whose products are of about the size of 1."""

    def __init__(self, rng, generator, size, n, k):
        kind, self.block = rng.choice(["int8", "int4", "fp8"]), rng.choice([(n, k), (1, k), (1, 4), (3, 16)])
        table, half = [math.ceil(it / by) for it, by in zip((n, k), self.block)], 8 if kind == "int4" else 128
        has_zero_point, input_quant = kind != "fp8" and rng.random() < 0.5, rng.choice([None, "int8", "fp8"])
        is_static, layout = input_quant and rng.random() < 0.4, rng.choice(["nk", "kn"])
        self.arguments, self.values = [], []
        for _ in range(size):
            codes = torch.randint(-half, half, (n, k), generator=generator)
            codes = codes.to(FP8 if kind == "fp8" else torch.int8)
            scale = (0.5 + torch.rand(table, generator=generator)) / half / k**0.5
            zeros = torch.randint(-half, half, table, generator=generator).to(torch.int8) * has_zero_point
            own = {"w": codes if layout == "nk" else codes.t().contiguous(), "weight_layout": layout}
            own.update(scale=scale, zero_point=zeros if has_zero_point else None, input_quant=input_quant)
            own.update(block=self.block if self.block[1] != k else None, bits=4 if kind == "int4" else None)
            if is_static:
                # Ranks differ here, and some clamp.
                own["input_scale"] = rng.choice([2**-4, 2**-6, 2**-8])
                own.update({"input_zero_point": rng.randint(-20, 20)} if input_quant == "int8" else {})
            self.arguments.append(own)
            zeros, scale = (spread(it, self.block, (n, k)) for it in (zeros, scale))
            self.values.append((codes.double() - zeros) * scale)

    def rounded(self, rank, x, nudge=1):
        return rounded(x, self.block[1], **self.arguments[rank], nudge=nudge)

    def without_ties(self, rank, x):
        """Either code is right at a tie, so the reference could not tell."""
        return x * (self.rounded(rank, x, 1 - 1e-5) == self.rounded(rank, x, 1 + 1e-5))


class QuantisedCall(Call):
    def __init__(self, op, size, seed):
        super().__init__(op, size, seed)
        self.weights = Weights(self.rng, self.generator, size, *self.tensors.pop("input2")[0].shape)
        inputs = enumerate(self.tensors["input1"])
        self.tensors["input1"] = [self.weights.without_ties(rank, x.to(self.dtype)) for rank, x in inputs]

    def product(self, rank):
        owners = range(self.size) if self.op in GATHERS else [rank]
        x = torch.cat([self.weights.rounded(owner, self.tensors["input1"][owner]) for owner in owners])
        return x @ self.weights.values[rank].t()

    def prepare(self, ctx):
        return ctx.prepare(**self.weights.arguments[ctx.rank])

    def run(self, ctx, *convert):
        return super().run(ctx, *convert, input2=self.prepare(ctx))

    def assert_close(self, actual, expected):
        share = TOLERANCE[self.dtype]
        torch.testing.assert_close(actual.double(), expected, rtol=share, atol=share)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("op", MATMULS)
def test_any_format_with_any_keywords_agrees_with_float64(op, size):
    run_and_check([QuantisedCall(op, size, seed) for seed in range(12)], size)


@pytest.mark.parametrize("op", MATMULS)
def test_it_is_reserved_and_tuned(op, monkeypatch, tmp_path):
    monkeypatch.setenv("COC_CACHE_DIR", str(tmp_path))
    calls = [QuantisedCall(op, 2, seed) for seed in range(3)]

    def rank_main(ctx):
        for call in calls:
            weight, keywords = call.prepare(ctx), {**call.options, **call.operands(ctx.rank)}
            del keywords["input1"], keywords["weight_layout"]
            ctx.reserve(op, weight, 19, **keywords)
            assert ctx.tune(op, weight, 19, **keywords, input_dtype=call.dtype)
            call.check(ctx.rank, call.run(ctx))

    MockDomains(2).run(rank_main)


@pytest.mark.parametrize("seed", range(12))
def test_the_2d_op_agrees_with_float64(seed):
    call = QuantisedCall("pure_matmul", 4, seed)
    weights, (n, k) = call.weights, call.weights.values[0].shape
    xs = [weights.without_ties(rank, torch.randn(3, k, generator=call.generator)) for rank in range(4)]

    def rank_main(ctx):
        operands = xs[ctx.rank], call.prepare(ctx), torch.full((3, n), torch.nan)
        return ctx.all_gather_matmul_reduce_scatter(*operands, coc_ops.TP2DConfig(2, 2, True))

    for rank, output in enumerate(MockDomains(4).run(rank_main)):
        # It gets one owner's rows from each gather group, by the weight of its own place in that group.
        pairs = [(first + rank // 2, first + rank % 2) for first in (0, 2)]
        expected = sum(weights.rounded(owner, xs[owner]) @ weights.values[peer].t() for owner, peer in pairs)
        torch.testing.assert_close(output.double(), expected, rtol=2e-5, atol=2e-5)


def test_the_manuals_example_on_uneven_shards():
    names, generator = {"torch": torch}, torch.Generator().manual_seed(0)
    manual = Path(os.environ["COC_MANUAL"]).read_text()
    exec(re.search(r"def int8_linear.*?(?=```)", manual, re.DOTALL)[0], names)  # noqa: S102
    x, w = torch.randn(5, 100, generator=generator), torch.randn(7, 100, generator=generator) / 10

    def rank_main(ctx):
        own = coc_ops.row_block(100, ctx.size, ctx.rank)
        weight = names["int8_linear"](ctx, torch.nn.Parameter(w)[:, own])
        return ctx.matmul_all_reduce(x[:, own], weight, torch.empty(5, 7), uneven=True)

    for output in MockDomains(3).run(rank_main):
        assert 1e-4 < (output - x @ w.t()).abs().max() < 0.05
