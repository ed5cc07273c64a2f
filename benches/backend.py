"""Times torch.distributed's collectives on the "coc" backend and on gloo. Run it under torchrun."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import coc_ops.torch  # noqa: F401 (it registers the backend)
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

ROUNDS, ROUND_SECONDS = 15, 0.03

Call = Callable[[dist.ProcessGroup], object]


def cases(size: int) -> list[tuple[str, Call]]:
    found: list[tuple[str, Call]] = [("barrier", dist.barrier)]
    for label, elements in [("4 KiB", 1 << 10), ("256 KiB", 1 << 16), ("16 MiB", 1 << 22)]:
        part = torch.zeros(elements // size)
        whole = part.repeat(size)
        found += [
            (f"all_reduce, {label}", partial(dist.all_reduce, whole, dist.ReduceOp.SUM)),
            (f"functional all_reduce, {label}", partial(functional_sum, whole)),
            (f"all_gather_into_tensor, {label}", partial(dist.all_gather_into_tensor, whole, part)),
            (
                f"reduce_scatter_tensor, {label}",
                partial(dist.reduce_scatter_tensor, part, whole, dist.ReduceOp.SUM),
            ),
        ]
    return found


def functional_sum(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    functional.all_reduce(tensor, "sum", group).wait()


def seconds(call: Call, group: dist.ProcessGroup, repeats: int) -> float:
    """Of one call, on the slowest rank."""
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(repeats):
        call(group)
    elapsed = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed)


def main() -> None:
    dist.init_process_group("gloo")
    groups, size = [dist.new_group(backend=name) for name in ("coc", "gloo")], dist.get_world_size()
    rows = [f"| f32, {size} ranks | coc, us | gloo, us | gloo / coc |", "|---|---|---|---|"]
    for name, call in cases(size):
        repeats = [max(1, round(ROUND_SECONDS / seconds(call, group, 5))) for group in groups]
        # The backends take turns, so that a change in the machine's load meets both.
        rounds = [[seconds(call, *turn) for turn in zip(groups, repeats)] for _ in range(ROUNDS)]
        ours, gloo = (statistics.median(times) * 1e6 for times in zip(*rounds))
        rows.append(f"| {name} | {ours:.0f} | {gloo:.0f} | {gloo / ours:.1f} |")
    if dist.get_rank() == 0:
        print("\n".join(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
