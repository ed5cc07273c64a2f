"""Gates, residuals, norms, f32 operands and counts, against float64 PyTorch."""

import itertools
import os
import random
import re
import subprocess
from pathlib import Path

import coc_ops
import numpy as np
import pytest
import torch
from coc_ops.mock import MockDomains, RecordedCall
from safetensors.torch import load_file
from test_cases import TOLERANCE
from test_tensors import Producer, equal, integers, numpy_views, torch_views
from torch.nn import functional

GATHERS = ["all_gather_matmul", "all_gather_matmul_v2"]
SCATTERS = ["matmul_reduce_scatter", "reduce_scatter"]
SUMS = ["matmul_all_reduce", "all_reduce", *SCATTERS]
OPS = ["pure_matmul", *GATHERS, *SUMS]
ACTIVATIONS = {"none": lambda it: it, "silu": functional.silu, "gelu": functional.gelu}
COUNTS = [list, tuple, np.array, torch.tensor, lambda it: torch.tensor(it, dtype=torch.int32).unbind()]


class Call:
    """A random call on all ranks. Its tensors are lists by rank."""

    def __init__(self, op, size, seed):
        self.op, self.size, self.rng = op, size, random.Random(f"{op} {size} {seed}")
        rng, self.has_matmul = self.rng, "matmul" in op
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self.dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        m, k, n = rng.choice([0, 1, 2, 7, 19]), rng.choice([1, 8, 33]), rng.choice([1, 5, 40])
        self.options, self.tensors = {}, {}
        self.blocks = [coc_ops.row_block(m, size, rank) for rank in range(size)]
        if op in GATHERS + SCATTERS and rng.random() < 0.6:
            cuts = [0, *sorted(rng.randint(0, m) for _ in range(size - 1)), m]
            self.blocks = [slice(*ends) for ends in itertools.pairwise(cuts)]
            self.options["counts"] = rng.choice(COUNTS)([it.stop - it.start for it in self.blocks])
        own = [it.stop - it.start for it in self.blocks]
        if self.has_matmul:
            gated = op not in SUMS and rng.random() < 0.6
            self.options.update(weight_layout="nk", activation=rng.choice(list(ACTIVATIONS)))
            self.options.update({"gated": True} if gated else {})
            self.add("input1", [(rows, k) for rows in (own if op in GATHERS else [m] * size)])
            self.add("input2", [(n + n * gated, k)] * size, self.dtype, scale=k**-0.5)
            if rng.random() < 0.5:
                self.add("bias", [(n + n * gated,)] * size)
        else:
            self.add("input", [(m, n)] * size, self.dtype)
        self.shapes = [(rows, n) for rows in (own if op in SCATTERS else [m] * size)]
        self.output_dtype, self.gathered_dtype = self.any_dtype(), self.any_dtype()
        if op not in GATHERS and rng.random() < 0.6:
            self.add("residual", self.shapes)
        if op not in GATHERS and rng.random() < 0.6:
            self.add("norm_weight", [(n,)] * size)
            self.options.update(norm_eps=rng.choice([1e-6, 0.5]), norm_offset=rng.choice([0, 1]))

    def any_dtype(self):
        return self.rng.choice([self.dtype, torch.float32])

    def add(self, name, shapes, dtype=None, scale=1):
        dtype = dtype or self.any_dtype()
        self.tensors[name] = [(scale * torch.randn(it, generator=self.generator)).to(dtype) for it in shapes]

    def operands(self, rank):
        return {name: tensors[rank].clone() for name, tensors in self.tensors.items()}

    def gathered(self):
        return torch.cat(self.tensors["input1"]).to(self.dtype).double()

    def product(self, rank):
        if not self.has_matmul:
            return self.tensors["input"][rank].double()
        x = self.gathered() if self.op in GATHERS else self.tensors["input1"][rank].to(self.dtype).double()
        return x @ self.tensors["input2"][rank].double().t()

    def result(self, rank):
        """What the rank has before the norm, and before its residual is rounded."""
        own = {name: tensor.double() for name, tensor in self.operands(rank).items()}
        result = sum(map(self.product, range(self.size))) if self.op in SUMS else self.product(rank)
        result = result[self.blocks[rank] if self.op in SCATTERS else ...] + own.get("bias", 0)
        gate, up = result.chunk(2, -1) if "gated" in self.options else (result, 1)
        return ACTIVATIONS[self.options.get("activation", "none")](gate) * up + own.get("residual", 0)

    def normed(self, rank, h):
        if "norm_weight" not in self.tensors:
            return h
        gain = self.tensors["norm_weight"][rank].double() + self.options["norm_offset"]
        return h / (h.square().mean(-1, keepdim=True) + self.options["norm_eps"]).sqrt() * gain

    def run(self, ctx, convert=lambda tensor: tensor, **others):
        """Returns the call's tensors, as it left them."""
        tensors = self.operands(ctx.rank)
        tensors["output"] = torch.full(self.shapes[ctx.rank], torch.nan, dtype=self.output_dtype)
        if self.op.endswith("v2"):
            tensors["comm_output"] = torch.full_like(self.gathered(), torch.nan, dtype=self.gathered_dtype)
        getattr(ctx, self.op)(**{name: convert(it) for name, it in tensors.items()}, **self.options, **others)
        return tensors

    def assert_close(self, actual, expected):
        assert_close(actual, expected)

    def check(self, rank, tensors):
        h = self.result(rank)
        if "residual" in tensors:
            self.assert_close(tensors["residual"], h)
            # The output is made from the rounded total.
            h = tensors["residual"].double()
        self.assert_close(tensors["output"], self.normed(rank, h))
        if "comm_output" in tensors:
            assert torch.equal(tensors["comm_output"].double(), self.gathered())
        for name in tensors.keys() - {"output", "comm_output", "residual"}:
            assert torch.equal(tensors[name], self.tensors[name][rank]), name


def assert_close(actual, expected):
    """The CPU rounds once, to the tensor's own dtype. All sums here are of about the size of 1."""
    share = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=share, atol=share)


def through_dlpack(tensor):
    return Producer(tensor) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def run_and_check(calls, size):
    converters = itertools.cycle([lambda tensor: tensor, through_dlpack])
    runs = list(zip(calls, converters))
    results = MockDomains(size).run(lambda ctx: [call.run(ctx, convert) for call, convert in runs])
    for rank, own in enumerate(results):
        for call, tensors in zip(calls, own):
            call.check(rank, tensors)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("op", OPS)
def test_any_combination_agrees_with_float64(op, size):
    run_and_check([Call(op, size, seed) for seed in range(24)], size)


@pytest.mark.parametrize("op", OPS)
def test_a_call_is_reserved_and_tuned_with_its_own_keywords(op, monkeypatch, tmp_path):
    monkeypatch.setenv("COC_CACHE_DIR", str(tmp_path))
    calls = [Call(op, 2, seed) for seed in range(4)]

    def rank_main(ctx):
        for call in calls:
            own = call.operands(ctx.rank)
            keywords = {**call.options, **own, "output_dtype": call.output_dtype}
            if call.has_matmul:
                keywords["input_dtype"], weight = keywords.pop("input1").dtype, keywords.pop("input2")
                if op.endswith("v2"):
                    keywords["comm_output_dtype"] = call.gathered_dtype
                ctx.reserve(op, weight, 19, **keywords)
                assert ctx.tune(op, weight, 19, **keywords)
            else:
                ctx.reserve_collective(op, keywords.pop("input"), 19, **keywords)
            if "residual" in own:
                assert torch.equal(own["residual"], call.tensors["residual"][ctx.rank])
                assert own["residual"]._version == 0
            call.check(ctx.rank, call.run(ctx))

    MockDomains(2).run(rank_main)


DESCRIPTIONS = [
    ("all_gather_matmul", {"gated": True}, "gated"),
    ("all_gather_matmul", {"input_dtype": "float32"}, "an f32 input"),
    ("all_gather_matmul_v2", {"comm_output_dtype": "f32"}, "an f32 gathered output"),
    ("matmul_all_reduce", {"output_dtype": np.float32}, "an f32 output"),
    ("matmul_all_reduce", {"residual": np.dtype("f4")}, "an f32 residual"),
    ("matmul_all_reduce", {"residual": np.ones(1, "f2")}, "with residual"),
    ("matmul_all_reduce", {"norm_weight": torch.ones(6), "norm_eps": 0.5}, "norm_eps 0.5"),
    ("all_reduce", {"residual": torch.float32}, "an f32 residual"),
    ("all_reduce", {"output_dtype": torch.float32}, "an f32 output"),
    ("reduce_scatter", {"norm_weight": torch.ones(4), "norm_eps": 0, "norm_offset": 1}, "norm_offset 1"),
]


@pytest.mark.parametrize(("op", "keywords", "words"), DESCRIPTIONS)
def test_each_keyword_is_part_of_what_is_reserved_or_tuned(op, keywords, words):
    def rank_main(ctx, method):
        own = {**(keywords if ctx.rank else {}), **({"weight_layout": "nk"} if "matmul" in op else {})}
        with pytest.raises(coc_ops.MismatchError, match=words):
            getattr(ctx, method)(op, torch.ones(6, 4).half(), 8, **own)

    for method in ["reserve", "tune"] if "matmul" in op else ["reserve_collective"]:
        MockDomains(2).run(lambda ctx, method=method: rank_main(ctx, method))


@pytest.mark.parametrize("op", [op for op in OPS if "matmul" in op])
def test_a_saved_call_replays(op, tmp_path):
    path, results = tmp_path / "case", tmp_path / "results"

    def save(ctx, call):
        own, tensors = call.operands(ctx.rank), call.run(ctx)
        known = {"expected": tensors["output"], "expected_residual": tensors.get("residual")}
        ctx.save_case(path, op, **own, **call.options, **known, output_dtype=call.output_dtype)
        assert all(torch.equal(it, call.tensors[name][ctx.rank]) for name, it in own.items())
        return tensors

    for call in (Call(op, 2, seed) for seed in range(4)):
        ranks = MockDomains(2).run(lambda ctx, call=call: save(ctx, call))
        command = [os.environ["COC_COMMAND"], "run", path, "--backend=cpu", "--output", results]
        ran = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
        assert ran.returncode == 0, ran.stderr
        saved, replayed = load_file(path), load_file(results)
        for rank, tensors in enumerate(ranks):
            assert (f"rank{rank}.expected_residual" in saved) == ("residual" in tensors)
            for name in tensors.keys() & {"output", "residual"}:
                assert replayed[f"rank{rank}.{name}"].dtype == tensors[name].dtype
                assert_close(replayed[f"rank{rank}.{name}"], tensors[name].double())


def test_an_absent_residual_is_not_read():
    def rank_main(ctx):
        norm = {"norm_weight": torch.ones(2), "norm_eps": 0}
        # This leaves NaN in whatever the library keeps between calls.
        ctx.all_reduce(torch.full((2,), torch.nan), residual=torch.full((2,), torch.nan), **norm)
        partial = torch.tensor([[1.0, 3.0], [2.0, 1.0]][ctx.rank])
        return ctx.all_reduce(partial, torch.full((2,), torch.nan), **norm).tolist()

    assert MockDomains(2).run(rank_main) == [pytest.approx([0.8485, 1.1314], abs=1e-4)] * 2


@pytest.mark.parametrize("rows", [1, 7, 64, 1000])
def test_a_residual_rounds_once_at_every_size(rows):
    def rank_main(ctx):
        x = torch.full((rows, 1), [256, 1][ctx.rank], dtype=torch.bfloat16)
        w = torch.ones(1, 300, dtype=torch.bfloat16)
        fused, plain = torch.ones(2, rows, 300, dtype=torch.bfloat16)
        ctx.matmul_all_reduce(x, w, fused, residual=fused)
        ctx.all_reduce(x @ w, plain, residual=plain)
        return torch.cat([fused, plain]).unique().tolist()

    assert MockDomains(2).run(rank_main) == [[258]] * 2


@pytest.mark.parametrize(
    ("weight", "offset", "expected"), [([1.5, 0.5], 0, [1.5, 0.5]), ([0, 0.5], 1, [1, 1.5])]
)
def test_an_f32_norm_weight_and_its_offset_apply_to_bf16(weight, offset, expected):
    norm = {"norm_weight": torch.tensor(weight), "norm_eps": 0, "norm_offset": offset}
    sums = MockDomains(2).run(
        lambda ctx: ctx.all_reduce(torch.ones(2, dtype=torch.bfloat16), **norm).tolist()
    )
    assert sums == [expected] * 2


@pytest.mark.parametrize(
    ("gate", "up", "expected"), [([1, 2], [3, 4], 9.2396), ([1, 2, 3], [4, 5, 6], 28.8786)]
)
def test_each_rank_gates_whole_pairs(gate, up, expected):
    def rank_main(ctx):
        own = coc_ops.row_block(len(gate), ctx.size, ctx.rank)
        weight, hidden = torch.tensor([gate[own] + up[own]]).float(), torch.empty(1, len(gate[own]))
        ctx.pure_matmul(torch.ones(1, 1), weight, hidden, activation="silu", gated=True)
        assert ctx.flops() == 4 * hidden.numel()
        return ctx.matmul_all_reduce(
            hidden, torch.ones_like(hidden).t(), torch.empty(1, 1), uneven=True
        ).item()

    assert MockDomains(2).run(rank_main) == [pytest.approx(expected, abs=1e-4)] * 2


@pytest.mark.parametrize("views", [torch_views, numpy_views])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_a_residual_and_a_norm_weight_have_any_strides(ctx, views, leading):
    x, w, start, gain = integers(*leading, 4), integers(4, 3), integers(*leading, 3, seed=1), integers(3)
    h = x @ w + start
    for residual, output, weight in zip(views(start), [*views(0 * h)][::-1], views(gain)):
        ctx.matmul_all_reduce(x, w, output, residual=residual, norm_weight=weight, norm_eps=0.5)
        assert equal(residual, h)
        torch.testing.assert_close(torch.tensor(output.tolist()), functional.rms_norm(h, [3], gain, 0.5))
    for residual in views(start):
        for times, output in enumerate([residual, residual[...]], 1):
            assert ctx.matmul_all_reduce(x, w, output, residual=residual) is output
            assert equal(residual, times * x @ w + start)
        with pytest.raises(ValueError, match="with a norm, the output cannot be the residual"):
            ctx.pure_matmul(x, w, residual, residual=residual, norm_weight=gain, norm_eps=0.5)
        assert equal(residual, 2 * x @ w + start)


def test_a_sum_in_place_takes_a_residual():
    def rank_main(ctx):
        x, residual = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0.0]])
        ctx.all_reduce(x, residual=residual, norm_weight=torch.ones(2), norm_eps=12.5)
        assert residual.tolist() == [[3, 4]]
        torch.testing.assert_close(x, torch.tensor([[0.6, 0.8]]))
        assert ctx.all_reduce(residual, residual=residual).tolist() == [[9, 12]]

    MockDomains(2).run(rank_main)


def test_a_residual_may_not_share_a_part_of_the_output(ctx):
    x, w, buffer = torch.ones(3, 4), torch.ones(4, 3), torch.zeros(4, 3)
    for residual in (buffer[1:], buffer[:3].t(), torch._neg_view(buffer[:3])):
        with pytest.raises(ValueError, match="overlaps"):
            ctx.pure_matmul(x, w, buffer[:3], residual=residual)
    with pytest.raises(ValueError, match="the residual overlaps the input"):
        ctx.pure_matmul(x, w, buffer[:3], residual=x[:, :3])
    assert not buffer.any()


def test_the_first_pure_matmul_takes_the_keywords_and_a_mock_records_them(ctx):
    x, w, gain = torch.ones(1, 3).half(), torch.ones(4, 3).half(), torch.ones(2)

    def gate_and_norm(ctx):
        residual, output = torch.ones(1, 2).half(), torch.empty(1, 2)
        ctx.pure_matmul(x, w, output, gated=True, residual=residual, norm_weight=gain, norm_eps=300)
        assert (residual.tolist(), output.tolist()) == ([[10, 10]], [pytest.approx([0.5, 0.5])])

    assert ctx.backend is None
    gate_and_norm(ctx)
    mock = MockDomains(1)
    mock.run(lambda ctx: (gate_and_norm(ctx), ctx.all_gather(x, torch.empty_like(x), counts=[1])))
    assert mock.calls(0) == [
        RecordedCall("pure_matmul", "f16", (1, 3), (4, 3), (1, 2), None, False, "f32", True, (1, 2), (1, 2)),
        RecordedCall("all_gather", "f16", (1, 3), None, (1, 3), None, False, counts=(1,)),
    ]


def test_the_manuals_decoder_block():
    manual = Path(os.environ["COC_MANUAL"]).read_text()
    names = {}
    exec(re.search(r"def decoder_block.*?(?=```)", manual, re.DOTALL)[0], names)  # noqa: S102
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 8), (5, 8), (6, 8), (8, 6), (12, 8), (12, 8), (8, 12), (8,), (8,)]
    x, start, v, o, gate, up, down, *norms = (torch.randn(it, generator=generator) for it in shapes)

    def rank_main(ctx):
        heads, own = (coc_ops.row_block(features, ctx.size, ctx.rank) for features in (6, 12))
        weights = v[heads], o[:, heads], torch.cat([gate[own], up[own]]), down[:, own]
        residual = start.clone()
        return names["decoder_block"](ctx, x.clone(), residual, torch.tanh, *weights, *norms), residual

    h = start.double() + (x.double() @ v.double().t()).tanh() @ o.double().t()
    normed = functional.rms_norm(h, [8], norms[0].double(), 1e-5)
    h += (functional.silu(normed @ gate.double().t()) * (normed @ up.double().t())) @ down.double().t()
    for output, residual in MockDomains(3).run(rank_main):
        assert_close(residual, h)
        assert_close(output, functional.rms_norm(h, [8], norms[1].double(), 1e-5))
