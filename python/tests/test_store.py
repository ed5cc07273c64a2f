"""Joins through a store: one that outlives its attempts, and one that has stopped answering."""

import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import coc_ops
import pytest
import ranks
from coc_ops import _members, _native
from coc_ops._store import StoreRendezvous
from test_context import ones
from test_processes import FOREVER, ctrl_c_is_heard, interrupted  # noqa: F401 (a fixture)

MEMBERS = [0, 1, 2]


@pytest.fixture
def store():
    import torch.distributed as dist

    return dist.HashStore()


def join(store, rank, timeout=60, position=""):
    board, options = (
        StoreRendezvous(store, MEMBERS, rank, "test", position),
        _members.options(timeout=timeout),
    )
    return coc_ops.Context(_members.until_exit(_native.Member.from_store(board, rank, len(MEMBERS), options)))


def on_all(function):
    with ThreadPoolExecutor(len(MEMBERS)) as pool:
        return list(pool.map(function, MEMBERS))


def test_joins_leave_no_keys_whether_they_end_or_are_given_up(store):
    for _ in range(3):
        with pytest.raises(coc_ops.Error, match="timed out"):
            join(store, 1, timeout=0.2)
        assert store.num_keys() == 0
        assert on_all(lambda rank: join(store, rank).all_reduce(ones(1))[0]) == [3, 3, 3]
        assert store.num_keys() == 0


@pytest.mark.parametrize("killed", [[0], [0, 2], MEMBERS])
@pytest.mark.parametrize("late", [0, 1])
def test_what_killed_ranks_left_is_never_joined(store, killed, late):
    boards = [StoreRendezvous(store, MEMBERS, rank, "test", "") for rank in killed]
    for board in boards:
        board.post(b"stale")
    for board in boards:
        assert board.collect() is None

    def rank_main(rank):
        time.sleep(0.1 * (rank == late))
        return join(store, rank).all_reduce(ones(1))[0]

    assert on_all(rank_main) == [3, 3, 3]


def test_later_rounds_carry_their_own_bytes_and_leave_no_keys(store):
    boards = [StoreRendezvous(store, MEMBERS, rank, "test", "") for rank in MEMBERS]
    for posts in ([b"a", b"b", b"c"], [b"?", b"", b"\xff"], [b"1", b"2", b"3"]):
        for board, own in zip(boards, posts):
            board.post(own)
        results = [None] * len(boards)
        for _ in range(2):
            results = [result or board.collect() for result, board in zip(results, boards)]
        assert (results, store.num_keys()) == ([posts] * 3, 0)


def test_ranks_at_different_positions_do_not_join(store):
    def rank_main(rank):
        with pytest.raises(coc_ops.Error, match="out of step: rank 0 joins after 0, but rank 2 after 1"):
            join(store, rank, position=f"after {rank // 2}")

    on_all(rank_main)


def frozen_store(_):
    store = types.SimpleNamespace(set=lambda *_: threading.Event().wait())
    with pytest.raises(coc_ops.Error, match="timed out"):
        join(store, 1, timeout=0.2)
    interrupted(lambda: join(store, 1, timeout=FOREVER))


def test_a_frozen_store_holds_up_neither_the_deadline_nor_ctrl_c_nor_the_exit():
    ranks.run(frozen_store, 1)


def child_of_its_own_parent(rank, path):
    import torch.distributed as dist

    if os.fork():
        sys.exit(os.wait()[1] != 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    output = ones(1, 3)
    coc_ops.lcal.matmul_all_reduce(ones(1, 1), ones(1, 3), None, output, rank, 2, "1")
    assert (output == 2).all()
    dist.destroy_process_group()


def test_ranks_with_no_job_id_are_one_job_if_they_share_a_store(tmp_path):
    variables = {"COC_JOB_ID": "", "RANK": "", "WORLD_SIZE": "", "COC_TIMEOUT": "30"}
    ranks.run(child_of_its_own_parent, 2, str(tmp_path / "store"), **variables)
