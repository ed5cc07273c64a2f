"""Shows which sums vLLM still makes itself."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class CountingCommunicator(CpuCommunicator):
    sums = 0

    def all_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        self.sums += 1
        # The base class sums in place, which a registered op may not.
        return super().all_reduce(partial.clone())
