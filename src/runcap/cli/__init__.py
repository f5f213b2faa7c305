"""The `runcap` command. Its modules parse and print; each is imported only when its command is wanted."""

import importlib
import sys
from collections.abc import Iterable

import typer

from runcap._errors import RuncapError, Stopped
from runcap._status import Reason
from runcap.cli._output import EXIT_FAILED, EXIT_GUARD, EXIT_USAGE, say

_COMMANDS = {
    "run": "_run:run",
    "resume": "_run:resume",
    "exec": "_gateway:exec_",
    "gateway": "_gateway:gateway",
    "demo": "_demo:demo",
    "runs": "_runs:runs",
    "show": "_show:show",
    "log": "_runs:log",
    "stop": "_limits:stop",
    "limits": "_limits:limits",
    "reset": "_limits:reset",
    "prices": "_prices:prices",
    "report": "_report:report",
    "dashboard": "_report:dashboard",
    "alerts": "_alerts:alerts",
    "submit": "_jobs:submit",
    "worker": "_jobs:worker",
    "dead": "_jobs:dead",
    "replay": "_replay:replay",
    "check": "_upkeep:check",
    "prune": "_upkeep:prune",
}
_TAKES_A_COMMAND = {"allow_interspersed_args": False}


def build_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        name="runcap", add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )
    app.callback()(_root)
    for name in names:
        module, function = _COMMANDS[name].split(":")
        command = getattr(importlib.import_module(f"runcap.cli.{module}"), function)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings=_TAKES_A_COMMAND if name == "exec" else {})(command)
    return app


def _root() -> None:
    """Hard ceilings for LLM agents: no endless loops, no overspending, no lost work."""


def main() -> None:
    named = [name for name in sys.argv[1:2] if name in _COMMANDS]
    try:
        build_app(named or _COMMANDS)(prog_name="runcap")
    except Stopped as stop:
        say(f"runcap: {stop}")
        sys.exit(EXIT_FAILED if stop.reason == Reason.STORE else EXIT_GUARD)
    except RuncapError as error:
        say(f"runcap: {error}")
        sys.exit(EXIT_USAGE)
