"""One rank of the steps of `gpu-check` that use PyTorch. Rank 0 prints a line of JSON for each result."""

import argparse
import os

import coc_ops
import torch
import torch.distributed as dist
from gpu_check.worker import checks, decoding, products, reserving
from gpu_check.worker.rank import Rank, bytes_beside_pytorch

TASKS = {
    "checks": checks.run,
    "speed": products.floats,
    "fp8": products.fp8,
    "int4": products.int4,
    "decode": decoding.linears,
    "all-reduce": decoding.all_reduce,
    "reserve": reserving.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    rank, size, card = (int(os.environ[name]) for name in ["RANK", "WORLD_SIZE", "LOCAL_RANK"])
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", card)
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    # Timed ranks share their figures through gloo. The checks run as a program without torch.distributed does.
    has_group = size > 1 and arguments.task != "checks"
    if has_group:
        dist.init_process_group(
            "gloo", f"file://{os.environ['COC_CACHE_DIR']}/store", rank=rank, world_size=size
        )
    bytes_before = bytes_beside_pytorch(device)
    with coc_ops.Context.from_env(device=device) as ctx:
        TASKS[arguments.task](Rank(ctx, device, bytes_before))
    if has_group:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
