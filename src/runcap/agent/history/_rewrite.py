"""The two ways in which a history is rewritten: for another model, and to fit a context window."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from runcap.agent.history._neutral import Item, text_of
from runcap.agent.history._writer import ToolAnswer, Writer
from runcap.tools import extract
from runcap.wire import Json, ToolCall, dump_text

OLD_RESULT_CHARS = 200
"""How much of an old tool result is kept."""
_MARKER_CHARS = 150
"""An extract's marker is shorter than this, so an extract is never shortened again."""


class _Span(NamedTuple):
    """An assistant's turn with its tools' results, or else one item of the user's."""

    raw: list[Json]
    items: list[Item]

    @property
    def calls(self) -> list[ToolCall]:
        return [call for item in self.items for call in item.calls]

    @property
    def is_finished_tool_turn(self) -> bool:
        """Whether it can be left out without unpairing a call or losing a word of the user's."""
        answered = {result.call_id for item in self.items for result in item.results}
        user_speaks = any(item.parts and not item.is_assistants for item in self.items)
        return bool(answered) and answered == {call.id for call in self.calls} and not user_speaks


def _spans(writer: Writer, history: Sequence[Json]) -> list[_Span]:
    spans: list[_Span] = []
    for raw in history:
        item = writer.read_item(raw)
        if not (spans and (item.results or (item.is_assistants and spans[-1].items[-1].is_assistants))):
            spans.append(_Span([], []))
        spans[-1].raw.append(raw)
        spans[-1].items.append(item)
    return spans


def carry_over(
    history: Sequence[Json], source: Writer, target: Writer, given: Sequence[Json], given_in: Writer
) -> list[Json]:
    """The history for another model: its words, calls and results, without any thinking.

    `given` is what the run began with, in the format of `given_in`. The user's messages are written from
    that, so that an attachment which one API could not take is there again on the next.
    """
    # Providers disagree on what an id may be, and some repeat their own. All accept nine letters and digits.
    ids = (f"call{number:05d}" for number in count(1))
    # A message has the same text on every API, since an attachment reads as the note that stands in for it.
    originals: defaultdict[str, deque[Json]] = defaultdict(deque)
    for raw in given:
        if not (item := given_in.read_item(raw)).is_assistants:
            originals[text_of(item.parts)].append(raw)
    carried: list[Json] = []
    for span in _spans(source, history):
        carried += _assistant_turn(span, target, ids)
        for raw, item in zip(span.raw, span.items, strict=True):
            if item.is_assistants or not (text := text_of(item.parts)):
                continue
            if originals[text]:
                carried += _user_message(originals[text].popleft(), given_in, target)
            else:
                carried += _user_message(raw, source, target)
    return carried


def _user_message(raw: Json, source: Writer, target: Writer) -> list[Json]:
    item = source.read_item(raw)
    if source is target and not item.results:
        return [raw]
    parts = [part for part in item.parts if part.text.strip()]
    is_text = all(part.kind == "text" for part in parts)
    return target.user(text_of(parts) if is_text else list(map(target.write_part, parts)))


def _assistant_turn(span: _Span, target: Writer, ids: Iterator[str]) -> list[Json]:
    text = text_of([part for item in span.items if item.is_assistants for part in item.parts])
    results = {result.call_id: result for item in span.items for result in item.results}
    calls, answers = [], []
    for call in span.calls:
        calls.append(ToolCall(next(ids), call.name, call.arguments))
        if result := results.get(call.id):
            answers.append(ToolAnswer(calls[-1], result.text, result.is_error))
    return target.write_turn(text, calls) + target.results(answers) if text or calls else []


class Shortened(NamedTuple):
    history: list[Json]
    results: int
    """How many tool results were cut to an extract."""
    turns: int
    """How many tool turns were left out."""
    gap: int
    """The index at which the first of those stood."""
    calls_kept: int


def size_of(items: Sequence[Json]) -> int:
    """In characters."""
    return len(dump_text(items))


def tool_turns_size(writer: Writer, history: Sequence[Json]) -> int:
    """The size of the part of a history that `shorten` can work on."""
    return sum(size_of(span.raw) for span in _spans(writer, history) if span.is_finished_tool_turn)


def shorten(writer: Writer, history: Sequence[Json], goal: float) -> Shortened:
    """Bring the tool turns down to a size of `goal`, oldest first. What the user said always stays.

    Results are cut to extracts, but for those in the newest half of the room. If that is not enough, as after
    hundreds of steps or where the calls themselves are long, whole turns are left out.
    """
    spans = _spans(writer, history)
    kept = [span.raw for span in spans]
    turns = [index for index, span in enumerate(spans) if span.is_finished_tool_turn]
    total = untouched = sum(size_of(kept[index]) for index in turns)
    results = 0

    def cut(content: object) -> object:
        nonlocal results
        is_short = isinstance(content, str) and len(content) <= OLD_RESULT_CHARS + _MARKER_CHARS
        results += not is_short
        return content if is_short else extract(writer.read_text(content), OLD_RESULT_CHARS)

    for index in turns:
        if total <= goal or untouched <= goal / 2:
            break
        whole = size_of(kept[index])
        kept[index] = [writer.edit_results(item, cut) for item in kept[index]]
        total, untouched = total - whole + size_of(kept[index]), untouched - whole
    left_out = 0
    for index in turns:
        if total <= goal:
            break
        total, kept[index], left_out = total - size_of(kept[index]), [], left_out + 1
    gap = sum(map(len, kept[: turns[0]])) if turns else 0
    calls_kept = sum(len(span.calls) for span, raw in zip(spans, kept, strict=True) if raw)
    return Shortened([item for raw in kept for item in raw], results, left_out, gap, calls_kept)
