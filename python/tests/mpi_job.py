"""One rank under mpirun on several hosts, with a wheel that was built with `mpi`. `scripts/full-check wheel-mpi` runs it."""

import sys

import coc_ops
import numpy as np

ELEMENTS = 1 << 18


def check_context():
    ctx = coc_ops.Context.from_env(timeout=60)
    assert ctx.size == 4
    assert (ctx.all_reduce(np.full(ELEMENTS, ctx.rank + 1, "f4")) == 10).all()
    x, w = np.full((64, 8), ctx.rank + 1, "f4"), np.ones((8, 256), "f4")
    assert (ctx.matmul_all_reduce(x, w, np.empty((64, 256), "f4")) == 80).all()
    return ctx


def check_mpi4py():
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allreduce(1) == 4


def alone():
    return check_context()


def after_mpi4py():
    check_mpi4py()
    ctx = check_context()
    check_mpi4py()
    return ctx


def before_mpi4py():
    ctx = check_context()
    check_mpi4py()
    ctx.barrier()
    return ctx


def torch_backend(path):
    """The "coc" backend has no shared memory between hosts, so there gloo must run its calls."""
    import coc_ops.torch
    import torch
    import torch.distributed as dist
    from backend_checks import gloos, ours

    rank = check_context().rank
    dist.init_process_group("coc", f"file://{path}", rank=rank, world_size=4)
    with gloos():
        dist.all_reduce(x := torch.ones(3))
    host = dist.new_subgroups(2)[0]
    with ours(host):
        dist.all_reduce(x, group=host)
    assert x.tolist() == [8, 8, 8]
    dist.barrier()
    dist.destroy_process_group()
    # Without a process group, the ops run on the launcher's ranks.
    assert coc_ops.torch.all_reduce(x).tolist() == [32, 32, 32]


# A context that is still open at the exit must leave before MPI ends.
context = globals()[sys.argv[1]](*sys.argv[2:])
