"""A rank's handle on its domain."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, SupportsFloat, SupportsIndex, TypeVar, Union

from . import _members, _native
from ._answers import DeviceMemory, Explanation
from ._native import PreparedWeight, execute
from ._refusals import Arguments, refuse, refuses_on_error

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Tensor(Protocol):
    """A PyTorch tensor, or any other DLPack producer's."""

    def __dlpack_device__(self) -> object: ...


Counts = Union[Sequence[int], Tensor]  # noqa: UP007 (it is evaluated, and `|` needs Python 3.10)
Weight = Union[Tensor, PreparedWeight]  # noqa: UP007
Output = TypeVar("Output", bound=Tensor)
Gathered = TypeVar("Gathered", bound=Tensor)
Layout = Literal["kn", "nk"]
Reduction = Literal["fast", "exact"]
Activation = Literal["none", "relu", "leaky_relu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "silu"]


@dataclass
class TP2DConfig:
    """A grid of `ag_dim` x `rs_dim` ranks.

    With `inner_dim_is_ag`, adjacent ranks gather, and ranks `ag_dim` apart sum and scatter. Without it,
    adjacent ranks sum and scatter, and ranks `rs_dim` apart gather.
    """

    ag_dim: int
    rs_dim: int
    inner_dim_is_ag: bool


def row_block(rows: int, ranks: int, rank: int) -> slice:
    """The rows that `rank` owns: `rows // ranks` of them, and one more if `rank < rows % ranks`."""
    if min(rows, ranks, rank) < 0:
        raise ValueError(f"rows, ranks and rank cannot be negative, but are {rows}, {ranks} and {rank}")
    return slice(*_native.row_block(rows, ranks, rank))


def _stated(
    residual: object, output: object, input: object = None, gathered: object = None
) -> list[tuple[str, str, object]]:
    """The dtypes of operands that are not at hand, each after its keyword and its role."""
    return [
        ("residual", "residual", residual),
        ("output_dtype", "output", output),
        ("input_dtype", "input", input),
        ("comm_output_dtype", "gathered", gathered),
    ]


def _on_error(name: str, arguments: Arguments, error: BaseException) -> None:
    context, op = arguments.get("self"), name
    if name in ("reserve", "reserve_collective", "tune"):
        op = arguments.get("op", "barrier")
    elif name == "save_case":
        op = "all_gather_bytes"
    if isinstance(context, Context):
        refuse(context._member, op, error)


_refuses_on_error = refuses_on_error(_on_error)


class Context:
    """One rank's handle on a domain. All ranks must make the same collective calls in the same order.

    In the six ops, `input2` is this rank's weight, `[K, N]` or `[N, K]`; only a square one needs
    `weight_layout`. The bias is added once, after any sum, and then the activation is applied. With
    `uneven` on all ranks, K may differ between the ranks of a sum, and N between those of a gather.
    Beside a 16-bit weight, any other operand may be float32. A weight from `prepare` knows its layout, and
    with a quantised one the input's dtype takes the weight's place in that rule.

    With `gated`, the weight's N outputs are gate features and then as many up features, and the output is
    `activation(gate) * up`. The result is then added to `residual`, in place, and that total h goes on:
    with `norm_weight` the output is `h / sqrt(mean(h^2) + norm_eps) * (norm_offset + norm_weight)`, and
    without, it is h and may be `residual` itself. `counts` gives each rank's rows of a gather or scatter.

    The ops have no gradients: a backward pass through one raises, and so does a call under a tracer.
    `coc_ops.torch` has them as PyTorch operators.
    """

    __module__ = "coc_ops"
    __slots__ = ("__weakref__", "_member")

    def __init__(self, member: _native.Member) -> None:
        """Use `from_process_group` or `from_env`."""
        if not isinstance(member, _native.Member):
            raise TypeError("make a Context with Context.from_process_group or Context.from_env")
        self._member = member
        try:
            member.join()
        except BaseException:
            member.leave()
            raise

    @classmethod
    def from_process_group(
        cls,
        group: ProcessGroup | None = None,
        *,
        device: object = None,
        reduction: Reduction = "fast",
        timeout: float | None = None,
        threads: int | None = None,
        checked: bool = False,
        exit_on_lost_work: bool | None = None,
        unfused: bool | None = None,
    ) -> Context:
        """Joins the ranks of a torch.distributed group, by default the world. All of them must call it.

        Without a `device`, the backend follows the tensors of the first collective call. `timeout` bounds
        every wait, in seconds (default: COC_TIMEOUT, else the group's own). `threads` is for the CPU backend.
        `checked` compares the ranks' calls on a device before any data moves, at the price of a wait on the
        host. Unless `exit_on_lost_work` is False, the process ends if queued work was lost and no call has
        raised that within 10 s or by its exit. `unfused` (default: COC_UNFUSED) pins the plain plan on all ranks, so
        that no timing or cache can change a result's bits.
        """
        group = _members.checked_group(group)
        options = _members.options(
            group, device, reduction, timeout, threads, checked, exit_on_lost_work, unfused
        )
        return cls(_members.new_in_group(group, options, "context"))

    @classmethod
    def from_env(
        cls,
        name: str = "",
        *,
        device: object = None,
        reduction: Reduction = "fast",
        timeout: float | None = None,
        threads: int | None = None,
        checked: bool = False,
        exit_on_lost_work: bool | None = None,
        unfused: bool | None = None,
    ) -> Context:
        """Joins the ranks that torchrun, mpirun or srun started; without a launcher, this process alone.

        Contexts that are being made at the same time need a `name` each. The rest is as for
        `from_process_group`, with the timeout of torch.distributed's world, or else 10 minutes.
        """
        world = _members.world_group()
        options = _members.options(
            world, device, reduction, timeout, threads, checked, exit_on_lost_work, unfused
        )
        member, (_, world_size) = _native.Member.from_env(name, options), _members.world() or (0, 1)
        if member.size == 1 < world_size:
            # This happens under torch.multiprocessing.spawn. Each rank would return its partial as the sum.
            raise ValueError(
                f"no launcher names other ranks, but torch.distributed has {world_size}: "
                "use Context.from_process_group"
            )
        return cls(_members.until_exit(member))

    @property
    def rank(self) -> int:
        """This rank, within the domain."""
        return self._member.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._member.size

    @property
    def backend(self) -> str | None:
        """cpu, cuda or ascend, or None until a call has chosen it."""
        return self._member.backend

    def prepare(
        self,
        w: Tensor,
        weight_layout: Layout = "nk",
        scale: Tensor | SupportsFloat | None = None,
        zero_point: Tensor | SupportsIndex | None = None,
        block: Sequence[int] | None = None,
        bits: int | None = None,
        input_quant: str | None = None,
        input_scale: Tensor | SupportsFloat | None = None,
        input_zero_point: Tensor | SupportsIndex | None = None,
    ) -> PreparedWeight:
        """An immutable copy of `w` in the backend's layout, which stands wherever a weight does. It is local.

        `w` is floats, or codes that stand for `(code - zero_point) * scale`: int8, float8_e4m3fn, or with
        `bits=4` int8 from -8 to 7. `scale` and `zero_point` are one value, `[N]` or `[N, 1]`, or for
        `block=(bn, bk)` `[ceil(N / bn), ceil(K / bk)]` in either layout. `input_quant`, "int8" or "fp8",
        quantises each call's input, by row and block or else with `input_scale` and `input_zero_point`.

        The copy is on the context's device. A context that has none yet takes that of these tensors.
        """
        weight = (w, weight_layout, scale, zero_point, block, bits)
        return _native.prepare(self._member, (*weight, input_quant, input_scale, input_zero_point))

    @_refuses_on_error
    def pure_matmul(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        gated: bool = False,
        residual: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
    ) -> Output:
        """`output [M, N]` = `input1 [M, K]` times the weight. The other ranks need not call it."""
        operands = {"input1": input1, "input2": input2, "bias": bias, "output": output}
        around = (gated, residual, norm_weight, norm_eps, norm_offset, None)
        execute(self._member, "pure_matmul", operands, (weight_layout, activation, uneven, None), around)
        return output

    @_refuses_on_error
    def matmul_all_reduce(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        residual: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
    ) -> Output:
        """`output [M, N]` = the sum over all ranks of `input1 [M, K]` times the weight."""
        operands = {"input1": input1, "input2": input2, "bias": bias, "output": output}
        around = (None, residual, norm_weight, norm_eps, norm_offset, None)
        execute(
            self._member, "matmul_all_reduce", operands, (weight_layout, activation, uneven, None), around
        )
        return output

    @_refuses_on_error
    def matmul_reduce_scatter(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        residual: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
    ) -> Output:
        """`output` = this rank's block of the sum over all ranks of `input1 [M, K]` times the weight."""
        operands = {"input1": input1, "input2": input2, "bias": bias, "output": output}
        around = (None, residual, norm_weight, norm_eps, norm_offset, counts)
        execute(
            self._member, "matmul_reduce_scatter", operands, (weight_layout, activation, uneven, None), around
        )
        return output

    @_refuses_on_error
    def all_gather_matmul(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        gated: bool = False,
        counts: Counts | None = None,
    ) -> Output:
        """`output [M, N]` = all ranks' `input1`, stacked in rank order, times the weight."""
        operands = {"input1": input1, "input2": input2, "bias": bias, "output": output}
        around = (gated, None, None, None, None, counts)
        execute(
            self._member, "all_gather_matmul", operands, (weight_layout, activation, uneven, None), around
        )
        return output

    @_refuses_on_error
    def all_gather_matmul_v2(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        comm_output: Gathered,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        gated: bool = False,
        counts: Counts | None = None,
    ) -> tuple[Output, Gathered]:
        """As `all_gather_matmul`, and the stacked inputs go to `comm_output [M, K]`."""
        operands = {"input1": input1, "input2": input2, "bias": bias, "output": output}
        operands["comm_output"] = comm_output
        around = (gated, None, None, None, None, counts)
        execute(
            self._member, "all_gather_matmul_v2", operands, (weight_layout, activation, uneven, None), around
        )
        return output, comm_output

    @_refuses_on_error
    def all_gather_matmul_reduce_scatter(
        self,
        input1: Tensor,
        input2: Weight,
        output: Output,
        tp2d_config: TP2DConfig,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
    ) -> Output:
        """Stacks the gather group's inputs, multiplies, and keeps a block of the scatter group's sum."""
        operands = {"input1": input1, "input2": input2, "bias": bias, "output": output}
        keywords = (weight_layout, activation, uneven, tp2d_config)
        execute(self._member, "all_gather_matmul_reduce_scatter", operands, keywords, None)
        return output

    @_refuses_on_error
    def all_reduce(
        self,
        input: Output,
        output: Output | None = None,
        *,
        residual: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
    ) -> Output:
        """`output`, or without one `input` itself, = the sum of all ranks' `input`."""
        output = input if output is None else output
        operands = {"in_place": input} if output is input else {"input": input, "output": output}
        execute(
            self._member,
            "all_reduce",
            operands,
            None,
            (None, residual, norm_weight, norm_eps, norm_offset, None),
        )
        return output

    @_refuses_on_error
    def all_gather(self, input: Tensor, output: Output, *, counts: Counts | None = None) -> Output:
        """`output` = all ranks' `input`, stacked in rank order. They may have any dtype."""
        around = None if counts is None else (None, None, None, None, None, counts)
        execute(self._member, "all_gather", {"input": input, "output": output}, None, around)
        return output

    @_refuses_on_error
    def all_gather_columns(self, input: Tensor, output: Output, *, counts: Counts | None = None) -> Output:
        """`output` = all ranks' `input`, side by side in rank order. `counts` are each rank's columns."""
        around = None if counts is None else (None, None, None, None, None, counts)
        execute(self._member, "all_gather_columns", {"input": input, "output": output}, None, around)
        return output

    @_refuses_on_error
    def reduce_scatter(
        self,
        input: Tensor,
        output: Output,
        *,
        residual: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
    ) -> Output:
        """`output` = this rank's block of the sum of all ranks' `input`."""
        around = (None, residual, norm_weight, norm_eps, norm_offset, counts)
        execute(self._member, "reduce_scatter", {"input": input, "output": output}, None, around)
        return output

    @_refuses_on_error
    def barrier(self) -> None:
        """Returns once all ranks have called it and the work that they queued before has ended."""
        self._member.barrier()

    @_refuses_on_error
    def reserve(
        self,
        op: str,
        weight: Weight,
        most_rows: int,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        tp2d_config: TP2DConfig | None = None,
        gated: bool = False,
        residual: object = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
        input_dtype: object = None,
        output_dtype: object = None,
        comm_output_dtype: object = None,
    ) -> None:
        """Collective: allocates for one of the six ops, for linears like this one, and on a device picks its plans.

        Any M up to `most_rows` then runs, or is captured in a graph, with no allocation and no handshake.
        That holds for any `counts`. Operands have the weight's dtype unless one is stated. Of `residual` only
        the dtype is read, so it may be a tensor or a dtype. A tensor as the weight needs `weight_layout`. With a
        quantised weight and no `input_dtype`, it covers every dtype that suits the other operands.
        """
        keywords = (weight_layout, activation, uneven, tp2d_config)
        around = (gated, None, norm_weight, norm_eps, norm_offset, counts)
        stated = _stated(residual, output_dtype, input_dtype, comm_output_dtype)
        operands = {"weight": weight, "bias": bias}
        _native.outline(self._member, "reserve", op, operands, (keywords, around), stated, most_rows)

    @_refuses_on_error
    def reserve_collective(
        self,
        op: str,
        like: Tensor,
        most_rows: int,
        *,
        residual: object = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
        output_dtype: object = None,
    ) -> None:
        """The same for a plain collective on whole tensors with the device, dtype and width of `like`.

        The elements of a flat tensor that is gathered or scattered count as rows of one column.
        """
        around, stated = (
            (None, None, norm_weight, norm_eps, norm_offset, counts),
            _stated(residual, output_dtype),
        )
        _native.outline(self._member, "reserve", op, {"like": like}, (None, around), stated, most_rows)

    @_refuses_on_error
    def tune(
        self,
        op: str,
        weight: Weight,
        rows: int,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        tp2d_config: TP2DConfig | None = None,
        gated: bool = False,
        residual: object = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
        input_dtype: object = None,
        output_dtype: object = None,
        comm_output_dtype: object = None,
    ) -> str:
        """Collective: times the plans for `op` on M = `rows`, keeps and caches the fastest, and names it."""
        keywords = (weight_layout, activation, uneven, tp2d_config)
        around = (gated, None, norm_weight, norm_eps, norm_offset, counts)
        stated = _stated(residual, output_dtype, input_dtype, comm_output_dtype)
        operands = {"weight": weight, "bias": bias}
        return _native.outline(self._member, "tune", op, operands, (keywords, around), stated, rows)[0]

    def explain(
        self,
        op: str,
        weight: Weight,
        rows: int,
        bias: Tensor | None = None,
        *,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        uneven: bool = False,
        tp2d_config: TP2DConfig | None = None,
        gated: bool = False,
        residual: object = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
        input_dtype: object = None,
        output_dtype: object = None,
        comm_output_dtype: object = None,
    ) -> Explanation:
        """The plan that such a call on M = `rows` takes now, and why. The other ranks need not call it."""
        keywords = (weight_layout, activation, uneven, tp2d_config)
        around = (gated, None, norm_weight, norm_eps, norm_offset, counts)
        stated = _stated(residual, output_dtype, input_dtype, comm_output_dtype)
        operands = {"weight": weight, "bias": bias}
        return Explanation(
            *_native.outline(self._member, "explain", op, operands, (keywords, around), stated, rows)
        )

    def explain_collective(
        self,
        op: str,
        like: Tensor,
        rows: int,
        *,
        residual: object = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
        output_dtype: object = None,
    ) -> Explanation:
        """The same for a plain collective, with the arguments of `reserve_collective`."""
        around, stated = (
            (None, None, norm_weight, norm_eps, norm_offset, counts),
            _stated(residual, output_dtype),
        )
        return Explanation(
            *_native.outline(self._member, "explain", op, {"like": like}, (None, around), stated, rows)
        )

    def device_memory(self) -> DeviceMemory:
        """What this context holds on its device. Ask after the reservations, and before sizing a KV cache."""
        return DeviceMemory(*map(sum, zip(*self._member.device_memory())))

    @_refuses_on_error
    def save_case(
        self,
        path: str | os.PathLike[str],
        op: str,
        input1: Tensor,
        input2: Weight,
        bias: Tensor | None = None,
        *,
        expected: Tensor | None = None,
        expected_residual: Tensor | None = None,
        weight_layout: Layout | None = None,
        activation: Activation | None = None,
        tp2d_config: TP2DConfig | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        counts: Counts | None = None,
        output_dtype: object = None,
    ) -> None:
        """Collective: rank 0 writes all ranks' arguments for `op` to a case file, which `coc run` replays.

        `residual` is only read, and must hold what it did before the call.
        """
        operands = {"input1": input1, "input2": input2, "bias": bias}
        keywords = (weight_layout, activation, False, tp2d_config)
        around = (gated, None, norm_weight, norm_eps, norm_offset, counts)
        stated, results = _stated(None, output_dtype), (residual, expected, expected_residual)
        _native.save_case(self._member, path, op, operands, (keywords, around), stated, results)

    def flops(self, op: str | None = None) -> int:
        """The FLOPs of this rank's successful calls since the last reset: of one op, or of all."""
        return self._member.flops(op, False)

    def reset_flops(self) -> int:
        """Sets the counter to zero, and returns the total that it held."""
        return self._member.flops(None, True)

    def synchronize(self) -> None:
        """Waits until all queued work has ended. On a device, outputs count once this or `status` passes."""
        self._member.synchronize()

    def status(self) -> None:
        """Raises if the domain has failed. It does not wait, and works from any thread."""
        self._member.status()

    def abort(self, reason: str) -> None:
        """Closes the domain on all ranks, and frees whatever waits on it. It works from any thread."""
        self._member.abort(reason)

    def close(self) -> None:
        """Leaves the domain once queued work has ended, and raises if any was lost that no call has reported.

        Dropping the context, or exiting, leaves the domain too.
        """
        self._member.close()

    def __enter__(self) -> Context:  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<coc_ops.Context: rank {self.rank} of {self.size}>"
