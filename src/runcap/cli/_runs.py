"""`runcap runs` and `runcap log`: the store's runs and calls, streamed."""

import sys
from collections.abc import Iterator
from datetime import datetime, tzinfo
from itertools import chain, islice
from typing import Annotated

import typer

from runcap._money import dollars, to_usd
from runcap._settings import load_settings
from runcap._text import counted
from runcap.cli._options import Json
from runcap.cli._output import print_json, print_table, say
from runcap.cli._store import current_store
from runcap.reports._timeline import run_fields
from runcap.store import CallRow, RunRow, zone_of

TERMINAL_RUNS = 30
_TASK_CHARS = 48
_RUN_HEADINGS = ("RUN", "STARTED", "STATUS", "STEPS", "SPENT", "CAP", "KEY", "TASK")
_CALL_NUMBERS = ("STEP", "TRY", "IN", "CACHED", "OUT", "USD", "TOTAL")
_CALL_HEADINGS = ("TIME", "RUN", "MODEL", *_CALL_NUMBERS, "BASIS", "OUTCOME")


def runs(
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**9, metavar="N", help=f"How many. {TERMINAL_RUNS} on a terminal, else all."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    zone, store = zone_of(load_settings().timezone), current_store()
    if limit is None and sys.stdout.isatty() and not as_json:
        limit = TERMINAL_RUNS
    rows, now = store.runs.latest(), store.database.now()
    shown = islice(rows, limit)
    if as_json:
        for row in shown:
            print_json(run_fields(row, now))
    elif first := next(shown, None):
        cells = (_run_cells(row, zone) for row in chain([first], shown))
        print_table(_RUN_HEADINGS, cells, right=("STEPS", "SPENT", "CAP"))
        if next(rows, None):
            say("There are older runs. To list more: runcap runs --limit N")
    else:
        say(f"No runs yet in {store.database.name}.")


def _run_cells(run: RunRow, zone: tzinfo) -> list[object]:
    task = " ".join((run.task or f"({run.kind})").split())
    return [
        run.id,
        _local(run.started, zone),
        run.status if run.reason in (None, "done") else f"{run.status} ({run.reason})",
        run.steps,
        dollars(run.spent_nanos),
        "none" if run.limit_nanos is None else dollars(run.limit_nanos),
        _shortened(run.key or ""),
        _shortened(task),
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _TASK_CHARS else f"{text[: _TASK_CHARS - 3]}..."


def log(
    run_id: Annotated[
        str | None, typer.Argument(metavar="RUN", help="Only this run's calls, and its nested runs'.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List every HTTP attempt and its cost, oldest first."""
    zone, store = zone_of(load_settings().timezone), current_store()
    calls = store.ledger.calls(None if run_id is None else store.runs.find(run_id).id)
    if as_json:
        for call in calls:
            print_json(vars(call.public()))
    elif first := next(calls, None):
        _print_calls(chain([first], calls), zone)
    else:
        say(f"No calls yet in {store.database.name}." if run_id is None else "That run has made no calls.")


def _print_calls(calls: Iterator[CallRow], zone: tzinfo) -> None:
    count = nanos = 0

    def cells(call: CallRow) -> list[object]:
        nonlocal count, nanos
        count, nanos = count + 1, nanos + call.nanos
        tokens = (f"{n:,}" for n in (call.input_tokens, call.cache_read_tokens, call.output_tokens))
        money = (f"{to_usd(n):.6f}" for n in (call.nanos, call.total_nanos))
        when = _local(call.time, zone)
        return [
            when,
            call.run,
            call.model,
            call.step,
            call.attempt,
            *tokens,
            *money,
            call.basis,
            call.outcome,
        ]

    print_table(_CALL_HEADINGS, map(cells, calls), right=_CALL_NUMBERS)
    sys.stdout.flush()
    say(f"{counted(count, 'call')}, {dollars(nanos)}.")


def _local(time: float, zone: tzinfo) -> str:
    return f"{datetime.fromtimestamp(time, zone):%Y-%m-%d %H:%M:%S}"
