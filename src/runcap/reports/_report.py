"""A period's spend and runs, in all and by group.

Money is summed from calls, by the time of each. Runs are those that began in the period, and each
piece of work counts once: a sub-agent is part of the run that started it, and a cap that only
encloses other runs is passed over for them.
"""

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from runcap._status import Status
from runcap.reports._periods import Period, Unit
from runcap.store import RunBrief, RunRow, Slice, Spend, Store, first_call_time, runs_started, spend_slices

DEAREST_RUNS = 8
LABEL = "label:"
"""Marks a label whose name is also that of another grouping."""


class Spread(NamedTuple):
    p50: int
    p99: int
    max: int


def rank(count: int, percent: int) -> int:
    """The index of a percentile among sorted values, by nearest rank: always a value that occurred."""
    return math.ceil(count * percent / 100) - 1


def _spread(values: Sequence[int]) -> Spread | None:
    ordered = sorted(values)
    return Spread(*(ordered[rank(len(ordered), percent)] for percent in (50, 99, 100))) if ordered else None


@dataclass
class Tally:
    spend: Spend = field(default_factory=Spend)
    runs: list[RunBrief] = field(default_factory=list)

    @property
    def unfinished(self) -> int:
        """The runs that ended in any way but `completed`."""
        return sum(run.status not in (Status.COMPLETED, Status.RUNNING) for run in self.runs)

    @property
    def nanos_per_run(self) -> Spread | None:
        return _spread([run.spent_nanos for run in self.runs])

    @property
    def steps_per_run(self) -> Spread | None:
        return _spread([run.steps for run in self.runs])


class Ended(NamedTuple):
    status: str
    reason: str | None
    runs: int
    nanos: int
    nested_runs: int


@dataclass
class Report:
    period: Period
    by: str
    total: Tally = field(default_factory=Tally)
    groups: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    """Hours and days in order; anything else dearest first. Calls without the label are under ""."""
    series: dict[float, Counter[str]] = field(default_factory=dict)
    """Nanodollars by group, for the start of each hour or day that had a call."""
    watched: dict[str, Spend] = field(default_factory=lambda: defaultdict(Spend))
    """The calls that watch mode would have refused, by reason."""
    label_names: set[str] = field(default_factory=set)
    nested_runs: int = 0
    endings: list[Ended] = field(default_factory=list)
    dearest: list[RunRow] = field(default_factory=list)

    @property
    def label(self) -> str | None:
        """The label that it is grouped by, if any."""
        return None if self.by in ("hour", "day", "model") else self.by.removeprefix(LABEL)


def build_report(
    store: Store, period: Period, by: str = "day", only: Mapping[str, str] | None = None, unit: Unit = "day"
) -> Report:
    """`only` keeps what has all of those labels. `unit` is that of `series`."""
    report, unit = Report(period, by), "hour" if by == "hour" else unit
    label, wanted = report.label, (only or {}).items()

    @lru_cache(maxsize=65_536)
    def value_of(text: str) -> str | None:
        """None for what is left out."""
        labels: dict[str, str] = json.loads(text)
        report.label_names.update(labels)
        return labels.get(label or "", "") if wanted <= labels.items() else None

    # Every zone's hours and days begin on a quarter of an hour.
    when = lru_cache(maxsize=64)(
        lambda quarter: period.name("hour" if by == "hour" else "day", quarter * 900)
    )

    def group_of(time: float, item: Slice | RunBrief) -> str | None:
        value = value_of(item.labels)
        if value is None or label is not None:
            return value
        return (item.model or "") if by == "model" else when(time // 900)

    for starts, part in _slices(store, period, unit):
        if (name := group_of(starts, part)) is not None:
            group = report.groups[name]
            group.spend = group.spend.plus(part.spend)
            if starts not in report.series:
                report.series[starts] = Counter()
            report.series[starts][name] += part.spend.nanos
            if part.would_refuse:
                report.watched[part.would_refuse] = report.watched[part.would_refuse].plus(part.spend)
    for group in report.groups.values():
        report.total.spend = report.total.spend.plus(group.spend)
    _add_runs(store, report, group_of)
    report.groups = {name: report.groups[name] for name in _in_order(report)}
    return report


def _in_order(report: Report) -> list[str]:
    if report.by in ("hour", "day"):
        return sorted(report.groups, key=datetime.fromisoformat)
    return sorted(report.groups, key=lambda name: (-report.groups[name].spend.nanos, name))


def _slices(store: Store, period: Period, unit: Unit) -> Iterator[tuple[float, Slice]]:
    """One small query for each hour or day that had a call, so the time grows as the rows do."""
    time = first_call_time(store.database, period.since)
    while time is not None and time < period.until:
        starts, ends = period.span(unit, time)
        ends = max(ends, time + 1)  # a clock that was set back across midnight must not stall us
        for part in spend_slices(store.database, time, min(ends, period.until)):
            yield starts, part
        time = first_call_time(store.database, ends)


def _add_runs(store: Store, report: Report, group_of: Callable[[float, RunBrief], str | None]) -> None:
    period = report.period
    found = runs_started(store.database, period.since, period.until, with_models=report.by == "model")
    runs = [(run, name) for run in found if (name := group_of(run.started, run)) is not None]
    enclosing = {ancestor for run, _ in runs for ancestor in run.ancestors.split()}
    working = {run.id for run, _ in runs if run.id in enclosing and run.steps}
    counts: dict[tuple[str, str | None], list[int]] = defaultdict(lambda: [0, 0, 0])
    for run, name in runs:
        if not working.isdisjoint(run.ancestors.split()):
            report.nested_runs += 1
            counts[run.status, run.reason][2] += 1
        elif run.steps or run.id not in enclosing:
            report.total.runs.append(run)
            report.groups[name].runs.append(run)
            count = counts[run.status, run.reason]
            count[0] += 1
            count[1] += run.spent_nanos
    report.endings = sorted((Ended(*how, *count) for how, count in counts.items()), key=lambda e: -e.runs)
    dearest = heapq.nlargest(DEAREST_RUNS, report.total.runs, key=lambda run: run.spent_nanos)
    ids = [run.id for run in dearest if run.spent_nanos]
    report.dearest = store.runs.get(ids) if ids else []
