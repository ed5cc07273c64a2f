"""A backward pass or a trace through an op is right, or raises."""

import contextlib
import functools
import gc
import itertools
import random
import weakref

import coc_ops
import pytest
import torch
from test_tensors import integers
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

OUTPUTS = {
    "whole": lambda: torch.zeros(2, 3),
    "rows": lambda: torch.zeros(5, 3)[:2],
    "strided": lambda: torch.zeros(2, 6)[:, ::2],
    "chunk": lambda: torch.zeros(4, 3).chunk(2)[1],
    "reshaped": lambda: torch.zeros(6).view(2, 3),
    "made without grad": torch.no_grad()(lambda: torch.zeros(5, 3)[:2]),
}


def no_gradient(op="matmul_all_reduce"):
    return pytest.raises(RuntimeError, match=f"{op} has no gradient")


@pytest.mark.parametrize("make", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("trained", range(3))
def test_inference_with_grad_mode_on_works_and_a_backward_pass_raises(ctx, make, trained):
    operands, output = [integers(2, 4), integers(4, 3), integers(3)], make()
    x, w, bias = operands
    leaf = operands[trained].requires_grad_()
    for _ in range(2):
        assert ctx.matmul_all_reduce(x, w, output, bias) is output
        assert torch.equal(output * 2, (x @ w + bias) * 2)
        # The second path would hide the loss of the first.
        loss = output.sum() + leaf.sum()
        with no_gradient():
            loss.backward(retain_graph=True)
        with no_gradient():
            torch.autograd.grad(loss, leaf)


def test_a_shard_of_a_weight_that_was_loaded_afterwards_is_taken(ctx):
    weight, x = torch.nn.Parameter(torch.empty(4, 6)), integers(2, 4)
    shard = weight.chunk(2, dim=1)[1]
    with torch.no_grad():
        weight.copy_(integers(4, 6))
    output = ctx.matmul_all_reduce(x, shard, torch.empty(2, 3))
    assert torch.equal(output, x @ weight[:, 3:])
    with no_gradient():
        torch.autograd.grad(output.sum() + weight.sum(), weight)


def test_every_region_of_a_buffer_keeps_its_own_sources(ctx):
    xs, buffer = [integers(2, 4).requires_grad_() * 1 for _ in range(3)], torch.zeros(2, 6)
    for x, half in zip(xs, (0, 3, 0)):
        ctx.matmul_all_reduce(x, integers(4, 3), buffer[:, half : half + 3])
    loss = buffer.sum() + sum(x.sum() for x in xs)
    for x in xs[1:]:
        with no_gradient():
            torch.autograd.grad(loss, x, retain_graph=True)
    assert (torch.autograd.grad(loss, xs[0])[0] == 1).all()


@pytest.mark.parametrize("seed", range(30))
def test_no_mix_of_our_writes_and_pytorchs_loses_a_gradient(ctx, seed):
    rng, buffer, leaves, owners = random.Random(seed), torch.zeros(4, 3), [], [None] * 4
    for number in range(8):
        start, stop = sorted(rng.sample(range(5), 2))
        leaves.append(torch.ones(stop - start, 3, requires_grad=True))
        if rng.random() < 0.6:
            ctx.pure_matmul(leaves[-1], torch.eye(3), buffer[start:stop], weight_layout="kn")
        else:
            buffer[start:stop] = leaves[-1] * 1
        owners[start:stop] = [number] * (stop - start)
    for number, leaf in enumerate(leaves):
        try:
            (grad,) = torch.autograd.grad(buffer.sum() + leaf.sum(), leaf, retain_graph=True)
        except RuntimeError as error:
            assert "has no gradient" in str(error)
        else:
            assert grad.sum() == leaf.numel() + 3 * owners.count(number)


def test_a_slice_of_any_length_that_is_added_to_keeps_no_old_graph(ctx):
    buffer, w, leaves = torch.zeros(5, 3), integers(4, 3), []
    for rows in (2, 1, 3, 2, 4):
        x, residual = integers(rows, 4).requires_grad_(), integers(rows, 3).requires_grad_()
        leaves.append([weakref.ref(x), weakref.ref(residual)])
        ctx.matmul_all_reduce(x.relu(), w, buffer[:rows]).add_(residual.relu())
    gc.collect()
    assert [leaf() for pair in leaves[:-1] for leaf in pair] == [None] * 8


def test_an_overwritten_activation_passes_no_gradient_on(ctx):
    leaf = torch.ones(4, 3, requires_grad=True)
    whole, partly = leaf * 2, leaf * 2
    ctx.pure_matmul(integers(4, 5), integers(5, 3), whole)
    assert not whole.requires_grad
    ctx.pure_matmul(integers(2, 5), integers(5, 3), partly[:2])
    with no_gradient("pure_matmul"):
        torch.autograd.grad(partly.sum() + leaf.sum(), leaf)


ALIASES = {
    "another": lambda _: torch.zeros(2, 3),
    "itself": lambda residual: residual,
    "a view": lambda residual: residual[:],
    "reshaped": lambda residual: residual[None] if residual.is_contiguous() else residual,
    "detached": torch.Tensor.detach,
}


@pytest.mark.parametrize("make", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("alias", ALIASES)
def test_a_residual_and_its_output_keep_the_sources_of_every_call(ctx, make, alias):
    residual, leaves = make(), [integers(2, 3).requires_grad_()]
    ctx.pure_matmul(leaves[0], torch.eye(3), residual, weight_layout="kn")
    for _ in range(2):
        leaves.append(integers(2, 4).requires_grad_())
        output = ALIASES[alias](residual)
        ctx.matmul_all_reduce(leaves[-1], integers(4, 3), output, residual=residual)
        for written, leaf in itertools.product([residual, output], leaves):
            with no_gradient(""):
                torch.autograd.grad(written.sum() + leaf.sum(), leaf, retain_graph=True)


def test_a_norm_weight_and_a_sum_in_place_are_sources_too(ctx):
    x, start, gain = (torch.ones(shape, requires_grad=True) for shape in [(2, 3), (2, 3), (3,)])
    output, residual = x * 1, start * 1
    ctx.all_reduce(output, residual=residual, norm_weight=gain, norm_eps=1e-5)
    for written, leaf in [(output, x), (output, start), (output, gain), (residual, x), (residual, start)]:
        with no_gradient("all_reduce"):
            torch.autograd.grad(written.sum() + leaf.sum(), leaf, retain_graph=True)


def test_a_residual_and_an_output_in_one_buffer_keep_their_sources(ctx):
    leaf, x = torch.ones(4, 3, requires_grad=True), integers(2, 4).requires_grad_()
    buffer = leaf * 1
    output, residual = buffer.chunk(2)
    with pytest.raises(ValueError, match="residual: it is one of several views"):
        ctx.matmul_all_reduce(x, integers(4, 3), output, residual=residual)
    assert (buffer == 1).all()
    output, residual = buffer[:2], buffer[2:]
    ctx.matmul_all_reduce(x, integers(4, 3), output, residual=residual)
    for written, source in itertools.product([output, residual], [leaf, x]):
        with no_gradient():
            torch.autograd.grad(written.sum() + source.sum(), source, retain_graph=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_autograd_notices_that_a_saved_residual_was_added_to(ctx, mode):
    for residual in [torch.ones(2, 3), torch.ones(3, 2).t()]:
        loss = (torch.ones(2, 3, requires_grad=True) * residual).sum()
        with pytest.raises(ValueError, match="output"):
            ctx.all_reduce(torch.ones(2, 3), torch.ones(5, 3), residual=residual)
        loss.backward(retain_graph=True)
        with mode():
            ctx.all_reduce(torch.ones(2, 3), residual=residual)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_gate_has_no_gradient(ctx):
    w = torch.nn.Parameter(integers(4, 6))
    with no_gradient("all_gather_matmul"):
        ctx.all_gather_matmul(integers(2, 4), w, torch.empty(2, 3), gated=True, counts=[2]).sum().backward()


def test_plain_collectives_have_no_gradient_either(ctx):
    leaf = torch.ones(4, 3, requires_grad=True)
    for summed in (leaf * 2, (leaf * 2)[:2]):
        with no_gradient("all_reduce"):
            torch.autograd.grad(ctx.all_reduce(summed).sum() + leaf.sum(), leaf)
    with no_gradient("all_gather"):
        ctx.all_gather(leaf, torch.empty(4, 3)).sum().backward()
    for tensor in (leaf, leaf[:2]):
        with pytest.raises(ValueError, match="a leaf that requires grad"):
            ctx.all_reduce(tensor)
        with torch.no_grad():
            ctx.all_reduce(tensor)


@pytest.mark.parametrize("make", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("then", ["nothing", "all_reduce", "add_"])
def test_a_reused_output_keeps_no_old_graph(ctx, make, then):
    output, w, leaves = make(), torch.nn.Parameter(integers(4, 3)), []
    for _ in range(4):
        leaf = integers(2, 4).requires_grad_()
        leaves.append(weakref.ref(leaf))
        ctx.matmul_all_reduce(leaf.relu(), w, output)
        {"nothing": id, "all_reduce": ctx.all_reduce, "add_": lambda it: it.add_(1)}[then](output)
    gc.collect()
    assert [leaf() is None for leaf in leaves] == [True, True, True, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_output_that_is_overwritten_without_grad_forgets_its_past(ctx, mode):
    w, output = torch.nn.Parameter(integers(4, 3)), torch.empty(2, 3)
    ctx.pure_matmul(integers(2, 4), w, output)
    with mode():
        ctx.pure_matmul(integers(2, 4), w, output)
    assert not output.requires_grad


@pytest.mark.parametrize("make", OUTPUTS.values(), ids=OUTPUTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_output_serves_calls_with_and_without_gradients_in_turn(ctx, make, mode):
    output, w = make(), integers(4, 3)
    for _ in range(2):
        x = integers(2, 4).requires_grad_()
        ctx.pure_matmul(x, w, output)
        x = weakref.ref(x)
        with mode():
            ctx.pure_matmul(integers(2, 4, seed=1), w, output)
        assert x() is None
        assert torch.equal(output.add_(1), integers(2, 4, seed=1) @ w + 1)


class Linear(torch.autograd.Function):
    """A layer that, like MindSpeed's, passes its [n, k] weight unchanged in both directions."""

    @staticmethod
    def forward(node, x, weight):
        node.save_for_backward(weight)
        output = x.new_empty(len(x), len(weight))
        coc_ops.lcal.all_gather_matmul(x, weight, None, output, 0, 1, "layer")
        return output

    @staticmethod
    def backward(node, grad):
        (weight,) = node.saved_tensors
        grad_x = grad.new_empty(len(grad), weight.shape[1])
        coc_ops.lcal.matmul_reduce_scatter(grad, weight, None, grad_x, 0, 1, "layer")
        return grad_x, None


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("n", [3, 4])
def test_a_programs_own_node_has_its_gradients_with_square_weights_too(monkeypatch, n, reentrant):
    monkeypatch.setenv("COC_SQUARE_WEIGHTS", "linear")
    x, weight = integers(2, 4).requires_grad_(), integers(n, 4, seed=1)

    def block(x):
        return Linear.apply(x, weight).square()

    y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
    y.sum().backward()
    expected = (x @ weight.t()).square()
    assert torch.equal(y, expected)
    assert torch.equal(x.grad, *torch.autograd.grad(expected.sum(), x))


def test_a_square_weight_is_refused_where_the_pass_cannot_be_told(monkeypatch):
    monkeypatch.setenv("COC_SQUARE_WEIGHTS", "linear")
    x = integers(2, 4).requires_grad_()
    with pytest.raises(ValueError, match="could compute a gradient or repeat a forward pass"):
        torch.autograd.grad(Linear.apply(x, integers(4, 4)).sum(), x, create_graph=True)

    def block(x):
        with torch.no_grad():
            product = torch.empty(2, 4)
            coc_ops.lcal.pure_matmul(x, integers(4, 4), None, product, 0, 1, "layer")
        return x * product

    with pytest.raises(ValueError, match="could compute a gradient or repeat a forward pass"):
        checkpoint(block, x, use_reentrant=True).sum().backward()


@pytest.mark.parametrize("caller", ["hook", "backward"])
def test_a_square_weight_is_refused_in_a_layer_that_a_backward_pass_applies(monkeypatch, caller):
    monkeypatch.setenv("COC_SQUARE_WEIGHTS", "linear")

    def layer(grad):
        return Linear.apply(grad, integers(4, 4))

    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)

        @staticmethod
        def backward(_, grad):
            return layer(grad) if caller == "backward" else grad

    y = Outer.apply(integers(2, 4).requires_grad_())
    if caller == "hook":
        y.register_hook(layer)
    with pytest.raises(ValueError, match="could compute a gradient or repeat a forward pass"):
        y.square().sum().backward()


def test_selective_checkpointing_makes_the_call_again(monkeypatch):
    monkeypatch.setenv("COC_SQUARE_WEIGHTS", "linear")
    x, weight = integers(2, 4).requires_grad_(), integers(4, 4, seed=1)
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    y = checkpoint(lambda x: Linear.apply(x, weight).square(), x, use_reentrant=False, context_fn=saving)
    expected = (x @ weight.t()).square()
    assert torch.equal(*(torch.autograd.grad(output.sum(), x)[0] for output in (y, expected)))


class Recorder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def under(mode, function, x):
    with mode:
        return function(x)


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx on fakes": lambda f, x: make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(lambda y: f(x) + y),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
    "export": lambda f, x: torch.export.export(Module(f), (x,), strict=False),
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "forward AD": with_tangent,
    "a dispatch mode": lambda f, x: under(FlopCounterMode(display=False), f, x),
    "a function mode": lambda f, x: under(Recorder(), f, x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_what_would_miss_the_call_is_refused(ctx, tracer):
    w, output = integers(4, 3), torch.zeros(2, 3)

    def layer(x):
        return ctx.matmul_all_reduce(x, w, output) + 1

    with pytest.raises(RuntimeError, match="coc_ops (cannot be called under|has no forward-mode)"):
        tracer(layer, integers(2, 4))
    assert not output.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["make_fx", "jit.trace", "vmap", "forward AD"])
def test_a_traced_residual_is_refused_beside_another_librarys_tensors(ctx, name):
    partial = torch.ones(2, 3).numpy()

    def layer(residual):
        ctx.all_reduce(partial, residual=residual)
        return residual

    with pytest.raises(RuntimeError, match="coc_ops (cannot be called under|has no forward-mode)"):
        TRACERS[name](layer, torch.ones(2, 3))
    assert (partial == 1).all()


@pytest.mark.parametrize("mode", [torch.device("cpu"), forward_ad.dual_level(), contextlib.nullcontext()])
def test_what_records_nothing_is_no_obstacle(ctx, mode):
    x, w = integers(2, 4), integers(4, 3)
    assert torch.equal(under(mode, lambda x: ctx.pure_matmul(x, w, torch.empty(2, 3)), x), x @ w)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_makes_the_call_between_its_graphs(ctx):
    w, buffer = integers(4, 3), torch.zeros(4, 3)

    @torch.compile(backend="aot_eager")
    def layer(x):
        whole = ctx.matmul_all_reduce(x * 2, w, x.new_zeros(2, 3))
        return whole + ctx.matmul_all_reduce(x, w, buffer[:2])

    for x in (integers(2, 4), integers(2, 4).requires_grad_(), integers(2, 4, seed=1).requires_grad_()):
        assert torch.equal(layer(x), 3 * x @ w)
    with no_gradient():
        layer(x).sum().backward()
