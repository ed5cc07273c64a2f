"""Signals, deaths, forks and exits, with real processes and without PyTorch."""

import logging
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import coc_ops
import numpy as np
import pytest
import ranks

# Longer than a test waits, so that a timeout cannot pass for an interruption.
FOREVER = 3600


def ones(*shape):
    return np.ones(shape, "f4")


def interrupted(wait):
    with pytest.raises(KeyboardInterrupt):
        # The timer's thread can only fire if the wait has released the GIL.
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait()


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A job in the background ignores SIGINT, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def without_torch(rank):
    sys.modules["torch"] = None
    ctx = coc_ops.Context.from_env()
    assert (ctx.matmul_all_reduce(ones(2, 4) * (rank + 1), ones(4, 3), ones(2, 3)) == 12).all()


def test_numpy_works_without_torch():
    ranks.run(without_torch, 2)


def compute_threads():
    """Waits until every worker has started, since a thread sets its own name."""
    time.sleep(1)
    return sum(name.read_text().startswith("coc-compute") for name in Path("/proc/self/task").glob("*/comm"))


def local_call_first(_, reserves):
    ctx, operands = coc_ops.Context.from_env(threads=3), (ones(2, 4), ones(4, 3), ones(2, 3))
    if reserves:
        ctx.reserve("pure_matmul", operands[1], 2, weight_layout="kn")
    ctx.pure_matmul(*operands)
    one_pool = compute_threads()
    ctx.matmul_all_reduce(*operands)
    assert (ctx.pure_matmul(*operands) == 4).all()
    assert compute_threads() == one_pool * (2 if reserves else 1) > 0
    assert (ctx.flops("pure_matmul"), ctx.flops()) == (96, 144)


@pytest.mark.parametrize("reserves", [False, True])
def test_a_first_pure_matmul_leaves_no_second_thread_pool_unless_it_was_reserved(reserves):
    ranks.run(local_call_first, 2, reserves)


def imports(_):
    assert "torch" not in sys.modules


def test_importing_leaves_torch_alone():
    ranks.run(imports, 1)


def ctrl_c_in_a_call(rank, device):
    ctx = coc_ops.Context.from_env(timeout=FOREVER, device=device)
    if rank == 0:
        interrupted(lambda: ctx.all_reduce(ones(4)))
    else:
        input()
    with pytest.raises(coc_ops.Error, match="interrupted"):
        ctx.all_reduce(ones(4))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_ctrl_c_ends_a_wait_and_tells_the_peers(device):
    with ranks.started(ctrl_c_in_a_call, 2, device) as (waiting, late):
        ranks.finish(waiting)
        print(file=late.stdin, flush=True)
        ranks.finish(late)


def ctrl_c_in_a_join(rank, way):
    if way == "lcal":
        interrupted(
            lambda: coc_ops.lcal.matmul_all_reduce(ones(2, 4), ones(4, 3), None, ones(2, 3), rank, 2, "a")
        )
    else:
        interrupted(coc_ops.Context.from_env)


@pytest.mark.parametrize(("rank", "way"), [(0, "host"), (1, "host"), (1, "folder"), (0, "lcal")])
def test_ctrl_c_ends_a_join(rank, way, tmp_path):
    variables = {"COC_TIMEOUT": str(FOREVER), "COC_RENDEZVOUS_DIR": str(tmp_path) if way == "folder" else ""}
    with ranks.started(ctrl_c_in_a_join, 4, way, only=[rank], **variables) as processes:
        ranks.finish(*processes)


def harmless_signal(rank):
    ctx, heard = coc_ops.Context.from_env(device="cpu"), []

    def handler(*_):
        with pytest.raises(RuntimeError, match="signal handler"):
            ctx.barrier()
        heard.append(True)
        print("heard")

    if rank == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
    else:
        input()
    assert (ctx.all_reduce(ones(4)) == 2).all()
    assert heard or rank == 1


def test_a_handler_that_returns_lets_the_wait_go_on():
    with ranks.started(harmless_signal, 2) as (waiting, late):
        ranks.await_line(waiting)
        print(file=late.stdin, flush=True)
        ranks.finish(waiting, late)


def logs_its_plan(rank):
    if rank == 0:
        logging.basicConfig(stream=sys.stdout, level=logging.DEBUG)
        logging.root.handlers[0].addFilter(lambda record: "plans all_reduce" in record.getMessage())
    ctx = coc_ops.Context.from_env(device="cpu", timeout=FOREVER)
    if rank == 1:
        input()
    assert (ctx.all_reduce(ones(4)) == 2).all()


def test_a_record_is_delivered_while_the_call_waits():
    with ranks.started(logs_its_plan, 2) as (waiting, late):
        ranks.await_line(waiting)
        print(file=late.stdin, flush=True)
        ranks.finish(waiting, late)


def departure(rank, device, killed):
    ctx = coc_ops.Context.from_env(timeout=FOREVER, device=device)
    ctx.barrier()
    if rank == 1 and killed:
        os._exit(0)
    elif rank == 1:
        # So that only the interpreter's exit ends the context.
        threading.Thread(target=lambda _: time.sleep(FOREVER), args=(ctx,), daemon=True).start()
    else:
        with pytest.raises(coc_ops.Error, match="rank 1 died" if killed else "rank 1 left") as caught:
            ctx.all_reduce(ones(4))
        assert (caught.value.kind, caught.value.rank_at_fault) == ("peer_failed", 1)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("killed", [True, False])
def test_a_peer_that_dies_or_exits_is_named(device, killed):
    ranks.run(departure, 2, device, killed)


def forks(_):
    ctx = coc_ops.Context.from_env(device="cpu", threads=2)
    warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        with pytest.raises(coc_ops.Error, match="forked"):
            ctx.barrier()
        sys.exit()
    assert os.wait()[1] == 0
    time.sleep(0.2 * ctx.rank)
    assert (ctx.all_reduce(ones(4)) == 2).all()


def test_a_forked_child_leaves_its_parents_domain_alone():
    ranks.run(forks, 2)


def one_name_for_two_groups(process, stride):
    # The first rank of one group and the second of the other come early.
    time.sleep(0.5 * (process in (1, 2)))
    rank, output = process // stride % 2, ones(1, 3)
    coc_ops.lcal.matmul_all_reduce(ones(1, 1) * 10**process, ones(1, 3), None, output, rank, 2, "1")
    assert (output == 10**process + 10 ** (process ^ stride)).all()


@pytest.mark.parametrize("stride", [1, 2])
def test_two_groups_of_a_job_can_share_a_comm_domain(stride):
    ranks.run(one_name_for_two_groups, 4, stride)
