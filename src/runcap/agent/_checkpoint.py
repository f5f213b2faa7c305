"""A run's history and tool calls: in memory, in the journal, and as a result.

The history is only added to. What follows a reply (its tools' results, or a message from us) is
*pending*: it is derived from the saved state, and joins the history with the reply that answers it.
So a closing call may still shorten results that no provider has seen.

The journal's entries, by kind:

- `setup`: the agent's fingerprint and origin; with transcripts, the `system` prompt and the opening `items`.
- `reply`: its `step`, what it was taken `as`, its `text`, and the `items` that joined the history.
  `counted` says how many items its request had, under which terms, and its input and output tokens.
- `rejected`: `why` the last answer failed its check.
- `discard`: a paid reply that was no answer, with its `step`, `text` and `why`.
- `wait`: the `seconds` before a retry, and `why`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

from runcap._errors import UsageError
from runcap._money import to_usd
from runcap._status import Reason, Status
from runcap._text import parse_arguments
from runcap.agent._result import Result, ToolResult
from runcap.agent.history import WRITERS, ToolAnswer, Writer
from runcap.store import Ending, NewEntry, RunRow, Store, ToolRow, ToolState
from runcap.tools import UNFINISHED, extract
from runcap.wire import Reply, ToolCall

Json = dict[str, Any]
Place = tuple[int, int]
"""A tool call's step, and its position in that step."""

_GO_ON = (
    "The run has been resumed, and you may use tools again. Go on with the task and finish what is missing."
)
_NUDGE = "Your last reply was empty. Write your answer now."
_ANSWERED = (Status.COMPLETED, Status.COMPLETED_PARTIAL, Status.REJECTED)


class Taken(StrEnum):
    """What a saved reply was taken as."""

    TOOLS = "tools"
    ANSWER = "answer"
    CLOSING = "closing"
    PAUSE = "pause"
    EMPTY = "empty"


class Checkpoint:
    def __init__(self, entries: Iterable[tuple[str, Json]], rows: Iterable[ToolRow] = ()) -> None:
        self.setup: Json = {}
        self.history: list[Json] = []
        self.step = 0
        self.last: Taken | None = None
        self.text = ""
        self.rejection: str | None = None
        self.rows = {(row.step, row.place): row for row in rows}
        self.counted: tuple[int, str, int, int] | None = None
        self._shortened: list[Sequence[int]] = []
        self._seq = 0
        for kind, body in entries:
            self.add(kind, body)
        self.calls: Sequence[ToolCall] = []
        """Those of the last reply, which the history has no results for yet."""
        if self.last == Taken.TOOLS:
            self.calls = self.writer.open_calls(self.history)

    @classmethod
    def load(cls, store: Store, run_id: str) -> "Checkpoint":
        entries = [(entry.kind, entry.body) for entry in store.journal.entries(run_id)]
        return cls(entries, store.journal.tool_calls(run_id))

    @property
    def writer(self) -> Writer:
        return WRITERS[self.setup["fingerprint"]["api"]]

    def add(self, kind: str, body: Json) -> NewEntry:
        """Take an entry into memory, and give it its place in the journal."""
        self.history += body.get("items", ())
        if kind == "setup":
            self.setup = body
        elif kind == "reply":
            self.step, self.last, self.text = body["step"], Taken(body["as"]), body["text"]
            self.rejection, self._shortened = None, body.get("shortened", [])
            self.counted = body.get("counted")
        elif kind == "rejected":
            self.rejection = body["why"]
        self._seq += 1
        return self._seq - 1, kind, body

    def add_reply(
        self, step: int, taken: Taken, pending: list[Json], reply: Reply, terms: str, shortened: list[Place]
    ) -> NewEntry:
        writer = self.writer
        items = pending + writer.assistant(reply)
        self.calls = reply.tool_calls if taken == Taken.TOOLS else ()
        if taken != Taken.TOOLS:
            items += writer.results([ToolAnswer(call, UNFINISHED, True) for call in reply.tool_calls])
        # The ledger's number can repeat, if a call that a tool had left in flight then failed.
        body: Json = {"step": max(step, self.step + 1), "as": taken.value, "text": reply.text, "items": items}
        if usage := reply.usage:
            sent = len(self.history) + len(pending)
            body["counted"] = sent, terms, usage.input_tokens + usage.cleared_tokens, usage.output_tokens
        return self.add("reply", body | ({"shortened": shortened} if shortened else {}))

    def turn(self) -> list[ToolRow]:
        """The journalled calls of the last reply."""
        places = ((self.step, place) for place in range(len(self.calls)))
        return [self.rows[place] for place in places if place in self.rows]

    def pending(self, max_chars: int) -> list[Json]:
        """What the next request adds to the history, with no tool result longer than `max_chars`."""
        writer = self.writer
        if self.last == Taken.TOOLS:
            return writer.results([self._answer(*numbered, max_chars) for numbered in enumerate(self.calls)])
        if self.last == Taken.CLOSING:
            rows = [self.rows[step, place] for step, place in self._shortened]
            restored = [
                f"The result of call {row.call_id} ({row.name}) was shortened above. It was:\n"
                f"<tool_result>\n{extract(row.result or '', max_chars)}\n</tool_result>"
                for row in rows
            ]
            return writer.user("\n\n".join([*restored, _GO_ON]))
        if self.rejection:
            return writer.user(f"That answer was not accepted. {self.rejection} Write it again, in full.")
        return writer.user(_NUDGE) if self.last == Taken.EMPTY else []

    def _answer(self, place: int, call: ToolCall, max_chars: int) -> ToolAnswer:
        row = self.rows.get((self.step, place))
        if row is None or row.result is None:
            return ToolAnswer(call, UNFINISHED, True)
        return ToolAnswer(call, extract(row.result, max_chars), ToolState(row.state).is_error)

    def result(self, run: RunRow, ending: Ending, max_chars: int) -> Result:
        executed = [row for _, row in sorted(self.rows.items()) if row.executions]
        counts: Counter[str] = Counter()
        for row in executed:
            counts[row.name] += row.executions
        return Result(
            run.id,
            ending.status,
            ending.reason,
            ending.scope,
            ending.message,
            text=self.text if ending.status in _ANSWERED else "",
            usd=to_usd(run.spent_nanos),
            steps=run.steps,
            tool_counts=dict(counts),
            tool_results=[
                ToolResult(
                    row.name, parse_arguments(row.arguments or ""), row.result, ToolState(row.state).is_error
                )
                for row in executed
                if row.result is not None
            ],
            messages=self.history + (self.pending(max_chars) if self.last == Taken.TOOLS else []),
        )


def stored_result(store: Store, run: RunRow, max_chars: int) -> Result:
    """The result of a run that has ended."""
    ending = Ending(Status(run.status), Reason(run.reason or ""), run.scope, run.message or "")
    return Checkpoint.load(store, run.id).result(run, ending, max_chars)


def stored_setup(store: Store, run: RunRow) -> Json:
    """The `setup` entry of a run that is to be resumed. Raises unless its transcript is kept."""
    if run.kind != "agent":
        raise UsageError(
            f"Run {run.id} is no Agent's run, so it has no history to resume. Run its code again."
        )
    setup = next((entry.body for entry in store.journal.entries(run.id, "setup")), {})
    if "items" not in setup:
        raise UsageError(
            f"Run {run.id} cannot be resumed: its transcript was pruned, or transcripts = false was set under"
            " [store]. Start a new run, under a new key."
        )
    return setup
