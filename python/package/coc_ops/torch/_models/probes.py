"""Finds out what a module computes by running its own `forward` on small random stand-ins for its parts.

The names of its attributes only suggest that. A probe reads no weight, and draws from no global generator.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from .._epilogue import ACTIVATIONS
from .modules import Overlay, call_without

_Found = TypeVar("_Found")
_TOKENS = 3
_GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "sigmoid")


def _probe(function: Callable[..., _Found]) -> Callable[..., _Found | None]:
    """A module that cannot run on the stand-ins has proved nothing, so the result is then None."""

    @functools.wraps(function)
    def run(module: torch.nn.Module, *arguments: Any) -> _Found | None:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            try:
                with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)
                    return function(module, *arguments)
            except Exception:
                logging.getLogger("coc_ops").debug("a probe of %s failed", type(module), exc_info=True)
                return None

    return run


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _same(first: torch.Tensor, second: torch.Tensor, tolerance: float = 1e-4) -> bool:
    return bool(first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance))


def _variant(module: torch.nn.Module, attributes: dict[str, Any]) -> Any:
    """A module that shares everything with `module` but `attributes`, which may name children."""
    made = object.__new__(type(module))
    vars(made).update(vars(module) | attributes)
    return made


def _mimic(module: torch.nn.Module, without: tuple[str, ...] = ()) -> Any:
    """A copy of `module` with random parameters and no hooks, less the children `without`."""
    mimic = torch.nn.Module()
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter.dim() > 1:
            raise ValueError(f"{name} is a matrix that the plan does not shard")
        own = None if parameter is None else torch.nn.Parameter(_random(*parameter.shape))
        mimic.register_parameter(name, own)
    for name, buffer in module._buffers.items():
        mimic.register_buffer(name, buffer.float().cpu() if buffer.is_floating_point() else buffer.cpu())
    for name, child in module._modules.items():
        if name not in without:
            mimic._modules[name] = None if child is None else _mimic(child)
    if hasattr(module, "config"):
        mimic.config = copy.deepcopy(module.config)
        mimic.config._attn_implementation = "eager"
    return _variant(module, vars(mimic)).eval()


class _Run:
    """One call of a block, with stand-ins for its linears: they note their inputs, and return `outputs`."""

    def __init__(
        self,
        block: Any,
        outputs: Mapping[str, torch.Tensor],
        x: torch.Tensor,
        keywords: Mapping[str, object],
        attributes: Mapping[str, int],
    ) -> None:
        self.inputs: dict[str, torch.Tensor] = {}

        def linear(name: str, input: torch.Tensor) -> torch.Tensor:
            if name in self.inputs:
                raise ValueError(f"{name} is called twice")
            self.inputs[name] = input
            return outputs[name]

        linears = {name: functools.partial(linear, name) for name in outputs}
        self.block = _variant(block, {**linears, **attributes})
        before = dict(vars(self.block))
        self.result = self.block.forward(x, **keywords)
        self.sets_attributes = any(before.get(name) is not it for name, it in vars(self.block).items())
        self.output = _first(self.result)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _keywords(block: Any, rotated: int) -> dict[str, object]:
    """What an attention layer needs besides its input."""
    _, *parameters = inspect.signature(block.forward).parameters.values()
    named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    keywords: dict[str, object] = {it.name: None for it in named if it.default is it.empty}
    known = {
        "position_embeddings": (_random(1, _TOKENS, rotated), _random(1, _TOKENS, rotated)),
        "position_ids": torch.arange(_TOKENS)[None],
    }
    return keywords | {it.name: known[it.name] for it in named if it.name in known}


class Divisible(NamedTuple):
    """What holds of a block that can be divided."""

    shared: set[str]
    """The children with parameters that work on a rank's features, and so get only a part of their gradient."""
    ends_in_row: bool
    """Whether it returns the row-parallel linear's output as it is, and can be called without that linear."""


@_probe
def divisible(
    block: Any, head_dim: int, row: str, shards: Mapping[str, list[range]], attributes: list[dict[str, int]]
) -> Divisible | None:
    """Whether each rank gets its `shards` of the input of `row` from those of the other linears' outputs.

    On each rank, the block has that rank's `attributes`. `head_dim` is 0 unless it is an attention layer.
    """
    mimic, linears = _mimic(block, tuple(shards)), {name: getattr(block, name) for name in shards}
    columns = [name for name in shards if name != row]
    x = _random(1, _TOKENS, linears[columns[0]].in_features).requires_grad_()
    outputs = {name: _random(1, _TOKENS, linear.out_features) for name, linear in linears.items()}

    try:
        whole = _Run(mimic, outputs, x, keywords := _keywords(block, head_dim), {})
    except RuntimeError:
        # Some models rotate only a part of each head.
        width = int(head_dim * block.config.rope_parameters["partial_rotary_factor"])
        whole = _Run(mimic, outputs, x, keywords := _keywords(block, width), {})
    # Nothing would gather the attention weights of a layer whose heads are unknown.
    if not head_dim and isinstance(whole.result, tuple):
        return None

    for rank, own in enumerate(attributes):
        kept = {name: slice(ranges[rank].start, ranges[rank].stop) for name, ranges in shards.items()}
        parts = {name: outputs[name][..., kept[name]].contiguous() for name in columns}
        run = _Run(mimic, outputs | parts, x, keywords, own)
        expected = whole.inputs | {row: whole.inputs[row][..., kept[row]]}
        if not (
            all(_same(run.inputs[it], expected[it]) for it in shards) and _same(run.output, whole.output)
        ):
            return None

    if whole.inputs[row].requires_grad:
        whole.inputs[row].sum().backward()
    shared = {name.rpartition(".")[0] for name, it in mimic.named_parameters() if it.grad is not None}
    for child in map(mimic.get_submodule, shared - {""}):
        detached = {name: it.detach() for name, it in child.named_parameters(recurse=False)}
        child.forward = functools.partial(type(child).forward, Overlay(child, detached))
    # Nothing would sum a gradient that still flows: to a parameter, or to the input past the linears.
    if _Run(mimic, outputs, x, keywords, {}).inputs[row].requires_grad:
        return None
    return Divisible(shared, bool(_ends_in_row(mimic.train(), row, outputs, x, keywords)))


@_probe
def _ends_in_row(
    mimic: Any, row: str, outputs: Mapping[str, torch.Tensor], x: torch.Tensor, keywords: Mapping[str, object]
) -> bool:
    run = _Run(mimic, outputs, x, keywords, {})
    run.inputs.clear()
    call_without(run.block, row, x, **keywords)
    return run.output is outputs[row] and row not in run.inputs and not run.sets_attributes


@_probe
def gate(block: Any, columns: tuple[str, str], row: str) -> tuple[str, str, str] | None:
    """The gate, the up and the activation, if the block is `row(activation(gate(x)) * up(x))` and no more."""
    mimic = _mimic(block, (*columns, row)).train()
    if any(True for _ in mimic.parameters()) or len(inspect.signature(block.forward).parameters) > 1:
        return None
    # Large values show a clamp.
    sizes = torch.tensor([1, 10, 1e4], dtype=torch.float64)[:, None]
    outputs = {name: sizes * _random(1, len(sizes), 64) for name in (*columns, row)}
    x = _random(1, len(sizes), 64)
    run = _Run(mimic, outputs, x, {}, {})
    if run.result is not outputs[row] or any(run.inputs[name] is not x for name in columns):
        return None
    for gate, up in (columns, columns[::-1]):
        for name in _GATE_ACTIVATIONS:
            if _same(run.inputs[row], ACTIVATIONS[name](outputs[gate]) * outputs[up], 1e-7):
                return gate, up, name
    return None


@_probe
def rms_norm(norm: Any) -> dict[str, float] | None:
    """The ops' keywords that compute `norm` from its weight, if any do."""
    mimic = _mimic(norm).train()
    eps = next(getattr(norm, name) for name in ("variance_epsilon", "eps") if hasattr(norm, name))
    # The first row is as small as eps, and the mean of none is 0.
    x = torch.tensor([eps**0.5, 1, 100], dtype=torch.float32)[:, None] * (_random(3, len(norm.weight)) + 1)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    for offset in (0.0, 1.0):
        if _same(mimic.forward(x), normed * (offset + mimic.weight)):
            return {"norm_eps": eps, "norm_offset": offset}
    return None


@_probe
def is_lookup(embedding: Any) -> bool:
    """Whether each token's output depends on its own row of the weight, and on nothing else that is learnt."""
    if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
        return False
    weight, tokens = _random(8, embedding.embedding_dim), torch.tensor([[5, 0, 7, 5, 2]])
    first, second = (
        _variant(embedding, {"_parameters": {"weight": rows}, "padding_idx": None, "_buffers": buffers})
        for rows in (weight, weight[tokens[0]])
        for buffers in [{name: buffer.cpu() for name, buffer in embedding._buffers.items()}]
    )
    is_alone = len(list(embedding.parameters())) == 1
    return is_alone and _same(first.forward(tokens), second.forward(torch.arange(5)[None]))


@_probe
def layer_norms(layer: Any, orders: list[tuple[str | None, ...]]) -> tuple[str | None, ...] | None:
    """Which of `orders` names the norms before and after the attention of `layer`, and before and after its MLP.

    Each of those two must add to the residual, and the attention must get all of the layer's keywords.
    """
    mixes = {name: _random(8, 8) for name in layer._modules}
    first, *names = inspect.signature(layer.forward).parameters
    keywords, passed = {name: object() for name in [*names, "another"]}, {}

    def child(name: str | None, x: torch.Tensor) -> torch.Tensor:
        return x if name is None else torch.sin(x @ mixes[name])

    def attention(hidden_states: torch.Tensor, **given: object) -> tuple[torch.Tensor, None]:
        passed.update(given)
        return child("self_attn", hidden_states), None

    children = {name: functools.partial(child, name) for name in mixes} | {"self_attn": attention}
    mimic = _variant(layer, {**children, "training": True, "gradient_checkpointing": False})
    x = _random(1, _TOKENS, 8)
    output = mimic.forward(x, **keywords)
    if first != "hidden_states" or passed != keywords or layer._parameters:
        return None
    for order in orders:
        with contextlib.suppress(KeyError):
            h = x + child(order[1], child("self_attn", child(order[0], x)))
            if _same(output, h + child(order[3], child("mlp", child(order[2], h)))):
                return order
    return None
