"""The way in: from an HTTP request to an attempt whose cost is held."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from runcap._errors import Stopped
from runcap._io import IO
from runcap._settings import Settings, load_settings
from runcap._status import Basis, Outcome, Reason
from runcap._text import storable
from runcap.gate import _refusals
from runcap.gate._attempt import Attempt
from runcap.gate._ceilings import AgentStep, Demand, Need
from runcap.gate._closing import overstated_tokens
from runcap.gate._hold import Claim, hold, new_call_id
from runcap.gate._loops import loop_evidence
from runcap.pricing import Pricer, Quote
from runcap.runs import LiveRun, caller
from runcap.store import Charge
from runcap.wire import Conversations, Endpoint, Reply, Request, Unmetered, Unreadable, Usage, route

WEBSOCKET = "websocket"
LARGEST_OUTPUT_TOKENS = 128_000
"""What is held for a watched request that has no output cap, and is given none."""
_ABSURD_OUTPUT_TOKENS = 10**8
_OWN_STREAM_WAIT_SECONDS = 3


class CountedRequest(NamedTuple):
    """A request that was answered before this process took its run up."""

    body: bytes
    input_tokens: int
    output_tokens: int


class AgentCall(NamedTuple):
    """What an `Agent` tells the gate about one of its own calls."""

    closing: bool = False
    floor: int = 0
    """The lowest output cap that is of use to it."""
    counted_tokens: int = 0
    """How much of the prompt the provider has counted already."""
    cached_tokens: int = 0
    """How much of the prompt is expected to be read from the cache."""
    earlier: CountedRequest | None = None
    """Without it, a resumed history would be quoted by its bytes, at several times its cost."""


@dataclass
class _Memory:
    """What the gate remembers of one run."""

    conversations: Conversations = field(default_factory=Conversations)
    openers: dict[str, object] = field(default_factory=dict)
    """The thread or task that made each call in flight."""


_memories: WeakKeyDictionary[LiveRun, _Memory] = WeakKeyDictionary()


def metered_endpoint(
    run: LiveRun | None, method: str, host: str, port: int, path: str, headers: Mapping[str, str]
) -> Endpoint | None:
    """The endpoint to meter, or None if the request passes as it is. Raises for what cannot be metered."""
    settings = run.settings if run else load_settings()
    found = (
        Unmetered(WEBSOCKET) if "upgrade" in headers else route(method, host, port, path, headers, settings)
    )
    if isinstance(found, Unmetered):
        check_unmetered(settings, found.name, found.path)
        return None
    return found


def check_unmetered(settings: Settings, name: str, path: str | None = None) -> None:
    """`allow_unmetered` may give an endpoint's name or its whole path."""
    if not {name, path} & set(settings.gate.allow_unmetered):
        raise _refusals.unmetered(name)


async def admit(
    run: LiveRun | None, io: IO, endpoint: Endpoint, body: bytes, agent: AgentCall | None = None
) -> Attempt | None:
    """Quote the request and hold its cost, or raise `Stopped`. None lets it pass uncounted, by a setting."""
    if run is None:
        raise _refusals.no_run()
    memory, pricer = _memories.get(run) or _memories.setdefault(run, _Memory()), Pricer(run.settings)
    try:
        if agent and (earlier := agent.earlier):
            usage = Usage(earlier.input_tokens, output_tokens=earlier.output_tokens)
            answered = memory.conversations.read(endpoint, earlier.body)
            memory.conversations.answered(answered, Reply(whole=True, usage=usage))
        request = memory.conversations.read(endpoint, body)
    except Unreadable as error:
        raise Stopped(
            f"This request cannot be metered, so it was refused: {error}", Reason.UNMETERED
        ) from None
    if request.unmetered:
        check_unmetered(run.settings, request.unmetered)
        return None
    would_refuse = Reason.SECONDS if run.is_watched_overdue() else None
    if agent is None and (evidence := loop_evidence(run.loops, request)):
        if not run.row.watch:
            raise await run.store.do(io, lambda: run.stop(_refusals.looping(evidence)))
        would_refuse = Reason.LOOP

    def claim() -> Claim:
        demand = _demand(run, request, pricer.quote(request), agent)
        host, model = f"{endpoint.host}:{endpoint.port}", storable(request.model[:200])
        return Claim(demand, endpoint.protocol.name, host, model, would_refuse)

    call_id = new_call_id()
    try:
        held = await hold(run, io, call_id, claim, _patience(run, memory))
        memory.openers[call_id] = caller()
        return Attempt(run, io, request, held, pricer, memory.conversations)
    except BaseException as error:
        if not isinstance(error, Stopped) or error.reason == Reason.STORE:
            # Cancelled, or the store failed at the commit: the hold may stand, and nothing will be sent.
            release = partial(run.store.ledger.settle, call_id, Charge(Outcome.UNSENT, Basis.REPORTED))
            run.store.lease.recover(error, release)
        raise


def _demand(run: LiveRun, request: Request, quote: Quote, agent: AgentCall | None) -> Demand:
    gate = run.settings.gate
    if quote.unbounded and gate.unbounded == "refuse":
        raise _refusals.unbounded(quote.unbounded)
    if request.output_cap is not None:
        wanted = max(0, min(request.output_cap, _ABSURD_OUTPUT_TOKENS))
    elif not request.generates:
        wanted = 0
    else:
        wanted = LARGEST_OUTPUT_TOKENS if run.row.watch else gate.default_output_tokens
        wanted = max(min(wanted, request.max_output_cap or wanted), request.min_output_cap)
    floor = max(gate.min_output_tokens, request.min_output_cap, agent.floor if agent else 0)
    step = None
    if agent:
        tokens = overstated_tokens(request.input_tokens, agent.counted_tokens, agent.cached_tokens)
        step = AgentStep(agent.closing, int(tokens * quote.nanos_per_input_token))
    return Demand(
        nanos=Need(quote.fixed_nanos, quote.nanos_per_output_token, quote.nanos_per_input_token),
        tokens=Need(quote.input_tokens, request.choices, 1),
        wanted=wanted,
        floor=min(wanted, floor) if request.takes_output_cap else wanted,
        unbounded=quote.unbounded,
        agent=step,
    )


def _patience(run: LiveRun, memory: _Memory) -> float:
    """A caller that has left a stream of its own open would wait for itself, so it waits only briefly."""
    memory.openers = {id: who for id, who in list(memory.openers.items()) if id in run.in_flight}
    seconds = run.settings.gate.wait_seconds
    return min(seconds, _OWN_STREAM_WAIT_SECONDS) if caller() in list(memory.openers.values()) else seconds
