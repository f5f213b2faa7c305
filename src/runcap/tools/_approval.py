"""Whether a tool call needs a person's consent."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

log = logging.getLogger("runcap")

ApprovalRule = bool | Callable[..., object]


class _AllArguments(dict[str, Any]):
    """A call's arguments, for a rule whose one parameter is none of the tool's.

    That parameter may be misspelt, as in `lambda too: too == "Ada"`. A plain dict would compare as unequal
    and let every call through, so this one raises.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            raise TypeError(f"The rule's parameter is not one of the call's arguments: {', '.join(self)}.")
        return super().__eq__(other)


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
        return rule(_AllArguments(values))
    given = {one.name: values[one.name] for one in parameters if one.name in values}
    # An MCP tool's optional argument may be missing.
    return rule(**dict.fromkeys(name for name in required if name in names) | given)
