"""Calls that reserve by themselves, and what a context tells of its plans and memory. It needs the stand-ins."""

import contextlib
import ctypes

import coc_ops
import fakes
import numpy as np
import pytest
import ranks
from coc_ops.mock import MockDomains
from test_devices import SUM, VENDORS, integers, operands, poisoned

KN = {"weight_layout": "kn"}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("COC_CACHE_DIR", str(tmp_path))


def implicit(member=None):
    """What `coc_ops.torch.context()` gives, which cannot be imported beside the fake PyTorch."""
    ctx = coc_ops.Context.__new__(coc_ops.Context)
    ctx._member = member or coc_ops._implicit.launched()
    return ctx


@contextlib.contextmanager
def stalled(vendor):
    """A reservation waits for the device, so one in here would time out."""
    vendor.flush()
    vendor.library.coc_stand_in_stall(vendor.ordinal, 1)
    try:
        yield
    finally:
        vendor.library.coc_stand_in_stall(vendor.ordinal, 0)


@contextlib.contextmanager
def capturing(vendor):
    """Gives a function that replays the graph, on the stream that is current then."""
    graph, stream = ctypes.c_void_p(), vendor.stream
    vendor.call("cuStreamBeginCapture_v2", stream, 0)
    yield lambda: vendor.call("cuGraphLaunch", runnable, vendor.stream)
    vendor.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    runnable = vendor.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    vendor.call("cuGraphDestroy", graph)
    vendor.graphs.append(runnable)


@contextlib.contextmanager
def on_a_gpu(rank):
    vendor = fakes.Cuda(rank)
    vendor.graphs = []
    yield vendor, fakes.install_torch(vendor), implicit()
    coc_ops.synchronize()
    for graph in vendor.graphs:
        vendor.call("cuGraphExecDestroy", graph)


def summed(rows, k=16):
    return sum(integers(rank, rows, k) @ integers(10 + rank, k, 32) for rank in range(2))


def sum_operands(tensor, rank, rows, k=16):
    return [*map(tensor, (integers(rank, rows, k), integers(10 + rank, k, 32), poisoned(rows, 32)))]


def growing_calls(rank, kind):
    vendor = VENDORS[kind](rank)
    tensor, ctx = fakes.install_torch(vendor), implicit(coc_ops._implicit.named("0", rank, 2, "barrier"))
    for rows, reserved in [(3, 256), (256, None), (1, None), (257, 512), (400, None)]:
        x, w, output = sum_operands(tensor, rank, rows)
        with contextlib.nullcontext() if reserved else stalled(vendor):
            coc_ops.lcal.matmul_all_reduce(x, w, None, output, rank, 2, "0")
        assert (output.numpy() == summed(rows)).all()
        if reserved:
            reasons = [
                ctx.explain("matmul_all_reduce", w, it, **KN).reason for it in (reserved, reserved + 1)
            ]
            assert [it.partition(":")[0] for it in reasons] == ["reserved", "default"]
    assert ctx.flops() == 2 * 16 * 32 * (3 + 256 + 1 + 257 + 400)
    coc_ops.synchronize()


@pytest.mark.parametrize("kind", VENDORS)
def test_a_call_without_a_context_reserves_only_when_it_outgrows_the_last_reservation(kind):
    ranks.run(growing_calls, 2, kind, COC_TIMEOUT="30")


def every_op(rank, kind):
    vendor = VENDORS[kind](rank)
    tensor, ctx, (x, w) = fakes.install_torch(vendor), implicit(), operands(rank)
    own, grid = coc_ops.row_block(4, 2, rank), coc_ops.TP2DConfig(1, 2, True)
    shared, codes = operands(0)[0], ctx.prepare(tensor(w.astype("i1")), "kn", scale=1.0)
    gathered, weight = tensor(poisoned(4, 16)), tensor(w)
    for op, given, before, after, expected in [
        ("pure_matmul", x, [weight], [], x @ w),
        ("matmul_all_reduce", x, [codes], [], SUM),
        ("matmul_reduce_scatter", x, [weight], [], SUM[own]),
        ("all_gather_matmul_v2", shared[own], [weight], [gathered], shared @ w),
        ("all_gather_matmul_reduce_scatter", x, [weight], [grid], SUM[own]),
        ("all_reduce", x @ w, [], [], SUM),
        ("reduce_scatter", (x @ w).ravel(), [], [], SUM[own].ravel()),
        ("all_gather", shared[own], [], [], shared),
        ("all_gather_columns", shared[:, 8 * rank : 8 * rank + 8], [], [], shared),
    ]:
        on_device, first, second = map(tensor, (given, *[poisoned(*expected.shape)] * 2))
        getattr(ctx, op)(on_device, *before, first, *after)
        with stalled(vendor):
            getattr(ctx, op)(on_device, *before, second, *after)
        assert (first.numpy() == expected).all() and (second.numpy() == expected).all(), op
    assert ctx.explain_collective("all_reduce", weight, 256).reason.startswith("reserved")
    reason = ctx.explain("all_gather_matmul_reduce_scatter", weight, 256, tp2d_config=grid, **KN).reason
    assert reason.startswith("reserved")
    coc_ops.synchronize()


@pytest.mark.parametrize("kind", VENDORS)
def test_every_op_reserves_for_itself(kind):
    ranks.run(every_op, 2, kind, COC_TIMEOUT="30")


def proven_plan(rank, plan):
    with on_a_gpu(rank) as (vendor, tensor, ctx):
        warm_up, (x, w, output) = (sum_operands(tensor, rank, rows) for rows in (1, 7))
        ctx.matmul_all_reduce(*warm_up)
        assert ctx.explain("matmul_all_reduce", w, 7, **KN).plan.startswith(plan)
        with capturing(vendor) as replay:
            ctx.matmul_all_reduce(x, w, output)
        replay()
        assert (output.numpy() == summed(7)).all()


@pytest.mark.parametrize(("unfused", "plan"), [("0", "fused"), ("1", "unfused")])
def test_a_warm_up_gives_a_graph_the_faster_plan_unless_the_plain_one_is_pinned(unfused, plan):
    ranks.run(proven_plan, 2, plan, COC_STAND_IN_TIMES="nccl=50+0", COC_UNFUSED=unfused)


def own_reservation(rank):
    with on_a_gpu(rank) as (vendor, tensor, ctx):
        x, w, output = sum_operands(tensor, rank, 300)
        ctx.reserve("matmul_all_reduce", w, 300, **KN)
        with stalled(vendor):
            ctx.matmul_all_reduce(x, w, output)
        assert (output.numpy() == summed(300)).all()
        assert ctx.explain("matmul_all_reduce", w, 301, **KN).reason.startswith("default")


def test_the_programs_own_reservation_counts():
    ranks.run(own_reservation, 2, COC_TIMEOUT="30")


def uneven_layers(rank):
    """The gathers look alike on rank 0. On rank 1 the second is wider and transposed, and needs more room."""
    with on_a_gpu(rank) as (vendor, tensor, ctx):
        second = np.asfortranarray(integers(5, 8, 512)) if rank else integers(0, 8, 16)
        weights = [integers(6, 8, 1024), integers(rank, 8, 16), second]
        on_device, gated = [*map(tensor, weights)], {"gated": True, "activation": "relu", **KN}

        def prepare(counts):
            whole = integers(7, sum(counts), 8)
            x, all_rows = tensor(np.split(whole, [counts[0]])[rank]), tensor(whole)
            outputs = [tensor(poisoned(len(whole), it.shape[1] // 2)) for it in weights]

            def run():
                # It comes before the domain has a backend.
                ctx.pure_matmul(all_rows, on_device[0], outputs[0], **gated)
                for w, output in zip(on_device[1:], outputs[1:]):
                    ctx.all_gather_matmul(x, w, output, uneven=True, counts=counts, **gated)

            def verify():
                for w, output in zip(weights, outputs):
                    gate, up = np.hsplit((whole @ w).astype("f8"), 2)
                    np.testing.assert_allclose(output.numpy(), gate.clip(0) * up, rtol=5e-3)

            return run, verify

        (warm_up, verify_warm_up), (run, verify) = prepare([2, 1]), prepare([50, 200])
        warm_up()
        verify_warm_up()
        with capturing(vendor) as replay:
            run()
        replay()
        verify()


def test_uneven_layers_are_captured_on_more_rows_than_their_warm_up_had():
    ranks.run(uneven_layers, 2)


def beside_graphs(rank):
    with on_a_gpu(rank) as (vendor, tensor, ctx):
        first, second, third = (sum_operands(tensor, rank, 4, k) for k in (16, 24, 40))
        ctx.matmul_all_reduce(*first)
        with capturing(vendor) as replay:
            ctx.matmul_all_reduce(*first)
        # Nothing but the stream orders this reservation after the replay, whose workspace and communicator it uses.
        replay()
        ctx.matmul_all_reduce(*second)
        ctx.synchronize()
        with capturing(vendor):
            vendor.switch_stream()
            ctx.matmul_all_reduce(*third)
        assert ctx.explain("matmul_all_reduce", third[1], 4, **KN).reason.startswith("reserved")
        for _, w, output in (first, second, third):
            assert (output.numpy() == summed(4, w.shape[0])).all()


def test_a_call_reserves_behind_a_replay_and_beside_another_streams_capture():
    ranks.run(beside_graphs, 2)


def first_seen_in_a_capture(rank):
    with on_a_gpu(rank) as (vendor, tensor, ctx):
        ctx.matmul_all_reduce(*sum_operands(tensor, rank, 4, 24))
        x, w, output = sum_operands(tensor, rank, 4)
        with capturing(vendor) as replay:
            ctx.matmul_all_reduce(x, w, output)
        assert ctx.explain("matmul_all_reduce", w, 4, **KN).reason.startswith("default")
        replay()
        assert (output.numpy() == SUM).all()
        # Rank 0 has a plan for this call already, and rank 1 has none for its transposed weight.
        ctx.matmul_all_reduce(x, tensor(np.asarray(operands(rank)[1], order="CF"[rank])), output)
        assert ctx.explain("matmul_all_reduce", w, 4, **KN).reason.startswith("reserved")
        assert (output.numpy() == SUM).all()


def test_a_capture_reserves_nothing_and_leaves_that_to_the_next_call():
    ranks.run(first_seen_in_a_capture, 2)


def refused_first_call(rank, is_checked):
    tensor, ctx = fakes.install_torch(fakes.Cuda(rank)), implicit()
    (x, w, output), short = sum_operands(tensor, rank, 4), tensor(poisoned(3, 32))
    if is_checked:
        with pytest.raises(ValueError, match="must be"):
            ctx.matmul_all_reduce(x, w, short)
    ctx.matmul_all_reduce(x, w, output)
    assert (output.numpy() == SUM).all()
    ctx.barrier()
    x, w, output = sum_operands(tensor, rank, 4, 24)
    with pytest.raises(ValueError if rank else coc_ops.Error, match="must be"):
        ctx.matmul_all_reduce(x, w, short if rank else output)
    with pytest.raises(coc_ops.Error, match="rank 1"):
        ctx.matmul_all_reduce(x, w, output)


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_refusal_never_pairs_with_a_peers_reservation(is_checked):
    ranks.run(refused_first_call, 2, is_checked, COC_CHECKED=str(is_checked))


def plans_and_memory(rank, kind):
    tensor = fakes.install_torch(VENDORS[kind](rank))
    x, w, output = sum_operands(tensor, rank, 4)
    with coc_ops.Context.from_env() as ctx:
        assert ctx.device_memory() == coc_ops.DeviceMemory()
        with pytest.raises(ValueError, match="no backend yet"):
            ctx.explain("matmul_all_reduce", w, 4, **KN)
        ctx.matmul_all_reduce(x, w, output)
        assert ctx.explain("matmul_all_reduce", w, 4, **KN).reason.startswith("default")
        before = ctx.device_memory()
        ctx.reserve("matmul_all_reduce", w, 64, **KN)
        ctx.reserve_collective("all_reduce", output, 4096)
        weight, after = ctx.prepare(w, "kn"), ctx.device_memory()
        assert after.workspace > before.workspace and after.total > after.workspace
        assert after.tensors - before.tensors >= weight.nbytes
        if rank == 0:
            # The peer takes no part, even in a refusal.
            assert ctx.explain("matmul_all_reduce", weight, 4).reason.startswith("reserved")
            assert ctx.explain_collective("all_reduce", output, 4).reason.startswith("reserved")
            with pytest.raises(ValueError, match="gate"):
                ctx.explain("matmul_all_reduce", w, 4, gated=True, **KN)
            with pytest.raises(ValueError, match="rows"):
                ctx.explain_collective("all_reduce", output, -1)
        ctx.barrier()
    with coc_ops.Context.from_env("pinned", unfused=rank == 1) as ctx:
        ctx.reserve("matmul_all_reduce", w, 64, **KN)
        assert str(ctx.explain("matmul_all_reduce", w, 4, **KN)).startswith("unfused, algorithm 0 (pinned")


@pytest.mark.parametrize("kind", VENDORS)
def test_a_context_tells_its_plans_and_its_memory(kind):
    ranks.run(plans_and_memory, 2, kind)


def test_the_cpu_holds_no_device_memory_and_explains_its_plans():
    def rank_main(ctx):
        weight = np.ones((4, 3), "f4")
        before = ctx.explain("matmul_all_reduce", weight, 2, **KN)
        ctx.tune("matmul_all_reduce", weight, 2, **KN)
        after = ctx.explain("matmul_all_reduce", weight, 2, **KN)
        return before.reason.partition(":")[0], after.reason.partition(":")[0], ctx.device_memory().total

    assert MockDomains(2).run(rank_main) == [("default", "tuned", 0)] * 2
