"""`--hide-keys`: the child gets stand-ins, and only its gateway has the real keys."""

import contextlib
import ctypes
import secrets
from collections.abc import Collection, Mapping

from runcap.gateway._clients import CLIENT_SETTINGS

_UNRELAYED_KEYS = (
    *("ANTHROPIC_AWS_API_KEY", "ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"),
    *("AWS_BEARER_TOKEN_BEDROCK", "AI_GATEWAY_API_KEY", "CEREBRAS_API_KEY", "COHERE_API_KEY"),
    *("DEEPINFRA_API_KEY", "FIREWORKS_API_KEY", "OPENCODE_API_KEY", "PERPLEXITY_API_KEY", "TOGETHER_API_KEY"),
)
"""The gateway relays to none of these, so a call with one would go around the cap."""
_ENDING = "stand-in-for-a-hidden-key"
"""Claude Code asks the person to approve each key whose last 20 characters are new to it."""
_SHORTEST_REAL_KEY = 16
"""A shorter one is a dummy for a local server, such as "none", and may occur in any other variable."""
_PR_SET_DUMPABLE = 4


class HiddenKeys:
    def __init__(self, environment: Mapping[str, str], more_variables: Collection[str]) -> None:
        names = {*more_variables, *_UNRELAYED_KEYS, *(key for one in CLIENT_SETTINGS for key in one.keys)}
        self._real = {name: key for name in names if (key := environment.get(name, "").strip())}
        self._stand_ins = {key: f"runcap-{secrets.token_hex(12)}-{_ENDING}" for key in self._real.values()}
        self.environment = {name: self._hidden(name, value) for name, value in environment.items()}
        _close_own_environment()

    def real_keys(self, variables: Collection[str]) -> dict[str, str]:
        """The keys in these variables, by their stand-ins."""
        return {self._stand_ins[key]: key for name, key in self._real.items() if name in variables}

    def _hidden(self, name: str, value: str) -> str:
        if name in self._real:
            return self._stand_ins[self._real[name]]
        for key, stand_in in self._stand_ins.items():
            if len(key) >= _SHORTEST_REAL_KEY or (key == value and "KEY" in name):
                value = value.replace(key, stand_in)
        return value


def _close_own_environment() -> None:
    """On Linux, keep the child from reading our environment in /proc."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
