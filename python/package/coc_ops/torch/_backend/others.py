"""PyTorch's own backends, which take the calls that this library does not."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

_Type = dist.ProcessGroup.BackendType


def make(setup: Any, vendor_options: object) -> dict[str, tuple[Any, Any]]:
    """Collective: the type of backend and the backend, for each type of device."""
    gloo = dist.ProcessGroupGloo(
        dist.PrefixStore("gloo", setup.store), setup.group_rank, setup.group_size, setup.timeout
    )
    backends = dict.fromkeys(["cpu", "cuda"], (_Type.GLOO, gloo))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    name = dist.Backend.default_device_backend_map.get(accelerator.type) if accelerator else None
    if name == dist.Backend.NCCL and dist.is_nccl_available():
        backends[accelerator.type] = _Type.NCCL, _nccl(setup, vendor_options)
    elif name and (plugin := dist.Backend._plugins.get(name.upper())):
        # torch_npu registers HCCL in this way.
        plain = (setup.store, setup.group_rank, setup.group_size, setup.timeout)
        arguments = (setup, vendor_options) if plugin.extended_api else plain
        backends[accelerator.type] = dist.Backend.backend_type_map[name], plugin.creator_fn(*arguments)
    return backends


def _nccl(setup: Any, options: Any) -> Any:
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = setup.timeout, setup.group_id
    options.global_ranks_in_group = setup.global_ranks_in_group
    return dist.ProcessGroupNCCL(setup.store, setup.group_rank, setup.group_size, options)
