"""The plugin for vLLM.

vLLM logs an error from importing a plugin and goes on without it, so all the work is in `register`.
"""

from __future__ import annotations

import sys

from .. import _environment


def register() -> None:
    """The entry point. vLLM calls it in each of its processes, perhaps more than once."""
    try:
        if _environment.flag("COC_VLLM", False) and f"{__name__}._linear" not in sys.modules:
            from . import _hooks

            _hooks.check()
            from . import _linear

            _linear.install()
    except BaseException:
        # vLLM counts its plugins as loaded before it calls them. If this error were caught, the next engine
        # of this process, or of a forked one, would start without us.
        if plugins := sys.modules.get("vllm.plugins"):
            vars(plugins)["plugins_loaded"] = False
        raise
