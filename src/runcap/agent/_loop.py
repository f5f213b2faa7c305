"""The loop, once for sync, async and streaming callers.

    ask the model ► save its reply ► run its tools, saving each result ► ask again ...
                       └► an answer ► check ► commit
    a guard says stop ► the closing call

Limits are checked by the gate, right before each paid call, and reach the loop as `Stopped`.
"""

import contextvars
import inspect
import json
import logging
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from runcap import alerts, telemetry
from runcap._errors import Stopped
from runcap._io import IO, is_abandoned
from runcap._money import to_usd
from runcap._status import Reason, Status
from runcap._text import parse_arguments, storable
from runcap.agent import _retry
from runcap.agent._checkpoint import Checkpoint, Json, Place, Taken
from runcap.agent._judge import Judge, idle_talk
from runcap.agent._provider import ModelClient
from runcap.agent._result import Event, Result
from runcap.agent._spec import Hook, Spec
from runcap.gate import CLOSABLE, CLOSING_OUTPUT_TOKENS, AgentCall, CountedRequest, looping
from runcap.loops import is_miss
from runcap.runs import LiveRun, current_run, ending_for, set_current_run
from runcap.store import Ending, NewEntry, ToolHealth, ToolRow, ToolState
from runcap.tools import Order, Runner, Site
from runcap.wire import Ending as Why
from runcap.wire import Reply

log = logging.getLogger("runcap")

Events = AsyncGenerator[Event, None]

CLOSING_TIME_SHARE = 0.2
CLOSING_SECONDS = 60
_SHORTEST_EXTRACTS_CHARS = 800
_NAP_SECONDS = 0.25
_CLOSE = (
    "This run has to stop now ({why}), and no more tools can be used. Write your final answer from what you"
    " already have. Keep it short, and end with a list of what is missing or unfinished."
)
_ABANDONED = "The tool call that started it was given up, so nobody would read its answer."
_NO_ANSWER = {
    Why.TRUNCATED: (Reason.TRUNCATED, "The reply hit its output cap. Raise that in `request`, and resume."),
    Why.CONTEXT_FULL: (Reason.TRUNCATED, "The model's context window is full. Split the task."),
    Why.REFUSAL: (Reason.REFUSAL, "The model refused to answer."),
    Why.UNKNOWN: (Reason.PROVIDER, "The reply ended for a reason that is not known to mean success."),
}


class _Ended(Exception):
    """The run is over, and no closing call could help."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.message)
        self.ending = ending


class _Closing(NamedTuple):
    """One way to make the closing call fit."""

    floor: int
    """The least room for the answer, in tokens."""
    max_chars: int
    shortened: list[Place]
    """The tool results that are cut to `max_chars`."""


class Loop:
    def __init__(
        self, spec: Spec, io: IO, run: LiveRun, state: Checkpoint, provider: ModelClient, context: object
    ) -> None:
        self._spec, self._io, self._run, self._state, self._provider = spec, io, run, state, provider
        self._max_chars = run.settings.tools.max_result_chars
        self._judge = Judge(spec.loops, spec.tools, state.rows.values())
        site = Site(
            io,
            run.store,
            run.settings.tools,
            run.tenant,
            context,
            self._variables,
            self._save_tool,
            self._check,
            is_miss,
        )
        self._runner = Runner(spec.tools, site, state.rows.values())
        self._closing_seconds = min((run.seconds_left() or 0) * CLOSING_TIME_SHARE, CLOSING_SECONDS)
        self._stream = False
        self.ending = Ending(Status.COMPLETED, Reason.DONE)
        self._next_call = AgentCall()
        if state.counted and state.counted[1] == spec.terms:
            items, _, *tokens = state.counted
            body = spec.body(state.history[:items], provider, False, state.last == Taken.CLOSING)
            earlier = CountedRequest(json.dumps(body, default=str).encode(), *tokens)
            self._next_call = AgentCall(counted_tokens=earlier.input_tokens, earlier=earlier)

    async def events(self, *, stream: bool) -> Events:
        """Work until the run ends. Then `ending` says how."""
        self._stream = stream or self._provider.must_stream
        try:
            async with aclosing(self._work()) as events:
                async for event in events:
                    yield event
        except _Ended as end:
            self.ending = end.ending
        except Stopped as stop:
            self.ending = ending_for(stop)
            if stop.reason in CLOSABLE:
                await self._do(self._run.stop, stop)
                async with aclosing(self._close(stop)) as events:
                    async for event in events:
                        yield event
        else:
            await self._accept()

    async def _work(self) -> Events:
        state = self._state
        if not state.step and (talk := idle_talk(self._spec.loops, state.writer, state.history)):
            raise looping(talk)
        while state.last != Taken.ANSWER or state.rejection:  # bounded by the run's limits
            if state.last == Taken.TOOLS:
                async with aclosing(self._use_tools()) as events:
                    async for event in events:
                        yield event
            if is_abandoned():
                await self._check()  # an ancestor's stop says more
                raise _Ended(Ending(Status.STOPPED, Reason.CANCELLED, "run", _ABANDONED, interrupted=True))
            self._working_seconds()
            was_empty = state.last == Taken.EMPTY
            async with aclosing(self._ask(state.pending(self._max_chars))) as events:
                async for event in events:
                    yield event
            if was_empty and state.last == Taken.EMPTY:
                raise _failed(Reason.PROVIDER, "The model ended its turn twice with no answer.")

    async def _use_tools(self) -> Events:
        """Give each call of the last reply its result, but for those that were saved before a resume."""
        state, orders, now = self._state, [], time.time()  # one time tells the detector of one turn
        for place, call in enumerate(state.calls):
            call_id, name, arguments = map(storable, (call.id, call.name, call.arguments))
            new = ToolRow(self._run.id, state.step, place, call_id, name, arguments, now)
            row = state.rows.get((state.step, place), new)
            if row.state == ToolState.STARTED:
                verdict = self._judge.before(row)
                row = row._replace(verdict=verdict.action, evidence=storable(verdict.evidence) or None)
                orders.append(Order(row, time.monotonic() + verdict.wait_seconds))
                yield self._tool_event("tool_call", row)
        stops = [order for order in orders if order.row.verdict == "stop"]
        finished = []
        async with aclosing(self._runner.run(stops or orders)) as rows:
            async for row in rows:
                finished.append(row)
                yield self._tool_event("tool_result", row)
        if evidence := (stops[0].row.evidence if stops else self._judge.after(finished)):
            raise looping(evidence)

    async def _ask(self, pending: list[Json], closing: _Closing | None = None) -> Events:
        """One step: attempts until one gives a whole reply, which is saved."""
        provider = self._provider
        call = self._next_call._replace(closing=closing is not None, floor=closing.floor if closing else 0)
        body = self._spec.body(self._state.history + pending, provider, self._stream, call.closing)
        for failures in range(1, self._run.settings.retries.attempts + 1):
            error, streamed = None, False
            try:
                async with aclosing(provider.send(body, call)) as texts:
                    async for text in texts:
                        streamed = True
                        yield self._event("text", text=text)
            except (Stopped, *provider.errors) as raised:
                error = raised
            if (attempt := provider.result) is None:
                raise error or _failed(Reason.PROVIDER, "The client sent this call past the gate.")

            reply = attempt.reply
            problem = error if isinstance(error, Stopped) else _no_answer(reply)
            if reply.whole and reply.ending != Why.DISCARD and not problem:
                taken, shortened = (Taken.CLOSING, closing.shortened) if closing else (_taken_as(reply), [])
                step, spec = attempt.call.step, self._spec
                await self._save(self._state.add_reply(step, taken, pending, reply, spec.terms, shortened))
                counted = reply.usage.input_tokens if reply.usage else call.counted_tokens
                cached = counted if attempt.call.cache_read_tokens else 0
                self._next_call = AgentCall(counted_tokens=counted, cached_tokens=cached)
                if self._stream and reply.text and not streamed:
                    yield self._event("text", self._state.step, text=reply.text)
                yield self._event("spend", self._state.step)
                return

            failure = _retry.failure_of(attempt)
            failure = failure._replace(why=provider.without_keys(failure.why))
            if attempt.status and attempt.status < 300:
                why = str(problem or failure.why)
                await self._note("discard", step=self._state.step + 1, why=why, text=reply.text)
                yield self._event("discard", text=why)
            yield self._event("spend")
            if problem:
                raise problem
            await self._wait_to_retry(failure, failures, call.closing)

    async def _wait_to_retry(self, failure: _retry.Failure, failures: int, closing: bool) -> None:
        run, settings, why = self._run, self._run.settings.retries, failure.why
        if not failure.retryable:
            raise _failed(Reason.PROVIDER, f"The provider will not answer this request: {why}.")
        if failures == settings.attempts:
            raise _failed(Reason.RETRIES, f"All {failures} attempts failed. The last: {why}.")
        seconds, left = _retry.wait_seconds(settings, failures, failure.retry_after), run.seconds_left()
        if left is None and (failure.retry_after or 0) > _retry.LONGEST_WAIT_SECONDS:
            raise _failed(Reason.RETRIES, f"The provider asks for a wait of {seconds:.0f} s: {why}.")
        if left is not None and seconds >= left:
            stop = run.out_of_time(f", and a retry would wait {seconds:.0f} s ({why})")
            raise _Ended(ending_for(await self._do(run.stop, stop)))  # a closing call could not wait either
        log.warning("Attempt %d of run %s failed; the next is in %.1f s: %r", failures, run.id, seconds, why)
        await self._note("wait", step=self._state.step + 1, seconds=seconds, why=why)
        until = time.monotonic() + seconds
        while (rest := until - time.monotonic()) > 0:
            await self._io.sleep(min(rest, _NAP_SECONDS))
            stop = await self._do(run.stopped)
            if stop and not (closing and stop.reason in CLOSABLE):
                raise stop

    async def _close(self, stop: Stopped) -> Events:
        """Ask for an answer from what the run has. If none can be had, the stop stands as it is."""
        state = self._state
        why = "it repeats itself" if stop.reason == Reason.LOOP else f"it reached its limit on {stop.reason}"
        prompt = state.writer.user(_CLOSE.format(why=why))
        sizes = {row[1:3]: min(row.result_chars, self._max_chars) for row in state.turn()}
        # It is never the first call, and a resume that found no room has nothing to add to the last one.
        plans = () if state.last in (None, Taken.CLOSING) else _closing_plans(sizes, self._max_chars)
        for closing in plans:
            try:
                async with aclosing(self._ask(state.pending(closing.max_chars) + prompt, closing)) as events:
                    async for event in events:
                        yield event
            except Stopped as refusal:
                if refusal.reason in (Reason.USD, Reason.TOKENS) and not self._provider.result:
                    continue
                if refusal.reason in (Reason.STORE, Reason.CANCELLED):
                    self.ending = ending_for(refusal)
                    return
            except _Ended:
                pass
            break
        if state.last == Taken.CLOSING and state.text.strip():
            self.ending = self.ending._replace(status=Status.COMPLETED_PARTIAL)

    async def _accept(self) -> None:
        """Check the answer, then commit it. Only then is the run complete, so a crash commits again."""
        try:
            if (stop := await self._do(self._run.stopped)) and stop.reason == Reason.CANCELLED:
                raise stop
            if why := await self._objection():
                await self._note("rejected", why=why)
                self.ending = Ending(Status.REJECTED, Reason.CHECK, None, why)
                return
        except Stopped as stop:
            self.ending = ending_for(stop)
            return
        if self._spec.commit:
            await self._call(self._spec.commit)

    async def _objection(self) -> str | None:
        why = self._spec.parse(self._state.text)[1]
        if why or not self._spec.check:
            return why
        try:
            verdict = await self._call(self._spec.check)
        except Stopped:
            raise
        except Exception as error:
            log.exception("The check of run %s raised.", self._run.id)
            return f"The check raised {type(error).__name__}."
        if isinstance(verdict, str):
            return storable(verdict) or None
        if isinstance(verdict, tuple):  # `(False, "why")` is true, and must not be committed
            return "The check returned a tuple. It must return True, False or the reason as text."
        return None if verdict is None or verdict else "The answer failed its check."

    async def _call(self, hook: Hook) -> object:
        """On the caller's own thread, and as part of the run."""
        outer = current_run()
        set_current_run(self._run)
        try:
            value = hook(self.result())
            if not inspect.isawaitable(value):
                return value
            return (
                await value
                if self._io.is_async
                else self._io.start(lambda: value, True, self._variables()).result()
            )
        finally:
            set_current_run(outer)

    def result(self) -> Result:
        result = self._state.result(self._run.row, self.ending, self._max_chars)
        return replace(result, output=self._spec.parse(result.text)[0])

    def _working_seconds(self) -> float:
        """What is left before the time that is set aside for the closing call."""
        left = self._run.seconds_left()
        if left is not None and self._state.step and left <= self._closing_seconds:
            raise self._run.out_of_time(
                ", and the rest is set aside for a closing answer" if left > 0 else ""
            )
        return math.inf if left is None else left - self._closing_seconds

    async def _check(self) -> float:
        if stop := await self._do(self._run.stopped):
            raise stop
        return self._working_seconds()

    def _variables(self) -> contextvars.Context:
        """Tools work inside the run: what they spend is its spend, and their agents are its children."""
        variables = contextvars.copy_context()
        variables.run(set_current_run, self._run)
        return variables

    def _event(self, kind: Any, step: int | None = None, **fields: Any) -> Event:
        usd = to_usd(self._run.row.spent_nanos)
        return Event(kind, self._run.id, step or self._state.step + 1, usd, **fields)

    def _tool_event(self, kind: str, row: ToolRow) -> Event:
        call = {"tool": row.name, "call_id": row.call_id, "arguments": parse_arguments(row.arguments or "")}
        is_error = row.result is not None and ToolState(row.state).is_error
        return self._event(kind, row.step, text=row.result or "", is_error=is_error, **call)

    async def _do(self, call: Any, *arguments: Any) -> Any:
        return await self._run.store.do(self._io, lambda: call(*arguments))

    async def _note(self, kind: str, **body: Any) -> None:
        await self._save(self._state.add(kind, body))

    async def _save(self, entry: NewEntry) -> None:
        run = self._run
        if run.settings.store.transcripts or entry[1] == "wait":
            await self._do(run.store.journal.write, run.id, run.epoch, [entry])

    async def _save_tool(self, row: ToolRow, health: ToolHealth | None) -> None:
        run = self._run
        self._state.rows[row.step, row.place] = row
        if not run.settings.store.transcripts:
            row = row._replace(arguments=None, evidence=None, result=None)
        if await self._do(run.store.journal.write, run.id, run.epoch, (), [row], health) and health:
            await self._do(alerts.breaker_opened, run.store, run.settings, run.row, health.breaker)
        if row.state != ToolState.STARTED:
            telemetry.tool_finished(row)


def _closing_plans(sizes: dict[Place, int], max_chars: int) -> Iterator[_Closing]:
    """Best first: room for the answer counts for more than whole results, down to short extracts."""
    for floor in (CLOSING_OUTPUT_TOKENS, CLOSING_OUTPUT_TOKENS // 2, CLOSING_OUTPUT_TOKENS // 4, 0):
        yield _Closing(floor, max_chars, [])
        chars = max(sizes.values(), default=0)
        while (chars := chars * 2 // 3) * len(sizes) >= _SHORTEST_EXTRACTS_CHARS:
            yield _Closing(floor, chars, [place for place, size in sizes.items() if size > chars])
    yield _Closing(0, 0, list(sizes))


def _failed(reason: Reason, message: str) -> _Ended:
    return _Ended(Ending(Status.FAILED, reason, None, message))


def _no_answer(reply: Reply) -> _Ended | None:
    if reply.whole and reply.ending in _NO_ANSWER:
        reason, message = _NO_ANSWER[reply.ending]
        return _failed(reason, f"{message} (The provider said: {reply.stop_reason!r:.100})")
    return None


def _taken_as(reply: Reply) -> Taken:
    if reply.ending == Why.DONE:
        return Taken.ANSWER if reply.text.strip() else Taken.EMPTY
    return Taken.TOOLS if reply.tool_calls else Taken.PAUSE
