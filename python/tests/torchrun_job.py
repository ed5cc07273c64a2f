"""One rank of four under torchrun. Each result is compared with torch.distributed's."""

import datetime
import itertools
import os
import signal
import sys
import threading
import types

import coc_ops.torch
import pytest
import torch
import torch.distributed as dist
from coc_ops import lcal, mindspeed
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.utils.flop_counter import FlopCounterMode

dist.init_process_group("gloo")
RANK = dist.get_rank()
torch.manual_seed(RANK)


def own_group(*members):
    return dist.new_subgroups_by_enumeration(members)[0]


ADJACENT, APART = own_group([0, 1], [2, 3]), own_group([0, 2], [1, 3])


def integers(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def poisoned(like):
    return torch.full_like(like, torch.nan)


def gathered(tensor, group):
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts)


def summed(tensor, group):
    total = tensor.float().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


def scattered(tensor, group):
    return summed(tensor, group).chunk(group.size())[group.rank()]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_ops(ops, group, dtype):
    x, weight, bias = (integers(*shape, dtype=dtype) for shape in [(8, 5), (7, 5), (7,)])
    product, whole = x @ weight.t(), gathered(x, group)
    results = {
        "pure_matmul": product,
        "matmul_all_reduce": summed(product, group),
        "matmul_reduce_scatter": scattered(product, group),
        "all_gather_matmul": whole @ weight.t(),
    }
    for w in (torch.nn.Parameter(weight), weight.t(), weight.t().contiguous()):
        for name, result in results.items():
            same(getattr(ops, name)(x, w, poisoned(result), bias), result + bias)
        expected = (results["all_gather_matmul"], whole)
        same(ops.all_gather_matmul_v2(x, w, *map(poisoned, expected)), expected)


def check_2d(ops):
    x, w, bias = integers(6, 5), integers(5, 7), integers(1, 7)
    for inner_dim_is_ag, (gather, scatter) in [(True, (ADJACENT, APART)), (False, (APART, ADJACENT))]:
        expected = scattered(gathered(x, gather) @ w, scatter) + bias
        grid = coc_ops.TP2DConfig(2, 2, inner_dim_is_ag)
        same(ops.all_gather_matmul_reduce_scatter(x, w, poisoned(expected), grid, bias=bias), expected)


def check_contexts():
    groups = (ADJACENT, APART, dist.group.WORLD, ADJACENT)
    contexts = [(coc_ops.Context.from_process_group(group), group) for group in groups]
    contexts.append((coc_ops.Context.from_env(), dist.group.WORLD))
    for dtype, (ctx, group) in itertools.product([torch.float32, torch.float16, torch.bfloat16], contexts):
        assert (ctx.rank, ctx.size) == (group.rank(), group.size())
        check_ops(ctx, group, dtype)
    check_2d(contexts[-1][0])
    with pytest.raises(coc_ops.MismatchError, match="rank"):
        contexts[0][0].all_reduce(torch.ones(2 + RANK))
    if RANK > 0:
        with pytest.raises(ValueError, match="not a member"):
            coc_ops.Context.from_process_group(dist.new_group([0]))
    else:
        dist.new_group([0])


def check_flat_and_scalar_tensors():
    ctx = coc_ops.Context.from_process_group()
    for shape in [(), (1,), (5,), (0,), (2, 3, 2)]:
        x = integers(*shape)
        same(ctx.all_reduce(x.clone()), summed(x, dist.group.WORLD))
    for own, whole in [
        ((), (4,)),
        ((1,), (4,)),
        ((3,), (12,)),
        ((0,), (0,)),
        ((2, 3), (8, 3)),
        ((3,), (4, 3)),
        ((2, 3), (4, 2, 3)),
        ((2, 3), (24,)),
    ]:
        # Gloo does not take all of these shapes, so it gets the same memory as flat tensors.
        for dtype in (torch.bfloat16, torch.int64, torch.bool, torch.float64, torch.complex128):
            x, expected = integers(*own, dtype=dtype), torch.zeros(whole, dtype=dtype)
            dist.all_gather_into_tensor(expected.view(-1), x.view(-1))
            same(ctx.all_gather(x, torch.ones_like(expected)), expected)
        x, expected = integers(*whole), torch.empty(own)
        dist.reduce_scatter_tensor(expected.view(-1), x.view(-1))
        same(ctx.reduce_scatter(x, poisoned(expected)), expected)


def check_lcal():
    x, w = integers(4, 5), integers(5, 3)
    for group, name in [(ADJACENT, str(RANK // 2)), (APART, f"2{RANK % 2}"), (APART, "shared")]:
        expected = summed(x @ w, group)
        output = poisoned(expected)
        lcal.matmul_all_reduce(x, w, None, output, rank=group.rank(), rankSize=2, commDomain=name)
        same(output, expected)


def check_mindspeed():
    ops, x, w = mindspeed.coc_ops, integers(4, 5), integers(5, 3)
    sys.modules["megatron"] = None
    with pytest.raises(ImportError, match="Megatron"):
        ops.matmul_all_reduce(x, w, torch.empty(4, 3))
    state = types.SimpleNamespace(get_tensor_model_parallel_group=lambda: ADJACENT)
    sys.modules.update(
        {"megatron": types.ModuleType("megatron"), "megatron.core": types.SimpleNamespace(mpu=state)}
    )
    check_ops(ops, ADJACENT, torch.bfloat16)

    with pytest.raises(TypeError, match="on rank .*async_op"):
        ops.matmul_all_reduce(x, w, torch.empty(4, 3), async_op=False)

    expected = gathered(x, ADJACENT) @ w
    grid = mindspeed.TP2DConfig(2, 1, True)
    same(ops.all_gather_matmul_reduce_scatter(x, w, poisoned(expected), grid), expected)

    ops.set_comm_config(mindspeed.CoCConfig(rank_id=RANK // 2, rank_size=2, comm_domain=f"2{RANK % 2}"))
    for _ in range(2):
        whole = gathered(x, APART)
        outputs = ops.all_gather_matmul_v2(
            input1=x, input2=w, output=poisoned(expected), comm_output=poisoned(whole)
        )
        same(outputs, (whole @ w, whole))
        same(ops.all_gather_matmul(x, w, poisoned(expected)), expected)
    ops.set_comm_config(None)

    state.get_tensor_model_parallel_group = lambda: dist.group.WORLD
    check_ops(ops, dist.group.WORLD, torch.float16)
    check_2d(ops)


def check_sequence_parallel(group, fuse, batch, dtype):
    options = {"fuse": fuse, "process_group": group}
    # The shards differ in size, and one weight is a linear layer's, transposed.
    inner = 1 + 2 * RANK
    x = integers(3, *batch, 5, dtype=dtype).requires_grad_()
    ws = [integers(5, inner, dtype=dtype).requires_grad_(), integers(5, 5, dtype=dtype).t().requires_grad_()]
    for count in (1, 2):
        whole = gathered(x.detach(), group).requires_grad_()
        expected = [whole @ w for w in ws[:count]]
        grads = [integers(*output.shape, dtype=dtype) for output in expected]
        grad_whole, *grad_ws = torch.autograd.grad(expected, [whole, *ws[:count]], grads)
        outputs = coc_ops.sequence_parallel_leading_matmul(x, ws[:count], **options)
        same(outputs, expected)
        same(torch.autograd.grad(outputs, [x, *ws[:count]], grads), [scattered(grad_whole, group), *grad_ws])

    x = integers(3 * group.size(), *batch, inner, dtype=dtype).requires_grad_()
    for w in (integers(inner, 5, dtype=dtype), integers(5, inner, dtype=dtype).t()):
        partial = x @ w.requires_grad_()
        output = coc_ops.sequence_parallel_trailing_matmul(x, w, **options)
        same(output, scattered(partial.detach(), group))
        # The gradient of a sum has strides of 0.
        for grad in (integers(*output.shape, dtype=dtype), torch.ones((), dtype=dtype).expand(output.shape)):
            expected = torch.autograd.grad(partial, [x, w], gathered(grad, group), retain_graph=True)
            same(torch.autograd.grad(output, [x, w], grad, retain_graph=True), expected)


def check_gradients_that_are_asked_for(layer, uneven):
    """The input's gradient costs one product, as the forward pass does. PyTorch computes the weight's."""
    options = {"fuse": True, "process_group": APART, "uneven": uneven}
    x, w, ctx = integers(4, 5), integers(5, 3), coc_ops.torch.context(APART)

    def run(trained, asked):
        operands = [it.clone().requires_grad_(index in trained) for index, it in enumerate((x, w))]
        ctx.reset_flops()
        loss = layer(*operands, **options).square().sum()
        forward = ctx.reset_flops()
        with FlopCounterMode(display=False) as counter:
            gradients = torch.autograd.grad(loss, [operands[index] for index in asked])
        assert [ctx.flops(), counter.get_total_flops()] == [forward * (0 in asked), forward * len(asked)]
        return gradients

    for index, expected in enumerate(run([0, 1], [0, 1])):
        same(run([index], [index]), [expected])
        same(run([0, 1], [index]), [expected])

    x, w = x.requires_grad_(), w.requires_grad_()
    (gradient,) = torch.autograd.grad(layer(x, w, **options).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        (gradient.sum() + w.sum()).backward()


def leading(x, w, **options):
    return coc_ops.sequence_parallel_leading_matmul(x, [w], **options)[0]


def check_prepared_weights(layer):
    options = {"fuse": True, "process_group": dist.group.WORLD}
    x, codes = integers(8, 2, 4), integers(3, 4, dtype=torch.int8)
    w = codes.t() / 2
    with coc_ops.Context.from_process_group() as ctx:
        weights = [ctx.prepare(w, "kn"), ctx.prepare(w.t()), ctx.prepare(codes, scale=0.5)]
    for weight in weights:
        same(layer(x, weight, **options), layer(x, w, **options))
        x.requires_grad_()
        same(*(torch.autograd.grad(layer(x, it, **options).sum(), x) for it in (weight, w)))
    for output in coc_ops.sequence_parallel_leading_matmul(x, [w, *weights], **options):
        same(output, leading(x, w, **options))


def check_mixed_dtypes_and_autocast(layer):
    options = {"fuse": True, "process_group": APART}
    x, w = torch.randn(4, 5, requires_grad=True), torch.randn(5, 3, requires_grad=True)

    def run(dtype):
        output = layer(x.to(dtype), w.to(dtype), **options)
        return output, *torch.autograd.grad(output.square().sum(), [x, w])

    expected = run(torch.bfloat16)
    with torch.autocast("cpu"):
        same(run(torch.float32), expected)
    with pytest.raises(ValueError, match="the input is bf16, but the weight is f32"):
        layer(x.bfloat16(), w, **options)
    with pytest.raises(TypeError, match="input: it is torch.float64"):
        layer(x.double(), w.double(), **options)
    with pytest.raises(ValueError, match=r"expected x \[s, ..., k\]"):
        layer(x[0, 0], w[:1], **options)


def check_subclasses():
    ctx, x, w = coc_ops.Context.from_process_group(ADJACENT), integers(4, 5), integers(5, 3)
    total = summed(x, APART)

    def pending():
        return functional.all_reduce(x, "sum", APART)

    same(ctx.pure_matmul(pending()[1:], w, torch.empty(3, 3)), total[1:] @ w)
    same(ctx.all_reduce(pending()) + 0, summed(total, ADJACENT))
    same(leading(pending(), w, fuse=True, process_group=ADJACENT), gathered(total, ADJACENT) @ w)
    sharded = DTensor.from_local(x, init_device_mesh("cpu", (4,)), [Shard(0)])
    with pytest.raises(ValueError, match=r"DTensor; pass its to_local\(\)"):
        ctx.all_reduce(sharded)


def check_a_groups_domain_is_joined_again():
    group, x, w = dist.new_group(), torch.ones(4, 3), torch.ones(3, 2)

    def step(**mistake):
        return coc_ops.sequence_parallel_trailing_matmul(x, w, fuse=True, process_group=group, **mistake)

    for barrier in (group, None):
        same(step(), torch.full((1, 2), 12.0))
        with pytest.raises(TypeError if RANK == 1 else coc_ops.Error, match="async_op"):
            step(**{"async_op": False} if RANK == 1 else {})
        # The ranks make different numbers of calls, of which none may pair.
        for _ in range(RANK):
            with pytest.raises(coc_ops.Error, match="closed.*joined again after a torch.distributed.barrier"):
                step()
        dist.barrier(barrier)
    # Ranks that want different gradients would run different collectives.
    operands = x.clone().requires_grad_(), w.clone().requires_grad_(RANK == 0)
    loss = leading(*operands, fuse=True, process_group=group).sum()
    with pytest.raises(coc_ops.MismatchError):
        loss.backward()
    dist.barrier(group)
    same(step(), torch.full((1, 2), 12.0))


def check_sequence_parallel_refusals():
    options = {"fuse": True, "process_group": ADJACENT}
    with pytest.raises(ValueError, match="sequence must come first"):
        coc_ops.sequence_parallel_trailing_matmul(torch.ones(1, 8, 4), torch.ones(4, 3), **options)
    x, used, unused = (torch.ones(2, 4, requires_grad=True), *torch.ones(2, 4, 3).requires_grad_())
    coc_ops.sequence_parallel_leading_matmul(x, [used, unused], **options)[0].sum().backward()
    same(x.grad, torch.full((2, 4), 6.0))
    with pytest.raises(TypeError if RANK % 2 else coc_ops.Error, match="must be PyTorch tensors"):
        coc_ops.sequence_parallel_leading_matmul(None if RANK % 2 else x, [used], **options)


def check_joins_that_cannot_end():
    group = dist.new_group()
    if RANK == 2:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), group)
        with pytest.raises(coc_ops.Error, match="timed out.* 1s"):
            coc_ops.Context.from_process_group(group)
    if RANK == 1:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            coc_ops.Context.from_process_group(group, timeout=3600)
    dist.barrier()
    same(
        coc_ops.Context.from_process_group(group, timeout=300).all_reduce(torch.ones(1)), torch.tensor([4.0])
    )


def check_a_dead_peer():
    ctx = coc_ops.Context.from_process_group(timeout=3600)
    ctx.all_reduce(torch.ones(3))
    if RANK == 3:
        # With status 0, so that torchrun leaves the others running.
        os._exit(0)
    with pytest.raises(coc_ops.Error, match="rank 3 died"):
        ctx.matmul_all_reduce(torch.ones(2, 4), torch.ones(4, 3), torch.ones(2, 3))


check_contexts()
check_flat_and_scalar_tensors()
check_lcal()
check_mindspeed()
for arguments in itertools.product(
    [ADJACENT, APART, dist.group.WORLD], [True, False], [(), (2,)], [torch.float32, torch.float16]
):
    check_sequence_parallel(*arguments)
for arguments in itertools.product([leading, coc_ops.sequence_parallel_trailing_matmul], [True, False, None]):
    check_gradients_that_are_asked_for(*arguments)
for layer in (leading, coc_ops.sequence_parallel_trailing_matmul):
    check_mixed_dtypes_and_autocast(layer)
    check_prepared_weights(layer)
check_subclasses()
check_a_groups_domain_is_joined_again()
check_sequence_parallel_refusals()
check_joins_that_cannot_end()
check_a_dead_peer()
sys.stdout.write(f"rank {RANK} passed\n")
sys.stdout.flush()
# Otherwise gloo's threads sometimes abort the exit.
dist.destroy_process_group()
