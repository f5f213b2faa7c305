"""How a stop names whose limit it was, and how to go on."""

from collections.abc import Sequence

from runcap._errors import Stopped
from runcap._status import Reason
from runcap.store import RunRow

_SET_BY = {"cap": "Raise {} in runcap.cap()", "exec": "Raise --{}", "gateway": "Raise the gateway's --{}"}


def scope_of(run: RunRow, asker: str) -> str:
    return "run" if run.id == asker else f"ancestor:{run.id}"


def whose(run: RunRow, asker: str) -> str:
    return "The run's" if run.id == asker else f"The enclosing run {run.id}'s"


def how_to_raise(run: RunRow, limit: Reason) -> str:
    if run.kind == "agent":
        return f"To go on, resume with a higher limit: runcap resume {run.id} --{limit} N"
    return f"{_SET_BY[run.kind].format(limit)} to go on."


def stop_of(family: Sequence[RunRow]) -> Stopped | None:
    """The stop that binds the first of these runs. An ancestor's comes first: resuming cannot clear it."""
    for run in reversed(family):
        if run.stop_reason:
            reason, scope, message = Reason(run.stop_reason), run.stop_scope or "run", run.stop_message or ""
            if run is family[0]:
                return Stopped(message, reason, scope)
            scope = f"ancestor:{run.id}" if scope == "run" else scope
            return Stopped(f"The enclosing run {run.id} was stopped. {message}", reason, scope)
    return None
