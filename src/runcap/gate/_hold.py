"""Placing one hold: read the run's position, carry out the verdict, and wait for calls in flight."""

import gc
import random
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from runcap._io import IO
from runcap._status import Reason
from runcap.gate import _refusals
from runcap.gate._ceilings import Demand
from runcap.gate._decide import Go, Refuse, Wait, decide
from runcap.runs import LiveRun
from runcap.store import BreakerPolicy, CallRow, LockedPosition, Position

_LONGEST_NAP_SECONDS = 0.25
_LONGEST_QUEUE_WAITS = 30
_collected_at = 0.0


class Claim(NamedTuple):
    """One attempt's demand, and the facts that its record needs."""

    demand: Demand
    api: str
    host: str
    model: str
    would_refuse: Reason | None = None

    @property
    def breaker(self) -> str:
        return f"{self.model} at {self.host}"


class Hold(NamedTuple):
    claim: Claim
    call: CallRow
    verdict: Go
    probe: bool
    """Whether this is the one call that an open breaker lets through."""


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
        # Restart the timeout whenever a call ahead of this one makes progress.
        moved = max(moved, run.heard_at)
        waited = max(time.monotonic() - moved, (time.monotonic() - began) / _LONGEST_QUEUE_WAITS)
        if (left := run.seconds_left()) is not None and left <= 0:
            raise await run.store.do(io, lambda: run.stop(run.out_of_time()))
        patient = waited < wait_seconds
        answer = await run.store.do(io, lambda: _try(run, quote(), call_id, patient))  # noqa: B023
        if isinstance(answer, Hold):
            return answer
        if isinstance(answer, Refuse):
            raise answer.stop
        if not patient:
            raise _refusals.crowded(answer.ceiling, run.id, time.monotonic() - began)
        if seen != answer.ceiling.settled:
            seen, moved = answer.ceiling.settled, time.monotonic()
        elif waited > 1:
            _collect_once_since(moved)
        await io.sleep(nap * random.uniform(0.5, 1.5))
        nap = min(nap * 2, _LONGEST_NAP_SECONDS)


def record_refusal(locked: LockedPosition, refusal: Refuse) -> None:
    if refusal.stops_run:
        locked.stop(refusal.stop)
    for allowance, reason in refusal.trips:
        locked.trip(allowance, reason)


def _collect_once_since(began: float) -> None:
    """A stream that was dropped unread keeps its hold until it is collected. One pass serves all who wait."""
    global _collected_at
    if _collected_at < began:
        _collected_at = time.monotonic()
        gc.collect()


def _try(run: LiveRun, claim: Claim, call_id: str, patient: bool) -> Hold | Wait | Refuse:
    """One transaction. A refusal is returned, not raised, so that the stop which it records is committed."""
    run.store.lease.reap()
    owner = run.owner()

    def act(locked: LockedPosition) -> Hold | Wait | Refuse:
        position = locked.position
        run.row = position.runs[0]
        run.check_owner(run.row)
        verdict = decide(position, claim.demand, patient=patient)
        if isinstance(verdict, Refuse):
            record_refusal(locked, verdict)
        if not isinstance(verdict, Go):
            return verdict
        call = _call_row(position, claim, verdict, call_id, owner, run.labels_json)
        locked.hold(call, verdict.reserve)
        return Hold(claim, call, verdict, not run.row.watch and locked.let_through(breaker_policy(run)))

    answer = run.store.ledger.at(run.chain, run.labels, run.limits(), claim.breaker, act)
    if isinstance(answer, Refuse):
        run.announce(answer.stop)
    return answer


def _call_row(
    position: Position, claim: Claim, verdict: Go, call_id: str, owner: str, labels: str
) -> CallRow:
    own, demand, output = position.runs[0], claim.demand, verdict.output_tokens
    would_refuse = verdict.would_refuse or claim.would_refuse
    return CallRow(
        id=call_id,
        time=position.now,
        run=own.id,
        ancestors=" ".join(ancestor.id for ancestor in position.runs[1:]),
        key=own.key,
        labels=labels,
        step=own.steps + own.held_steps + 1,
        attempt=max(own.attempts - own.held_steps, 0) + 1,
        api=claim.api,
        host=claim.host,
        model=claim.model,
        output_cap=output,
        bounded=int(not demand.unbounded),
        would_refuse=would_refuse and would_refuse.value,
        held_nanos=demand.nanos.at(output),
        owner=owner,
        input_tokens=demand.tokens.fixed,
        cache_read_tokens=0,
        cache_write_tokens=0,
        output_tokens=demand.tokens.per_output_token * output,
    )
