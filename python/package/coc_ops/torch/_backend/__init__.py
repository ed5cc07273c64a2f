"""The "coc" backend of torch.distributed.

| File | Job |
|---|---|
| `group` | the process group, which gives each call to this library or to PyTorch's own backends |
| `calls` | which calls are the library's, and whether their arguments fit |
| `collectives` | torch.distributed's collectives as calls of the library |
| `work` | runs them in order, without holding up a program that does not wait |
| `others` | makes the backends of PyTorch that do the rest |
| `dynamo` | what `torch.compile` needs |
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

NAME = "coc"


def _group(setup: Any, vendor_options: object) -> Any:
    # The group needs a newer PyTorch than the ops do.
    from .group import Group

    return Group(setup, vendor_options)


def register() -> None:
    dist.Backend.register_backend(NAME, _group, extended_api=True, devices=["cpu", "cuda"])
    # Given as one of `devices`, this would also make the backend the default for NPUs.
    if "npu" in dist.Backend.default_device_backend_map:
        dist.Backend.backend_capability[NAME].append("npu")
