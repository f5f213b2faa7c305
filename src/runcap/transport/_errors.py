"""Getting a refusal through the SDKs unchanged."""

import sys
from functools import cache

from runcap._errors import Stopped


def for_sdk(stop: Stopped) -> Stopped:
    """Anthropic's SDK retries and rewraps any exception but its own, so the stop becomes one of its own."""
    if "anthropic" not in sys.modules:
        return stop
    twin = _anthropic_stopped()(stop.message, stop.reason)
    vars(twin).update(vars(stop))
    return twin


@cache
def _anthropic_stopped() -> type[Stopped]:
    from anthropic import AnthropicError

    return type("Stopped", (Stopped, AnthropicError), {"__module__": "runcap"})
