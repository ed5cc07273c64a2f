"""One rank of the steps of `gpu-check` that use PyTorch. Rank 0 prints a line of JSON for each result."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import coc_ops
import torch

# (K, N) of Llama 3 8B's linears: QKV, attention output, gate and up, down.
LLAMA_LINEARS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
LLAMA_ROWS = [1, 16, 128, 1024, 4096, 8192]
TIMING_ROUNDS = 20
BATCH_SECONDS = 5e-3
# The library's promise for bf16 in `exact` mode, which a matmul with no sum across ranks must keep.
BF16_TOLERANCE = 8e-3
# About a quarter of a second on a GPU.
DELAY_CYCLES = 400_000_000

OPS = [
    "pure_matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
    "all_gather_matmul_v2",
    "all_gather_matmul_reduce_scatter",
]
M, K, N = 16, 48, 32


class Wrong(Exception):
    """A result is not what it must be."""


@dataclass
class Rank:
    ctx: Any
    device: torch.device

    def delay(self) -> None:
        """Keeps the current stream busy, so that work that is not ordered after it would overtake it."""
        torch.cuda._sleep(DELAY_CYCLES)


def integers(seed: int, *shape: int) -> torch.Tensor:
    """Elements of -1, 0 and 1 on the host, so that results are exact in every dtype."""
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).double()


class Call:
    """This rank's operands for an op. Each `seed` names other inputs on all ranks."""

    def __init__(self, rank: Rank, op: str, dtype: torch.dtype) -> None:
        self.ctx, self.op, self.gathers = rank.ctx, op, op in ["all_gather_matmul", "all_gather_matmul_v2"]
        self.block = coc_ops.row_block(M, self.ctx.size, self.ctx.rank)
        self.grid = coc_ops.TP2DConfig(1, self.ctx.size, True) if op == OPS[-1] else None
        self.like: dict[str, Any] = {"dtype": dtype, "device": rank.device}
        self.input = self.own_input(0)
        self.weight = integers(100 + self.ctx.rank, N, K).to(**self.like)
        self.bias = integers(200 + self.ctx.rank, N).to(**self.like)
        self.output = torch.full(self.expected(0).shape, torch.nan, **self.like)
        self.gathered = torch.full((M, K), torch.nan, **self.like)

    def whole_input(self, seed: int, rank: int) -> torch.Tensor:
        return integers(1000 * seed + (0 if self.gathers else rank), M, K)

    def own_input(self, seed: int) -> torch.Tensor:
        whole = self.whole_input(seed, self.ctx.rank)
        return (whole[self.block] if self.gathers else whole).to(**self.like)

    def expected(self, seed: int) -> torch.Tensor:
        summing = range(self.ctx.size) if "reduce" in self.op else [self.ctx.rank]
        products = [self.whole_input(seed, rank) @ integers(100 + rank, N, K).T for rank in summing]
        result = torch.stack(products).sum(0) + integers(200 + self.ctx.rank, N)
        return result[self.block] if "scatter" in self.op else result

    def reserve(self) -> None:
        self.ctx.reserve(self.op, self.weight, M, self.bias, weight_layout="nk", tp2d_config=self.grid)

    def run(self) -> None:
        extra = [self.gathered] if self.op == "all_gather_matmul_v2" else [self.grid] if self.grid else []
        getattr(self.ctx, self.op)(
            self.input, self.weight, self.output, *extra, self.bias, weight_layout="nk"
        )

    def verify(self, output: torch.Tensor, seed: int) -> None:
        results = [(output, self.expected(seed))]
        if self.op == "all_gather_matmul_v2":
            results.append((self.gathered, self.whole_input(seed, 0)))
        for actual, expected in results:
            wrong = int((actual.cpu().double() != expected).sum())
            self.ctx.synchronize()
            if wrong:
                raise Wrong(f"{self.op} in {actual.dtype} on rank {self.ctx.rank}: {wrong} wrong elements")


def every_op(rank: Rank) -> None:
    for dtype in [torch.float16, torch.bfloat16, torch.float32]:
        for op in OPS:
            call = Call(rank, op, dtype)
            call.run()
            call.verify(call.output, 0)


def strided_tensors(rank: Rank) -> None:
    """A row pitch and a transposed weight are used in place, and other strides pass through a temporary."""
    for step in [1, 2]:
        call = Call(rank, "matmul_all_reduce", torch.bfloat16)
        wide = torch.full((M, step * K + 16), torch.nan, **call.like)
        call.input = wide[:, 8:-8:step].copy_(call.input)
        call.weight = call.weight.T.contiguous().T
        call.output = torch.full((M, step * N + 16), torch.nan, **call.like)[:, 8:-8:step]
        call.run()
        call.verify(call.output, 0)


def side_streams(rank: Rank) -> None:
    """Only the current stream orders a call with its producer, its consumer and the reuse of its input."""
    call = Call(rank, "matmul_all_reduce", torch.bfloat16)
    call.reserve()
    inputs = [call.own_input(seed) for seed in range(4)]
    outputs = [torch.full_like(call.output, torch.nan) for _ in inputs]
    streams, copies = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()], []
    torch.cuda.synchronize()
    for seed, source in enumerate(inputs):
        with torch.cuda.stream(streams[seed % len(streams)]):
            call.input, call.output = torch.full_like(source, torch.nan), outputs[seed]
            rank.delay()
            call.input.copy_(source)
            call.run()
            copies.append(call.output.clone())
            # PyTorch's allocator hands the freed input to the next tensor of this stream.
            del call.input
            torch.full_like(source, torch.nan)
    torch.cuda.synchronize()
    for seed, copy in enumerate(copies):
        call.verify(copy, seed)


def no_wait(rank: Rank) -> None:
    """No other check has this shape, so only `reserve` can have loaded its kernels."""
    most_rows, k, n = 512, 1024, 768
    like: dict[str, Any] = {"dtype": torch.bfloat16, "device": rank.device}
    inputs, weight = torch.ones(most_rows, k, **like), torch.ones(n, k, **like)
    outputs = {rows: torch.empty(rows, n, **like) for rows in [1, 7, 100, most_rows]}
    rank.ctx.reserve("matmul_all_reduce", weight, most_rows, weight_layout="nk")
    for rows, output in outputs.items():
        rank.ctx.barrier()
        rank.delay()
        delayed = torch.cuda.current_stream().record_event()
        rank.ctx.matmul_all_reduce(inputs[:rows], weight, output, weight_layout="nk")
        waited = delayed.query()
        rank.ctx.synchronize()
        if not (output == k * rank.ctx.size).all():
            raise Wrong(f"a call of {rows} rows has wrong elements")
        if waited:
            raise Wrong(f"a call of {rows} rows returned only after earlier work on its stream had ended")


def graph_replay(rank: Rank) -> None:
    for op in OPS:
        call, graph = Call(rank, op, torch.bfloat16), torch.cuda.CUDAGraph()
        call.reserve()
        with torch.cuda.graph(graph):
            call.run()
            copy = call.output.clone()
        for seed in [1, 2]:
            call.input.copy_(call.own_input(seed))
            graph.replay()
            call.verify(copy, seed)


# Each check, and whether it needs a GPU.
CHECKS: list[tuple[str, Callable[[Rank], None], bool]] = [
    ("every op in every dtype", every_op, False),
    ("strided tensors", strided_tensors, False),
    ("side streams", side_streams, True),
    ("the first call after reserve does not wait", no_wait, True),
    ("graph capture and replay", graph_replay, True),
]


def checks(rank: Rank) -> int:
    """Stops at the first failure, since the ranks may then be out of step."""
    for name, check, needs_gpu in CHECKS:
        outcome, detail = "passed", None
        if needs_gpu and rank.device.type != "cuda":
            outcome, detail = "skipped", "it needs a real GPU"
        else:
            try:
                check(rank)
                rank.ctx.barrier()
            except (Wrong, coc_ops.Error) as error:
                outcome, detail = "failed", str(error)
                rank.ctx.abort(detail)
        if rank.ctx.rank == 0 or outcome == "failed":
            print(json.dumps({"check": name, "outcome": outcome, "detail": detail}), flush=True)
        if outcome == "failed":
            return 1
    return 0


def time_shape(rank: Rank, m: int, k: int, n: int) -> dict[str, Any]:
    """Both sides multiply the same tensors, in turns, and which goes first alternates."""
    x, weight = (torch.randn(rows, k, device=rank.device).bfloat16() for rows in [m, n])
    output = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=rank.device)
    transposed = weight.T
    sides: list[Callable[[], object]] = [
        lambda: rank.ctx.pure_matmul(x, weight, output, weight_layout="nk"),
        lambda: torch.mm(x, transposed, out=output),
    ]

    def seconds(side: int, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            sides[side]()
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls

    seconds(0, 1)
    rank.ctx.synchronize()
    expected = x.float() @ weight.float().T
    bound = BF16_TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
    wrong = int((~((output.float() - expected).abs() <= bound)).sum())

    seconds(1, 1)
    calls = max(1, int(BATCH_SECONDS / seconds(1, 3)))
    samples: list[list[float]] = [[], []]
    for turn in range(TIMING_ROUNDS):
        for side in [turn % 2, 1 - turn % 2]:
            samples[side].append(seconds(side, calls))
    rank.ctx.synchronize()
    ours, theirs = map(statistics.median, samples)
    return {
        "op": "pure_matmul",
        "m": m,
        "k": k,
        "n": n,
        "wrong": wrong,
        "seconds": ours,
        "pytorch_seconds": theirs,
    }


def speed(rank: Rank) -> int:
    torch.manual_seed(0)
    # A rehearsal on the CPU takes small shapes.
    divisor = 1 if rank.device.type == "cuda" else 128
    for m in LLAMA_ROWS:
        for k, n in LLAMA_LINEARS:
            print(json.dumps(time_shape(rank, -(-m // divisor), k // divisor, n // divisor)), flush=True)
    return 0


def main() -> int:
    tasks = {"checks": checks, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    with coc_ops.Context.from_env(device=device) as ctx:
        return tasks[arguments.task](Rank(ctx, device))


if __name__ == "__main__":
    sys.exit(main())
