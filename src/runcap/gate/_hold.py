"""Placing one hold: the checks made under the ledger's lock, and the wait for calls in flight."""

import gc
import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from runcap._errors import Stopped
from runcap._io import IO
from runcap._status import Reason
from runcap.gate import _refusals
from runcap.gate._fit import Ask, Ceiling, Go, Refuse, Wait, ceilings_of, closing_need, fit
from runcap.runs import LiveRun, stop_of
from runcap.store import ALL, Allowance, BreakerPolicy, CallRow, Position

CLOSABLE = frozenset({Reason.USD, Reason.STEPS, Reason.TOKENS, Reason.SECONDS, Reason.LOOP, Reason.CALLS})
"""The stops after which an `Agent` is still admitted its closing call."""

_LONGEST_NAP_SECONDS = 0.25
_LONGEST_QUEUE_WAITS = 30
_collected_at = 0.0


@dataclass(frozen=True)
class Claim:
    """One attempt, as the ledger needs to know it."""

    ask: Ask
    api: str
    host: str
    model: str
    closing: bool = False
    would_refuse: Reason | None = None

    @property
    def breaker(self) -> str:
        return f"{self.model} at {self.host}"


class Hold(NamedTuple):
    claim: Claim
    call: CallRow
    output_tokens: int
    lowered_by: Ceiling | None
    probe: bool


def breaker_policy(run: LiveRun) -> BreakerPolicy:
    return BreakerPolicy(run.settings.breaker.failures, run.settings.breaker.seconds)


def new_call_id() -> str:
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(4)}"


async def hold(run: LiveRun, io: IO, call_id: str, quote: Callable[[], Claim], wait_seconds: float) -> Hold:
    """Hold the most that the attempt can cost, or raise `Stopped`.

    Each try is quoted anew, since the calls that it waited for may have shown a dearer tier.
    """
    began = moved = time.monotonic()
    nap, seen = 0.004, None
    while True:
        # A queue that moves is worth standing in, so the wait counts from the last sign of that.
        moved = max(moved, run.heard_at)
        waited = max(time.monotonic() - moved, (time.monotonic() - began) / _LONGEST_QUEUE_WAITS)
        if (left := run.seconds_left()) is not None and left <= 0:
            raise await run.store.do(io, lambda: run.stop(run.out_of_time()))
        answer = await _try(run, io, quote, call_id, patient=waited < wait_seconds)
        if isinstance(answer, Hold):
            return answer
        if isinstance(answer, Stopped):
            raise answer
        if waited >= wait_seconds:
            raise _refusals.crowded(answer.ceiling, run.id, time.monotonic() - began)
        if seen != answer.ceiling.settled:
            seen, moved = answer.ceiling.settled, time.monotonic()
        elif waited > 1:
            _collect_once_since(moved)
        await io.sleep(nap * random.uniform(0.5, 1.5))
        nap = min(nap * 2, _LONGEST_NAP_SECONDS)


def _collect_once_since(began: float) -> None:
    """A stream that was dropped unread keeps its hold until it is collected. One pass serves all who wait."""
    global _collected_at
    if _collected_at < began:
        _collected_at = time.monotonic()
        gc.collect()


async def _try(
    run: LiveRun, io: IO, quote: Callable[[], Claim], call_id: str, patient: bool
) -> Hold | Wait | Stopped:
    store = run.store

    def attempt() -> Hold | Wait | Stopped:
        store.lease.reap()
        owner, claim = run.owner(), quote()
        answer = store.ledger.at(
            run.chain,
            run.labels,
            run.settings.limits,
            lambda position: _decide(run, position, claim, call_id, owner, patient),
        )
        return run.announce(answer) if isinstance(answer, Stopped) else answer

    return await store.do(io, attempt)


def _decide(
    run: LiveRun, position: Position, claim: Claim, call_id: str, owner: str, patient: bool
) -> Hold | Wait | Stopped:
    """Refusals are returned, not raised, so that the stop which they record is committed."""
    own = run.row = position.runs[0]
    run.check_owner(own)
    if stop := _standing_stop(position, claim.closing):
        position.stop(stop.reason, stop.scope, stop.message)
        return stop
    breaker = position.breaker(claim.breaker)
    if breaker.seconds_left(position.now) and not own.watch:
        return _refusals.broken(breaker, position.now)

    ask, ceilings, answer = _fitted(claim.ask, position, patient)
    if isinstance(answer, Refuse):
        stop = _refusals.over(answer.ceilings[0], run.id, ask)
        record_stop(position, stop, [] if claim.closing else answer.ceilings)
        return stop
    if isinstance(answer, Wait):
        return answer

    output = answer.output_tokens
    watched = (c.reason for c in ceilings if c.only_watches and c.affords(now=False) < ask.floor)
    would_refuse = next(watched, claim.would_refuse)
    call = CallRow(
        id=call_id,
        time=position.now,
        run=run.id,
        ancestors=" ".join(ancestor.id for ancestor in position.runs[1:]),
        key=own.key,
        labels=own.labels,
        step=own.steps + own.held_steps + 1,
        attempt=max(own.attempts - own.held_steps, 0) + 1,
        api=claim.api,
        host=claim.host,
        model=claim.model,
        output_cap=output,
        bounded=int(not ask.unbounded),
        would_refuse=would_refuse and would_refuse.value,
        held_nanos=ask.nanos.at(output),
        owner=owner,
        input_tokens=ask.tokens.fixed,
        cache_read_tokens=0,
        cache_write_tokens=0,
        output_tokens=ask.tokens.per_output_token * output,
    )
    position.hold(call, _reserve(ask, ceilings) if ask.sets_aside else None)
    probe = not own.watch and position.let_through(breaker, breaker_policy(run))
    return Hold(claim, call, output, answer.lowered_by, probe)


def _fitted(ask: Ask, position: Position, patient: bool) -> tuple[Ask, list[Ceiling], Go | Wait | Refuse]:
    ceilings = ceilings_of(ask, position.runs, position.allowances)
    answer = fit(ask, [ceiling for ceiling in ceilings if not ceiling.only_watches], patient=patient)
    if isinstance(answer, Refuse) and ask.sets_aside and not position.runs[0].steps:
        # There is nothing to close yet, and the first answer may be the last.
        return _fitted(replace(ask, sets_aside=False), position, patient)
    return ask, ceilings, answer


def _standing_stop(position: Position, closing: bool) -> Stopped | None:
    own = position.runs[0]
    may_close = closing and own.stop_reason in CLOSABLE
    family = [own._replace(stop_reason=None), *position.runs[1:]] if may_close else position.runs
    latches = (
        latch for latch in position.latches if latch.name == ALL or not (closing and latch.run == own.id)
    )
    return stop_of(family) or next(map(_refusals.latched, latches), None)


def record_stop(position: Position, stop: Stopped, ceilings: list[Ceiling]) -> None:
    """Stop the run, and trip each tripwire among the ceilings that it hit."""
    position.stop(stop.reason, stop.scope, stop.message)
    for ceiling in ceilings:
        if isinstance(ceiling.owner, Allowance) and ceiling.owner.limit.latch:
            position.trip(ceiling.owner.name, ceiling.reason)


def _reserve(ask: Ask, ceilings: list[Ceiling]) -> tuple[int, int]:
    """The nanos and tokens that the run's tools and sub-agents must leave for its closing call."""

    def smallest(reason: Reason) -> float:
        return min((ceiling.limit for ceiling in ceilings if ceiling.reason == reason), default=math.inf)

    return (
        closing_need(ask.nanos, ask.floor, ask.floor, smallest(Reason.USD)),
        closing_need(ask.tokens, ask.floor, ask.floor, smallest(Reason.TOKENS)),
    )
