"""The device paths, with fake producers on the stand-ins. Run it under `scripts/simulate` for both vendors."""

import ctypes
import io
import itertools
import logging
import os

import coc_ops
import fakes
import numpy as np
import pytest
import ranks
from test_processes import FOREVER, ctrl_c_is_heard, interrupted  # noqa: F401 (a fixture)

VENDORS = {"cuda": fakes.Cuda, "npu": fakes.Npu}


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("f2")


def poisoned(*shape):
    return np.full(shape, np.nan)


def operands(rank):
    return integers(rank, 4, 16), integers(10 + rank, 16, 32)


SUM = sum(x @ w for x, w in map(operands, range(2)))


def torch_tensors(rank, kind):
    # The device is not the rank's number.
    vendor = VENDORS[kind](3 - rank)
    tensor, ctx = fakes.install_torch(vendor), coc_ops.Context.from_env()
    for order in "CFC":
        vendor.switch_stream()
        x, w, output = (tensor(np.asarray(it, order=order)) for it in (*operands(rank), poisoned(4, 32)))
        ctx.matmul_all_reduce(x, w, output)
        del x, w
        assert (output.numpy() == SUM).all()
        assert output.version == 1
        del output
    ctx.synchronize()
    assert ctx.backend == {"cuda": "cuda", "npu": "ascend"}[kind]
    with pytest.raises(ValueError, match="input2: it is on cpu, but input1 is on"):
        ctx.pure_matmul(tensor(poisoned(4, 16)), operands(0)[1], tensor(poisoned(4, 32)))
    with pytest.raises(ValueError, match="is on cpu, but the context is on"):
        ctx.pure_matmul(*operands(0), SUM.copy())


@pytest.mark.parametrize("kind", VENDORS)
def test_calls_are_ordered_with_torchs_work_on_its_current_stream(kind):
    ranks.run(torch_tensors, 2, kind)


def decoder_keywords(rank, kind):
    tensor, ctx = fakes.install_torch(VENDORS[kind](rank)), coc_ops.Context.from_env()
    (x, w), start, gain = operands(rank), integers(20, 4, 32), integers(21, 32)
    counts, own = [3, 1], [slice(0, 3), slice(3, 4)][rank]
    h = (SUM + start)[own].astype("f8")
    for order in "CF":
        residual, output = (tensor(np.asarray(it, order=order)) for it in (start[own], poisoned(*h.shape)))
        norm = {"norm_weight": tensor(gain), "norm_eps": 0.5}
        ctx.matmul_reduce_scatter(tensor(x), tensor(w), output, residual=residual, counts=counts, **norm)
        assert (residual.numpy() == h).all()
        assert residual.version == 1
        expected = h / np.sqrt(np.square(h).mean(1, keepdims=True) + 0.5) * gain
        np.testing.assert_allclose(output.numpy(), expected, rtol=5e-3)
    output, product = tensor(poisoned(4, 16)), operands(0)[0] @ w
    ctx.all_gather_matmul(tensor(operands(0)[0][own]), tensor(w), output, gated=True, counts=counts)
    np.testing.assert_allclose(output.numpy(), product[:, :16].astype("f8") * product[:, 16:], rtol=5e-3)
    ctx.synchronize()


@pytest.mark.parametrize("kind", VENDORS)
def test_a_gate_a_residual_a_norm_and_counts_reach_the_device(kind):
    ranks.run(decoder_keywords, 2, kind)


def prepared_weights(rank, kind):
    vendor = VENDORS[kind](rank)
    tensor, ctx, (x, w) = fakes.install_torch(vendor), coc_ops.Context.from_env(), operands(rank)
    scale, zeros = 2 ** integers(30, 32, 2).clip(-1, 0), integers(31, 32, 2).clip(-1, 1).astype("i1")
    codes = (w / scale.repeat(8, 1).T + zeros.repeat(8, 1).T).astype("i1")
    static = {"input_scale": np.array([0.5]), "input_zero_point": np.array([3], "i1")}
    formats = [{"w": w}, {"w": codes, "scale": scale, "zero_point": zeros, **static}]
    options = [{}, {"block": (1, 8), "bits": 4, "input_quant": "int8"}]
    # The first gives the context its device. Later ones may be on the host.
    producers = [tensor, np.asarray, *([lambda it: fakes.Producer(vendor, it)] if kind == "cuda" else [])]
    for producer, order, index in itertools.product(producers, "CF", range(2)):
        vendor.switch_stream()
        tensors = {name: producer(np.asarray(it, order=order)) for name, it in formats[index].items()}
        weight, output = ctx.prepare(**tensors, weight_layout="kn", **options[index]), tensor(poisoned(4, 32))
        del tensors
        assert weight.device == f"{kind}:{rank}"
        ctx.matmul_all_reduce(tensor(x), weight, output)
        del weight
        # It may take the memory of the one that the queued call reads.
        ctx.prepare(**{**formats[index], "w": 0 * formats[index]["w"]}, weight_layout="kn", **options[index])
        assert (output.numpy() == SUM).all()
        del output

    prepared_weights.kept = weight = ctx.prepare(codes, "kn", scale, zeros, (1, 8))
    ctx.close()
    with coc_ops.Context.from_env("later") as later:
        on_host = later.prepare(w, "kn")
        with pytest.raises(ValueError, match="input2: it was prepared on cpu, but input1 is on"):
            later.pure_matmul(tensor(x), on_host, tensor(poisoned(4, 32)))
        with pytest.raises(ValueError, match="w: it is on .*, but the weight is being prepared on cpu"):
            later.prepare(tensor(w))
        assert (later.matmul_all_reduce(tensor(x), weight, tensor(poisoned(4, 32))).numpy() == SUM).all()
        assert later.prepare(w).device == weight.device


@pytest.mark.parametrize("kind", VENDORS)
def test_weights_are_prepared_from_the_host_or_the_device_and_outlive_their_context(kind):
    ranks.run(prepared_weights, 2, kind)


def captured_weight(_):
    vendor = fakes.Cuda(0)
    tensor, ctx, (x, w) = fakes.install_torch(vendor), coc_ops.Context.from_env(), operands(0)
    on_device, inputs, output = map(tensor, (w, x, poisoned(4, 32)))
    weight = ctx.prepare(on_device, "kn")
    ctx.reserve("matmul_all_reduce", weight, 4)
    ctx.synchronize()
    vendor.call("cuStreamBeginCapture_v2", vendor.stream, 0)
    for source in (on_device, w):
        with pytest.raises(ValueError, match="cannot prepare a weight during graph capture"):
            ctx.prepare(source, "kn")
    ctx.matmul_all_reduce(inputs, weight, output)
    graph = ctypes.c_void_p()
    vendor.call("cuStreamEndCapture", vendor.stream, ctypes.byref(graph))
    del weight
    ctx.prepare(0 * w, "kn")
    runnable = vendor.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    vendor.call("cuGraphLaunch", runnable, vendor.stream)
    assert (output.numpy() == x @ w).all()


def test_a_graph_keeps_its_prepared_weight_but_cannot_make_one():
    ranks.run(captured_weight, 1)


def operator_kernel(ctx, op, x, weight, output, uneven=False):
    """The fake PyTorch has no dispatcher, so this is what the kernel of an operator calls."""
    given = {"input": x, "weight": weight, "output": output}
    coc_ops._native.kernel(
        ctx._member, op, given, ("kn", None, uneven, None), None, (True, uneven is None, 0)
    )


def prepared_operand(rank, kind):
    vendor = VENDORS[kind](rank)
    tensor, ctx, (x, w) = fakes.install_torch(vendor), coc_ops.Context.from_env(), operands(rank)
    x, codes, output = tensor(x), tensor(w.astype("i1")), tensor(poisoned(4, 32))
    weight = ctx.prepare(codes, "kn", scale=1.0)._operands
    operator_kernel(ctx, "matmul_all_reduce", x, weight, output)
    del weight
    # It may take the memory of the one that the queued call reads.
    ctx.prepare(0 * w.astype("i1"), "kn", scale=1.0)
    assert (output.numpy() == SUM).all()
    ctx.synchronize()


@pytest.mark.parametrize("kind", VENDORS)
def test_a_prepared_weight_outlives_the_queued_work_of_an_operator(kind):
    ranks.run(prepared_operand, 2, kind)


def captured_operator(rank):
    vendor = fakes.Cuda(rank)
    tensor, ctx, (x, w) = fakes.install_torch(vendor), coc_ops.Context.from_env(), operands(rank)
    warm, inputs, weight, scratch, output = map(tensor, (0 * x, x, w, poisoned(4, 32), poisoned(4, 32)))
    operator_kernel(ctx, "matmul_all_reduce", warm, weight, scratch)
    ctx.synchronize()
    vendor.switch_stream()
    vendor.call("cuStreamBeginCapture_v2", vendor.stream, 0)
    operator_kernel(ctx, "matmul_all_reduce", inputs, weight, output)
    graph = ctypes.c_void_p()
    vendor.call("cuStreamEndCapture", vendor.stream, ctypes.byref(graph))
    runnable = vendor.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    vendor.call("cuGraphLaunch", runnable, vendor.stream)
    assert (output.numpy() == SUM).all()
    vendor.call("cuGraphExecDestroy", runnable)
    vendor.call("cuGraphDestroy", graph)


def test_an_operator_is_captured_after_a_warm_up_with_no_reservation():
    ranks.run(captured_operator, 2)


def stalled_device(rank):
    vendor = fakes.Cuda(rank)
    tensor, ctx = fakes.install_torch(vendor), coc_ops.Context.from_env(timeout=FOREVER)
    x, w, output = map(tensor, (*operands(rank), poisoned(4, 32)))
    ctx.reserve("matmul_all_reduce", w, 4, weight_layout="kn")
    prepared = ctx.prepare(w, "kn")
    ctx.barrier()
    stall = ctypes.CDLL(vendor.library._name).coc_stand_in_stall
    stall(rank, 1)
    ctx.matmul_all_reduce(x, w, output)
    ctx.matmul_all_reduce(x, prepared, output)
    if rank == 0:
        interrupted(ctx.synchronize)
    else:
        with pytest.raises(coc_ops.Error, match="interrupted"):
            ctx.synchronize()
    stall(rank, 0)


def test_a_call_does_not_wait_for_the_device_and_ctrl_c_ends_a_synchronize():
    ranks.run(stalled_device, 2)


def fractal_weight(rank):
    tensor = fakes.install_torch(fakes.Npu(rank))
    x, w, output = map(tensor, (*operands(rank), poisoned(4, 32)))
    w.npu_format = 29 if rank == 1 else 2
    with pytest.raises(
        ValueError if rank == 1 else coc_ops.Error, match="input2: its NPU format is FRACTAL_NZ"
    ):
        coc_ops.lcal.matmul_all_reduce(x, w, None, output, rank, 2, "0")
    with pytest.raises(coc_ops.Error, match="FRACTAL_NZ"):
        coc_ops.synchronize()


def test_a_fractal_nz_weight_is_refused():
    ranks.run(fractal_weight, 2)


def equal_shards(rank):
    tensor = fakes.install_torch(fakes.Npu(rank))
    logging.basicConfig(stream=(log := io.StringIO()), level=logging.DEBUG)
    ctx = coc_ops.Context.from_env()
    own = [*map(tensor, operands(rank))]
    wider = [tensor(np.concatenate([it, 0 * it], axis)) for it, axis in zip(operands(rank), (1, 0))]
    # The second layer's shards differ, though rank 0's are those of the first.
    for (x, w), is_fused in [(own, True), (wider if rank else own, False)]:
        output = tensor(poisoned(2, 32))
        operator_kernel(ctx, "matmul_reduce_scatter", x, w, output, uneven=None)
        ctx.synchronize()
        assert (output.numpy() == SUM[2 * rank : 2 * rank + 2]).all()
        assert ("fused: lcoc" in log.getvalue().rpartition(" plans ")[2]) == is_fused, log.getvalue()


def test_a_sequence_parallel_linear_with_equal_shards_is_fused_on_an_npu():
    ranks.run(equal_shards, 2)


def dlpack_tensors(rank):
    vendor, ctx = fakes.Cuda(rank), coc_ops.Context.from_env()
    for order in "CF":
        arrays = (np.asarray(it, order=order) for it in (*operands(rank), poisoned(4, 32)))
        x, w, output = (fakes.Producer(vendor, array) for array in arrays)
        ctx.matmul_all_reduce(x, w, output)
        x.free()
        w.free()
        assert (output.numpy() == SUM).all()


def test_another_producers_tensors_are_free_once_the_call_returns():
    ranks.run(dlpack_tensors, 2)


def different_backends(rank):
    tensor = fakes.Producer(fakes.Cuda(0), SUM) if rank == 0 else SUM.copy()
    with pytest.raises(coc_ops.MismatchError, match="rank 0 has tensors for the cuda backend, but rank 1"):
        coc_ops.Context.from_env().all_reduce(tensor)


def test_ranks_with_different_kinds_of_device_are_told():
    ranks.run(different_backends, 2)


def lost_work(rank, ending):
    options = {"exit_on_lost_work": False} if ending == "recovers" else {}
    lost_work.kept = kept = fakes.install_torch(fakes.Cuda(rank))(SUM)
    lost_work.ctx = ctx = coc_ops.Context.from_env(**options)
    ctx.all_reduce(kept)
    ctx.barrier()
    if rank == 1:
        input()
        os._exit(0)
    ctx.all_reduce(kept)
    print("queued")
    if ending == "closes":
        with pytest.raises(coc_ops.Error, match="rank 1 died"), ctx:
            pass


@pytest.mark.parametrize("ending", ["closes", "exits", "recovers"])
def test_lost_work_is_raised_by_close_or_fails_the_exit(ending):
    with ranks.started(lost_work, 2, ending) as (survivor, dying):
        ranks.await_line(survivor)
        print(file=dying.stdin, flush=True)
        errors = survivor.communicate(timeout=ranks.PATIENCE)[1]
    assert (survivor.returncode != 0) == (ending == "exits"), errors
    assert ending != "exits" or "rank 1 died" in errors


def exit_with_queued_work(rank):
    tensor = fakes.install_torch(fakes.Cuda(rank))
    exit_with_queued_work.kept = kept = tensor(SUM)
    exit_with_queued_work.ctx = ctx = coc_ops.Context.from_env()
    ctx.all_reduce(kept)
    ctx.barrier()
    if rank == 1:
        input()
    ctx.all_reduce(kept)
    print("queued")
    if rank == 1:
        ctx.synchronize()
        assert (kept.numpy() == 4 * SUM).all()


def test_an_exit_waits_for_this_ranks_share_of_queued_work():
    with ranks.started(exit_with_queued_work, 2) as (early, late):
        ranks.await_line(early)
        print(file=late.stdin, flush=True)
        ranks.finish(late, early)
