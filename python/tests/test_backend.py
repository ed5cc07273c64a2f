"""The "coc" backend of torch.distributed."""

import importlib.metadata
import sys
import types
from datetime import timedelta

import coc_ops.torch
import pytest
import ranks
import torch
import torch.distributed as dist
from coc_ops.torch._backend import work


def test_collectives_mean_what_gloos_do():
    assert ranks.torchrun("backend_job.py", 4).count("passed") == 3


def test_dtensor_ddp_fsdp_and_transformers_run_on_it(tmp_path):
    assert ranks.torchrun("backend_frameworks_job.py", 2, tmp_path, "aot_eager").count("passed") == 2


def rank_that_leaves_work_behind(rank, path):
    dist.init_process_group("coc", f"file://{path}", rank=rank, world_size=2)
    joined, abandoned = dist.new_group(), dist.new_group()
    if rank == 0:
        work._EXIT_SECONDS = 5
        dist.all_reduce(torch.ones(3), group=joined, async_op=True).get_future()
        dist.all_reduce(torch.ones(3), group=abandoned, async_op=True).get_future()
        print("exiting")
    else:
        sys.stdin.readline()
        dist.all_reduce(x := torch.ones(3), group=joined)
        assert x.tolist() == [2, 2, 2]
        sys.stdin.readline()
        with pytest.raises(coc_ops.Error, match="exiting"):
            dist.all_reduce(x, group=abandoned)


def test_an_exit_waits_a_while_for_collectives_that_have_not_ended(tmp_path):
    with ranks.started(
        rank_that_leaves_work_behind, 2, str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo"
    ) as job:
        ranks.await_line(job[0])
        print(file=job[1].stdin, flush=True)
        ranks.finish(*job)


@pytest.fixture
def world(monkeypatch):
    """Makes a world of one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def make(backend="coc"):
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77)
        )
        return dist.group.WORLD

    yield make
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["coc", "COC", "cpu:coc", "cpu:coc,cuda:nccl"])
def test_it_is_found_by_any_spelling(world, name):
    assert world(name).name() == "coc"


@pytest.mark.parametrize("vendor", ["nccl", "plugin", "extended plugin"])
def test_a_devices_calls_go_to_its_own_backend(world, monkeypatch, vendor):
    """A second gloo stands in for the vendor's backend."""
    made = []

    def make(store, rank, size, timeout):
        made.append(dist.ProcessGroupGloo(store, rank, size, timeout))
        return made[-1]

    def make_nccl(store, rank, size, options):
        return make(store, rank, size, options._timeout)

    def make_extended(setup, _):
        return make(setup.store, setup.group_rank, setup.group_size, setup.timeout)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    if vendor == "nccl":
        make_nccl.Options = types.SimpleNamespace
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
        monkeypatch.setattr(dist, "ProcessGroupNCCL", make_nccl, raising=False)
    else:
        plugin = dist.Backend._BackendPlugin(*(make, False) if vendor == "plugin" else (make_extended, True))
        monkeypatch.setitem(dist.Backend._plugins, "HCCL", plugin)
        monkeypatch.setitem(dist.Backend.backend_type_map, "hccl", dist.ProcessGroup.BackendType.CUSTOM)
        monkeypatch.setitem(dist.Backend.default_device_backend_map, "cuda", "hccl")
    group = world()
    assert [group._get_backend(torch.device("cuda"))] == made != [group._get_backend(torch.device("cpu"))]
    assert made[0].options._timeout == timedelta(seconds=77)


def test_an_aborted_group_refuses_further_calls(world):
    world().abort()
    with pytest.raises(coc_ops.Error, match="aborted"):
        dist.all_reduce(torch.ones(1))


def test_the_wheel_has_the_entry_point_that_newer_pytorch_reads(monkeypatch):
    monkeypatch.delitem(dist.Backend._plugins, "COC")
    points = importlib.metadata.distribution("coc-ops").entry_points
    (point,) = (it for it in points if (it.group, it.name) == ("torch.distributed.backends", "coc"))
    point.load()()
    assert "COC" in dist.Backend._plugins
