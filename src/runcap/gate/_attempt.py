"""One admitted HTTP attempt: meter its reply, and settle it before anyone else sees its end."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from runcap import alerts, telemetry
from runcap._errors import Stopped
from runcap._io import IO
from runcap._status import Basis, Outcome
from runcap._text import storable
from runcap.gate import _refusals
from runcap.gate._decide import Refuse, tripped_by
from runcap.gate._hold import Hold, breaker_policy, record_refusal
from runcap.loops import StreamRepetition
from runcap.pricing import Pricer
from runcap.runs import LiveRun
from runcap.store import CallRow, Charge, Health
from runcap.wire import Conversations, Ending, Meter, Reply, Request

log = logging.getLogger("runcap")

_PROXY_STATUSES = frozenset({502, 504, 520, 524})
"""From a proxy, these say only that it lost the provider, who may have finished and billed the call."""


class AttemptResult(NamedTuple):
    """How an attempt went."""

    call: CallRow
    outcome: Outcome
    status: int | None
    headers: Mapping[str, str]
    reply: Reply


class Attempt:
    """The relay sends `body`, then calls `begin`, `feed` for each decoded chunk, and `end`.

    If anything goes wrong, or its reader leaves, the relay calls `fail` instead of `end`.
    `feed` and `end` raise `Stopped` when the reply must not be taken for an answer.
    """

    def __init__(
        self,
        run: LiveRun,
        io: IO,
        request: Request,
        hold: Hold,
        pricer: Pricer,
        conversations: Conversations,
    ) -> None:
        self.run = run
        self.request = request
        self.call = hold.call
        """The ledger's record: the hold, and then the charge."""
        self.headers: Mapping[str, str] = {}
        self.meter: Meter | None = None
        self.reply: Reply | None = None
        """Set once settled, if a reply had begun."""
        self.outcome = Outcome.PENDING
        self._io = io
        self._claim = hold.claim
        self._verdict = hold.verdict
        self._is_probe = hold.probe
        self._pricer = pricer
        self._conversations = conversations
        self._repetition = None if run.loops == "off" or run.row.watch else StreamRepetition()
        # The run may end while a stream is still read. If that reaches its end, the truth replaces this.
        run.in_flight[self.call.id] = lambda: self._record(Charge(Outcome.ABANDONED, Basis.ASSUMED), None)

    @property
    def body(self) -> bytes:
        verdict = self._verdict
        return self.request.body(None if self.run.row.watch else verdict.output_tokens)

    @property
    def has_ended(self) -> bool:
        """Whether a stream's last event has been seen."""
        return self.meter is not None and self.meter.done

    @property
    def result(self) -> AttemptResult:
        status = self.meter.status if self.meter else None
        return AttemptResult(self.call, self.outcome, status, self.headers, self.reply or Reply())

    @property
    def _adds_cap(self) -> bool:
        return self.request.output_cap is None and self.request.takes_output_cap and not self.run.row.watch

    def begin(self, status: int, headers: Mapping[str, str]) -> bool:
        """Says whether the reply is a stream. `headers` must match names in any case."""
        self.headers = headers
        self.meter = Meter(self.request, status, headers, self._verdict.output_tokens)
        return self.meter.is_stream

    async def feed(self, chunk: bytes) -> bytes:
        """Returns what the caller may see now. After that, if `has_ended`, call `end` for the rest."""
        assert self.meter
        self.run.heard_at = time.monotonic()
        passed = self.meter.feed(chunk)
        if self.meter.done:
            return passed
        if (left := self.run.seconds_left()) is not None and left <= 0:
            raise await self.abort(self.run.out_of_time())
        if self._repetition and (verdict := self._repetition.feed(self.meter.take_output())).action == "stop":
            raise await self.abort(_refusals.looping(verdict.evidence))
        return passed

    async def end(self) -> bytes:
        """Settle, and return what was held back. Safe to repeat."""
        assert self.meter
        if self.outcome == Outcome.PENDING:
            reply = self.meter.reply()
            await self._settle(_outcome_of(self.meter.status, reply), reply)
            if reply.whole:
                self._conversations.answered(self.request, reply)
            elif self.meter.status in (400, 422) and self._adds_cap and _is_about_tokens(reply):
                log.warning(_refusals.added_cap(self.request.model, self._verdict.output_tokens))
            if reply.whole and reply.ending == Ending.TRUNCATED and self._verdict.lowered_by:
                raise await self.run.store.do(self._io, lambda: self._cut_short(reply))
        return self.meter.rest()

    async def fail(self, outcome: Outcome, *, fault: bool = True) -> None:
        """Settle an attempt that did not reach its end. `fault` is False if the provider is not to blame."""
        if self.outcome == Outcome.PENDING:
            reply = self.meter.reply() if self.meter else None
            if self.meter and reply and (reply.whole or reply.error):
                outcome, fault = _outcome_of(self.meter.status, reply), True
            await self._settle(outcome, reply, fault)

    async def abort(self, stop: Stopped) -> Stopped:
        """Give the attempt up, and stop its run."""
        await self.fail(Outcome.ABANDONED)
        return await self.run.store.do(self._io, lambda: self.run.stop(stop))

    def orphaned(self) -> None:
        """Its reader is gone without a word. Safe to call from a finalizer."""
        if self.outcome == Outcome.PENDING and (charge := self.run.in_flight.get(self.call.id)):
            self.run.store.lease.defer(charge)

    async def _settle(self, outcome: Outcome, reply: Reply | None, fault: bool = True) -> None:
        self.outcome, self.reply = outcome, reply
        charge = self._charge(outcome, reply)
        healthy = self._healthy(outcome, reply) if fault else None
        await self.run.store.do(self._io, lambda: self._record(charge, healthy))

    def _charge(self, outcome: Outcome, reply: Reply | None) -> Charge:
        status = self.meter.status if self.meter else None
        stop_reason = storable(reply.stop_reason[:100]) if reply and reply.stop_reason else None
        if reply and (usage := reply.usage):
            return Charge(
                outcome,
                Basis.REPORTED,
                self._pricer.cost(self.request, reply),
                self._pricer.cache_savings_nanos(self.request, reply),
                usage.input_tokens,
                usage.cache_read_tokens,
                usage.cache_write_tokens,
                usage.output_tokens,
                status,
                stop_reason,
            )
        from_proxy = status in _PROXY_STATUSES and "json" not in self.headers.get("content-type", "")
        unbilled = outcome == Outcome.UNSENT or (status is not None and status >= 300 and not from_proxy)
        basis = Basis.REPORTED if unbilled else Basis.ASSUMED
        return Charge(outcome, basis, status=status, stop_reason=stop_reason)

    def _healthy(self, outcome: Outcome, reply: Reply | None) -> bool | None:
        if outcome in (Outcome.OK, Outcome.ABANDONED):
            return outcome == Outcome.OK or None
        if outcome == Outcome.CUT and reply and reply.usage:
            return None  # only the last marker was missing, as from some compatible servers
        our_doing = outcome == Outcome.REJECTED or (reply and reply.error and not reply.error.fault)
        return None if our_doing and self.run.settings.breaker.count == "faults" else False

    def _record(self, charge: Charge, healthy: bool | None) -> None:
        run = self.run
        health = Health(self._claim.breaker, breaker_policy(run), healthy, self._is_probe)

        def write() -> None:
            if settled := run.store.ledger.settle(self.call.id, charge, health):
                self.call, run.row = settled.call, settled.run
                telemetry.call_settled(settled.call)
                alerts.call_settled(run.store, run.settings, settled, health.breaker)

        # If the store fails, the caller still gets the reply that was paid for, and the hold binds meanwhile.
        run.store.lease.write(write)
        run.in_flight.pop(self.call.id, None)

    def _cut_short(self, reply: Reply) -> Stopped:
        run, ceiling = self.run, self._verdict.lowered_by
        assert ceiling
        stop = _refusals.cut_short(ceiling, run.id, self._verdict.output_tokens, self._claim.demand.wanted)
        stop.partial = reply.body
        if ceiling.affords(now=False) >= self._claim.demand.wanted:
            return stop  # only calls in flight were in its way, so the run may go on
        record = partial(record_refusal, refusal=Refuse(stop, trips=tripped_by([ceiling])))
        run.store.lease.write(lambda: run.store.ledger.at(run.chain, run.labels, (), "", record))
        return run.announce(stop)


def _is_about_tokens(reply: Reply) -> bool:
    return reply.error is not None and "token" in reply.error.message.lower()


def _outcome_of(status: int, reply: Reply) -> Outcome:
    if reply.whole:
        return Outcome.OK
    if 300 <= status < 500:
        return Outcome.REJECTED
    return Outcome.ERROR if reply.error else Outcome.CUT
