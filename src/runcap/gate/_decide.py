"""The gate's verdict on one call: go, wait or refuse. It is a function of values, and does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from runcap._errors import Stopped
from runcap._status import Reason
from runcap.gate import _refusals
from runcap.gate._ceilings import Ceiling, Demand, ceilings_of
from runcap.gate._closing import CLOSABLE, leaving_room, reserve_for
from runcap.runs import stop_of
from runcap.store import ALL, Allowance, Position


class Go(NamedTuple):
    output_tokens: int
    lowered_by: Ceiling | None = None
    reserve: tuple[int, int] | None = None
    """The nanos and tokens that the run sets aside for its closing call from now on."""
    would_refuse: Reason | None = None
    """The limit that would have refused the call, were it not only watched."""


class Wait(NamedTuple):
    """Only calls in flight are in the way."""

    ceiling: Ceiling


class Refuse(NamedTuple):
    stop: Stopped
    stops_run: bool = True
    trips: Sequence[tuple[Allowance, Reason]] = ()


def decide(position: Position, demand: Demand, *, patient: bool) -> Go | Wait | Refuse:
    """A `patient` call would rather wait for calls in flight than go with a lower output cap."""
    own = position.runs[0]
    if stop := _standing_stop(position, demand):
        return Refuse(stop)
    if position.breaker.seconds_left(position.now) and not own.watch:
        return Refuse(_refusals.broken(position.breaker, position.now), stops_run=False)

    ceilings = ceilings_of(demand, position.runs, position.allowances)
    if demand.agent and not demand.closing:
        verdict = _fit(own.id, demand, [leaving_room(demand, one) for one in ceilings], patient)
        if isinstance(verdict, Go):
            return verdict._replace(reserve=reserve_for(demand, ceilings))
        # Before the first step there is nothing to close, and the first answer may be the last.
        if isinstance(verdict, Wait) or own.steps:
            return verdict
    return _fit(own.id, demand, ceilings, patient)


def tripped_by(ceilings: Sequence[Ceiling]) -> list[tuple[Allowance, Reason]]:
    """The tripwires among the ceilings that refused a call."""
    return [
        (one.owner, one.reason)
        for one in ceilings
        if isinstance(one.owner, Allowance) and one.owner.limit.latch
    ]


def _standing_stop(position: Position, demand: Demand) -> Stopped | None:
    """A stop or a tripped tripwire that is in the ledger already."""
    own = position.runs[0]
    may_close = demand.closing and own.stop_reason in CLOSABLE
    family = [own._replace(stop_reason=None), *position.runs[1:]] if may_close else position.runs
    latches = (
        one for one in position.latches if one.name == ALL or not (demand.closing and one.run == own.id)
    )
    return stop_of(family) or next(map(_refusals.latched, latches), None)


def _fit(run_id: str, demand: Demand, ceilings: list[Ceiling], patient: bool) -> Go | Wait | Refuse:
    too_low = [one for one in ceilings if one.affords(now=False) < demand.floor]
    if refusing := [one for one in too_low if not one.only_watches]:
        trips = () if demand.closing else tripped_by(refusing)
        return Refuse(_refusals.over(refusing[0], run_id, demand), trips=trips)
    whole = Go(demand.wanted, would_refuse=too_low[0].reason if too_low else None)
    binding = [one for one in ceilings if not one.only_watches]
    tightest = min(binding, key=lambda one: one.affords(now=True), default=None)
    if tightest is None or (now := tightest.affords(now=True)) >= demand.wanted:
        return whole
    if now < demand.floor or (patient and now < min(one.affords(now=False) for one in binding)):
        return Wait(tightest)
    return whole._replace(output_tokens=int(now), lowered_by=tightest)
