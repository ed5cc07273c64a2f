"""The process group. It gives each call to this library, or else to gloo or the device's own backend."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ... import _environment, _members, _native
from ..._store import StoreRendezvous
from . import NAME, calls, others
from .dynamo import ProcessGroupType, never_compiled
from .work import Queue, Work

_TRACERS = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_NO_TIMEOUT = c10d.AllreduceOptions().timeout


def _ours(name: str, read: Callable[..., calls.Call | None], options_type: type) -> Callable[..., Any]:
    """The method `name`, which takes what `read` does, and then perhaps its options."""
    count = read.__code__.co_argcount - 2

    def method(self: Group, *arguments: Any, **keywords: Any) -> Any:
        options, *rest = (*arguments[count:], *keywords.values()) or (options_type(),)
        # The methods' other signatures are left to PyTorch.
        is_usual = len(arguments) >= count and not rest and isinstance(options, options_type)
        if (
            is_usual
            and self._queue
            and not _is_traced()
            and not c10d._allow_inflight_collective_as_graph_input()
        ):
            call = read(self._queue.member, options, *arguments[:count])
            if call:
                return self._submit(self._queue, call, options)
        return self._pass_on(name, arguments, keywords)

    return method


def _theirs(name: str) -> Callable[..., Any]:
    def method(self: Group, *arguments: Any, **keywords: Any) -> Any:
        return self._pass_on(name, arguments, keywords)

    return method


def _is_traced() -> bool:
    """A tracer sees only the calls that go through PyTorch's dispatcher."""
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACERS))


@never_compiled
class Group(dist.ProcessGroup, metaclass=ProcessGroupType):  # type: ignore[misc]
    """Its methods have PyTorch's names. Those that it inherits, such as `send`, use the other backends."""

    def __init__(self, setup: Any, vendor_options: object) -> None:
        """Collective."""
        super().__init__(setup.group_rank, setup.group_size)
        self._store, self._global_ranks = (
            setup.store,
            setup.global_ranks_in_group or [*range(setup.group_size)],
        )
        self._queue, token = _join(setup, self._global_ranks)
        # torchrun's store outlives a world, and gloo would connect to the addresses that an earlier one left.
        setup.store = dist.PrefixStore(token, self._store)
        self._others = dist.ProcessGroup(setup.store, setup.group_rank, setup.group_size)
        backends = others.make(setup, vendor_options)
        gloo_type, self._gloo = backends["cpu"]
        for group in (self, self._others):
            group._set_default_backend(gloo_type)
            for device, (backend_type, backend) in backends.items():
                group._register_backend(torch.device(device), backend_type, backend)
        self._gloo_options, self._timeout = self._gloo.options, setup.timeout
        self._collectives, self._has_passed_on = 0, False

    allreduce = _ours("allreduce", calls.all_reduce, c10d.AllreduceOptions)
    allreduce_coalesced = _ours("allreduce_coalesced", calls.all_reduce_each, c10d.AllreduceCoalescedOptions)
    allgather = _ours("allgather", calls.all_gather, c10d.AllgatherOptions)
    allgather_coalesced = _ours("allgather_coalesced", calls.all_gather_by_rank, c10d.AllgatherOptions)
    reduce_scatter = _ours("reduce_scatter", calls.reduce_scatter, c10d.ReduceScatterOptions)
    barrier = _ours("barrier", calls.barrier, c10d.BarrierOptions)

    # Newer releases of PyTorch have a second name for each of these.
    all_gather_single = _allgather_base = _ours(
        "_allgather_base", calls.all_gather_single, c10d.AllgatherOptions
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _ours(
        "allgather_into_tensor_coalesced", calls.all_gather_each, c10d.AllgatherOptions
    )
    reduce_scatter_single = _reduce_scatter_base = _ours(
        "_reduce_scatter_base", calls.reduce_scatter_single, c10d.ReduceScatterOptions
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _ours(
        "reduce_scatter_tensor_coalesced", calls.reduce_scatter_each, c10d.ReduceScatterOptions
    )
    all_to_all_single = alltoall_base = _theirs("alltoall_base")

    broadcast, gather, gather_single, reduce, scatter = map(
        _theirs, ["broadcast", "gather", "gather_single", "reduce", "scatter"]
    )

    def alltoall(self, outputs: list[Any], inputs: list[Any], *options: Any, **keywords: Any) -> Any:
        """Gloo in PyTorch 2.11 has only the flat form, and PyTorch avoids this one only on groups named gloo."""
        if _is_traced() or not inputs or not inputs[0].is_cpu:
            return self._pass_on("alltoall", (outputs, inputs, *options), keywords)
        received, sent = ([it.numel() for it in tensors] for tensors in (outputs, inputs))
        flat = outputs[0].new_empty(sum(received))
        whole = torch.cat([it.detach().flatten() for it in inputs])
        work = self._pass_on("alltoall_base", (flat, whole, received, sent, *options), keywords)

        def store(future: Any) -> list[Any]:
            future.wait()
            with torch.inference_mode():
                for output, values in zip(outputs, flat.split(received)):
                    output.copy_(values.view(output.shape))
            return outputs

        stored = work.get_future().then(store)
        return c10d._create_work_from_future(stored)  # type: ignore[attr-defined]

    def _submit(self, queue: Queue, call: calls.Call, options: Any) -> Work:
        timeout = self._gloo_options._timeout if options.timeout == _NO_TIMEOUT else options.timeout
        if timeout != self._timeout:
            call.steps.insert(0, partial(queue.member.set_timeout, _seconds(timeout)))
            self._timeout = timeout
        if self._has_passed_on and isinstance(options, c10d.BarrierOptions):
            # A barrier waits for all earlier collectives, and only gloo's waits for those that gloo runs.
            call.steps.append(self._gloo.barrier(options).wait)
            self._has_passed_on = False
        self._collectives += 1
        return queue.submit(call, options.asyncOp)

    def _pass_on(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        work = getattr(self._others, name)(*arguments, **keywords)
        if not _is_traced():
            self._collectives += 1
            self._has_passed_on = True
        return work

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> Group | None:
        """The inherited method would crash, since C++ does not have this group's store."""
        if self.rank() not in ranks:
            return None
        setup = c10d._DistributedBackendOptions()
        setup.group_id = group_name or f"{self.group_name}:split:{ranks}"
        setup.store = dist.PrefixStore(f"{setup.group_id}/", self._store)
        setup.group_rank, setup.group_size = ranks.index(self.rank()), len(ranks)
        setup.global_ranks_in_group = [self._global_ranks[rank] for rank in ranks]
        setup.timeout = timeout or self._gloo_options._timeout
        part = Group(setup, opts)
        part._set_group_name(setup.group_id)
        part._set_group_desc(group_desc or "undefined")
        return part

    def shutdown(self) -> None:
        if self._queue:
            self._queue.drain()
            self._queue.member.leave()
        self._others.shutdown()

    def abort(self) -> None:
        if self._queue:
            self._queue.member.abort("the process group was aborted")
        self._others.abort()

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives


def _join(setup: Any, global_ranks: list[int]) -> tuple[Queue | None, str]:
    """The queue of a new domain, unless the ranks are on several hosts, and the join's token.

    The fused ops have another domain, since they would overtake a collective that is queued for this one.
    """
    rank, size = setup.group_rank, setup.group_size
    rendezvous = StoreRendezvous(setup.store, global_ranks, rank, "backend", "")
    options = _members.options(device="cpu", timeout=_seconds(setup.timeout), threads=1)
    member = _members.until_exit(_native.Member.from_store(rendezvous, rank, size, options))
    queue = None
    try:
        if member.on_one_host():
            member.join()
            queue = Queue(member)
    finally:
        if queue is None:
            member.leave()
    return queue, rendezvous.token


def _seconds(timeout: timedelta) -> float:
    longest = _environment.LONGEST_TIMEOUT
    return _environment.timeout() or min(timeout.total_seconds(), longest) or longest
