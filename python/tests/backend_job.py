"""One rank of four under torchrun, on the "coc" backend. Every rank can compute every rank's data."""

import contextlib
import itertools
import os
import sys
import threading
import time
import warnings
import weakref
from datetime import timedelta

import coc_ops.torch
import pytest
import torch
import torch.distributed as dist
from backend_checks import gloos, ours, same
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

PATIENCE, MOMENT = timedelta(seconds=100), timedelta(seconds=0.3)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SUM, AVG, MAX = dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX

warnings.simplefilter("ignore", FutureWarning)
dist.init_process_group("coc", timeout=PATIENCE)
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def data(rank, *shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def stacked(*shape, dtype=torch.float32, ranks=range(SIZE)):
    return torch.stack([data(rank, *shape, dtype=dtype) for rank in ranks])


def total(*shape, dtype=torch.float32, ranks=range(SIZE)):
    return stacked(*shape, ranks=ranks).sum(0).to(dtype)


def spread(tensor):
    """The same values, with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def reversed_strides(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def finish(work):
    if isinstance(work, dist.Work):
        assert work.wait() and work.is_completed() and work.is_success()
    elif work is not None:
        work.wait()


def check_sums(shape, dtype, op, is_async):
    # Only one rank's tensors have gaps, which must not change who runs the call.
    lay_out = [torch.clone, spread, reversed_strides, torch.clone][RANK]
    divisor, options = SIZE if op == AVG else 1, {"op": op, "async_op": is_async}
    x = lay_out(data(RANK, *shape, dtype=dtype))
    finish(dist.all_reduce(x, **options))
    same(x, total(*shape, dtype=dtype) / divisor)

    whole, expected = data(RANK, SIZE, *shape, dtype=dtype), total(SIZE, *shape, dtype=dtype)[RANK] / divisor
    for call, given in [
        (dist.reduce_scatter_tensor, lay_out(whole)),
        (dist.reduce_scatter, [*map(lay_out, whole)]),
    ]:
        output = lay_out(torch.full_like(expected, torch.nan))
        finish(call(output, given, **options))
        same(output, expected)
    finish(dist.reduce_scatter_tensor(whole[RANK], whole, **options))
    same(whole[RANK], expected)


def check_gathers(shape, dtype, is_async):
    lay_out = [reversed_strides, torch.clone, spread, torch.clone][RANK]
    x, expected = data(RANK, *shape, dtype=dtype), stacked(*shape, dtype=dtype)
    output = lay_out(torch.ones_like(expected))
    finish(dist.all_gather_into_tensor(output, lay_out(x), async_op=is_async))
    same(output, expected)

    parts = [lay_out(torch.ones_like(x)) for _ in range(SIZE)]
    finish(dist.all_gather(parts, x, async_op=is_async))
    same(torch.stack(parts), expected)

    flat = torch.ones_like(expected).view(-1)
    own = flat.view(SIZE, x.numel())[RANK].copy_(x.view(-1))
    finish(dist.all_gather_into_tensor(flat, own, async_op=is_async))
    same(flat, expected.view(-1))


def check_lists_of_unequal_parts():
    dist.all_reduce(expanded := torch.ones(2, 1).expand(2, 3))
    same(expanded, torch.full((2, 3), float(SIZE)))
    parts = [torch.empty(rank) for rank in range(SIZE)]
    dist.all_gather(parts, data(RANK, RANK))
    same(parts, [data(rank, rank) for rank in range(SIZE)])
    dist.reduce_scatter(parts[RANK], [data(RANK, rank) for rank in range(SIZE)])
    same(parts[RANK], total(RANK))
    objects = [None] * SIZE
    dist.all_gather_object(objects, {"rank": "x" * RANK})
    assert objects == [{"rank": "x" * rank} for rank in range(SIZE)]


def check_coalesced():
    shapes = [(3,), (2, 2)]

    def inputs(*leading):
        return [data(RANK, *leading, *shape) for shape in shapes]

    totals, gathered = [total(*shape) for shape in shapes], [stacked(*shape) for shape in shapes]
    scattered = [total(SIZE, *shape)[RANK] for shape in shapes]
    same(dist.all_reduce_coalesced(inputs(), async_op=True).wait(), totals)
    by_rank = [inputs() for _ in range(SIZE)]
    dist.all_gather_coalesced(by_rank, inputs())
    same([torch.stack(parts) for parts in zip(*by_rank)], gathered)

    for call, given, expected in [
        (dist.all_gather_into_tensor, inputs(), gathered),
        (dist.reduce_scatter_tensor, inputs(SIZE), scattered),
    ]:
        outputs = [torch.empty_like(it) for it in expected]
        with dist._coalescing_manager():
            for output, input in zip(outputs, given):
                call(output, input)
        same(outputs, expected)


def check_functional():
    x, world = data(RANK, 4, 3), dist.group.WORLD
    same(functional.all_reduce(x, "sum", world) + 0, total(4, 3))
    same(functional.all_gather_tensor(x, 1, world) + 0, torch.cat([*stacked(4, 3)], 1))
    same(functional.reduce_scatter_tensor(x, "avg", 0, world) + 0, total(4, 3)[RANK, None] / SIZE)
    same(
        [it + 0 for it in functional.all_reduce_coalesced([x, x[0]], "sum", world)],
        [total(4, 3), total(4, 3)[0]],
    )
    pending = functional.all_reduce(x, "sum", world)
    dist.all_reduce(pending)
    same(pending + 0, total(4, 3) * SIZE)


def check_autograd_and_modes():
    leaf = data(RANK, 3).requires_grad_()
    loss = leaf.square().sum()
    dist.all_reduce(leaf)
    assert leaf.is_leaf
    loss.backward()
    same(leaf.grad, 2 * total(3))

    def summed(grad):
        dist.all_reduce(grad := grad.clone())
        return grad

    leaf = data(RANK, 3).requires_grad_()
    leaf.register_hook(summed)
    (leaf.square().sum() / 2).backward()
    same(leaf.grad, total(3))

    with torch.inference_mode():
        x = spread(data(RANK, 3))
        future = dist.all_reduce(x, AVG, async_op=True).get_future()
    same(future.wait(), [total(3) / SIZE])

    # A mode that only one rank is in must not change who runs the call.
    x = spread(data(RANK, 3))
    with [FlopCounterMode(display=False), torch.device("meta"), *[contextlib.nullcontext()] * 2][RANK]:
        dist.all_reduce(x)
    same(x, total(3))


def check_a_tracer_sees_the_call():
    def summed(x):
        dist.all_reduce(x := x + 0)
        return x

    for mode in ("real", "fake"):
        assert "c10d.allreduce_" in make_fx(summed, tracing_mode=mode)(torch.zeros(3)).code


def check_bad_arguments():
    """As under gloo, they raise at once, and the call does not count."""
    x = torch.ones(2)
    if RANK == 1:
        for call, arguments, message in [
            (dist.all_gather_into_tensor, (torch.ones(7), x), "4 times this rank's 2 elements, not 7"),
            (dist.all_gather_into_tensor, (torch.ones(8).half(), x), "one dtype"),
            (dist.all_gather, ([x] * 3, x), "each of the 4 ranks, but has 3"),
            (dist.reduce_scatter, (x, [torch.ones(3)] * SIZE), "must have 2 elements, not 3"),
        ]:
            with pytest.raises(ValueError, match=message):
                call(*arguments, async_op=True)
    dist.all_reduce(x)
    same(x, torch.full((2,), 4.0))


def check_what_gloo_runs():
    for dtype, op in [(torch.int64, SUM), (torch.float64, SUM), (torch.float32, MAX)]:
        with gloos():
            dist.all_reduce(x := data(RANK, 3, dtype=dtype), op)
        same(x, total(3, dtype=dtype) if op == SUM else stacked(3).amax(0))
    dist.reduce_scatter_tensor(x, data(RANK, SIZE * 3), MAX)
    same(x, stacked(SIZE, 3).amax(0)[RANK])
    dist.all_reduce(sparse := data(RANK, 3).to_sparse())
    same(sparse.to_dense(), total(3))
    dist.group.WORLD.allreduce(x := data(RANK, 3), SUM).wait()
    same(x, total(3))

    dist.broadcast(x := data(RANK, 3), 2)
    same(x, data(2, 3))
    dist.reduce(x := data(RANK, 3), 1)
    parts = [*torch.empty(SIZE, 3)] if RANK == 1 else None
    dist.gather(data(RANK, 3), parts, 1)
    if RANK == 1:
        same((x, torch.stack(parts)), (total(3), stacked(3)))
    dist.scatter(x, parts, 1)
    same(x, data(RANK, 3))
    parts = [torch.empty(2, rank + 1).t() for rank in range(SIZE)]
    finish(dist.all_to_all(parts, [data(RANK, RANK + 1, 2) + rank for rank in range(SIZE)], async_op=True))
    same(parts, [data(rank, rank + 1, 2) + RANK for rank in range(SIZE)])
    dist.all_to_all_single(x := torch.empty(SIZE), data(RANK, SIZE))
    same(x, stacked(SIZE)[:, RANK])
    same(functional.all_to_all_single(data(RANK, SIZE), None, None, dist.group.WORLD) + 0, x)

    before, after = (RANK - 1) % SIZE, (RANK + 1) % SIZE
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, data(RANK, 4), after), dist.P2POp(dist.irecv, x, before)]
    ):
        work.wait()
    same(x, data(before, 4))
    dist.broadcast_object_list(objects := [RANK], 3)
    assert objects == [3]
    dist.group.WORLD.monitored_barrier(PATIENCE)


def check_calls_that_do_not_wait():
    groups, tensors = [dist.group.WORLD, dist.new_group(timeout=PATIENCE)], [data(RANK, 3), data(RANK, 5)]
    order = [*zip(tensors, groups)][:: 1 if RANK % 2 else -1]
    with ours(*groups):
        for work in [dist.all_reduce(x, group=group, async_op=True) for x, group in order]:
            work.wait()
    same(tensors, [total(3), total(5)])

    # Rank 1 joins the sum only after a message that rank 0 sends later, and rank 0 waits only for the answer.
    x, message = data(RANK, 3), torch.zeros(1)
    if RANK == 1:
        dist.recv(message, 0)
    work = dist.all_reduce(x, async_op=True)
    if RANK == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(MOMENT)
        assert not work.is_completed()
        dist.send(message, 1)
        dist.recv(message, 1)
    work.wait()
    if RANK == 1:
        dist.send(message, 0)
    same(x, total(3))

    # A fused op overtakes the queued sum on one rank only.
    work = dist.all_reduce(x := data(RANK, 3), async_op=RANK == 0)
    same(coc_ops.torch.all_reduce(data(RANK, 3) + 1), total(3) + SIZE)
    finish(work)
    same(x, total(3))

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    same(dist.all_reduce(data(RANK, 3), async_op=True).get_future().then(again).wait(), [total(3) * SIZE])


def check_order_under_load():
    """The ranks wait at different times and on different threads."""
    tensors = [data(RANK, count) for count in range(200)]
    works, waiters = [], []
    for index, x in enumerate(tensors):
        works.append(dist.all_reduce(x, async_op=(index + RANK) % 7 != 0))
        if works[-1] and (index + RANK) % 5 == 0:
            waiters.append(threading.Thread(target=works[-1].wait))
            waiters[-1].start()
    dist.all_reduce(torch.ones(1))
    same(tensors, [total(count) for count in range(200)])
    for waiter in waiters:
        waiter.join()


def check_a_barrier_waits_for_earlier_calls():
    x, large = data(RANK, 3), torch.full((1 << 22,), RANK)
    works = [dist.all_reduce(x, async_op=True), dist.all_reduce(large, async_op=True)]
    dist.barrier()
    same((x, large.unique()), (total(3), torch.tensor([6])))
    assert works[0].is_completed()
    with ours():
        dist.barrier()


def check_subgroups_and_meshes():
    members = [RANK % 2, RANK % 2 + 2]
    group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    alone = dist.new_subgroups(1)[0]
    assert (dist.get_backend(group), group.name(), dist.get_process_group_ranks(group)) == (
        "coc",
        "coc",
        members,
    )
    part = dist.group.WORLD.split_group(members)
    with ours(group, alone, part):
        dist.all_reduce(y := data(RANK, 3), group=part)
        dist.all_reduce(x := data(RANK, 3), group=group)
        dist.all_reduce(x, group=alone)
    same([x, y], [total(3, ranks=members)] * 2)
    with coc_ops.Context.from_process_group(group) as ctx:
        same(ctx.all_reduce(data(RANK, 3)), x)
    same(coc_ops.torch.all_reduce(data(RANK, 3), group=group), x)

    mesh, whole = init_device_mesh("cpu", (2, 2)), data(0, 5, 6)
    sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    with ours(*mesh.get_all_groups()):
        same(sharded.full_tensor() + 0, whole)
        partial = DTensor.from_local(data(RANK, 4, 6), mesh, [Partial(), Partial()])
        same(partial.redistribute(mesh, [Shard(1), Replicate()]).full_tensor() + 0, total(4, 6))


def check_the_ops_domain_is_joined_again():
    group, x = dist.new_group(timeout=PATIENCE), data(RANK, 3)
    for barrier in (group, None):
        same(coc_ops.torch.all_reduce(x, group=group), total(3))
        with pytest.raises(coc_ops.MismatchError):
            coc_ops.torch.all_reduce(torch.ones(1 + RANK), group=group)
        if RANK < 2:
            (dist.recv if RANK else dist.send)(torch.ones(1), 1 - RANK, group)
        for _ in range(RANK):
            with pytest.raises(coc_ops.Error, match="closed.*joined again after"):
                coc_ops.torch.all_reduce(x, group=group)
        dist.barrier(barrier)
    same(coc_ops.torch.all_reduce(x, group=group), total(3))


def check_failures():
    group = dist.new_group(timeout=PATIENCE)
    future = dist.all_reduce(torch.ones(1 + RANK), group=group, async_op=True).get_future()
    with pytest.raises(RuntimeError, match="MismatchError"):
        future.wait()

    # No memory could hold the packed copy, so the call fails before it reaches the library.
    group, x = dist.new_group(timeout=PATIENCE), torch.ones(1)
    with pytest.raises(RuntimeError, match="allocate"):
        dist.all_reduce(x.expand(1 << 58) if RANK == 1 else x, group=group)

    group = dist.new_group(timeout=timedelta(seconds=5))
    if RANK == 0:
        with pytest.raises(coc_ops.Error, match="timed out.* 5s") as raised:
            dist.all_reduce(torch.ones(1), group=group)
        assert (raised.value.kind, raised.value.rank_at_fault) == ("timeout", 1)
    dist.barrier()

    group = dist.new_group(timeout=PATIENCE)
    dist.distributed_c10d._set_pg_timeout(MOMENT, group)
    options = dist.distributed_c10d.BarrierOptions()
    options.timeout = PATIENCE
    time.sleep(3 * MOMENT.total_seconds() * (RANK == 1))
    group.barrier(options).wait()
    if RANK == 0:
        with pytest.raises(coc_ops.Error, match="timed out.* 300ms"):
            dist.barrier(group)
    dist.barrier()


def check_a_second_world():
    for _ in range(3):
        x, world = data(RANK, 3), weakref.ref(dist.group.WORLD)
        dist.all_reduce(x, async_op=True)
        dist.destroy_process_group()
        same(x, total(3))
        # The last ranks come while what the first left is still in torchrun's store.
        time.sleep(0.05 * RANK)
        dist.init_process_group("coc", timeout=PATIENCE)
        dist.broadcast(x := data(RANK, 3), 1)
        same(coc_ops.torch.all_reduce(x), data(1, 3) * SIZE)
    assert world() is None


def check_a_dead_peer():
    dist.barrier()
    if RANK == 3:
        # With status 0, so that torchrun leaves the others running.
        os._exit(0)
    with pytest.raises(coc_ops.Error, match="rank 3 died"):
        finish(dist.all_reduce(torch.ones(3), async_op=RANK == 0))


SHAPES = [(), (0,), (5,), (2, 0), (3, 2, 4)]
with ours():
    for arguments in itertools.product(SHAPES, FLOATS, [SUM, AVG], [False, True]):
        check_sums(*arguments)
    check_sums((300_001,), torch.float32, SUM, True)
    for arguments in itertools.product(
        SHAPES, [torch.bfloat16, torch.int64, torch.bool, torch.complex128], [0, 1]
    ):
        check_gathers(*arguments[:2], bool(arguments[2]))
    check_lists_of_unequal_parts()
    check_coalesced()
    check_functional()
    check_autograd_and_modes()
    check_bad_arguments()
    check_order_under_load()
with gloos():
    check_a_tracer_sees_the_call()
check_what_gloo_runs()
check_calls_that_do_not_wait()
check_a_barrier_waits_for_earlier_calls()
check_subgroups_and_meshes()
check_the_ops_domain_is_joined_again()
check_failures()
check_a_second_world()
check_a_dead_peer()
sys.stdout.write(f"rank {RANK} passed\n")
