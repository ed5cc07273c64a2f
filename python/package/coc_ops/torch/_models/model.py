"""What a sharded model as a whole does differently: generating in step, and saving."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from ..._native import PreparedWeight
from .._functions import all_gather
from .._groups import context, place, shared_ranks
from .._shard import ShardedModule
from . import ranks
from .layers import FusedGate
from .modules import extend
from .plan import join


class ShardedModel(torch.nn.Module):  # type: ignore[misc]
    """A mixin for a model's own class."""

    _coc_group: str

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:
        """Collective: rank 0 writes the whole model, as if it had never been sharded."""
        group, given = self._coc_group, options.pop("state_dict", None)
        with ranks.together(group, "save_pretrained"):
            if any(isinstance(getattr(it, "weight", None), PreparedWeight) for it in self.modules()):
                raise ValueError("a model with prepared or quantised weights cannot be saved")
        is_first = place(group)[0] == 0
        state = _whole_state(self, self.state_dict() if given is None else given, is_kept=is_first)
        context(group).synchronize()
        with ranks.together(group, "save_pretrained"):
            if is_first and is_main_process:
                # Replicas of the model on other groups may be saving to the same folder.
                with _locked(save_directory):
                    super().save_pretrained(save_directory, state_dict=state, **options)

    def should_save_on_this_rank(self, is_main_process: bool) -> bool:
        # transformers would ask for rank 0 of the world, which need not be in the group.
        return is_main_process

    def initialize_weights(self) -> NoReturn:
        raise ValueError("transformers cannot initialise a sharded model: do that before sharding it")

    @functools.cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> NoReturn:
        """DistributedDataParallel looks for this just before it copies one rank's shards over the others'."""
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        wrapper = next((it for it in callers if isinstance(it, DistributedDataParallel)), None)
        if wrapper is not None and len(shared_ranks(self._coc_group, wrapper.process_group)) > 1:
            raise ValueError(
                "DistributedDataParallel, which Trainer applies too, would take the shards of this model for "
                "copies: give it a process group with one rank of each replica"
            )
        raise AttributeError("_ddp_params_and_buffers_to_ignore")

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("the vocabulary of a sharded model cannot be resized: do that before sharding it")


class ShardedGenerator(ShardedModel):
    """The same for a model that can generate. All ranks must choose the same tokens, and stop together."""

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Collective: as the model's own. All ranks sample from the state of rank 0's random generator."""
        group, given = self._coc_group, dict(zip(["inputs"], args)) | kwargs
        inputs = {name: it for name, it in given.items() if isinstance(it, torch.Tensor)}
        # Floats may differ in their last bits, as ranks need not compute them alike.
        described = {
            name: f"{list(it.shape)}" + ("" if it.is_floating_point() else f" with digest {ranks.digest(it)}")
            for name, it in inputs.items()
        }
        ranks.check_same(described, group, "the input of generate")
        with contextlib.ExitStack() as stack:
            for device in dict.fromkeys([torch.device("cpu"), self.device]):
                stack.enter_context(_first_ranks_generator(device, group))
            result = super().generate(*args, **kwargs)
        context(group).synchronize()
        return result

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        if place(self._coc_group)[1] > 1:
            raise ValueError(
                "a sharded model cannot use continuous batching, as generate_batch and the paged cache do, "
                "since each rank would schedule and sample for itself: use generate with another cache"
            )
        return super().init_continuous_batching(*args, **kwargs)

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        extend(criteria, _JointStop, group=self._coc_group)
        return criteria

    def _get_static_cache_init_shape(self) -> None:
        # The config counts all heads. Without a shape, a cache takes that of the first keys.
        return None


class _JointStop(list[Any]):
    """Stopping criteria of which one rank's verdict, such as that of its clock, holds for all."""

    group: str

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_done = super().__call__(*args, **kwargs)  # type: ignore[misc]
        return all_gather(is_done[None], group=self.group).any(0)


@contextlib.contextmanager
def _locked(folder: Any) -> Iterator[None]:
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _first_ranks_generator(device: torch.device, group: str) -> Iterator[None]:
    """Ranks that were seeded as rank 0 stay in step with it. The others get their own state back."""
    module, where = (torch, ()) if device.type == "cpu" else (getattr(torch, device.type), (device,))
    own = module.get_rng_state(*where)
    first = ranks.from_first_rank(own, group)
    module.set_rng_state(first, *where)
    try:
        yield
    finally:
        if not torch.equal(own, first):
            module.set_rng_state(own, *where)


def _whole_state(model: torch.nn.Module, own: Mapping[str, Any], is_kept: bool) -> dict[str, Any]:
    """Collective: the unsharded model's state dict on the host, from each rank's `own`, if it `is_kept`."""
    state, gathered = dict(own), {}
    for name, module in model.named_modules():
        if not isinstance(module, ShardedModule) or join(name, "weight") not in state:
            continue
        parent_name, shard = name.rpartition(".")[0], module._shard
        if state.pop(join(name, "shard"), None) is None and len(shard.counts) > 1:
            continue
        parent = model.get_submodule(parent_name)
        is_fused = isinstance(parent, FusedGate) and module is parent.gate_up_proj
        names = [join(parent_name, part) for part in parent._coc_parts] if is_fused else [name]
        for kind in module._sharded_names():
            parts, held = state.pop(join(name, kind)).tensor_split(len(names)), getattr(module, kind)
            # A tied weight must stay one tensor.
            if held not in gathered:
                wholes = (shard.gather(part.to(held.device), module.group) for part in parts)
                gathered[held] = [whole.cpu() if is_kept else None for whole in wholes]
            state |= {join(part, kind): whole for part, whole in zip(names, gathered[held])}
    return state
