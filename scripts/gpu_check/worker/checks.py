"""Checks of the Python package on PyTorch's tensors, streams and graphs. Every result must be exact."""

import json
import sys
from collections.abc import Callable
from typing import Any

import coc_ops.torch
import torch

from .rank import Rank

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


def delay() -> None:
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
            delay()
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
        delay()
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


class Block:
    """A gather and a scatter of `coc_ops.torch`, the second on a quantised weight."""

    def __init__(self, rank: Rank, features: int) -> None:
        self.rank, self.ranks, self.features = rank, range(rank.ctx.size), features
        self.own = coc_ops.row_block(M, rank.ctx.size, rank.ctx.rank)
        self.up = integers(rank.ctx.rank, features, K).to(rank.device, torch.float32)
        codes = integers(50 + rank.ctx.rank, K, features).to(rank.device, torch.int8)
        self.down = coc_ops.torch.prepare(codes, scale=1.0)

    def input(self, seed: int) -> torch.Tensor:
        return integers(100 + seed, M, K)[self.own].to(self.rank.device, torch.float32)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        hidden = coc_ops.torch.all_gather_matmul(x, self.up, activation="relu")
        return x + coc_ops.torch.matmul_reduce_scatter(hidden, self.down)

    def verify(self, output: torch.Tensor, seed: int) -> None:
        x, n = integers(100 + seed, M, K), self.features
        parts = ((x @ integers(it, n, K).T).relu() @ integers(50 + it, K, n).T for it in self.ranks)
        wrong = int((output.cpu().double() != (x + sum(parts))[self.own]).sum())
        coc_ops.synchronize()
        if wrong:
            raise Wrong(f"coc_ops.torch on rank {self.rank.ctx.rank}: {wrong} wrong elements")


def operators(rank: Rank) -> None:
    block = Block(rank, N)
    for function in [block.run, torch.compile(block.run, fullgraph=True)]:
        block.verify(function(block.input(0)), 0)


def captured_operators(rank: Rank) -> None:
    """With no set-up: by hand after a warm-up on fewer rows, and by Inductor, from the third call on."""
    # No earlier call has had this width.
    block, graph = Block(rank, 2 * N), torch.cuda.CUDAGraph()
    x = block.input(0)
    block.run(x[:2])
    with torch.cuda.graph(graph):
        output = block.run(x)
    compiled = torch.compile(block.run, fullgraph=True, mode="reduce-overhead")
    for seed in range(1, 5):
        x.copy_(block.input(seed))
        graph.replay()
        block.verify(output, seed)
        block.verify(compiled(x), seed)
    torch.compiler.reset()


def quantised_weights(rank: Rank) -> None:
    """Each path, with a weight from PyTorch's tensors, at rows that a reservation covers."""
    most_rows, k, n = 132, 384, 256
    formats: list[tuple[torch.dtype, tuple[int, int], dict[str, Any]]] = [
        (torch.int8, (1, k), {}),
        (torch.int8, (1, k), {"input_quant": "int8", "input_scale": 0.5, "input_zero_point": 3}),
        (torch.int8, (1, 32), {"bits": 4}),
        (torch.int8, (1, 128), {"bits": 4}),
        (torch.float8_e4m3fn, (1, k), {}),
        *(
            (torch.float8_e4m3fn, block, {"input_quant": "fp8", "input_scale": 0.5})
            for block in [(n, k), (1, k), (128, 128)]
        ),
    ]
    x, codes = integers(1, most_rows, k), integers(2, n, k)
    for dtype, (block_n, block_k), keywords in formats:
        scale = 2 ** integers(3, n // block_n, k // block_k)
        values = codes * scale.repeat_interleave(block_n, 0).repeat_interleave(block_k, 1)
        on_device = codes.float().to(rank.device).to(dtype)
        weight = rank.ctx.prepare(
            on_device, scale=scale.to(rank.device), block=(block_n, block_k), **keywords
        )
        rank.ctx.reserve("pure_matmul", weight, most_rows)
        for rows in [1, 13, most_rows]:
            output = torch.full((rows, n), torch.nan, dtype=torch.bfloat16, device=rank.device)
            rank.ctx.pure_matmul(x[:rows].to(output), weight, output)
            if wrong := int((output.cpu() != (x[:rows] @ values.T).bfloat16()).sum()):
                raise Wrong(f"{weight} at {rows} rows: {wrong} wrong elements")


# Each check, and whether it needs a GPU.
CHECKS: list[tuple[str, Callable[[Rank], None], bool]] = [
    ("every op in every dtype", every_op, False),
    ("strided tensors", strided_tensors, False),
    ("quantised weights", quantised_weights, False),
    ("side streams", side_streams, True),
    ("the first call after reserve does not wait", no_wait, True),
    ("graph capture and replay", graph_replay, True),
    ("coc_ops.torch, eager and compiled", operators, False),
    ("coc_ops.torch in graphs", captured_operators, True),
]


def run(rank: Rank) -> None:
    """Stops at the first failure, since the ranks may then be out of step."""
    for name, check, needs_gpu in CHECKS:
        outcome, detail = "passed", None
        if needs_gpu and not rank.on_gpu:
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
            sys.exit(1)
