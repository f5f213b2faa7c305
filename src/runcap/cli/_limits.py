"""`runcap limits`, `stop` and `reset`: what refuses calls, and the switches."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from runcap._errors import UsageError
from runcap._money import dollars, to_nanos, to_usd
from runcap._settings import FILE_NAME, load_settings
from runcap._status import Status
from runcap._text import counted, printable
from runcap.cli._options import Json
from runcap.cli._output import print_json, print_table
from runcap.cli._store import current_store
from runcap.store import ALL, Allowance, Breaker, Latch, zone_of

_AMOUNTS = ("ALLOWS", "USED", "HELD", "LEFT")


def limits(as_json: Json = False) -> None:
    """Show what is used and left of each standing limit, tripped latches and open breakers."""
    settings, store = load_settings(), current_store()
    allowances = [one for found in store.limits.in_use(settings.limits) for one in found]
    latches, breakers = store.ledger.latches(), store.breakers.open()
    tripped = {latch.name for latch in latches}
    if as_json:
        for allowance in allowances:
            print_json(_limit_as_json(allowance, tripped))
        for latch in latches:
            print_json({"kind": "latch", **latch._asdict(), "time": datetime.fromtimestamp(latch.time, UTC)})
        for breaker in breakers:
            until = datetime.fromtimestamp(breaker.open_until or 0, UTC)
            print_json({"kind": "breaker", **breaker._asdict(), "open_until": until})
        return
    if allowances:
        rows = (row for allowance in allowances for row in _rows(allowance, tripped))
        print_table(("LIMIT", *_AMOUNTS, "STARTS AGAIN", "STATE", "SET IN"), rows, right=_AMOUNTS)
    else:
        print(
            f'No standing limits. To set one, put this in {FILE_NAME}:\n\n[[limits]]\nper = "day"\nusd = 50'
        )
    refusing = [_latch_line(latch, settings.timezone) for latch in latches]
    refusing += [_breaker_line(breaker, store.database.now()) for breaker in breakers]
    if refusing:
        print("", *map(printable, refusing), "To allow calls again: runcap reset", sep="\n")


def _left(allowance: Allowance) -> tuple[int | None, int | None]:
    """Nanodollars and calls. What calls in flight hold is not left."""
    limit, used = allowance.limit, allowance.used
    return (
        None if limit.usd is None else max(0, to_nanos(limit.usd) - used.spent_nanos - used.held_nanos),
        None if limit.calls is None else max(0, limit.calls - used.calls),
    )


def _is_tripped(allowance: Allowance, tripped: set[str]) -> bool:
    return allowance.limit.latch and allowance.name in tripped


def _starts_again(allowance: Allowance) -> datetime:
    return datetime.fromtimestamp(allowance.period.ends, zone_of(allowance.limit.timezone))


def _rows(allowance: Allowance, tripped: set[str]) -> Iterator[list[object]]:
    limit, used = allowance.limit, allowance.used
    nanos, calls = _left(allowance)
    state = "tripped" if _is_tripped(allowance, tripped) else "used up" if 0 in (nanos, calls) else "ok"
    name = f"{allowance.name}(none)" if limit.each and not allowance.value else allowance.name
    rest = f"{_starts_again(allowance):%Y-%m-%d %H:%M %Z}", state, limit.source
    if limit.usd is not None and nanos is not None:
        yield [name, *map(dollars, (to_nanos(limit.usd), used.spent_nanos, used.held_nanos, nanos)), *rest]
    if limit.calls is not None:
        yield [name, counted(limit.calls, "call"), f"{used.calls:,}", None, f"{calls:,}", *rest]


def _limit_as_json(allowance: Allowance, tripped: set[str]) -> dict[str, Any]:
    limit, used = allowance.limit, allowance.used
    nanos, calls = _left(allowance)
    return {
        "kind": "limit",
        "name": allowance.name,
        "per": limit.per,
        "each": limit.each,
        "value": allowance.value or None,
        "usd": limit.usd,
        "used_usd": to_usd(used.spent_nanos),
        "held_usd": to_usd(used.held_nanos),
        "left_usd": None if nanos is None else to_usd(nanos),
        "calls": limit.calls,
        "used_calls": used.calls,
        "left_calls": calls,
        "latch": limit.latch,
        "tripped": _is_tripped(allowance, tripped),
        "ends": _starts_again(allowance),
        "source": limit.source,
    }


def _latch_line(latch: Latch, timezone: str | None) -> str:
    since = f"{datetime.fromtimestamp(latch.time, zone_of(timezone)):%Y-%m-%d %H:%M %Z}"
    if latch.name == ALL:
        return f"Every call is refused since `runcap stop --all` at {since}."
    return f"The tripwire {latch.name} was tripped on {latch.reason} by run {latch.run} at {since}."


def _breaker_line(breaker: Breaker, now: float) -> str:
    failures, seconds = counted(breaker.failures, "failure"), math.ceil(breaker.seconds_left(now))
    return f"The breaker for {breaker.name} is open after {failures} in a row, for {seconds} s more."


# Neither switch reads the settings: a broken file must not stand between a person and the stop.


def stop(
    run_id: Annotated[
        str | None, typer.Argument(metavar="RUN", help="Its id, the start of its id, or its key.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Stop every run, and refuse every call until `runcap reset`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Stop a run and its nested runs, in whichever process they are."""
    from runcap.runs import stop_all, stop_named

    if everything == (run_id is not None):
        raise UsageError("Name one run, as in `runcap stop RUN`, or stop them all with `runcap stop --all`.")
    if run_id is None:
        live = [run.id for run in stop_all()]
        message = f"Stopped {counted(len(live), 'run')}. Every call is refused until: runcap reset"
    else:
        current_store()  # so that a run whose process died is not taken for a live one
        run, was_queued = stop_named(run_id)
        live = [run.id] if run and run.status == Status.RUNNING else []
        if run is None or was_queued:
            message = printable(f"Took the job {run_id} off the queue. It is now listed by: runcap dead")
        elif live:
            message = f"Stopped run {run.id} at {dollars(run.spent_nanos)}. It makes no more calls."
        else:
            message = f"Run {run.id} had already ended ({run.status})."
    if as_json:
        print_json({"stopped": live, "latched": everything})
    else:
        print(message)


def reset(as_json: Json = False) -> None:
    """Clear tripped latches, `stop --all` and open breakers. Spend is kept."""
    cleared = current_store().ledger.reset()
    if as_json:
        print_json({"cleared": cleared})
    elif cleared:
        names = ", ".join("stop --all" if name == ALL else name for name in cleared)
        print(printable(f"Cleared: {names}. Spend is kept, so a limit that is used up still refuses calls."))
    else:
        print("Nothing was tripped. Spend is kept.")
