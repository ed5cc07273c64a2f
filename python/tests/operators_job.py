"""One rank under torchrun, which runs the checks of `coc_ops.torch` that its arguments name."""

import copy
import gc
import io
import itertools
import os
import sys

import coc_ops
import coc_ops.torch as coc
import pytest
import torch
import torch.distributed as dist
import unsharded
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

os.environ["COC_TIMEOUT"] = "300"
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
GRID = coc_ops.TP2DConfig(SIZE, 1, True)


def whole(*shape, seed=0):
    """Small integers, the same on every rank, so that results are exact."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).float()


def own(tensor, dim=0):
    return tensor.tensor_split(SIZE, dim)[RANK]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compiled(function, backend="inductor"):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "coc":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def check_opcheck():
    x, prepared = whole(4, 4).requires_grad_(), coc.prepare(whole(6, 4).to(torch.int8), scale=0.5)
    with Recorder() as recorder:
        for layer in unsharded.every_op(SIZE):
            layer.function()(layer.operands(RANK))
        coc.all_gather_matmul_reduce_scatter(x, whole(6, 4).requires_grad_(), tp2d_config=GRID)
        coc.matmul_all_reduce(x, prepared)
    assert len({op for op, _ in recorder.calls}) == 14
    for op, arguments in recorder.calls:
        torch.library.opcheck(op, arguments)
    weight, packing = prepared._operands
    torch.library.opcheck(torch.ops.coc.unpack.default, (weight, packing, "", torch.float32))
    torch.library.opcheck(torch.ops.coc.gather_along_axis.default, (x.detach(), "", 0, SIZE, True))


def check_eager():
    for layer in unsharded.many(SIZE):
        operands = layer.operands(RANK)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                layer.check(RANK, operands, layer.function()(operands))
        layer.check(RANK, operands, layer.function()(operands)).backward()
        layer.check_gradients(RANK, operands)
    for layer in unsharded.every_op(SIZE):
        coc.context().reset_flops()
        with FlopCounterMode(display=False) as counter:
            layer.function()(layer.operands(RANK))
        assert counter.get_total_flops() == coc.context().flops(), (layer, counter.get_total_flops())
    # As in PyTorch's linear, a frozen weight does not need `x` to stay as it is.
    x = whole(2, 3).requires_grad_()
    h = x * 1
    h += coc.matmul_all_reduce(h, torch.eye(3))
    same(torch.autograd.grad(h.sum(), x), [torch.full((2, 3), 2.0)])
    same(coc.all_reduce(torch.tensor(2.0)), torch.tensor(2.0 * SIZE))
    same(coc.all_gather(torch.tensor(RANK)), torch.arange(SIZE))
    counts = torch.arange(SIZE) + 1
    columns = coc.all_gather_columns(torch.full((2, RANK + 1), RANK), counts=counts)
    same(columns, torch.arange(SIZE).repeat_interleave(counts).expand(2, -1))


def mlp(x, up, down, bias, group=None):
    hidden = coc.pure_matmul(coc.replicated(x, group=group), up, activation="relu", group=group)
    return x + coc.matmul_all_reduce(hidden, down, bias, uneven=True, group=group)


def check_mlp(function, *leading):
    x, up, down, bias = leaves = [whole(*it).requires_grad_() for it in [(*leading, 4), (7, 4), (4, 7), (4,)]]
    expected = x + (x @ up.t()).relu() @ down.t() + bias
    output = function(x, own(up), own(down, 1), bias)
    same(output, expected)
    actual, wanted = (torch.autograd.grad(it.square().sum(), leaves) for it in (output, expected))
    for part, mine, theirs in zip([lambda it: it, own, lambda it: own(it, 1), lambda it: it], actual, wanted):
        same(part(mine), part(theirs))


def check_compiled():
    layers = unsharded.every_op(SIZE)
    functions, operands = [it.function() for it in layers], [it.operands(RANK) for it in layers]
    results = compiled(lambda: [function(it) for function, it in zip(functions, operands)])()
    sum(layer.check(RANK, *it) for layer, *it in zip(layers, operands, results)).backward()
    for layer, it in zip(layers, operands):
        layer.check_gradients(RANK, it)

    group = dist.new_group()
    function = compiled(lambda *operands: mlp(*operands, group))
    check_mlp(function, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_mlp(function, 9)
    scatter = compiled(lambda x: coc.all_gather(coc.reduce_scatter(x)[:2]), "aot_eager")
    same(scatter(whole(5, 3))[:2], SIZE * whole(5, 3)[:2])
    with torch.compiler.set_stance("fail_on_recompile"):
        same(scatter(whole(8, 3))[:2], SIZE * whole(8, 3)[:2])

    def sequence(x, up, gate, down):
        options = {"fuse": True, "process_group": dist.group.WORLD}
        a, b = coc_ops.sequence_parallel_leading_matmul(x, [up, gate], **options)
        return coc_ops.sequence_parallel_trailing_matmul(a * b, down, **options)

    for trained in (4, 2):
        shapes = [(6, 2, 3), (3, 5), (3, 5), (5, 3)]
        x, up, gate, down = leaves = [
            whole(*it, seed=i).requires_grad_(i < trained) for i, it in enumerate(shapes)
        ]
        output = compiled(sequence, "aot_eager")(own(x), own(up, 1), own(gate, 1), own(down))
        expected = (x @ up * (x @ gate)) @ down
        same(output, own(expected))
        actual, wanted = (torch.autograd.grad(it.sum(), leaves[:trained]) for it in (output, expected))
        for mine, theirs, dim in zip(actual, wanted, [0, 1, 1, 0]):
            same(own(mine, dim), own(theirs, dim))


def check_aliasing():
    """Compiled code must not read an output before its write, nor take it for the input."""
    x = torch.tensor([RANK + 1.0])
    for function in (lambda x: x + coc.all_reduce(x), lambda x: coc.all_reduce(x).add_(x)):
        for form in (function, compiled(function)):
            same(form(x), torch.tensor([[2.0], [4.0, 5.0]][SIZE - 1][RANK : RANK + 1]))
            assert x == RANK + 1


def check_order():
    """Each rank's compiler sees other uses of the results, and must still make the same calls."""

    def function(a, b, empty):
        first, second, again = coc.all_reduce(a), coc.all_reduce(b), coc.all_reduce(b if RANK else b + 0)
        nothing = coc.reduce_scatter(empty)
        return (second, nothing) if RANK else (first + again, nothing)

    a, b = torch.ones(3), torch.full((3,), 10.0)
    output, _ = compiled(function)(a, b, torch.ones(1, 3))
    same(output, SIZE * (b if RANK else a + b))

    def of_a_constant(x):
        return x.sum() * coc.all_reduce(torch.tensor(float(x.shape[0])))

    # Only rank 1 traces again, which must make no call.
    function = torch.compile(of_a_constant, dynamic=False, backend="aot_eager")
    same(
        [function(torch.ones(2)), function(torch.ones(2 + RANK))],
        [torch.tensor(8.0), torch.tensor(10.0 + 5 * RANK)],
    )
    if RANK:
        make_fx(of_a_constant, tracing_mode="fake")(torch.ones(2))
    same(coc.all_reduce(torch.tensor(100.0)), torch.tensor(200.0))


class Block(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return coc.matmul_reduce_scatter(coc.all_gather(x), self.weight, activation="relu")


def check_tracers():
    w, x, other = whole(5, 4), whole(3, 4), whole(7, 4, seed=1)
    for weight in (torch.nn.Parameter(w), coc.prepare(w), coc.prepare(w.to(torch.int8), scale=1.0)):
        block = copy.deepcopy(Block(weight))
        rows = {"x": {0: torch.export.Dim.DYNAMIC}}
        programs = [torch.export.export(block, (x,), dynamic_shapes=rows, strict=it) for it in (False, True)]
        stored = io.BytesIO()
        torch.export.save(programs[0], stored)
        programs += [programs[0].run_decompositions(), torch.export.load(stored)]
        graphs = [it.module() for it in programs]
        graphs += [
            make_fx(block, tracing_mode=it, _allow_non_fake_inputs=True)(x) for it in ("real", "symbolic")
        ]
        for graph in graphs:
            assert "coc.matmul_reduce_scatter" in graph.code
            same(graph(other), (SIZE * other @ w.t()).relu())
    assert coc.all_gather_matmul(x.to("meta"), w.to("meta")).shape == (3 * SIZE, 5)
    same(torch.vmap(coc.all_reduce)(x), SIZE * x)
    check_mlp(lambda *operands: checkpoint(mlp, *operands, use_reentrant=False), 5)
    check_mlp(compiled(lambda *operands: checkpoint(mlp, *operands, use_reentrant=False), "aot_eager"), 5)
    for trained in (False, True):
        # The backward pass needs the collective's result, also where that has no gradient itself.
        leaves = [whole(3).requires_grad_(trained), whole(3, seed=1).requires_grad_()]
        kept = compiled(
            lambda *it: checkpoint(lambda a, b: coc.all_reduce(a).square() * b, *it, use_reentrant=False),
            "aot_eager",
        )
        kept(*leaves).sum().backward()
        same(leaves[1].grad, (SIZE * leaves[0]).square())
    same(leaves[0].grad, 2 * SIZE * leaves[0] * leaves[1])
    # Without fullgraph, the calls may come between graphs.
    check_mlp(torch.compile(lambda *it: (torch._dynamo.graph_break(), mlp(*it))[1], backend="aot_eager"), 5)
    for trained in (False, True):
        with torch.profiler.profile() as profile:
            coc.matmul_all_reduce(x, w.clone().requires_grad_(trained))
        assert [it.name for it in profile.events() if "coc::" in it.name] == ["coc::matmul_all_reduce"]
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        coc.all_reduce(torch.autograd.forward_ad.make_dual(x, x))


def check_autocast():
    def function(x, w, bias, residual):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return coc.matmul_all_reduce(x, w, bias, residual=residual)

    for form, dtype in itertools.product(
        [function, compiled(function, "aot_eager")], [torch.float32, torch.bfloat16]
    ):
        x, w, bias = (whole(*shape).requires_grad_() for shape in [(3, 4), (5, 4), (5,)])
        output, h = form(x.to(dtype), w, bias, torch.full((3, 5), 2.0**-12))
        same(h, SIZE * x @ w.t() + bias + 2.0**-12)
        same(output, h.bfloat16())
        h.sum().backward()
        same(
            [x.grad, w.grad, bias.grad], [w.sum(0).expand(3, 4), x.sum(0).expand(5, 4), torch.full((5,), 3.0)]
        )
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert coc.all_reduce(x).dtype == torch.float32
        for weight in (coc.prepare(w), coc.prepare(w.to(torch.int8), scale=1.0)):
            same(coc.pure_matmul(x, weight), x @ w.t())


def check_prepared():
    codes, scale = whole(6, 1100).to(torch.int8), torch.full((6, 1), 0.5)
    static = {"input_quant": "int8", "input_scale": 0.25}
    formats = [{}, {"bits": 4}, {"input_quant": "int8"}, {"input_quant": "fp8"}, static]
    formats += [{**static, "input_zero_point": it} for it in (127, -128)]
    w, linear = codes / 2, compiled(lambda x, weight: coc.matmul_all_reduce(x, weight), "aot_eager")
    weights = [coc.prepare(codes, scale=scale, **it) for it in formats]
    for weight, function in itertools.product(
        [*weights, coc.prepare(w.t().contiguous(), "kn")], [coc.matmul_all_reduce, linear]
    ):
        torch._dynamo.reset()
        x, seed = whole(3, 1100).requires_grad_(), whole(3, 6, seed=1)
        output = function(x, weight)
        same(output, coc.context().matmul_all_reduce(x.detach(), weight, torch.empty(3, 6)))
        unsharded.close(*torch.autograd.grad(output, x, seed), seed.double() @ w.double(), torch.float32)

    # A graph takes the weight as an input, and keeps the memory of a weight that has gone.
    linear = compiled(lambda x, weight: coc.matmul_all_reduce(x, weight))
    with torch.inference_mode():
        x = whole(3, 1100)
        linear(x, weights[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            same(linear(x, coc.prepare(-codes, scale=scale)), -SIZE * x @ w.t())
    graph = make_fx(Block(coc.prepare(codes, scale=scale)))(x.clone())
    gc.collect()
    others = [coc.prepare(0 * codes, scale=scale) for _ in range(4)]
    same(graph(x), (SIZE * x @ w.t()).relu())

    memory, packing = others[0]._operands
    for arguments, fault in [
        ((memory[:, 1:], packing), "must be the"),
        ((memory, packing + "?"), "another process"),
    ]:
        with pytest.raises(ValueError, match=fault):
            torch.ops.coc.pure_matmul(x, arguments[0], packing=arguments[1])


def check_panels():
    """The CPU keeps a float weight of these extents in an order of its own, which depends on the dtype."""
    floats = [torch.bfloat16, torch.float16, torch.float32]
    linear = compiled(lambda x, weight: coc.matmul_all_reduce(x, weight), "aot_eager")
    for dtype, layout in itertools.product(floats, ["nk", "kn"]):
        torch._dynamo.reset()
        w, x, seed = (whole(*shape).sign().to(dtype) for shape in [(64, 6), (3, 6), (3, 64)])
        weight = coc.prepare(w if layout == "nk" else w.t().contiguous(), layout)
        for function in [coc.matmul_all_reduce, linear]:
            output = function(x.requires_grad_(), weight)
            same(output, SIZE * x @ w.t())
            same(*torch.autograd.grad(output, x, seed), seed @ w)
        for cast in floats[:2]:
            with torch.autocast("cpu", cast):
                same(coc.matmul_all_reduce(x, weight), SIZE * x @ w.t())

    memory, packing = weight._operands
    for changed, fault in [
        (memory[1:], "must be the weight that was prepared"),
        (memory.bfloat16(), "was cast"),
    ]:
        with pytest.raises(ValueError, match=fault):
            torch.ops.coc.pure_matmul(x.detach(), changed, packing=packing)


def check_subclasses():
    mesh, x, w, bias = init_device_mesh("cpu", (SIZE,)), whole(5, 4), whole(6, 4, seed=1), whole(6)

    def pending(x, w):
        return coc.matmul_all_reduce(functional.all_reduce(x, "sum", dist.group.WORLD), w)

    for form in (pending, compiled(pending, "aot_eager")):
        same(form(x, w), SIZE * SIZE * x @ w.t())
    cases = [
        (coc.matmul_all_reduce, [Shard(1), Shard(1), Replicate()], lambda it: it),
        (coc.matmul_reduce_scatter, [Shard(1), Shard(1), Replicate()], own),
        (coc.all_gather_matmul, [Shard(0), Shard(0), Shard(0)], lambda it: own(it, 1)),
        (coc.pure_matmul, [Replicate(), Shard(0), Shard(0)], lambda it: own(it, 1)),
    ]
    leaves = [it.clone().requires_grad_() for it in (x, w, bias)]
    expected = torch.nn.functional.linear(*leaves)
    gradients = torch.autograd.grad(expected.square().sum(), leaves)
    for (op, placements, part), compiles in itertools.product(cases, [False, True]):
        operands = [
            distribute_tensor(it, mesh, [at]).requires_grad_() for it, at in zip((x, w, bias), placements)
        ]
        output = (compiled(op, "aot_eager") if compiles else op)(*operands)
        same(output, part(expected))
        same([it.full_tensor() for it in torch.autograd.grad(output.square().sum(), operands)], gradients)

    def spread(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()

    left, right = spread(x, Shard(1)), spread(w.t(), Shard(0))
    total = coc.all_reduce(left @ right, group=mesh)
    same(total, x @ w.t())
    same(torch.autograd.grad(total.sum(), left)[0].full_tensor(), w.sum(0).expand(5, 4))
    shared = spread(x, Replicate())
    coc.pure_matmul(coc.replicated(shared), own(w)).sum().backward()
    same(shared.grad.full_tensor(), w.sum(0).expand(5, 4))
    same(coc.matmul_all_reduce(spread(x.t(), Shard(1)), spread(x.t(), Shard(1))), x.t() @ x)
    for mistake, words in [
        (lambda: coc.all_gather_matmul(DTensor.from_local(x, mesh, [Partial()]), w), "Partial"),
        (lambda: coc.pure_matmul(shared, own(w)), "whole or partial"),
        (lambda: coc.all_gather(left), "but dim is 0"),
        (lambda: coc.matmul_all_reduce(spread(w, Shard(0)), w), "sums over parts of the last"),
        (lambda: coc.pure_matmul(x, spread(w[:4], Shard(0)), gated=True), "its part of the gate"),
    ]:
        with pytest.raises(ValueError, match=words):
            mistake()


def check_mesh():
    """The world is not the group of a DTensor on one axis of a mesh."""
    mesh, x, w = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), whole(4, 6), whole(3, 6)
    for on, first in [(mesh["tp"], [[], []]), (mesh, [[Shard(0)], [Replicate()]])]:
        parts = [distribute_tensor(it, on, [*at, Shard(1)]).requires_grad_() for it, at in zip((x, w), first)]
        with pytest.raises(ValueError, match="group="):
            coc.matmul_all_reduce(*parts)
        output = coc.matmul_all_reduce(*parts, group=mesh["tp"].get_group())
        same(output, (x.chunk(2)[RANK // 2] if on is mesh else x) @ w.t())
        output.sum().backward()
        same(parts[1].grad.full_tensor(), x.sum(0).expand(3, 6))


def check_grid():
    for (gathering, inner), compiles in itertools.product(
        [(2, True), (2, False), (4, True), (1, False)], [False, True]
    ):
        grid = coc_ops.TP2DConfig(gathering, 4 // gathering, inner)
        a, r = (RANK % gathering, RANK // gathering) if inner else divmod(RANK, grid.rs_dim)

        def parts(x, w, bias, a=a, r=r, grid=grid):
            columns = x.tensor_split(grid.ag_dim, 1)[a].tensor_split(grid.rs_dim, 2)[r]
            w = w.tensor_split(grid.ag_dim)[a].tensor_split(grid.rs_dim, 1)[r]
            return columns, w, bias.tensor_split(grid.ag_dim)[a]

        def function(*operands, grid=grid):
            keywords = {"dim": 1, "activation": "relu", "uneven": True}
            return coc.all_gather_matmul_reduce_scatter(*operands, tp2d_config=grid, **keywords)

        leaves = [whole(*it, seed=i).requires_grad_() for i, it in enumerate([(2, 8, 5), (7, 5), (7,)])]
        expected = torch.nn.functional.linear(*leaves).relu()
        operands = [it.detach().requires_grad_() for it in parts(*leaves)]
        output = (compiled(function, "aot_eager") if compiles else function)(*operands)
        same(output, expected.tensor_split(grid.rs_dim, 1)[r].tensor_split(gathering, 2)[a])
        actual = torch.autograd.grad(output.square().sum(), operands)
        same(actual, parts(*torch.autograd.grad(expected.square().sum(), leaves)))


def check_refusals():
    x, w, group = whole(4, 4), whole(6, 4), dist.new_group()
    mistakes = [
        (lambda: coc.matmul_all_reduce(x, w.t(), group=group), ValueError, "weight"),
        (lambda: coc.matmul_all_reduce(x.numpy(), w, group=group), TypeError, "x must be a PyTorch tensor"),
        (lambda: coc.matmul_all_reduce(x, None, group=group), TypeError, "weight must be"),
        (lambda: coc.matmul_all_reduce(x, w[0], group=group), ValueError, r"weight \[N, K\]"),
        (lambda: coc.matmul_all_reduce(x, w, gated=True, group=group), TypeError, "gated"),
        (lambda: coc.matmul_all_reduce(x, w, residual=x[:1], group=group), ValueError, "residual"),
        (lambda: coc.all_gather_matmul(x, w, dim=1, group=group), ValueError, "holds its features"),
        (lambda: coc.all_gather(x, dim=2, group=group), ValueError, "dim is 2"),
        (lambda: coc.reduce_scatter(x, counts=[4], group=group), ValueError, "counts has 1"),
        (lambda: coc.reduce_scatter(x, counts=[5, -1], group=group), ValueError, "negative"),
        (lambda: coc.reduce_scatter(x, counts=[1, 1], group=group), ValueError, "but x has 4"),
        (lambda: coc.reduce_scatter(x, dim=1, counts=[1, 1], group=group), ValueError, "but x has 4"),
        (lambda: compiled(coc.matmul_all_reduce, "aot_eager")(x, w.t(), group=group), ValueError, "weight"),
    ]
    for mistake, kind, words in mistakes:
        with pytest.raises(kind, match=words):
            mistake()
        same(coc.all_reduce(x, group=group), SIZE * x)
        # A call that only one rank gets wrong must not pair with that rank's next one.
        with pytest.raises(kind if RANK else coc_ops.Error, match=words):
            mistake() if RANK else coc.all_reduce(x, group=group)
        dist.barrier(group)
        coc_ops.synchronize()
    with pytest.raises(coc_ops.MismatchError):
        coc.all_gather(x[: RANK + 1], group=group)
    with pytest.raises(coc_ops.MismatchError, match="along dimension 1"):
        coc.reduce_scatter(x, dim=RANK, group=dist.new_group())
    with pytest.raises(ValueError, match="traced for rank 0 of 1"):
        torch.ops.coc.all_gather(x)


for name in sys.argv[1:]:
    globals()[f"check_{name}"]()
sys.stdout.write(f"rank {RANK} passed\n")
dist.destroy_process_group()
