"""Bad gates, residuals, norms and counts are named, write nothing, and take their turn."""

import uuid

import coc_ops
import numpy as np
import pytest
import torch
from coc_ops.mock import MockDomains
from test_tensors import Wrapper, read_only

GAIN = torch.ones(3)
NORM = {"norm_weight": GAIN, "norm_eps": 1e-5}
SHAPES = {
    "matmul_all_reduce": [(2, 4), (4, 3), (2, 3)],
    "matmul_reduce_scatter": [(4, 4), (4, 3), (2, 3)],
    "all_gather_matmul": [(1, 4), (4, 3), (2, 3)],
    "all_reduce": [(2, 3), (2, 3)],
    "all_gather": [(1, 3), (2, 3)],
    "reduce_scatter": [(4, 3), (2, 3)],
}


class OnDevice:
    """Another library's array on a GPU."""

    def __dlpack_device__(self):
        return 2, 0

    def tolist(self):
        return [1, 1]


def freed(*shape):
    tensor = torch.ones(shape)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_RESIDUALS = [
    (1.0, TypeError, "residual: expected a PyTorch tensor"),
    (torch.ones(1, 3), ValueError, r"residual is \[1, 3\], but must be \[2, 3\]"),
    (torch.ones(2, 3).half(), ValueError, "residual is f16, but the weight is f32"),
    (torch.ones(2, 3).double(), TypeError, "residual: it is torch.float64"),
    (read_only(2, 3), ValueError, "residual: it is read-only"),
    (read_only(3, 2).T, ValueError, "residual: it is read-only"),
    (torch.ones(1, 3).expand(2, 3), ValueError, "residual: .* overlaps itself"),
    (torch.ones(2, 3, requires_grad=True), ValueError, "residual: it is a leaf that requires grad"),
    (torch.ones(2, 3, device="meta"), ValueError, "residual: it is on meta"),
    (torch.Tensor._make_wrapper_subclass(Wrapper, (2, 3)), ValueError, "residual: .* being a Wrapper"),
    (freed(2, 3), ValueError, "residual: it has no memory"),
]
BAD_COUNTS = [
    (2, TypeError, "counts: expected a list, a tuple or a 1-D array of integers, not 2"),
    ("11", TypeError, "counts: expected a list"),
    ({0: 1, 1: 1}, TypeError, "counts: expected a list"),
    (torch.tensor(2), TypeError, "counts: expected a list"),
    ([3, -1], ValueError, "counts: entry 1 is -1, which is negative"),
    (np.array([-1, 3]), ValueError, "counts: entry 0 is -1, which is negative"),
    ([2**64, 1], ValueError, "counts: entry 0 .* too large"),
    ([2**63, 2**63], ValueError, "counts .* too large"),
    ([1, 1.0], TypeError, "counts: entry 1 is 1.0, but must be an integer"),
    (torch.ones(2), TypeError, "counts: entry 0 is 1.0"),
    ([True, True], TypeError, "counts: entry 0 is True"),
    (np.ones(2, bool), TypeError, "counts: entry 0 is True"),
    ([1, torch.tensor(True)], TypeError, "counts: entry 1 is True"),
    (np.ones((1, 2), int), TypeError, r"counts: entry 0 is \[1, 1\]"),
    (torch.ones(2, dtype=int, device="meta"), ValueError, "counts: it is on meta, but must be on the CPU"),
    ([1, torch.tensor(1, device="meta")], ValueError, "counts: it is on meta"),
    (OnDevice(), ValueError, "counts: it is on a device"),
    ([2], ValueError, "counts needs an entry for each of the 2 ranks"),
    ([1, 2], ValueError, r"counts \[1, 2\] add up to 3, but the output has 2 rows"),
]
BAD_KEYWORDS = [
    *(("matmul_all_reduce", {"residual": value}, *rest) for value, *rest in BAD_RESIDUALS),
    *(("all_gather_matmul", {"counts": value}, *rest) for value, *rest in BAD_COUNTS),
    ("reduce_scatter", {"counts": [0, 4]}, ValueError, r"output is \[2, 3\], .* counts \[0, 4\]"),
    ("all_gather_matmul", {"gated": True}, ValueError, "3 outputs are an odd number"),
    ("matmul_all_reduce", {"gated": True}, TypeError, "gated"),
    ("matmul_all_reduce", {"counts": [1, 1]}, TypeError, "counts"),
    ("all_reduce", {"counts": [1, 1]}, TypeError, "counts"),
    ("all_gather_matmul", {"residual": torch.ones(2, 3)}, TypeError, "residual"),
    ("all_gather", NORM, TypeError, "norm_weight"),
    ("matmul_reduce_scatter", {"norm_eps": 0}, ValueError, "norm_eps is 0.0, but there is no norm_weight"),
    ("all_reduce", {"norm_offset": 1}, ValueError, "norm_offset is 1.0, but there is no norm_weight"),
    ("reduce_scatter", {"norm_weight": GAIN}, ValueError, "norm_weight needs norm_eps"),
    ("all_reduce", {**NORM, "norm_eps": "1e-5"}, TypeError, "norm_eps"),
    ("all_reduce", {**NORM, "norm_eps": -1}, ValueError, "norm_eps must be finite and not negative"),
    ("all_reduce", {**NORM, "norm_offset": torch.nan}, ValueError, "norm_offset must be finite"),
    ("all_reduce", {**NORM, "norm_weight": torch.ones(())}, ValueError, r"norm weight is \[1, 1\]"),
]


@pytest.mark.parametrize(("op", "keywords", "kind", "cause"), BAD_KEYWORDS, ids=range(len(BAD_KEYWORDS)))
def test_a_bad_keyword_is_named_and_its_call_counts(op, keywords, kind, cause):
    def rank_main(ctx):
        call, tensors = getattr(ctx, op), [torch.ones(shape) for shape in SHAPES[op]]
        layout = {"weight_layout": "kn"} if "matmul" in op else {}
        with pytest.raises(kind, match=f"{op} on rank {ctx.rank}: .*{cause}"):
            call(*tensors, **layout, **keywords)
        assert (tensors[-1] == 1).all()
        # All refused, so the domain is still usable.
        call(*tensors, **layout)
        if ctx.rank == 0:
            with pytest.raises(kind):
                call(*tensors, **layout, **keywords)
        with pytest.raises(coc_ops.Error, match=f"rank 0 refused.*{cause}"):
            call(*tensors, **layout)

    MockDomains(2).run(rank_main)


@pytest.mark.parametrize(
    ("op", "keywords", "kind", "cause"),
    [
        ("matmul_all_reduce", {"gated": True}, ValueError, "takes no gate"),
        ("matmul_all_reduce", {"counts": [1, 1]}, ValueError, "takes no counts"),
        ("all_gather_matmul", {"residual": torch.float32}, ValueError, "takes no residual"),
        ("all_gather_matmul", {"comm_output_dtype": "f32"}, ValueError, "takes no gathered output"),
        ("all_gather_matmul", {"counts": [1]}, ValueError, "an entry for each of the 2 ranks"),
        ("all_gather_matmul", {"counts": [8, 1]}, ValueError, "add up to more than 8 rows"),
        ("matmul_all_reduce", {"norm_eps": 1}, ValueError, "no norm_weight"),
        ("matmul_all_reduce", {"output_dtype": torch.int32}, TypeError, "output_dtype: it is torch.int32"),
        ("matmul_all_reduce", {"residual": True}, TypeError, "residual: it is True"),
    ],
)
def test_calls_that_cannot_be_made_are_not_prepared(op, keywords, kind, cause):
    def rank_main(ctx):
        for method in (ctx.reserve, ctx.tune):
            with pytest.raises(kind, match=cause):
                method(op, torch.ones(6, 4), 8, weight_layout="nk", **keywords)
        ctx.barrier()

    MockDomains(2).run(rank_main)


def test_ranks_that_differ_in_counts_or_norm_write_nothing():
    def counts(ctx, output):
        own = [[2, 1, 0], [2, 1, 0], [1, 2, 0]][ctx.rank]
        with pytest.raises(coc_ops.MismatchError, match=r"\[2, 1, 0\].*\[1, 2, 0\]"):
            ctx.all_gather(torch.ones(own[ctx.rank], 3), output, counts=own)

    def norm(ctx, output):
        with pytest.raises(coc_ops.MismatchError, match="norm_eps 0.0.*norm_eps 1.0"):
            ctx.all_reduce(torch.ones(3, 3), residual=output, norm_weight=GAIN, norm_eps=ctx.rank)

    for call in (counts, norm):
        outputs = torch.zeros(3, 3, 3)
        MockDomains(3).run(lambda ctx, call=call, outputs=outputs: call(ctx, outputs[ctx.rank]))
        assert not outputs.any()


def test_lcal_rounds_an_f32_input_as_autocast_does_and_refuses_an_f32_weight():
    generator, domain = torch.Generator().manual_seed(0), (0, 1, uuid.uuid4().hex)
    x, w, bias = (torch.randn(shape, generator=generator) for shape in [(2, 4), (4, 3), (3,)])
    output = torch.empty(2, 3)
    with torch.autocast("cpu"):
        coc_ops.lcal.matmul_all_reduce(x, w.bfloat16(), bias, output, *domain)
        with pytest.raises(ValueError, match="the input is bf16, but the weight is f32"):
            coc_ops.lcal.matmul_all_reduce(x.bfloat16(), w, None, output, *domain)
        with pytest.raises(ValueError, match=r"the bias is \[1, 1\], but must be \[1, 3\]"):
            coc_ops.lcal.matmul_all_reduce(x, w, bias[0], output, *domain)
    torch.testing.assert_close(output, x.bfloat16().float() @ w.bfloat16().float() + bias)
