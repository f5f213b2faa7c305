"""Recorded runs, from a file or the store, and where a loop policy would have ended each."""

import gzip
import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from runcap._errors import UsageError
from runcap._text import parse_arguments
from runcap.loops import Policy, ToolRequest, detector
from runcap.store import Store, ToolRow, ToolState

MAX_RUN_BYTES = 32 * 2**20
MAX_FILE_BYTES = 2**30
"""Once unpacked."""
MAX_LINES = 1_000_000
MAX_RUN_STEPS = 100_000
MAX_DEPTH = 100
MESSAGE_TOOL = "respond_to_user"
"""The format's name for a turn with no tool call. Its result is the user's reply."""

_SHAPE = 'Each line is one run, such as {"id": "a", "steps": [{"tool": "ls", "args": {}, "result": "ok"}]}.'
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."


class RecordedStep(NamedTuple):
    call: ToolRequest
    result: str | None
    """None if the call never ran."""
    is_error: bool | None = None
    is_message: bool = False


class Recording(NamedTuple):
    id: str | int
    steps: Sequence[RecordedStep]


class Judgement(NamedTuple):
    id: str | int
    stop: int | None = None
    """The index, from 0, of the step at which the run would end."""
    executed: bool | None = None
    """Whether that step's tool would have run."""
    reason: str | None = None


def judge(recording: Recording, policy: Policy, polling: Collection[str] = ()) -> Judgement:
    """A recording cannot react to a block, so it goes on to its next step as recorded."""
    watcher = detector(policy)
    for index, (call, result, is_error, is_message) in enumerate(recording.steps):
        executed = is_message
        if call.tool in polling:
            call = replace(call, waits=True)
        if is_message:
            said = call.args.values() if isinstance(call.args, dict) else [call.args]
            verdict = watcher.turn(" ".join(sorted(map(str, said))), result or "", call.time)
        elif (verdict := watcher.before(call)).action == "allow" and result is not None:
            verdict, executed = watcher.after(call, result, is_error), True
        if verdict.action == "stop":
            return Judgement(recording.id, index, executed, verdict.evidence)
    return Judgement(recording.id)


def stored_recording(store: Store, name: str) -> Recording:
    """The tool calls of an `Agent` run, named by its id or key."""
    run = store.runs.find(name)
    rows = store.journal.tool_calls(run.id)
    if not rows and run.kind != "agent":
        raise UsageError(f"Run {run.id} has no steps to replay: only an Agent's tool calls are stored.")
    # The detector knows the calls of one turn by their having one time.
    times = {row.step: row.time for row in reversed(rows)}
    return Recording(run.id, [_stored_step(row, times[row.step]) for row in rows])


def _stored_step(row: ToolRow, time: float) -> RecordedStep:
    if row.arguments is None:
        raise UsageError(f"Run {row.run} cannot be replayed: it was stored with transcripts = false.")
    call = ToolRequest(row.name, parse_arguments(row.arguments), time)
    was_refused = row.verdict in ("block", "stop")
    return RecordedStep(call, None if was_refused else row.result, ToolState(row.state).is_error)


def read_recordings(path: Path) -> Iterator[Recording]:
    """The runs of a JSON Lines file, one at a time. A name that ends in .gz means gzip."""
    for number, line in _lines(path):
        try:
            yield _recording(json.loads(line.decode("utf-8-sig")))
        except RecursionError:
            raise UsageError(f"{path}, line {number}: {_TOO_DEEP}") from None
        except UnicodeDecodeError:
            fix = "Save it as UTF-8 or, if it is gzipped, end its name in .gz."
            raise UsageError(f"{path}, line {number}: it is not UTF-8 text. {fix}") from None
        except json.JSONDecodeError as error:
            problem = f"it is not JSON ({error.msg}, at character {error.pos + 1})"
            raise UsageError(f"{path}, line {number}: {problem}. {_SHAPE}") from None
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    total_bytes = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_RUN_BYTES + 1), b""), 1):
                total_bytes += len(line)
                if len(line) > MAX_RUN_BYTES:
                    raise UsageError(f"{path}, line {number}: it is over {MAX_RUN_BYTES >> 20} MiB. {_SHAPE}")
                if total_bytes > MAX_FILE_BYTES or number > MAX_LINES:
                    limits = f"{MAX_FILE_BYTES >> 30} GiB or {MAX_LINES:,} lines"
                    raise UsageError(f"{path} holds more than {limits}. Split it into several files.")
                if line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _recording(row: object) -> Recording:
    if not isinstance(row, dict):
        raise UsageError(f"it is not a JSON object. {_SHAPE}")
    name, steps = row.get("id"), row.get("steps")
    if not isinstance(name, str | int) or isinstance(name, bool):
        raise UsageError(f'it needs an "id", as text or a whole number. {_SHAPE}')
    if not isinstance(steps, list):
        raise UsageError(f'it needs "steps", as a list. {_SHAPE}')
    if len(steps) > MAX_RUN_STEPS:
        raise UsageError(f"it has more than {MAX_RUN_STEPS:,} steps.")
    _check_depth(row)
    return Recording(name, [_step(step, index) for index, step in enumerate(steps)])


def _step(step: object, index: int) -> RecordedStep:
    if not isinstance(step, dict) or not isinstance(tool := step.get("tool"), str):
        raise UsageError(f'steps[{index}] needs a "tool", as text. {_SHAPE}')
    args, result, is_error = step.get("args", {}), step.get("result"), step.get("is_error")
    if is_error not in (True, False, None):
        raise UsageError(f'steps[{index}] has "is_error": {is_error!r:.40}; it must be true, false or null.')
    time = step.get("time")
    if time is not None and not (isinstance(time, int | float) and abs(time) < 1e11):
        raise UsageError(f'steps[{index}] has "time": {time!r:.40}; it must be seconds since the epoch.')
    if not isinstance(result, str):
        result = "" if result is None else json.dumps(result, ensure_ascii=False, sort_keys=True)
    call = ToolRequest(tool, parse_arguments(args) if isinstance(args, str) else args, time)
    return RecordedStep(call, result, None if is_error is None else bool(is_error), tool == MESSAGE_TOOL)


def _check_depth(row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [one for items in children for one in items if isinstance(one, dict | list)]
        if not level:
            return
    raise UsageError(_TOO_DEEP)
