"""What `prepare` takes and refuses, and how a prepared weight lives."""

import copy
import gc
import pickle
import sys
import threading
import weakref

import coc_ops
import ml_dtypes
import numpy as np
import pytest
import torch
from coc_ops.mock import MockDomains, RecordedCall
from safetensors.torch import load_file
from test_autograd import no_gradient
from test_tensors import Producer, integers

N, K, BLOCK = 6, 8, (2, 3)
X, CODES = integers(2, K), integers(N, K, seed=1).to(torch.int8)
SCALES, ZEROS = 2.0 ** integers(3, 3, seed=2), integers(3, 3, seed=3).to(torch.int8)
FP8 = CODES.to(torch.float8_e4m3fn)


def spread(table, block, shape):
    """The table's entry for each element of an `[N, K]` weight, in float64."""
    rows, cols = (torch.arange(extent) // size for extent, size in zip(shape, block))
    return table.double()[rows][:, cols]


IN_BLOCKS = ((CODES - spread(ZEROS, BLOCK, (N, K))) * spread(SCALES, BLOCK, (N, K))).float()


def values_of(ctx, weight):
    """The `[N, K]` floats that it stands for."""
    with torch.no_grad():
        return ctx.pure_matmul(torch.eye(weight.k), weight, torch.full((weight.k, weight.n), torch.nan)).t()


def array(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.float().numpy().astype(getattr(ml_dtypes, name, name))


def forms(matrix):
    """The same values from every producer, with all kinds of strides."""
    rows, cols = matrix.shape
    for own in (matrix, array(matrix)):
        zeros = matrix.new_zeros if own is matrix else lambda shape, dtype=own.dtype: np.zeros(shape, dtype)
        for view in (zeros((rows, 2 * cols))[:, 1 : 1 + cols], zeros((2 * rows, 2 * cols))[::2, ::2]):
            view[...] = own
            yield view
        transposed = zeros((cols, rows)).T
        transposed[...] = own
        yield from (own, transposed)
    yield np.flip(np.flip(array(matrix)).copy())
    yield Producer(matrix)
    yield Producer(matrix.t().contiguous().t())
    yield torch.nn.Parameter(matrix, requires_grad=matrix.is_floating_point())
    if matrix.element_size() > 1:
        yield torch._neg_view(-matrix)


@pytest.mark.parametrize("codes", [CODES, FP8], ids=["int8", "fp8"])
def test_codes_come_from_any_producer_in_either_layout(ctx, codes):
    for layout, matrix in [("nk", codes), ("kn", codes.t().contiguous())]:
        for form in forms(matrix):
            weight = ctx.prepare(form, layout, SCALES, block=BLOCK)
            assert (weight.n, weight.k, weight.shape) == (N, K, matrix.shape)
            assert torch.equal(values_of(ctx, weight).double(), CODES * spread(SCALES, BLOCK, (N, K)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_so_do_floats(ctx, dtype):
    for layout, matrix in [("nk", CODES), ("kn", CODES.t().contiguous())]:
        for form in forms(matrix.to(dtype)):
            weight = ctx.prepare(form, weight_layout=layout)
            assert weight.nbytes == N * K * dtype.itemsize
            assert torch.equal(values_of(ctx, weight), CODES.float())


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn"])
def test_so_do_scales(ctx, name):
    for form in forms(SCALES.to(getattr(torch, name))):
        assert torch.equal(values_of(ctx, ctx.prepare(CODES, "nk", form, ZEROS, list(BLOCK))), IN_BLOCKS)


def test_a_scale_may_be_a_float_that_the_library_lacks(ctx):
    tensors = [SCALES.to(torch.float8_e8m0fnu), SCALES.to(torch.float8_e5m2)]
    for form in [*tensors, *map(array, tensors), SCALES.numpy().astype("g")]:
        assert torch.equal(values_of(ctx, ctx.prepare(CODES, "nk", form, ZEROS, BLOCK)), IN_BLOCKS)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_zero_points_may_be_any_integers(ctx, dtype):
    for form in forms(ZEROS.to(dtype)):
        assert torch.equal(values_of(ctx, ctx.prepare(CODES, "nk", SCALES, form, BLOCK)), IN_BLOCKS)


def scalars(value):
    tensor = torch.tensor(value)
    tensors = [tensor, tensor[None], tensor[None, None], torch.stack([tensor * 0, tensor])[1]]
    unaligned = np.frombuffer(b"0" + tensor.numpy().tobytes(), tensor.numpy().dtype, offset=1).reshape(())
    arrays = [tensor.numpy()[()], unaligned, *(it.numpy() for it in tensors)]
    return [value, *tensors, *arrays, *map(Producer, tensors)]


def test_one_value_may_be_a_number_or_a_tensor(ctx):
    for scale, zero in [*zip(scalars(0.5), scalars(-3)), (ml_dtypes.bfloat16(0.5), np.int8(-3))]:
        weight = ctx.prepare(CODES, scale=scale, zero_point=zero)
        assert torch.equal(values_of(ctx, weight), (CODES + 3) * 0.5)
        weight = ctx.prepare(CODES, scale=1, input_quant="Int8", input_scale=scale, input_zero_point=zero)
        x = torch.tensor([[100.0, -100.0, 0.6, 0, 0, 0, 0, 0]])
        rounded = torch.tensor([[(127 + 3) / 2, (-128 + 3) / 2, 0.5, 0, 0, 0, 0, 0]])
        assert torch.equal(ctx.pure_matmul(x, weight, torch.empty(1, N)), rounded @ CODES.float().t())


@pytest.mark.parametrize("shape", [(N,), (N, 1)])
def test_channels_need_no_block(ctx, shape):
    scales, zeros = 2.0 ** integers(N, 1), integers(N, 1, seed=4).to(torch.int8)
    weight = ctx.prepare(CODES.t(), "kn", scales.view(shape), zeros.view(shape))
    assert torch.equal(values_of(ctx, weight), (CODES - zeros) * scales)


@pytest.mark.parametrize(("n", "k"), [(0, K), (N, 0)])
def test_an_empty_shard_is_prepared_too(ctx, n, k):
    tables = np.ones((n, k // 4)), np.ones((n, k // 4), int)
    for weight in [ctx.prepare(IN_BLOCKS[:n, :k]), ctx.prepare(CODES[:n, :k], "nk", *tables, (1, 4))]:
        output = ctx.matmul_all_reduce(X[:, :k], weight, torch.full((2, n), torch.nan))
        assert torch.equal(output, torch.zeros(2, n))


INT8 = {"w": CODES, "scale": 1.0}
STATIC = {**INT8, "input_quant": "int8", "input_scale": 1.0}
OTHER_FP8 = [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
REFUSALS = [
    *(({**INT8, "w": CODES.to(it)}, TypeError, f"w: it is {it}, but.*float8_e4m3fn") for it in OTHER_FP8),
    ({**INT8, "w": Producer(CODES.to(torch.float8_e4m3fnuz))}, TypeError, "w: it is float8_e4m3fnuz"),
    ({**INT8, "w": CODES.numpy().astype(ml_dtypes.float8_e4m3)}, TypeError, "w: it is float8_e4m3, but"),
    ({**INT8, "w": CODES.numpy().astype(ml_dtypes.int4)}, TypeError, "w: it is int4.*in each int8"),
    ({**INT8, "w": CODES.to(torch.uint8)}, TypeError, "w: it is torch.uint8.*signed code"),
    ({**INT8, "w": CODES.int(), "bits": 4}, TypeError, "w: it is torch.int32.*in each int8"),
    ({"w": np.ones((N, K))}, TypeError, "w: it is float64"),
    ({"w": None}, TypeError, "w: expected a PyTorch tensor"),
    ({"w": torch.ones(N, K, device="meta")}, ValueError, "w: it is on meta"),
    ({**INT8, "w": CODES[None]}, ValueError, "w: a weight must have two dimensions"),
    ({"w": CODES}, ValueError, "int8 weight needs a scale"),
    ({**INT8, "w": CODES.float()}, ValueError, "takes no scale"),
    ({**INT8, "w": torch.full((N, K), torch.nan).to(FP8.dtype)}, ValueError, "code at .* is NaN"),
    ({**INT8, "w": CODES + 8, "bits": 4}, ValueError, "4 bits hold -8 to 7"),
    ({**INT8, "weight_layout": "mk"}, ValueError, '"mk"'),
    ({**INT8, "scale": "1"}, TypeError, "scale: expected a number or a tensor, not str"),
    ({**INT8, "scale": [1.0] * N}, TypeError, "scale: expected a number or a tensor, not list"),
    ({**INT8, "scale": True}, TypeError, "scale: expected a number or a tensor, not bool"),
    ({**INT8, "scale": np.complex64(1j)}, TypeError, "scale: expected a number or a tensor, not complex64"),
    ({**INT8, "scale": torch.ones(N, dtype=torch.uint8)}, TypeError, "scale: it is torch.uint8.*floats"),
    ({**INT8, "scale": 1e300}, ValueError, "scale.*finite"),
    ({**INT8, "scale": torch.ones(K)}, ValueError, "scale is .*without a block"),
    ({**INT8, "scale": torch.ones(3, 2, 1)}, ValueError, r"scale: it is \[3, 2, 1\].*two dimensions"),
    ({**INT8, "scale": SCALES, "block": (3, 2)}, ValueError, r"must be \[2, 4\]"),
    ({**INT8, "zero_point": 128}, ValueError, "zero_point: 128 is outside"),
    ({**INT8, "zero_point": 10**400}, ValueError, "zero_point: .*too large"),
    ({**INT8, "zero_point": np.full(N, 200, "u1")}, ValueError, "zero_point: 200 is outside"),
    ({**INT8, "zero_point": torch.tensor(2**40)}, ValueError, f"zero_point: {2**40} is outside"),
    ({**INT8, "zero_point": 0.5}, TypeError, "zero_point: expected an integer or a tensor, not float"),
    ({**INT8, "zero_point": torch.zeros(N)}, TypeError, "zero_point: it is torch.float32.*integers"),
    ({**INT8, "zero_point": torch.tensor(True)}, TypeError, "zero_point: it is torch.bool"),
    ({**INT8, "w": FP8, "zero_point": 0}, ValueError, "fp8 weight has no zero point"),
    ({**INT8, "block": 128}, TypeError, r"block must be .*\(1, 128\), not 128"),
    ({**INT8, "block": (1, 2, 3)}, TypeError, "block must be"),
    ({**INT8, "block": (1, -1)}, ValueError, r"block\[1\] = -1"),
    ({**INT8, "block": (1.0, 8)}, TypeError, r"block\[0\] = 1.0"),
    ({**INT8, "block": (0, 8)}, ValueError, "block is .*from 1 to"),
    ({**INT8, "bits": 3}, ValueError, "bits must be 4 or 8"),
    ({**INT8, "bits": "4"}, TypeError, "bits = '4'"),
    ({**INT8, "input_quant": "int4"}, ValueError, "input_quant.*one of int8, fp8"),
    ({**INT8, "input_quant": torch.int8}, TypeError, "input_quant: "),
    ({**INT8, "input_scale": 1.0}, ValueError, "input_scale needs input_quant"),
    ({**STATIC, "input_scale": 0}, ValueError, "input_scale must be finite and positive"),
    ({**STATIC, "input_scale": torch.ones(3)}, ValueError, r"input_scale: it is \[3\].*one value"),
    ({**STATIC, "input_zero_point": -129}, ValueError, "input_zero_point: -129 is outside"),
    ({**STATIC, "input_zero_point": torch.tensor([0.5])}, TypeError, "input_zero_point: .*integers"),
    ({**STATIC, "input_zero_point": ZEROS[0, :0]}, ValueError, r"input_zero_point: it is \[0\]"),
]


@pytest.mark.parametrize(("arguments", "kind", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_a_refusal_names_its_cause_and_concerns_no_peer(arguments, kind, words):
    def rank_main(ctx):
        if ctx.rank == 1:
            with pytest.raises(kind, match=f"^prepare on rank 1: .*{words}"):
                ctx.prepare(**arguments)
        assert ctx.all_reduce(torch.ones(1)) == 2

    MockDomains(2).run(rank_main)


MISTAKES = [
    (lambda _: (X, CODES), TypeError, "input2: it is torch.int8: give codes to Context.prepare"),
    (lambda _: (X, FP8), TypeError, "input2: it is torch.float8_e4m3fn: give codes to Context.prepare"),
    (lambda _: (X, CODES.numpy()), TypeError, "input2: it is int8: give codes to Context.prepare"),
    (lambda weight: (weight, X), TypeError, "input1: expected a PyTorch tensor.*not PreparedWeight"),
    (lambda weight: (X[:, :N], weight), ValueError, f"K = {K}, N = {N} from the weight"),
    (lambda weight: (X.to(torch.int8), weight), TypeError, "input1: it is torch.int8, but products"),
]


@pytest.mark.parametrize(("operands", "kind", "words"), MISTAKES, ids=[words for *_, words in MISTAKES])
def test_a_refused_collective_takes_its_turn(operands, kind, words):
    def rank_main(ctx):
        weight, output = ctx.prepare(**INT8), torch.empty(2, N)
        if ctx.rank == 1:
            with pytest.raises(kind, match=words):
                ctx.matmul_all_reduce(*operands(weight), output)
        with pytest.raises(coc_ops.Error, match="rank 1 refused"):
            ctx.matmul_all_reduce(X, weight, output)

    MockDomains(2).run(rank_main)


def test_ranks_with_different_formats_are_told():
    def rank_main(ctx):
        weight = ctx.prepare(**INT8, bits=[8, 4][ctx.rank])
        with pytest.raises(coc_ops.MismatchError, match="int8 weight.*int4 weight"):
            ctx.matmul_all_reduce(X, weight, torch.empty(2, N))

    MockDomains(2).run(rank_main)


@pytest.mark.parametrize("format", [{}, {"scale": 1}], ids=["float", "int8"])
def test_a_square_one_knows_its_layout_whatever_the_call_says(ctx, format):
    square, x = CODES[:, :N] if format else CODES[:, :N].float(), X[:, :N]
    expected = x @ square.float().t()
    for weight in [ctx.prepare(square, **format), ctx.prepare(square.t().contiguous(), "kn", **format)]:
        for layout in (None, "kn", "nk"):
            ctx.reserve("matmul_all_reduce", weight, 2, weight_layout=layout)
            assert torch.equal(ctx.pure_matmul(x, weight, torch.empty(2, N), weight_layout=layout), expected)
        output = torch.empty(2, N)
        coc_ops.lcal.matmul_all_reduce(x, weight, None, output, 0, 1, "prepared")
        assert torch.equal(output, expected)
    with pytest.raises(ValueError, match="weight_layout must be kn or nk"):
        ctx.reserve("matmul_all_reduce", x, 2)


def test_it_is_a_copy_that_outlives_its_sources_and_its_context(ctx):
    sources = [CODES.clone(), SCALES.numpy().copy(), ZEROS.clone(), IN_BLOCKS.clone()]
    counts = list(map(sys.getrefcount, sources))
    with coc_ops.Context.from_env("first") as first:
        weights = [first.prepare(sources[0], "nk", *sources[1:3], BLOCK), first.prepare(sources[3])]
    with pytest.raises(coc_ops.Error, match="has been closed"):
        first.prepare(IN_BLOCKS)
    assert list(map(sys.getrefcount, sources)) == counts
    for source in sources:
        source[...] = 0
    del first, sources
    assert all(torch.equal(values_of(ctx, weight), IN_BLOCKS) for weight in weights)
    last = weakref.ref(weights.pop())
    assert last() is None


def test_it_describes_itself_and_is_immutable(ctx):
    codes, scales = torch.zeros(256, 512, dtype=torch.int8), torch.ones(256, 4)
    weight = ctx.prepare(codes, scale=scales, block=(1, 128), bits=4, input_quant="INT8")
    assert isinstance(weight, coc_ops.PreparedWeight)
    assert codes.numel() / 2 < weight.nbytes <= 0.35 * 2 * codes.numel()
    assert weight.device == "cpu"
    assert repr(weight) == (
        "<coc_ops.PreparedWeight: int4 weight in groups of 128, dynamic int8 input, K = 512, N = 256, "
        f"on cpu, {weight.nbytes} bytes>"
    )
    layer = torch.nn.Module()
    layer.weight = weight
    assert copy.copy(weight) is copy.deepcopy(layer).weight is weight
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with pytest.raises(TypeError, match="cannot be pickled.*prepare them again"):
            pickle.dumps(weight, protocol)
    with pytest.raises(AttributeError):
        weight.nbytes = 0
    with pytest.raises(TypeError):
        coc_ops.PreparedWeight()


def test_the_mock_records_its_calls_and_counts_their_flops():
    def rank_main(ctx):
        ctx.matmul_all_reduce(X, ctx.prepare(CODES.t(), "kn", 1.0, bits=4), torch.empty(2, N))
        return ctx.flops()

    mock = MockDomains(2)
    assert mock.run(rank_main) == [2 * 2 * K * N] * 2
    assert mock.calls(1) == [RecordedCall("matmul_all_reduce", "f32", (2, K), (N, K), (2, N), None, False)]


def test_only_a_float_one_can_be_saved_in_a_case(ctx, tmp_path):
    with pytest.raises(ValueError, match="quantised"):
        ctx.save_case(tmp_path / "quantised", "pure_matmul", X, ctx.prepare(**INT8))
    ctx.save_case(tmp_path / "prepared", "pure_matmul", X, ctx.prepare(IN_BLOCKS))
    assert [path.name for path in tmp_path.iterdir()] == ["prepared"]
    assert torch.equal(load_file(tmp_path / "prepared")["rank0.weight"], IN_BLOCKS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_weight_that_fills_panels_keeps_its_values_also_in_a_case(ctx, tmp_path, dtype):
    values = integers(64, 70, seed=5).to(dtype)
    for layout, matrix in [("nk", values), ("kn", values.t().contiguous())]:
        for form in forms(matrix):
            weight = ctx.prepare(form, layout)
            assert (weight.shape, weight.nbytes) == (matrix.shape, matrix.nbytes)
            assert torch.equal(values_of(ctx, weight), values.float())
        weight = ctx.prepare(matrix, layout)
        ctx.save_case(tmp_path / layout, "pure_matmul", values[:2], weight)
        assert torch.equal(load_file(tmp_path / layout)["rank0.weight"], matrix)


def test_other_threads_run_while_it_packs(ctx):
    codes, ticks, done = np.zeros((1024, 2048), "i1"), [], threading.Event()

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    thread, interval = threading.Thread(target=tick), sys.getswitchinterval()
    # The thread then runs only where this one lets go of the GIL.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        before = len(ticks)
        for _ in range(100):
            if ctx.prepare(codes, scale=1.0, bits=4) and len(ticks) > before:
                break
        assert len(ticks) > before
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


TRAINED = {
    "weight": lambda ctx, leaf: ctx.prepare(leaf),
    "shard": lambda ctx, leaf: ctx.prepare(leaf[:, :K]),
    "computed": lambda ctx, leaf: ctx.prepare(torch.cat([leaf[:2], leaf[2:]]).half()),
    "scale": lambda ctx, leaf: ctx.prepare(CODES, scale=leaf.amax(1)),
    "input scale": lambda ctx, leaf: ctx.prepare(**{**STATIC, "input_scale": leaf.max()}),
}


@pytest.mark.parametrize("prepare", TRAINED.values(), ids=TRAINED)
def test_a_backward_pass_to_its_source_raises_and_the_source_can_be_freed(ctx, prepare):
    def forward(weight):
        return ctx.matmul_all_reduce(X, weight, torch.empty(2, N))

    leaf = torch.nn.Parameter(CODES.float())
    weight = prepare(ctx, leaf)
    with no_gradient():
        (forward(weight).sum() + leaf.sum()).backward()
    with no_gradient():
        torch.autograd.grad(forward(weight).sum() + leaf.sum(), leaf)
    with torch.no_grad():
        detached, expected = prepare(ctx, leaf), forward(weight)
    assert not expected.requires_grad
    assert not forward(detached).requires_grad

    source = weakref.ref(leaf)
    del leaf
    gc.collect()
    assert source() is None
    assert (forward(weight).numpy() == expected.numpy()).all()


def test_a_backward_pass_to_the_input_raises(ctx):
    output = ctx.matmul_all_reduce(X.clone().requires_grad_(), ctx.prepare(**INT8), torch.empty(2, N))
    with no_gradient():
        output.sum().backward()


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_takes_it(ctx):
    @torch.compile(backend="aot_eager")
    def layer(x, weight):
        return ctx.matmul_all_reduce(x * 2, weight, x.new_zeros(2, weight.n)) + 1

    for scale in (1, 4):
        assert torch.equal(layer(X, ctx.prepare(CODES, scale=scale)), 2 * scale * X @ CODES.float().t() + 1)
