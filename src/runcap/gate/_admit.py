"""The way in: from an HTTP request to an attempt whose cost is held."""

import asyncio
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from runcap._errors import Stopped
from runcap._io import IO
from runcap._settings import Settings, load_settings
from runcap._status import Basis, Outcome, Reason
from runcap._text import storable
from runcap.gate import _refusals
from runcap.gate._attempt import Attempt
from runcap.gate._fit import Ask, Need
from runcap.gate._hold import Claim, hold, new_call_id
from runcap.loops import Call, detector
from runcap.pricing import Pricer, Quote
from runcap.runs import LiveRun
from runcap.store import Charge
from runcap.wire import Api, Conversations, Reply, Request, Turn, Unmetered, Unreadable, Usage, route

WEBSOCKET = "websocket"
LARGEST_OUTPUT_TOKENS = 128_000
"""What is held for a watched request that has no output cap, and is given none."""
_ABSURD_OUTPUT_TOKENS = 10**8
_OWN_STREAM_WAIT_SECONDS = 3
_CACHE_DISCOUNT = 0.9
_BYTES_DISCOUNT = 0.6
"""New text is quoted by its bytes, and recorded traffic has at most 0.38 tokens per byte."""


class Target(NamedTuple):
    api: Api
    host: str
    port: int
    path: str


class Counted(NamedTuple):
    """A request that was answered before this process took its run up."""

    body: bytes
    input_tokens: int
    output_tokens: int


@dataclass
class Terms:
    """What an `Agent` tells the gate about its next call, and where it finds the attempt afterwards."""

    closing: bool = False
    floor: int = 0
    cached_tokens: int = 0
    """How much of the last call's prompt is expected to be read from the cache."""
    earlier: Counted | None = None
    """Without it, a resumed history would be quoted by its bytes, at several times its cost."""
    attempt: Attempt | None = None
    _last: Attempt | None = None
    _counted_tokens: int = 0

    def counted_tokens(self) -> int:
        """How much of the next prompt the provider has counted already."""
        if self._last and self._last.reply and (usage := self._last.reply.usage):
            self._counted_tokens = usage.input_tokens
        return self._counted_tokens


@dataclass
class _Memory:
    pricer: Pricer
    conversations: Conversations = field(default_factory=Conversations)
    openers: dict[str, object] = field(default_factory=dict)
    """The thread or task that made each call in flight."""


def metered_api(run: LiveRun | None, method: str, path: str, *, upgrade: bool = False) -> Api | None:
    """The API to meter, or None if the request passes as it is. Raises for what cannot be metered."""
    found = Unmetered(WEBSOCKET) if upgrade else route(method, path)
    if isinstance(found, Unmetered):
        check_unmetered(run.settings if run else load_settings(), found.name)
        return None
    return found


def check_unmetered(settings: Settings, name: str) -> None:
    if name not in settings.gate.allow_unmetered:
        raise _refusals.unmetered(name)


async def admit(
    run: LiveRun | None, io: IO, target: Target, body: bytes, terms: Terms | None = None
) -> Attempt | None:
    """Quote the request and hold its cost, or raise `Stopped`. None lets it pass uncounted, by a setting."""
    if run is None:
        raise _refusals.no_run()
    memory: _Memory = run.memory or _Memory(Pricer(run.settings))
    run.memory = memory
    try:
        if terms and (earlier := terms.earlier):
            terms.earlier, usage = None, Usage(earlier.input_tokens, output_tokens=earlier.output_tokens)
            terms._counted_tokens = earlier.input_tokens
            answered = memory.conversations.read(target.api, earlier.body, target.host, target.path)
            memory.conversations.answered(answered, Reply(whole=True, usage=usage))
        request = memory.conversations.read(target.api, body, target.host, target.path, target.port)
    except Unreadable as error:
        raise Stopped(
            f"This request cannot be metered, so it was refused: {error}", Reason.UNMETERED
        ) from None
    if request.unmetered:
        check_unmetered(run.settings, request.unmetered)
        return None
    would_refuse = Reason.SECONDS if run.is_watched_overdue() else None
    if terms is None and (evidence := _stuck(run, request)):
        if not run.row.watch:
            raise await run.store.do(io, lambda: run.stop(_refusals.looping(evidence)))
        would_refuse = Reason.LOOP

    def claim() -> Claim:
        ask = _ask(run, request, memory.pricer.quote(request), terms)
        host, model = f"{target.host}:{target.port}", storable(request.model[:200])
        return Claim(ask, target.api.value, host, model, bool(terms and terms.closing), would_refuse)

    call_id = new_call_id()
    try:
        held = await hold(run, io, call_id, claim, _patience(run, memory, io))
        memory.openers[call_id] = _caller(io)
        attempt = Attempt(run, io, request, held, memory.pricer, memory.conversations)
    except BaseException as error:
        if not isinstance(error, Stopped) or error.reason == Reason.STORE:
            # Cancelled, or the store failed at the commit: the hold may stand, and nothing will be sent.
            release = partial(run.store.ledger.settle, call_id, Charge(Outcome.UNSENT, Basis.REPORTED))
            run.store.lease.recover(error, release)
        raise
    if terms:
        terms.attempt = terms._last = attempt
    return attempt


def _ask(run: LiveRun, request: Request, quote: Quote, terms: Terms | None) -> Ask:
    gate = run.settings.gate
    if quote.unbounded and gate.unbounded == "refuse":
        raise _refusals.unbounded(quote.unbounded)
    if request.output_cap is not None:
        wanted = max(0, min(request.output_cap, _ABSURD_OUTPUT_TOKENS))
    elif request.api == Api.EMBEDDINGS:
        wanted = 0
    else:
        wanted = LARGEST_OUTPUT_TOKENS if run.row.watch else gate.default_output_tokens
        wanted = max(min(wanted, request.max_output_cap or wanted), request.min_output_cap)
    floor = max(gate.min_output_tokens, request.min_output_cap, terms.floor if terms else 0)
    spare_tokens = 0.0
    if terms and (cached := terms.cached_tokens):
        # The new text is overstated twice: in this call's hold, and in the closing call's.
        spare_tokens = cached * _CACHE_DISCOUNT + 2 * (request.input_tokens - cached) * _BYTES_DISCOUNT
    elif terms:
        # By the closing call, the bytes of the new text will have given way to their count.
        spare_tokens = max(0, request.input_tokens - terms.counted_tokens()) * _BYTES_DISCOUNT
    return Ask(
        nanos=Need(quote.fixed_nanos, quote.nanos_per_output_token, quote.nanos_per_input_token),
        tokens=Need(quote.input_tokens, request.choices, 1),
        wanted=wanted,
        floor=min(wanted, floor) if request.takes_output_cap else wanted,
        unbounded=quote.unbounded,
        is_agents=terms is not None,
        sets_aside=terms is not None and not terms.closing,
        spare_nanos=int(spare_tokens * quote.nanos_per_input_token),
    )


def _caller(io: IO) -> object:
    return id(asyncio.current_task()) if io.is_async else threading.get_ident()


def _patience(run: LiveRun, memory: _Memory, io: IO) -> float:
    """A caller that has left a stream of its own open would wait for itself, so it waits only briefly."""
    memory.openers = {id: who for id, who in list(memory.openers.items()) if id in run.in_flight}
    seconds = run.settings.gate.wait_seconds
    return min(seconds, _OWN_STREAM_WAIT_SECONDS) if _caller(io) in list(memory.openers.values()) else seconds


def _stuck(run: LiveRun, request: Request) -> str | None:
    """Judge the steps that this request adds to its conversation, and give the evidence of a loop."""
    if run.loops == "off":
        return None
    conversation = request.conversation
    is_new = conversation.watcher is None
    if is_new:
        conversation.watcher = detector(run.loops, can_block=False)
    watcher, evidence = conversation.watcher, None
    # Of a history that arrives whole we know no times, and only its present state matters.
    now = None if is_new else time.time()
    for step in request.steps:
        if isinstance(step, Turn):
            verdicts = [watcher.turn(step.said, step.heard, now)]
        else:
            call = Call(step.tool, step.args, now)
            verdicts = [watcher.before(call), watcher.after(call, step.result, step.is_error)]
        stops = (verdict.evidence for verdict in verdicts if verdict.action == "stop")
        evidence = next(stops, None if is_new else evidence)
    return evidence
