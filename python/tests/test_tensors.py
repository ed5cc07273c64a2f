"""What the package takes as a tensor, and what it refuses."""

import itertools
import sys

import coc_ops
import numpy as np
import pytest
import torch
from coc_ops.mock import MockDomains


def integers(*shape, seed=0):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).float()


def torch_views(values):
    """The same values with all kinds of strides, in buffers that hold NaN elsewhere."""

    def inside(*scales):
        return torch.full([extent * scale for extent, scale in zip(values.shape, scales)], torch.nan)

    ones = [1] * (values.dim() - 1)
    yield values.clone()
    yield inside(*ones, 3)[..., 1 : 1 + values.shape[-1]].copy_(values)
    yield inside(*ones, 2)[..., ::2].copy_(values)
    yield inside(2, *ones)[::2].copy_(values)
    yield values.transpose(0, -1).contiguous().transpose(0, -1).clone()
    yield torch._neg_view(-values)


def numpy_views(values):
    yield from (view.numpy() for view in torch_views(values) if not view.is_neg())
    yield np.flip(np.flip(values.numpy()).copy())
    yield np.flip(np.flip(values.numpy(), 0).copy(), 0)


def equal(tensor, expected):
    return torch.equal(torch.tensor(tensor.tolist()), expected)


@pytest.mark.parametrize("views", [torch_views, numpy_views])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_any_strides_give_the_packed_result(ctx, views, leading):
    x, w, bias = integers(*leading, 4), integers(4, 3, seed=1), integers(3, seed=2)
    for x_view, w_view, bias_view in itertools.product(views(x), [*views(w), *views(w.t())], views(bias)):
        assert equal(ctx.matmul_all_reduce(x_view, w_view, torch.empty(*leading, 3), bias_view), x @ w + bias)
    for output, gathered in zip(views(torch.zeros(*leading, 3)), views(torch.zeros_like(x))):
        ctx.all_gather_matmul_v2(x, w, output, gathered)
        assert equal(output, x @ w)
        assert equal(gathered, x)


@pytest.mark.parametrize("views", [torch_views, numpy_views])
def test_a_sum_in_place_has_any_strides(views):
    def rank_main(ctx):
        for tensor in views(integers(2, 3, 4, seed=ctx.rank)):
            assert ctx.all_reduce(tensor) is tensor
            assert equal(tensor, integers(2, 3, 4) + integers(2, 3, 4, seed=1))

    MockDomains(2).run(rank_main)


@pytest.mark.parametrize("convert", [lambda tensor: tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_the_gaps_of_an_output_stay_and_an_expanded_input_is_read(ctx, convert):
    x, w, buffer = integers(1, 4).expand(5, 4), integers(4, 3), torch.full((5, 6), 77.0)
    ctx.pure_matmul(convert(x), convert(w), convert(buffer[:, ::2]))
    assert torch.equal(buffer[:, ::2], x @ w)
    assert (buffer[:, 1::2] == 77).all()


def test_a_transposed_weight_is_not_copied():
    mock, stored = MockDomains(1), integers(3, 4)
    mock.run(lambda ctx: ctx.pure_matmul(integers(2, 4), stored.t(), torch.empty(2, 3)))
    assert mock.calls(0) == [
        coc_ops.mock.RecordedCall("pure_matmul", "f32", (2, 4), (3, 4), (2, 3), None, False)
    ]


def test_a_square_weight_needs_its_layout(ctx):
    x, w, output = torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.empty(1, 2)
    with pytest.raises(ValueError, match="square.*weight_layout"):
        ctx.pure_matmul(x, w, output)
    assert ctx.pure_matmul(x, w, output, weight_layout="kn").tolist() == [[1, 2]]
    assert ctx.pure_matmul(x, w, output, weight_layout="nk").tolist() == [[1, 3]]
    assert ctx.pure_matmul(x, w.t(), output, weight_layout="kn").tolist() == [[1, 3]]


def test_parameters_and_inference_tensors_are_taken(ctx):
    layer, x = torch.nn.Linear(4, 3), integers(4, 2).requires_grad_().t()
    with torch.inference_mode():
        outputs = [torch.empty(2, 3), torch.empty(3, 2).t()]
    for output in outputs:
        torch.testing.assert_close(
            ctx.matmul_all_reduce(x, layer.weight, output, layer.bias), layer(x).detach()
        )


def test_autograd_notices_that_a_saved_tensor_was_overwritten(ctx):
    for output in [torch.ones(2, 3), torch.ones(3, 2).t()]:
        loss = (torch.ones(2, 3, requires_grad=True) * output).sum()
        with pytest.raises(ValueError, match="output"):
            ctx.pure_matmul(integers(5, 4), integers(4, 3), output)
        loss.backward(retain_graph=True)
        ctx.pure_matmul(integers(2, 4), integers(4, 3), output)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class Producer:
    """Another library's tensor: only DLPack, in the form before version 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_an_old_producer_is_taken(ctx, dtype):
    x, w, output = integers(2, 4).to(dtype), integers(4, 3).to(dtype), torch.empty(2, 3, dtype=dtype)
    ctx.pure_matmul(Producer(x), Producer(w), Producer(output))
    assert torch.equal(output, x @ w)


def test_no_reference_is_kept(ctx):
    tensors = [np.ones((4, 2), "f4").T, torch.ones(4, 3), np.ones((2, 3), "f4"), torch.ones(6)[::2]]
    before = list(map(sys.getrefcount, tensors))
    ctx.matmul_all_reduce(*tensors)
    assert list(map(sys.getrefcount, tensors)) == before


def read_only(*shape):
    array = np.zeros(shape, "f4")
    array.flags.writeable = False
    return array


def fake_tensor():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2, 4)


class Wrapper(torch.Tensor):
    """Like a quantised or distributed tensor, it has a shape and an offset but no memory."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


class Packed(torch.Tensor):
    shape = (2, 4)


def functional_tensor():
    return torch._to_functional_tensor(torch.ones(3, 4)[1:])


BAD_ARGUMENTS = [
    ({"input1": [[1.0]]}, TypeError, "input1: expected a PyTorch tensor or a DLPack producer, not list"),
    ({"output": None}, TypeError, "output: .* not NoneType"),
    ({"input1": torch.ones(2, 4).double()}, TypeError, "input1: it is torch.float64"),
    ({"input2": np.ones((4, 3), "i4")}, TypeError, "input2: it is int32"),
    ({"input1": np.ones((2, 4), ">f4")}, TypeError, "input1: it is >f4"),
    ({"input1": np.ones((2, 4), "f4,u1")["f0"]}, ValueError, "input1: its producer cannot export it"),
    ({"input1": torch.ones(2, 4).half()}, ValueError, "the input is f16, but the weight is f32"),
    ({"input1": torch.ones(2, 4, device="meta")}, ValueError, "input1: it is on meta"),
    ({"input1": torch.ones(2, 4).to_sparse()}, ValueError, "input1: it is not a plain dense tensor"),
    ({"input1": fake_tensor()}, ValueError, "input1: it has no memory"),
    (
        {"input1": torch.Tensor._make_wrapper_subclass(Wrapper, (2, 4), (4, 1), 8)},
        ValueError,
        "being a Wrapper",
    ),
    (
        {"input1": torch.ones(2, 2).as_subclass(Packed)},
        ValueError,
        r"input1: .* stores \[2, 4\] .* as \[2, 2\]",
    ),
    ({"input1": torch._efficientzerotensor(3, 4)[1:]}, ValueError, "input1: it has no memory"),
    ({"input1": functional_tensor()}, ValueError, "input1: it (has no memory|is not a plain)"),
    (
        {"input1": torch._C._functorch._add_batch_dim(torch.ones(3, 2, 4), 0, 1)},
        ValueError,
        "input1: it is not a plain",
    ),
    ({"input1": torch.ones(2, 4).to_mkldnn()}, ValueError, "input1: it is not a plain"),
    ({"input1": torch.tensor(1.0)}, ValueError, "since input1 has 1 columns"),
    ({"input1": torch.ones(1, 4).expand(2**40, 4)}, ValueError, "input1: .* too large"),
    ({"input2": torch.ones(5, 3)}, ValueError, r"input2 is \[5, 3\], but must be \[4, N\] or \[N, 4\]"),
    ({"input2": torch.ones(1, 4, 3)}, ValueError, "input2: a weight must have two dimensions"),
    ({"bias": torch.ones(2)}, ValueError, r"bias is \[1, 2\], but must be \[1, 3\]"),
    ({"output": torch.ones(3, 2)}, ValueError, r"output is \[3, 2\], but must be \[2, 3\]"),
    ({"output": torch.ones(1, 3).expand(2, 3)}, ValueError, "output: .* overlaps itself"),
    ({"output": read_only(2, 3)}, ValueError, "output: it is read-only"),
    ({"weight_layout": "mn"}, ValueError, "unknown weight layout"),
    ({"activation": "swish"}, ValueError, "unknown activation"),
    ({"activation": torch.relu}, TypeError, "activation"),
]


@pytest.mark.parametrize(("change", "kind", "cause"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named_and_its_call_counts(change, kind, cause):
    def rank_main(ctx):
        good = {"input1": torch.ones(2, 4), "input2": torch.ones(4, 3), "output": torch.zeros(2, 3)}
        with pytest.raises(kind, match=f"matmul_all_reduce on rank {ctx.rank}: .*{cause}"):
            ctx.matmul_all_reduce(**{**good, **change})
        assert (ctx.flops(), good["output"].any()) == (0, False)
        # All refused, so the domain is still usable.
        assert (ctx.matmul_all_reduce(**good) == 8).all()

        if ctx.rank == 0:
            with pytest.raises(kind):
                ctx.matmul_all_reduce(**{**good, **change})
        with pytest.raises(coc_ops.Error, match=f"rank 0 refused.*{cause}") as caught:
            ctx.matmul_all_reduce(**good)
        assert (caught.value.kind, caught.value.rank_at_fault) == ("peer_failed", 0)

    MockDomains(2).run(rank_main)


def test_outputs_that_overlap_are_refused(ctx):
    x, w, buffer = torch.ones(2, 4), torch.ones(4, 3), torch.ones(8)
    with pytest.raises(ValueError, match="output overlaps the input"):
        ctx.pure_matmul(x, w, x[:, :3])
    with pytest.raises(ValueError, match="comm_output: it overlaps another output"):
        ctx.all_gather_matmul_v2(x, w, buffer[:6].view(3, 2).t(), buffer.view(2, 4))


@pytest.mark.parametrize("name", ["input1", "input2", "bias", "output"])
@pytest.mark.parametrize("step", [1, 2])
def test_every_operand_must_lie_within_its_storage(ctx, name, step):
    good = {
        "input1": torch.ones(2, 4),
        "input2": torch.ones(4, 3),
        "bias": torch.ones(3),
        "output": torch.ones(2, 3),
    }
    flat = torch.ones(64)
    view = flat[16::step][: good[name].numel()].view(good[name].shape)
    needed = 4 * (16 + step * (view.numel() - 1) + 1)
    flat.untyped_storage().resize_(needed)
    ctx.pure_matmul(**{**good, name: view})
    for stored in (needed - 1, 0):
        flat.untyped_storage().resize_(stored)
        with pytest.raises(
            ValueError, match=f"{name}: .* needs {needed} bytes, but its storage has {stored}"
        ):
            ctx.pure_matmul(**{**good, name: view})


class Marked(torch.nn.Parameter):
    """An engine's own kind of weight."""

    def data_ptr(self):
        return 64


def test_a_subclass_with_memory_of_its_own_is_taken(ctx):
    x, w, output = integers(2, 4), integers(4, 3), Marked(torch.empty(2, 3), requires_grad=False)
    assert ctx.pure_matmul(Marked(x), Marked(w), output) is output
    assert torch.equal(output, x @ w)
    with pytest.raises(RuntimeError, match="has no gradient"):
        output.sum().backward()
