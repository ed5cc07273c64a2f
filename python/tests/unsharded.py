"""Calls of `coc_ops.torch` on seeded data, beside the unsharded model in float64."""

import dataclasses
import itertools

import coc_ops
import coc_ops.torch as coc
import torch
from torch.nn import functional

GATHERS = ("all_gather_matmul", "all_gather_matmul_v2", "all_gather")
SCATTERS = ("matmul_reduce_scatter", "reduce_scatter")
SUMS = ("matmul_all_reduce", "all_reduce")
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "leaky_relu": lambda x: torch.maximum(x, x / 100),
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def close(actual, expected, dtype, label=None):
    assert actual.shape == expected.shape, (label, actual.shape, expected.shape)
    bound = TOLERANCES[dtype] * (expected.abs() + expected.square().mean().sqrt())
    assert ((actual.double() - expected).abs() <= bound).all(), (label, actual, expected)


@dataclasses.dataclass
class Layer:
    """One call on all ranks. Each rank makes every rank's operands, and so can compute the whole model."""

    op: str
    size: int
    leading: tuple = (6,)
    dim: int = 0
    counts: list = None
    bias: bool = False
    activation: str = None
    gated: bool = False
    residual: bool = False
    norm: bool = False
    uneven: bool = False
    dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype = None

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(0)
        op, ranks = self.op, range(self.size)
        total = (*self.leading, 4)[self.dim]
        self.blocks = self.counts or [
            len(range(total)[coc_ops.row_block(total, self.size, r)]) for r in ranks
        ]
        # A sum's ranks share their bias and norm weight. Other ranks have their own.
        is_sum = op in SUMS + SCATTERS
        ks = [4 + r * (self.uneven and is_sum) for r in ranks]
        ns = [6 + 2 * r * (self.uneven and not is_sum) if "matmul" in op else 4 for r in ranks]
        self.leaves = {"x": [self.leaf(*self.shape(r, k, op in GATHERS)) for r, k in enumerate(ks)]}
        if "matmul" in op:
            self.leaves["weight"] = [self.leaf(n, k) for n, k in zip(ns, ks)]
        widths = [n // 2 if self.gated else n for n in ns]
        for name, wanted, sizes in [("bias", self.bias, ns), ("norm_weight", self.norm, widths)]:
            if wanted:
                self.leaves[name] = [self.leaf(sizes[0])] * self.size if is_sum else [*map(self.leaf, sizes)]
        if self.residual:
            own = [self.leaf(*self.shape(r, n, op in SCATTERS)) for r, n in enumerate(widths)]
            self.leaves["residual"] = own[:1] * self.size if op in SUMS else own
        self.expected = [self.unsharded(rank) for rank in ranks]
        is_shared = op in (*SUMS, "all_gather")
        self.seeds = [[self.random(*it.shape) for it in results] for results in self.expected]
        if is_shared:
            self.seeds = self.seeds[:1] * self.size
        distinct = slice(1 if is_shared else None)
        torch.autograd.backward(*([*itertools.chain(*it[distinct])] for it in (self.expected, self.seeds)))

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype).double()

    def leaf(self, *shape):
        return self.random(*shape).requires_grad_()

    def shape(self, rank, width, is_block):
        shape = [*self.leading, width]
        if is_block:
            shape[self.dim] = self.blocks[rank]
        return shape

    def unsharded(self, rank):
        xs, own = self.leaves["x"], {name: leaves[rank] for name, leaves in self.leaves.items()}
        whole = torch.cat(xs, self.dim) if self.op in GATHERS else own["x"]
        if self.op in SUMS + SCATTERS:
            y = (
                functional.linear(torch.cat(xs, -1), torch.cat(self.leaves["weight"], 1))
                if "weight" in own
                else sum(xs)
            )
        else:
            y = functional.linear(whole, own["weight"]) if "weight" in own else whole
        if self.op in SCATTERS:
            y = y.split(self.blocks, self.dim)[rank]
        y, activate = y + own.get("bias", 0), ACTIVATIONS[self.activation]
        y = activate(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1] if self.gated else activate(y)
        h = y = y + own.get("residual", 0)
        if self.norm:
            y = functional.rms_norm(h, h.shape[-1:], 1 + own["norm_weight"], 1e-3)
        return [y, h] if self.residual else [y, whole] if self.op.endswith("_v2") else [y]

    def operands(self, rank):
        return {name: it[rank].detach().to(self.dtype).requires_grad_() for name, it in self.leaves.items()}

    def keywords(self):
        names = "dim", "counts", "activation", "gated", "uneven", "output_dtype"
        keywords = {name: getattr(self, name) for name in names if getattr(self, name)}
        if self.op in GATHERS and len(set(self.blocks)) > 1:
            keywords["counts"] = self.blocks
        return {**keywords, "norm_eps": 1e-3, "norm_offset": 1.0} if self.norm else keywords

    def function(self):
        op, keywords = getattr(coc, self.op), self.keywords()
        return lambda operands: op(**operands, **keywords)

    def check(self, rank, operands, results):
        """Checks the results, and returns their part of the loss."""
        results = results if isinstance(results, tuple) else [results]
        assert len(results) == len(self.expected[rank])
        assert results[0].dtype == (self.output_dtype or self.dtype)
        for name, operand in operands.items():
            assert torch.equal(operand.double(), self.leaves[name][rank]), f"{name} has changed"
        for result, expected in zip(results, self.expected[rank]):
            assert result.is_contiguous()
            close(result, expected, self.dtype, self)
        return sum((result * seed).sum() for result, seed in zip(results, self.seeds[rank]))

    def check_gradients(self, rank, operands):
        for name, operand in operands.items():
            close(operand.grad, self.leaves[name][rank].grad, self.dtype, (self, name))


def every_op(size):
    """Each op bare, and with all of its keywords."""
    ends = {"residual": True, "norm": True}
    linear = {"bias": True, "activation": "silu", "uneven": True}
    divided = {
        "leading": (2, 5),
        "dim": 1,
        "counts": [5, *[0] * (size - 1)] if size < 2 else [*[1] * (size - 1), 6 - size],
    }
    keywords = {
        "pure_matmul": {**linear, **ends, "gated": True},
        "matmul_all_reduce": {**linear, **ends},
        "matmul_reduce_scatter": {**linear, **ends, **divided},
        "all_gather_matmul": {**linear, **divided, "gated": True},
        "all_gather_matmul_v2": {**linear, **divided, "gated": True},
        "all_reduce": ends,
        "reduce_scatter": {**ends, **divided},
        "all_gather": divided,
    }
    return [Layer(op, size, **it) for op, all_of_them in keywords.items() for it in ({}, all_of_them)]


def many(size):
    """Each keyword alone, shapes that do not divide, empty ones, and 16 bits."""
    yield from every_op(size)
    for activation in ACTIVATIONS:
        yield Layer("matmul_all_reduce", size, bias=True, activation=activation)
    yield Layer("pure_matmul", size, gated=True)
    yield Layer("pure_matmul", size, leading=(), bias=True)
    for op in ("pure_matmul", *SUMS, *SCATTERS):
        yield Layer(op, size, residual=True)
        yield Layer(op, size, norm=True)
    for op in GATHERS + SCATTERS:
        for leading, dim in [((5,), 0), ((1,), 0), ((0,), 0), ((5, 2), 0), ((1, 5), 1), ((2, 6, 3), -3)]:
            yield Layer(op, size, leading, dim, bias="matmul" in op)
        yield Layer(op, size, (3, 2), counts=[*[0] * (size - 1), 3])
    for op, leading in itertools.product(("all_gather", "reduce_scatter"), [(), (3,), (2, 3)]):
        yield Layer(op, size, leading, -1)
    for layer, dtype in itertools.product(every_op(size), (torch.float16, torch.bfloat16)):
        yield dataclasses.replace(layer, dtype=dtype)
    for op in ("pure_matmul", "all_gather_matmul_v2", *SUMS, *SCATTERS):
        yield Layer(op, size, dtype=torch.bfloat16, output_dtype=torch.float32)
