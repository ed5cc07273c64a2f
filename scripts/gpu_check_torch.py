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

import coc_ops.torch
import torch

# (K, N) of Llama 3 8B's linears: QKV, attention output, gate and up, down.
LLAMA_LINEARS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
LLAMA_ROWS = [1, 16, 128, 1024, 4096, 8192]
# The same for Llama 3 70B.
LARGE_LLAMA_LINEARS = [(8192, 10240), (8192, 8192), (8192, 57344), (28672, 8192)]
FP8_ROWS = 4096
INT4_GROUP = 128
INT4_PASSES = 4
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


class Block:
    """A gather and a scatter of `coc_ops.torch`, the second on a quantised weight."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.ranks = rank, range(rank.ctx.size)
        self.own = coc_ops.row_block(M, rank.ctx.size, rank.ctx.rank)
        self.up = integers(rank.ctx.rank, N, K).to(rank.device, torch.float32)
        codes = integers(50 + rank.ctx.rank, K, N).to(rank.device, torch.int8)
        self.down = coc_ops.torch.prepare(codes, scale=1.0)

    def input(self, seed: int) -> torch.Tensor:
        return integers(100 + seed, M, K)[self.own].to(self.rank.device, torch.float32)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        hidden = coc_ops.torch.all_gather_matmul(x, self.up, activation="relu")
        return x + coc_ops.torch.matmul_reduce_scatter(hidden, self.down)

    def verify(self, output: torch.Tensor, seed: int) -> None:
        x = integers(100 + seed, M, K)
        parts = ((x @ integers(it, N, K).T).relu() @ integers(50 + it, K, N).T for it in self.ranks)
        wrong = int((output.cpu().double() != (x + sum(parts))[self.own]).sum())
        coc_ops.synchronize()
        if wrong:
            raise Wrong(f"coc_ops.torch on rank {self.rank.ctx.rank}: {wrong} wrong elements")


def operators(rank: Rank) -> None:
    block = Block(rank)
    for function in [block.run, torch.compile(block.run, fullgraph=True)]:
        block.verify(function(block.input(0)), 0)


def captured_operators(rank: Rank) -> None:
    """With no reservation: by hand after a warm-up, and by Inductor, which replays from the third call on."""
    block, graph = Block(rank), torch.cuda.CUDAGraph()
    x = block.input(0)
    block.verify(block.run(x), 0)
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


def median_seconds(rank: Rank, sides: list[Callable[[], object]]) -> list[float]:
    """The sides run in turns, and which goes first rotates."""

    def seconds(side: int, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            sides[side]()
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls

    count = len(sides)
    for side in range(count):
        seconds(side, 1)
    calls = max(1, int(BATCH_SECONDS / seconds(count - 1, 3)))
    samples: list[list[float]] = [[] for _ in sides]
    for turn in range(TIMING_ROUNDS):
        for side in range(turn, turn + count):
            samples[side % count].append(seconds(side % count, calls))
    rank.ctx.synchronize()
    return [statistics.median(own) for own in samples]


def verified_row(
    rank: Rank, x: torch.Tensor, weight: Any, values: torch.Tensor, output: torch.Tensor
) -> dict[str, Any]:
    """The start of a shape's result. `values` are what `weight` stands for."""
    rank.ctx.pure_matmul(x, weight, output.fill_(torch.nan), weight_layout="nk")
    rank.ctx.synchronize()
    expected = x.float() @ values.float().T
    bound = BF16_TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
    wrong = int((~((output.float() - expected).abs() <= bound)).sum())
    return {"op": "pure_matmul", "m": x.shape[0], "k": x.shape[1], "n": output.shape[1], "wrong": wrong}


def time_floats(rank: Rank, m: int, k: int, n: int) -> dict[str, Any]:
    x, weight = (torch.randn(rows, k, device=rank.device).bfloat16() for rows in [m, n])
    output, transposed = x.new_empty(m, n), weight.T
    row = verified_row(rank, x, weight, weight, output)
    sides: list[Callable[[], object]] = [
        lambda: rank.ctx.pure_matmul(x, weight, output, weight_layout="nk"),
        lambda: torch.mm(x, transposed, out=output),
    ]
    return row | dict(zip(["seconds", "pytorch_seconds"], median_seconds(rank, sides), strict=True))


def time_fp8(rank: Rank, m: int, k: int, n: int, per_channel: bool) -> dict[str, Any]:
    """Our call quantises its input and `_scaled_mm` does not. So PyTorch also gets a plain cast, which is the
    least that any quantiser does. Every row's scale is 1, so that both multiply the same codes."""
    fp8 = torch.float8_e4m3fn
    x_codes, codes = (
        (100 * torch.randn(rows, k, device=rank.device)).clamp(-448, 448).to(fp8) for rows in [m, n]
    )
    x = x_codes.bfloat16()
    x[:, 0] = 448
    scale = (1 + torch.rand(n if per_channel else 1, 1, device=rank.device)) / 1024
    weight = rank.ctx.prepare(codes, scale=scale, input_quant="fp8", input_scale=None if per_channel else 1.0)
    output, transposed = x.new_empty(m, n), codes.T
    row = verified_row(rank, x, weight, codes.float() * scale, output)
    # On the CPU, PyTorch takes only a scale for each tensor.
    has_vectors = per_channel and rank.device.type == "cuda"
    scales = (scale.new_ones(m, 1), scale.view(1, n)) if has_vectors else (scale.new_ones(()), scale[0, 0])

    def product() -> None:
        torch._scaled_mm(x_codes, transposed, *scales, out_dtype=output.dtype, out=output)

    def cast_and_product() -> None:
        x_codes.copy_(x)
        product()

    times = median_seconds(rank, [lambda: rank.ctx.pure_matmul(x, weight, output), cast_and_product, product])
    row |= dict(zip(["seconds", "pytorch_seconds", "product_seconds"], times, strict=True))
    return row | {"scales": "channel x token" if per_channel else "tensor"}


def time_int4(rank: Rank, k: int, n: int) -> dict[str, Any]:
    """One row. A graph, as in an engine, goes through more copies of the weight than the cache holds."""
    codes = torch.randint(-8, 8, (n, k), dtype=torch.int8, device=rank.device)
    scale = (1 + torch.rand(n, k // INT4_GROUP, device=rank.device)) / 256
    x = torch.randn(1, k, device=rank.device).bfloat16()
    output = x.new_empty(1, n)

    def prepare() -> Any:
        return rank.ctx.prepare(codes, scale=scale, block=(1, INT4_GROUP), bits=4)

    def run_all() -> None:
        for weight in weights * INT4_PASSES:
            rank.ctx.pure_matmul(x, weight, output)

    weights, peak = [prepare()], None
    row = verified_row(rank, x, weights[0], codes * scale.repeat_interleave(INT4_GROUP, 1), output)
    timed: Callable[[], object] = run_all
    if rank.device.type == "cuda":
        gpu, graph = torch.cuda.get_device_properties(rank.device), torch.cuda.CUDAGraph()
        # The clock is in kHz, and each cycle has two transfers.
        peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
        weights += [prepare() for _ in range(4 * gpu.L2_cache_size // weights[0].nbytes)]
        rank.ctx.reserve("pure_matmul", weights[0], 1)
        with torch.cuda.graph(graph):
            run_all()
        timed = graph.replay
    seconds = median_seconds(rank, [timed])[0] / (len(weights) * INT4_PASSES)
    return row | {"seconds": seconds, "bytes": weights[0].nbytes, "peak_bytes_per_second": peak}


def shrunk(rank: Rank, *extents: int) -> list[int]:
    """A rehearsal on the CPU takes small shapes."""
    return [extent if rank.device.type == "cuda" else -(-extent // 128) for extent in extents]


def speed(rank: Rank) -> int:
    for m in LLAMA_ROWS:
        for k, n in LLAMA_LINEARS:
            print(json.dumps(time_floats(rank, *shrunk(rank, m, k, n))), flush=True)
    return 0


def fp8_speed(rank: Rank) -> int:
    if rank.device.type == "cuda" and torch.cuda.get_device_capability(rank.device) < (8, 9):
        print(json.dumps({"skipped": "this GPU has no fp8"}))
        return 0
    for per_channel in [False, True]:
        for shape in LLAMA_LINEARS:
            m, k, n = shrunk(rank, FP8_ROWS, *shape)
            print(json.dumps(time_fp8(rank, m, k, n, per_channel)), flush=True)
    return 0


def int4_speed(rank: Rank) -> int:
    for k, n in LARGE_LLAMA_LINEARS:
        print(json.dumps(time_int4(rank, k, *shrunk(rank, n))), flush=True)
    return 0


def main() -> int:
    tasks = {"checks": checks, "speed": speed, "fp8": fp8_speed, "int4": int4_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with coc_ops.Context.from_env(device=device) as ctx:
        return tasks[arguments.task](Rank(ctx, device))


if __name__ == "__main__":
    sys.exit(main())
