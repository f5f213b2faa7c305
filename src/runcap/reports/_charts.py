"""The numbers behind the dashboard's charts. The page hands them to Plotly."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from runcap._money import NANOS_PER_USD, dollars
from runcap._status import Outcome, Reason, Status
from runcap._text import counted, printable
from runcap.reports._periods import Period, Unit
from runcap.reports._report import Report
from runcap.reports._timeline import Timeline
from runcap.store import CallRow

T = TypeVar("T")
Json = dict[str, Any]

MOST_SERIES = 6
MOST_POINTS = 1000
_NAME_CHARS = 40
_REASONS: dict[str, str] = {
    Reason.USD: "dollar limit",
    Reason.STEPS: "step limit",
    Reason.TOKENS: "token limit",
    Reason.SECONDS: "time limit",
    Reason.CALLS: "call limit",
    Reason.CHECK: "failed its check",
    Reason.RETRIES: "out of retries",
    Reason.PROVIDER: "provider error",
}


class Series(NamedTuple):
    name: str
    colour: str
    """A variable of the stylesheet."""
    nanos: int
    groups: list[str]


def tone(status: str) -> str:
    """A variable of the stylesheet."""
    if status in (Status.FAILED, Status.REJECTED):
        return "bad"
    return {"running": "live", "completed": "good"}.get(status, "warn")


def ending(status: str, reason: str | None) -> str:
    """How a run ended, in a word or two."""
    words = status if reason is None or reason == Reason.DONE else _REASONS.get(reason, reason)
    return words.replace("_", " ").capitalize()


def series_of(report: Report) -> list[Series]:
    """The dearest groups, and one for the rest. Colours go by name, so that a change of rank moves none."""
    names = [name for (name,), tally in report.groups.items() if tally.spend.nanos]
    shown = names if len(names) <= MOST_SERIES else names[: MOST_SERIES - 1]
    colours = {name: f"series-{place}" for place, name in enumerate(sorted(filter(None, shown)))}
    parts = [(name or f"no {report.headings[0]}", colours.get(name, "series-none"), [name]) for name in shown]
    if rest := names[len(shown) :]:
        parts.append((f"{len(rest):,} others", "series-rest", rest))
    return [
        Series(name, colour, sum(report.groups[group,].spend.nanos for group in groups), groups)
        for name, colour, groups in parts
    ]


def spend_chart(report: Report, series: list[Series], unit: Unit) -> Json:
    period, starts = report.period, []
    time = period.since
    while time < period.until:
        begins, ends = period.span(unit, time)
        starts.append(begins)
        time = max(ends, time + 1)
    bars = []
    for name, colour, _, groups in series:
        members = set(groups)
        by_group = (report.series.get(time, {}).items() for time in starts)
        nanos = [sum(amount for group, amount in pairs if group[0] in members) for pairs in by_group]
        name = printable(name[:_NAME_CHARS])
        bars.append({"name": name, "colour": colour, "usd": _usd(nanos), "text": [*map(dollars, nanos)]})
    return {"kind": "spend", "unit": unit, "x": [_clock(period, time) for time in starts], "series": bars}


def runs_chart(report: Report) -> Json:
    """A point per run. Of many, the dearest are all kept and the others are thinned evenly."""
    period, runs = report.period, [run for run in report.total.runs if run.spent_nanos]
    dearest = heapq.nlargest(MOST_POINTS // 10, runs, key=lambda run: run.spent_nanos)
    shown = {run.id: run for run in [*_thinned(runs), *dearest]}.values()
    spread = report.total.nanos_per_run
    return {
        "kind": "runs",
        "range": [_clock(period, period.span("hour", time)[end]) for end, time in enumerate(period[:2])],
        "thinned": len(shown) < len(runs),
        "marks": {"p50": spread.p50 / NANOS_PER_USD, "p99": spread.p99 / NANOS_PER_USD} if spread else {},
        "points": [
            {
                "id": run.id,
                "x": _clock(period, run.started),
                "usd": run.spent_nanos / NANOS_PER_USD,
                "tone": tone(run.status),
                "lines": [
                    printable(run.name[:_NAME_CHARS]) or run.kind,
                    f"{dollars(run.spent_nanos)} in {counted(run.steps, 'step')}",
                    ending(run.status, run.reason),
                ],
            }
            for run in shown
        ],
    }


def curve_chart(timeline: Timeline) -> Json:
    """The running total, call by call."""
    calls = [(m.source, m.total_nanos) for m in timeline.moments if isinstance(m.source, CallRow)]
    limit_nanos = timeline.run.limit_nanos
    return {
        "kind": "curve",
        "limit": limit_nanos
        and {"usd": limit_nanos / NANOS_PER_USD, "text": f"limit {dollars(limit_nanos)}"},
        "points": [
            {
                "x": number,
                "usd": total_nanos / NANOS_PER_USD,
                "own": call.nanos / NANOS_PER_USD,
                "tone": "accent" if call.outcome in (Outcome.OK, Outcome.PENDING) else "bad",
                "lines": [f"Call {number:,}", f"{dollars(call.nanos)}, making {dollars(total_nanos)}"],
            }
            for number, (call, total_nanos) in _thinned(list(enumerate(calls, 1)))
        ],
    }


def _thinned(items: Sequence[T]) -> Sequence[T]:
    """At most `MOST_POINTS` of them, evenly spaced, the last among them."""
    return items[:: -(len(items) // MOST_POINTS + 1)][::-1]


def _usd(nanos: list[int]) -> list[float]:
    return [amount / NANOS_PER_USD for amount in nanos]


def _clock(period: Period, time: float) -> str:
    """With no offset, so that the browser shows the time of the settings and not its own."""
    return f"{period.local(time):%Y-%m-%d %H:%M:%S}"
