"""Whether a tool call needs a person's consent."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

log = logging.getLogger("runcap")

ApprovalRule = bool | Callable[..., object]


def needs_approval(
    rule: Callable[..., object], tool: str, values: Mapping[str, Any], names: Collection[str]
) -> bool:
    """`values` are the call's arguments, and `names` are all that the tool takes.

    A rule that fails asks for approval, since a mistake in it must not let a call through.
    """
    try:
        return bool(_apply(rule, values, names))
    except Exception:
        log.exception("The approval rule of the tool %s raised, so this call needs approval.", tool)
        return True


def _apply(rule: Callable[..., object], values: Mapping[str, Any], names: Collection[str]) -> object:
    """Give the rule the arguments that it names. A lone parameter of another name gets them as a dict."""
    parameters = list(inspect.signature(rule).parameters.values())
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        return rule(**values)
    required = [one.name for one in parameters if one.default is one.empty]
    if len(required) == 1 and required[0] not in names and required[0] not in values:
        return rule(dict(values))
    given = {one.name: values[one.name] for one in parameters if one.name in values}
    # An MCP tool's optional argument may be missing.
    return rule(**dict.fromkeys(name for name in required if name in names) | given)
