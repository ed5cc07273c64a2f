"""The case files, whose expected values came from torch.distributed, through each front door."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import coc_ops
import pytest
import torch
from coc_ops.mock import MockDomains
from safetensors import safe_open

CASES = sorted(Path(os.environ["COC_CASES"]).glob("*.safetensors"))
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Case:
    def __init__(self, path):
        with safe_open(path, "pt") as file:
            names, self.metadata = file.keys(), file.metadata()
            self.tensors = {name: file.get_tensor(name) for name in names}
        self.size = sum(name.endswith(".input") for name in self.tensors)
        self.op, self.layout = self.metadata["op"], self.metadata["weight_layout"]
        self.activation = self.metadata.get("activation", "none")
        self.uneven = len({self.get(rank, "weight").shape for rank in range(self.size)}) > 1
        self.grid = []
        if "ag_dim" in self.metadata:
            inner = self.metadata["inner_dim_is_ag"].lower() == "true"
            self.grid = [int(self.metadata["ag_dim"]), int(self.metadata["rs_dim"]), inner]

    def get(self, rank, name):
        return self.tensors.get(f"rank{rank}.{name}")

    def expected(self, rank):
        return [it for name in ("expected", "expected_gathered") if (it := self.get(rank, name)) is not None]

    def poisoned_outputs(self, rank):
        dtype = self.get(rank, "input").dtype
        return [torch.full(it.shape, torch.nan, dtype=dtype) for it in self.expected(rank)]

    def check(self, rank, outputs):
        exact = self.metadata.get("exact", "").lower() == "true"
        for output, expected in zip(outputs, self.expected(rank)):
            share = 0 if exact else TOLERANCE[output.dtype]
            scale = expected[expected.isfinite()].double().square().mean().sqrt().nan_to_num().item()
            torch.testing.assert_close(
                output.double(), expected.double(), rtol=share, atol=share * scale, equal_nan=True
            )


def test_there_are_cases_of_every_op():
    assert len({Case(path).op for path in CASES}) == 6


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_context(path):
    case = Case(path)

    def rank_main(ctx):
        x, w, bias = (case.get(ctx.rank, name) for name in ("input", "weight", "bias"))
        outputs = case.poisoned_outputs(ctx.rank)
        grid = [coc_ops.TP2DConfig(*case.grid)] if case.grid else []
        options = {"weight_layout": case.layout, "activation": case.activation, "uneven": case.uneven}
        returned = getattr(ctx, case.op)(x, w, *outputs, *grid, bias, **options)
        assert list(map(id, returned if len(outputs) > 1 else [returned])) == list(map(id, outputs))
        case.check(ctx.rank, outputs)
        assert ctx.flops(case.op) == ctx.flops()
        return ctx.reset_flops(), ctx.flops()

    expected_flops = [(int(flops), 0) for flops in case.metadata["expected_flops"].split(",")]
    assert MockDomains(case.size).run(rank_main) == expected_flops


def fits_lcal(path):
    case = Case(path)
    return case.activation == "none" and not case.uneven


@pytest.mark.parametrize("path", list(filter(fits_lcal, CASES)), ids=lambda path: path.stem)
def test_lcal(path, monkeypatch):
    monkeypatch.setenv("COC_SQUARE_WEIGHTS", "kn")
    case, domain = Case(path), uuid.uuid4().hex

    def rank_main(rank):
        x, w, bias = (case.get(rank, name) for name in ("input", "weight", "bias"))
        if w.shape[0] == w.shape[1] and case.layout == "nk":
            w = w.t()
        outputs = case.poisoned_outputs(rank)
        getattr(coc_ops.lcal, case.op)(x, w, bias, *outputs, rank, case.size, domain, *case.grid)
        case.check(rank, outputs)

    with ThreadPoolExecutor(case.size) as pool:
        list(pool.map(rank_main, range(case.size)))


@pytest.mark.parametrize("name", ["2d-3x2", "all-reduce-relu", "all-gather-uneven"])
def test_a_saved_call_is_the_case_that_it_came_from(name, tmp_path):
    case = Case(CASES[0].with_name(f"{name}.safetensors"))

    def rank_main(ctx):
        x, w, bias, expected = (case.get(ctx.rank, it) for it in ("input", "weight", "bias", "expected"))
        # One rank stores its weight the other way round.
        w = w.t().contiguous().t() if ctx.rank == 1 else w
        grid = coc_ops.TP2DConfig(*case.grid) if case.grid else None
        options = {"weight_layout": case.layout, "activation": case.activation, "tp2d_config": grid}
        with pytest.raises((OSError, ValueError), match="missing"):
            ctx.save_case(tmp_path / "missing" / "case", case.op, x, w, bias, **options)
        ctx.save_case(tmp_path / "case", case.op, x, w, bias, expected=expected.float(), **options)

    MockDomains(case.size).run(rank_main)
    saved = Case(tmp_path / "case")
    assert (saved.op, saved.layout, saved.grid) == (case.op, case.layout, case.grid)
    assert saved.activation == case.activation
    assert saved.tensors.keys() == case.tensors.keys()
    for key, tensor in case.tensors.items():
        assert torch.equal(saved.tensors[key].double().flatten(), tensor.double().flatten()), key
