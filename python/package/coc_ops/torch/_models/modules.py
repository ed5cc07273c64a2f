"""Ways to look at a module and to change what it does, without a copy of its parameters."""

from __future__ import annotations

import functools
from typing import Any

import torch

_RECORDER = "transformers.utils.output_capturing"


def is_watched(module: torch.nn.Module) -> bool:
    """Whether a call of it runs more than its class's `forward` and transformers' recording of outputs."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if "forward" in module.__dict__ or module._compiled_call_impl is not None:
        return True
    hooks = module._forward_hooks
    return bool(hooks) and any(getattr(hook, "__module__", "") != _RECORDER for hook in hooks.values())


class Overlay:
    """Stands for `module` as the `self` of its class's `forward`, with other values for some `attributes`.

    It changes nothing, so threads can share the module, and Dynamo can trace it within a checkpoint.
    """

    # Dynamo looks at an instance before `__init__` has run.
    _module: Any = None
    _attributes: Any = ()

    def __init__(self, module: torch.nn.Module, attributes: dict[str, Any]) -> None:
        self._module, self._attributes = module, attributes

    def __getattr__(self, name: str) -> Any:
        return self._attributes[name] if name in self._attributes else getattr(self._module, name)


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def call_without(block: torch.nn.Module, child: str, /, *args: Any, **kwargs: Any) -> Any:
    """What `block` returns if its `child` passes its input on."""
    return type(block).forward(Overlay(block, {child: _unchanged}), *args, **kwargs)


def extend(instance: Any, mixin: type, **attributes: object) -> None:
    """Puts `mixin` in front of the class of `instance`, which stays an instance of that class."""
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, instance.__class__)
    vars(instance).update(attributes)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    # transformers looks a class up by its name and its module, and saves its name in a config.
    return type(base.__name__, (mixin, base), {"__module__": base.__module__, "_coc_base": base})
