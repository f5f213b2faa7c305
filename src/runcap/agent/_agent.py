"""`runcap.Agent`: its arguments, and the six ways to drive one loop."""

import copy
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from types import EllipsisType
from typing import Any

from runcap._budget import Budget, only
from runcap._errors import UsageError
from runcap._io import ASYNC, IO, SYNC, finish, iterate
from runcap._money import Dollars
from runcap._text import check_name, storable
from runcap.agent._loop import Events
from runcap.agent._result import Event, Result
from runcap.agent._session import Resume, Start, session
from runcap.agent._spec import Hook, Spec, as_json
from runcap.agent.history import ApiName, choose_writer
from runcap.loops import Policy
from runcap.runs import Plan
from runcap.tools import as_tools
from runcap.transport import enclosing_run

Labels = Mapping[str, object] | None
History = Sequence[Mapping[str, Any]] | None


class Agent:
    """A tool-using agent that cannot loop forever or overspend. One may serve many runs at once.

    Args:
        model: Its name picks the API, unless `client` or `api` says otherwise.
        tools: Typed functions, sync or async; see `runcap.tool`.
        name: The namespace of its keys.
        budget: Each run's limits. By default $1, 25 steps and 600 seconds.
        client: Your own `anthropic` or `openai` client. By default one is made from the environment.
        request: Passed on to the provider, such as `max_tokens` or `thinking`.
        output: A pydantic model that the answer must fit, for `result.output`.
        loops: `"progress"`, `"off"` or a `runcap.Strict`.
        check: Given the result before `commit`. It rejects by returning False or the reason as text.
        commit: Given the result of a completed run, at least once.
    """

    def __init__(
        self,
        model: str,
        tools: Iterable[Any] = (),
        *,
        system: str | None = None,
        name: str = "agent",
        budget: Budget = Budget(),  # noqa: B008 - frozen
        client: Any = None,
        api: ApiName | None = None,
        request: Mapping[str, Any] | None = None,
        output: Any = None,
        loops: Policy = "progress",
        check: Hook | None = None,
        commit: Hook | None = None,
    ) -> None:
        self._spec = Spec(
            model=model,
            writer=choose_writer(check_name("model", model), client, api),
            client=client,
            name=name,
            system=storable(system) if isinstance(system, str) else system,
            tools=as_tools(tools),
            budget=budget,
            request=copy.copy(request or {}),
            output=output,
            loops=loops,
            check=check,
            commit=commit,
        )

    @property
    def model(self) -> str:
        return self._spec.model

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def budget(self) -> Budget:
        return self._spec.budget

    def __repr__(self) -> str:
        return f"<runcap.Agent {self.name!r} on {self.model}>"

    def run(
        self,
        task: str,
        *,
        key: str | None = None,
        labels: Labels = None,
        history: History = None,
        context: object = None,
    ) -> Result:
        """Work on a task. A guard's stop and a provider's failure are returned, not raised.

        Args:
            key: Names this piece of work. Running it again raises `AlreadyRunning` while its owner lives,
                resumes it if the owner died, and returns the stored result if it ended.
            labels: For standing limits and reports, like `{"user": "u1", "feature": "briefs"}`.
            history: An earlier `result.messages`.
            context: Given to tools that ask for a `runcap.Context`. It is never stored or sent.
        """
        return finish(_result(self._start(SYNC, task, key, labels, history, context)))

    async def arun(
        self,
        task: str,
        *,
        key: str | None = None,
        labels: Labels = None,
        history: History = None,
        context: object = None,
    ) -> Result:
        """Like `run`."""
        return await _result(self._start(ASYNC, task, key, labels, history, context))

    def stream(
        self,
        task: str,
        *,
        key: str | None = None,
        labels: Labels = None,
        history: History = None,
        context: object = None,
    ) -> Generator[Event, None, None]:
        """Like `run`, as events. The last has the result. Closing the stream cancels the run."""
        return iterate(self._start(SYNC, task, key, labels, history, context, stream=True))

    def astream(
        self,
        task: str,
        *,
        key: str | None = None,
        labels: Labels = None,
        history: History = None,
        context: object = None,
    ) -> AsyncGenerator[Event, None]:
        """Like `stream`."""
        return self._start(ASYNC, task, key, labels, history, context, stream=True)

    def resume(
        self,
        run_id: str,
        *,
        usd: Dollars | EllipsisType | None = ...,
        steps: int | EllipsisType | None = ...,
        seconds: float | EllipsisType | None = ...,
        tokens: int | EllipsisType | None = ...,
        context: object = None,
    ) -> Result:
        """Go on with a run, in any process. A named limit is its new total, and `None` lifts one."""
        limits = {"usd": usd, "steps": steps, "seconds": seconds, "tokens": tokens}
        return finish(_result(resumed_events(self, SYNC, run_id, limits, context)))

    async def aresume(
        self,
        run_id: str,
        *,
        usd: Dollars | EllipsisType | None = ...,
        steps: int | EllipsisType | None = ...,
        seconds: float | EllipsisType | None = ...,
        tokens: int | EllipsisType | None = ...,
        context: object = None,
    ) -> Result:
        """Like `resume`."""
        limits = {"usd": usd, "steps": steps, "seconds": seconds, "tokens": tokens}
        return await _result(resumed_events(self, ASYNC, run_id, limits, context))

    def _start(
        self,
        io: IO,
        task: str,
        key: str | None,
        labels: Labels,
        history: History,
        context: object,
        *,
        stream: bool = False,
    ) -> Events:
        spec = self._spec
        if not isinstance(task, str) or not task.strip():
            raise UsageError(f"The task must be text that says what to do; got {task!r:.80}.")
        items = as_json("history", history or [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise UsageError("history must be a list of messages, such as an earlier result.messages.")
        plan = Plan("agent", spec.budget, spec.name, key, labels, task=task, model=spec.model)
        work = Start(plan, items + spec.writer.user(storable(task)))
        return session(spec, io, work, enclosing_run(spec.client), context, stream=stream)


def started_events(agent: Agent, io: IO, task: str, key: str | None, labels: Labels) -> Events:
    """The events of a run that need not stream."""
    return agent._start(io, task, key, labels, None, None)


def resumed_events(
    agent: Agent,
    io: IO,
    run_id: str,
    limits: Mapping[str, Any],
    context: object = None,
    *,
    stream: bool = False,
) -> Events:
    """The events of a resume. Of `limits`, those that are `...` stay as they are."""
    named = {name: value for name, value in limits.items() if value is not ...}
    only(**named)
    spec = agent._spec
    return session(spec, io, Resume(run_id, named), enclosing_run(spec.client), context, stream=stream)


def spec_of(agent: Agent) -> Spec:
    return agent._spec


def adapted(agent: Agent, **changes: Any) -> Agent:
    """A copy of the agent with some fields of its `Spec` changed."""
    twin = copy.copy(agent)
    twin._spec = replace(agent._spec, **changes)
    return twin


async def _result(events: Events) -> Result:
    async with aclosing(events):
        results = [event.result async for event in events if event.result]
    return results[0]
