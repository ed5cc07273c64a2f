"""What reserving a 70B model's linears takes, and how their plans compare with the plain one."""

import time
from functools import partial
from typing import Any

import coc_ops
import torch

from ..llama import HIDDEN, INTERMEDIATE, NORM_EPS, PREFILL_ROWS, QKV, shard
from .rank import FAST_TOLERANCE, Rank, bytes_beside_pytorch

# Most are sizes that no proof has timed.
ROWS = [1, 24, 100, 700, 3000, PREFILL_ROWS]


class Linear:
    """This rank's shard of a layer. A sum has a residual and a norm, as in a decoder."""

    def __init__(self, rank: Rank, op: str, k: int, n: int) -> None:
        self.rank, self.op = rank, op
        self.k, self.n = rank.shrunk(k, n)
        self.weight = rank.noise(self.n, self.k, scale=self.k**-0.5)
        self.keywords: dict[str, Any] = {"weight_layout": "nk"}
        if "reduce" in op:
            self.keywords |= {
                "residual": torch.bfloat16,
                "norm_weight": rank.noise(self.n),
                "norm_eps": NORM_EPS,
            }

    def row(self, kind: str, m: int) -> dict[str, Any]:
        return {"kind": kind, "op": self.op, "m": m, "k": self.k, "n": self.n}

    def reserve(self, ctx: Any, m: int) -> float:
        """The slowest rank's seconds."""
        self.rank.wait()
        ctx.barrier()
        started = time.perf_counter()
        ctx.reserve(self.op, self.weight, m, **self.keywords)
        return self.rank.worst([time.perf_counter() - started])[0]

    def compare(self, plain: Any, m: int) -> dict[str, Any]:
        rank, ctx = self.rank, self.rank.ctx
        own = len(range(m)[coc_ops.row_block(m, ctx.size, ctx.rank)])
        x = rank.noise(own if "gather" in self.op else m, self.k)
        start = rank.noise(own if "scatter" in self.op else m, self.n)
        sides, outputs = [], []
        for context in [ctx, plain]:
            keywords = self.keywords | ({"residual": start.clone()} if "reduce" in self.op else {})
            outputs.append(torch.full_like(start, torch.nan))
            sides.append(partial(getattr(context, self.op), x, self.weight, outputs[-1], **keywords))
            sides[-1]()
            context.synchronize()
        # Each of the two may be off by the tolerance.
        row = self.row("call", m) | {"wrong": rank.count_wrong(outputs[0], outputs[1], 2 * FAST_TOLERANCE)}
        ours, baseline = (it.explain(self.op, self.weight, m, **self.keywords) for it in [ctx, plain])
        row |= {"plan": ours.plan, "reason": ours.reason, "is_plain": ours.plan == baseline.plan}
        # In graphs, since the host would otherwise set the pace of the smaller calls.
        row |= rank.time_in_graphs(seconds=[sides[0]], plain_seconds=[sides[1]])
        plain.synchronize()
        return row


def print_memory(rank: Rank, after: str) -> None:
    taken = bytes_beside_pytorch(rank.device) - rank.bytes_before
    rank.print({"kind": "memory", "after": after, "reported": rank.ctx.device_memory().total, "taken": taken})


def run(rank: Rank) -> None:
    print_memory(rank, "the join")
    heads, qkv, features = (shard(whole, rank.ctx.size) for whole in [HIDDEN, QKV, INTERMEDIATE])
    shapes = {
        "matmul_all_reduce": [(heads, HIDDEN), (features, HIDDEN)],
        "matmul_reduce_scatter": [(heads, HIDDEN), (features, HIDDEN)],
        "all_gather_matmul": [(HIDDEN, qkv), (HIDDEN, 2 * features)],
    }
    linears, (most_rows,) = [], rank.shrunk(PREFILL_ROWS)
    for op, pair in shapes.items():
        for k, n in pair:
            linears.append(linear := Linear(rank, op, k, n))
            seconds = linear.reserve(rank.ctx, most_rows)
            rank.print(linear.row("reserve", most_rows) | {"seconds": seconds, "connects": (k, n) == pair[0]})
        print_memory(rank, f"reserving {op}")
    with coc_ops.Context.from_env("plain", device=rank.device, unfused=True) as plain:
        for linear in linears:
            linear.reserve(plain, most_rows)
            for m in sorted(set(rank.shrunk(*ROWS))):
                rank.print(linear.compare(plain, m))
