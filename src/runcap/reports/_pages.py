"""The dashboard's pages: what each reads from the store, and its template."""

import json
import threading
import time
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from runcap._errors import UsageError
from runcap._money import NANOS_PER_USD, dollars, to_nanos
from runcap._settings import Settings, load_settings
from runcap._text import counted, printable
from runcap.reports import _charts
from runcap.reports._periods import Unit, parse_period
from runcap.reports._report import LABEL, Ended, _add_runs, label_of, sum_spend
from runcap.reports._timeline import aligned, duration, kept_result, place_of, read_timeline, words_for
from runcap.store import (
    ALL,
    Allowance,
    Filter,
    RunRow,
    Store,
    dead_letters,
    is_postgres,
    latest_alerts,
    latest_runs,
    live_runs,
    open_store,
    store_location,
    zone_of,
)

FOLDER = Path(__file__).with_name("_page")
RANGES = ("24h", "7d", "14d", "30d", "90d")
DEFAULT_RANGE = "14d"
LISTED = 5
MOST_MOMENTS = 400
_VALUES_PER_LIMIT = 3
_KEPT_SUMMARIES = 16
_QUICK_SECONDS = 0.3
_REST = 20
"""A summary that was not quick is kept this many times as long as it took, to spare the store."""


class Missing(Exception):
    """The address names nothing in the store."""


class Gauge(NamedTuple):
    allowance: Allowance
    used: str
    allowed: str
    share: float
    tripped: bool
    held_nanos: int = 0
    held_share: float = 0


class Pages:
    def __init__(self, skipped_styles: list[str]) -> None:
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(FOLDER),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_shown,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {
            "dollars": dollars,
            "money": _money,
            "aligned": aligned,
            "duration": duration,
        }
        self._templates.filters |= {"counted": counted, "loads": json.loads, "place": place_of}
        self._templates.globals |= {"tone": _charts.tone, "ending": _charts.ending, "words_for": words_for}
        self._templates.globals["skipped_styles"] = skipped_styles
        self._summaries: dict[object, tuple[float, dict[str, Any]]] = {}
        self._summing = threading.Lock()

    def overview(self, since: str | None, by: str | None) -> str:
        settings, store = load_settings(), _store()
        since = since if since in RANGES else DEFAULT_RANGE
        database, latches = store.database, store.ledger.latches()
        alerts = latest_alerts(database, LISTED)
        alerted = [alert.run for alert in alerts if alert.run]
        return self._render(
            "overview.html",
            store,
            settings,
            **self._summary(store, zone_of(settings.timezone), since, by),
            ranges=RANGES,
            since=since,
            listed=LISTED,
            stopped_all=any(latch.name == ALL for latch in latches),
            latches=[latch for latch in latches if latch.name != ALL],
            breakers=store.breakers.open(),
            gauges=_gauges(store, settings, {latch.name for latch in latches}),
            live=live_runs(database),
            latest=latest_runs(database, LISTED),
            alerts=alerts,
            alerted={run.id: run for run in (store.runs.get(alerted) if alerted else ())},
            dead=dead_letters(database),
        )

    def run(self, name: str) -> str:
        settings, store = load_settings(), _store()
        timeline = read_timeline(store, _find(store, name))
        return self._render(
            "run.html",
            store,
            settings,
            timeline=timeline,
            run=timeline.run,
            moments=timeline.moments[-MOST_MOMENTS:],
            curve=_charts.curve_chart(timeline),
        )

    def result(self, name: str, place: str) -> str:
        store = _store()
        try:
            return printable(kept_result(store, _find(store, name), place).result or "", keep="\n\t")
        except UsageError as error:
            raise Missing(error) from None

    def problem(self, title: str, message: str) -> str:
        return self._templates.get_template("problem.html").render(title=title, message=message)

    def _render(self, template: str, store: Store, settings: Settings, **values: Any) -> str:
        zone, now = zone_of(settings.timezone), store.database.now()
        return self._templates.get_template(template).render(
            values,
            store=store.database.name,
            zone=zone,
            now=now,
            local=lambda time: datetime.fromtimestamp(time, zone),
            ago=lambda time: _ago(now - time),
        )

    def _summary(self, store: Store, zone: tzinfo, since: str, by: str | None) -> dict[str, Any]:
        """The part whose cost grows with the store. Whatever is urgent is read afresh instead."""
        key = store, zone, since, by
        with self._summing:
            began = time.monotonic()
            if key not in self._summaries or self._summaries[key][0] < began:
                summary, ended = _summarise(store, zone, since, by), time.monotonic()
                if len(self._summaries) >= _KEPT_SUMMARIES:
                    self._summaries.clear()
                seconds = ended - began
                self._summaries[key] = ended + (seconds * _REST if seconds > _QUICK_SECONDS else 0), summary
            return self._summaries[key][1]


def _summarise(store: Store, zone: tzinfo, since: str, by: str | None) -> dict[str, Any]:
    now = store.database.now()
    unit: Unit = "hour" if since.endswith("h") else "day"
    period = parse_period(since, None, now, zone)
    if by is None or not (by == "model" or by.startswith(LABEL)):
        featured = any("feature" in json.loads(run.labels) for run in latest_runs(store.database, 200))
        by = f"{LABEL}feature" if featured else "model"
    report = sum_spend(store, Filter(*period[:2]), zone, (by,), unit)
    _add_runs(store, report, set())
    series, midnight = _charts.series_of(report), period.span("day", now)[0]
    earlier_days = {period.name("day", time) for time in report.series if time < midnight}
    today_nanos = sum(groups.total() for time, groups in report.series.items() if time >= midnight)
    spend = report.total.spend
    labels = sorted(report.label_names | set(filter(None, [label_of(by)])))
    return {
        "as_of": now,
        "by": by,
        "splits": {"model": "model"} | {LABEL + name: name for name in labels},
        "spend": spend,
        "today_nanos": today_nanos,
        "usual_nanos": (spend.nanos - today_nanos) // len(earlier_days)
        if earlier_days and unit == "day"
        else 0,
        "runs": len(report.total.runs),
        "unfinished": report.total.unfinished,
        "spread": report.total.nanos_per_run,
        "endings": _endings(report.endings),
        "watched": dict(report.watched),
        "dearest": report.dearest[:LISTED],
        "series": [one._replace(groups=[]) for one in series],
        "spend_chart": _charts.spend_chart(report, series, unit),
        "runs_chart": _charts.runs_chart(report),
    }


def _endings(endings: list[Ended]) -> list[tuple[str, str, int, int]]:
    """A stop with a closing answer and one without are one line here: words, tone, runs and nanodollars."""
    lines: dict[tuple[str, str], tuple[int, int]] = {}
    for status, reason, runs, nanos, _ in endings:
        key = _charts.ending(status, reason), _charts.tone(status)
        before = lines.get(key, (0, 0))
        lines[key] = before[0] + runs, before[1] + nanos
    return sorted(((*key, *sums) for key, sums in lines.items() if sums[0]), key=lambda line: -line[2])


def _gauges(store: Store, settings: Settings, latched: set[str]) -> list[Gauge]:
    """The fullest few allowances of each limit."""
    gauges = []
    for allowances in store.limits.in_use(settings.limits):
        usd, calls, found = allowances[0].limit.usd, allowances[0].limit.calls, []
        for allowance in allowances:
            used, tripped = allowance.used, allowance.limit.latch and allowance.name in latched
            if usd is not None:
                spent, held, allowed = used.spent_nanos, used.held_nanos, to_nanos(usd)
                amounts = _money(spent), dollars(allowed), _share(spent, allowed)
                found.append(Gauge(allowance, *amounts, tripped, held, _share(held, allowed)))
            if calls is not None:
                share = _share(used.calls, calls)
                found.append(Gauge(allowance, f"{used.calls:,}", counted(calls, "call"), share, tripped))
        gauges += sorted(found, key=lambda gauge: (not gauge.tripped, -gauge.share))[:_VALUES_PER_LIMIT]
    return gauges


def _share(used: int, allowed: int) -> float:
    return used / allowed if allowed else 1


def _store() -> Store:
    location = store_location()
    if not is_postgres(location) and not Path(location).exists():  # opening it would create it
        raise UsageError(f"The store {location} is gone. This page goes on once a run has made it again.")
    return open_store()


def _find(store: Store, name: str) -> RunRow:
    try:
        return store.runs.find(name)
    except UsageError as error:
        raise Missing(error) from None


def _shown(value: object) -> object:
    """Escaping keeps markup as text; this does the same for what could reorder or hide a line."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value, keep="\n\t")
    return value


def _money(nanos: int) -> str:
    """For a glance: whole cents, unless they would hide the amount."""
    cent = NANOS_PER_USD // 100
    step = cent if nanos >= 10 * cent else cent // 10 if nanos >= cent else 1
    return dollars((nanos + step // 2) // step * step)


def _ago(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{int(seconds // size)} {unit} ago"
    return "just now"
