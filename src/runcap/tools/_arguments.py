"""What a call brings to a tool, and how the model is told that its part was wrong."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MAX_PROBLEMS = 10
MAX_PROBLEM_CHARS = 400


@dataclass(frozen=True)
class Context:
    """Given to a tool's parameter of this type. The model never sees it."""

    run_id: str
    call_id: str
    value: Any = None
    """The `context` that the run's caller passed."""


class BadArguments(ValueError):
    """A call's arguments do not fit the tool. The text is written for the model."""


def bad_arguments(problems: Iterable[str], names: Iterable[str]) -> BadArguments:
    """One message for all of a call's problems. It is bounded, since they quote the model's input."""
    found = list(dict.fromkeys(problems))
    shown = [text if len(text) <= MAX_PROBLEM_CHARS else f"{text[:MAX_PROBLEM_CHARS]}…" for text in found]
    if len(found) > MAX_PROBLEMS:
        shown[MAX_PROBLEMS:] = [f"and {len(found) - MAX_PROBLEMS} more"]
    takes = ", ".join(names) or "no arguments"
    return BadArguments(f"Invalid arguments: {'; '.join(shown)}. This tool takes: {takes}.")


def place(path: Iterable[int | str]) -> str:
    """Where in the arguments a problem is, such as `items[0].price`."""
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return repr(text[1:]) if text else "the arguments"
