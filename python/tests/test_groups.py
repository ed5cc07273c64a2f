"""`Context.from_process_group`, and the calls without a context, on groups of every kind."""

import datetime

import coc_ops
import pytest
import ranks
import torch
import torch.distributed as dist

SIZE, TIMEOUT = 3, datetime.timedelta(seconds=ranks.PATIENCE)


class Wrapper(dist.ProcessGroup):
    """A backend written in Python, which does not know its store."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.gathers = dist.ProcessGroupGloo(store, rank, size, timeout), 0

    def allgather(self, *arguments):
        self.gathers += 1
        return self.gloo.allgather(*arguments)

    def getGroupName(self):
        return self.stored_name

    def setGroupName(self, name):
        self.stored_name = name

    def setGroupDesc(self, _):
        pass


def built_directly(store, backend):
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def check(group):
    with coc_ops.Context.from_process_group(group) as ctx:
        assert (ctx.rank, ctx.size) == (group.rank(), SIZE)
        assert ctx.all_gather(torch.tensor([ctx.rank]), torch.empty(SIZE, dtype=int)).tolist() == [0, 1, 2]
    member = coc_ops._implicit.in_group(group, "all_reduce")
    assert coc_ops.Context(member).all_reduce(torch.tensor(group.rank() + 1.0)) == 6


def rank_of_many_groups(rank, path):
    shared = dist.FileStore(path, SIZE)

    def store(name):
        return dist.PrefixStore(name, shared)

    def gloo(name):
        return dist.ProcessGroupGloo(store(name), rank, SIZE, TIMEOUT)

    # None of these is registered, and there is no world.
    check(built_directly(store("stateless"), gloo("stateless")))
    check(gloo("bare"))
    # torch.distributed gives its MPI backend such a store.
    check(built_directly(dist.PrefixStore("0/", dist.Store()), gloo("as MPI")))
    unregistered = Wrapper(store("unregistered"), rank, SIZE, TIMEOUT)
    check(unregistered)
    assert unregistered.gathers > 0

    dist.Backend.register_backend("wrapper", Wrapper, devices=["cpu"])
    dist.init_process_group("wrapper", store=store("world"), rank=rank, world_size=SIZE)
    assert dist.group.WORLD.get_group_store() is None
    check(dist.group.WORLD)
    assert dist.group.WORLD.gathers == 0
    dist.destroy_process_group()

    if rank == 0:
        lonely = dist.ProcessGroupGloo(store("lonely"), rank, SIZE, TIMEOUT)
        with pytest.raises(coc_ops.Error, match="timed out"):
            coc_ops.Context.from_process_group(lonely, timeout=0.5)
        shared.set("gave up", "")
    else:
        lonely = gloo("lonely")
        shared.wait(["gave up"], TIMEOUT)


def test_groups_without_a_store_or_a_registration_are_joined(tmp_path):
    ranks.run(rank_of_many_groups, SIZE, str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo")


def test_a_fake_group_is_refused():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        for group in (None, dist.new_group([0, 1]), dist.group.WORLD._get_backend(torch.device("cpu"))):
            with pytest.raises(ValueError, match="a fake one"):
                coc_ops.Context.from_process_group(group, timeout=5)
    finally:
        dist.destroy_process_group()
