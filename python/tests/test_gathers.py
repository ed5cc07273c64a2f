"""The plain gathers move any dtype bit for bit, in any blocks."""

import itertools

import coc_ops
import ml_dtypes
import numpy as np
import pytest
import torch
from coc_ops.mock import MockDomains
from test_tensors import Producer

QUANTISED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
TORCH = sorted({it for it in vars(torch).values() if isinstance(it, torch.dtype)} - QUANTISED, key=str)
NUMPY = [*dict.fromkeys(map(np.dtype, [*"?bBhHiIlLefdgFDG", "M8[s]", "m8[ms]", ">f4", "S3", "U5", "u1,f8"]))]
FLOATS = ["float16", "bfloat16", "float32"]
# Each gives a view of the shape (rows, columns) of a buffer that is twice as large both ways.
LAYOUTS = [
    lambda it, rows, cols: it.reshape(-1)[: rows * cols].reshape(rows, cols),
    lambda it, rows, cols: it[:rows, :cols],
    lambda it, rows, cols: it[::2, ::2],
    lambda it, rows, cols: it.reshape(2 * cols, 2 * rows)[:cols, :rows].T,
]


def typed(raw, dtype):
    """The tensor whose elements are the last dimension of the bytes `raw`, in the same memory."""
    if isinstance(dtype, np.dtype):
        return raw.view(dtype)[..., 0]
    if raw.size == 0:
        return torch.empty(raw.shape[:-1], dtype=dtype)
    return torch.from_numpy(raw).view(dtype)[..., 0]


def laid_out(raw, layout):
    rows, cols, size = raw.shape
    # An element is kept in one piece while its buffer is cut.
    view = layout(np.zeros((2 * rows, 2 * cols), f"V{size}"), rows, cols)[..., None].view("u1")
    view[...] = raw
    return view


def noise(*shape, dtype):
    raw = np.random.default_rng(0).integers(0, 256, (*shape, dtype.itemsize), "u1")
    return raw & 1 if str(dtype).endswith("bool") else raw


def block(extent, counts, ctx):
    if counts is None:
        return coc_ops.row_block(extent, ctx.size, ctx.rank)
    return slice(sum(counts[: ctx.rank]), sum(counts[: ctx.rank + 1]))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", TORCH + NUMPY, ids=str)
def test_any_dtype_is_gathered_in_any_blocks_and_strides(dtype):
    whole = noise(5, 5, dtype=dtype)

    def rank_main(ctx):
        for counts in (None, [1, 0, 4]):
            own = block(5, counts, ctx)
            for layout in LAYOUTS:
                for gather, part in [(ctx.all_gather, whole[own]), (ctx.all_gather_columns, whole[:, own])]:
                    output = laid_out(~whole, layout)
                    gather(typed(laid_out(part, layout), dtype), typed(output, dtype), counts=counts)
                    assert (output == whole).all()
                # A column of a matrix is a flat tensor, with gaps or without.
                part, output = laid_out(whole[own, :1], layout), laid_out(~whole[:, :1], layout)
                ctx.all_gather(typed(part[:, 0], dtype), typed(output[:, 0], dtype), counts=counts)
                assert (output == whole[:, :1]).all()
        for length in (1, 3):
            own, output = block(length, None, ctx), ~whole[0, :length]
            part = whole[0, ctx.rank] if length == 3 else whole[0, own]
            ctx.all_gather(typed(part, dtype), typed(output, dtype))
            assert (output == whole[0, :length]).all()
        ctx.reserve_collective("all_gather", typed(whole, dtype), 64, counts=[1, 0, 4])

    MockDomains(3).run(rank_main)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", TORCH + NUMPY, ids=str)
def test_a_sum_takes_only_the_three_floats(ctx, dtype):
    tensor = typed(np.zeros((2, dtype.itemsize), "u1"), dtype)
    if str(dtype).removeprefix("torch.") in FLOATS:
        assert ctx.all_reduce(tensor) is tensor
        return
    with pytest.raises(TypeError) as caught:
        ctx.all_reduce(tensor)
    assert f"input: it is {dtype}, but products and sums need" in str(caught.value)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.complex128, torch.float8_e4m3fn, torch.float4_e2m1fn_x2], ids=str
)
def test_producers_agree_on_what_a_dtype_is(ctx, dtype):
    whole = noise(2, 3, dtype=dtype)
    output = ~whole
    ctx.all_gather(typed(whole, dtype), Producer(typed(output, dtype)))
    assert (output == whole).all()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_ml_dtypes_agrees_with_them(ctx, name):
    own, torchs = np.dtype(getattr(ml_dtypes, name)), getattr(torch, name)
    whole = noise(2, 3, dtype=own)
    producers = [
        lambda it: typed(it, own),
        lambda it: typed(it, torchs),
        lambda it: Producer(typed(it, torchs)),
    ]
    for given, taken in itertools.product(producers, repeat=2):
        output = ~whole
        ctx.all_gather(given(whole), taken(output))
        assert (output == whole).all()


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        (torch.bool, torch.uint8),
        (torch.float8_e4m3fn, torch.float8_e5m2),
        (torch.float8_e4m3fn, torch.int8),
        (torch.complex64, torch.float64),
        (torch.int32, torch.float32),
        (torch.float16, torch.float32),
        (np.dtype("M8[s]"), np.dtype("M8[ms]")),
    ],
    ids=str,
)
def test_a_gather_does_not_convert(ctx, given, taken):
    output = np.zeros((2, taken.itemsize), "u1")
    for gather in (ctx.all_gather, ctx.all_gather_columns):
        with pytest.raises(ValueError) as caught:
            gather(typed(noise(2, dtype=given), given), typed(output, taken))
        assert f"output: it is {taken}, but input is {given}".replace("torch.", "") in str(caught.value)
    assert not output.any()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_lazy_conjugate_gives_and_takes_its_values(ctx, dtype):
    values = torch.tensor([[1 + 2j, 3 - 4j]], dtype=dtype)
    assert ctx.all_gather(values.conj(), torch.empty_like(values)).tolist() == [[1 - 2j, 3 + 4j]]
    assert ctx.all_gather(values, torch.empty_like(values).conj()).tolist() == values.tolist()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_what_is_more_than_its_bytes_is_refused(ctx):
    quantised = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    with pytest.raises(TypeError, match="input: it is torch.qint8, whose scale"):
        ctx.all_gather(quantised, quantised.clone())
    with pytest.raises(TypeError, match="input: it is object, whose elements are pointers"):
        ctx.all_gather(np.zeros(2, object), np.zeros(2, object))
    dates = np.zeros(2, "M8[s]")
    with pytest.raises(ValueError, match="output: it is read-only"):
        ctx.all_gather(dates, np.broadcast_to(dates.copy(), 2))


def test_an_error_tells_how_wide_elements_count(ctx):
    with pytest.raises(ValueError, match=r"\[1, 4\].* Each complex128 counts as 2 columns of u64"):
        ctx.all_gather(np.ones((1, 2), "c16"), np.ones((1, 3), "c16"))


@pytest.mark.parametrize("counts", [None, [5, 0, 2]])
def test_a_flat_sum_is_scattered_by_elements(counts):
    def rank_main(ctx):
        whole = np.arange(14, dtype="f4")[::2]
        own = whole[block(7, counts, ctx)]
        residual = own.copy()
        assert (ctx.reduce_scatter(whole, np.ones_like(own), counts=counts) == 3 * own).all()
        assert (ctx.reduce_scatter(whole, residual, residual=residual, counts=counts) == 4 * own).all()
        assert ctx.all_reduce(np.array(2, "f4")) == 6

    MockDomains(3).run(rank_main)
