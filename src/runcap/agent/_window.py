"""Making room in a context window.

A window's size is learnt from the first request that is too long for it, which providers reject at no cost.
From then on the history is shortened before it gets that far. Each time, the part that can be shortened is
halved, so that the prompt cache, which a changed history loses, is rewritten only now and then.
"""

from runcap.agent._checkpoint import Checkpoint, Json
from runcap.agent._closing import SHORTEST_EXTRACTS_CHARS
from runcap.agent.history import shorten, size_of, tool_turns_size

WINDOW_WAS_FULL = "The context window was full."

_NEARLY_FULL = 0.85
_LEAST_GAIN = 0.1
"""Before the window is full, shortening must free this share of it to be worth the loss."""
_CHARS_PER_TOKEN = 4
_NOTE = "[To make room in the context window, earlier steps of this run were left out here."
_MAX_LISTED_CHARS = 2_000
_MAX_CALL_CHARS = 100


def ahead_of_time(state: Checkpoint, max_chars: int) -> Json | None:
    """The `shorten` entry that is due if the next request would come near the window."""
    if not state.window or _next_tokens(state, max_chars) < state.window * _NEARLY_FULL:
        return None
    goal = tool_turns_size(state.writer, state.history) / 2
    if goal < state.window * _LEAST_GAIN * _CHARS_PER_TOKEN or not (entry := _old_turns(state, goal)):
        return None
    return entry | {"step": state.step + 1, "why": "The context window was nearly full."}


def when_full(state: Checkpoint, max_chars: int) -> Json | None:
    """The `shorten` entry after a request proved too long. None if nothing is left to shorten."""
    new_size = size_of(state.pending(max_chars))
    goal = (tool_turns_size(state.writer, state.history) + new_size) / 2
    entry = _old_turns(state, max(goal - new_size, goal / 4))
    if new_size > goal or not entry:
        # The newest results, which the model has yet to see, are too long by themselves.
        longest = min(state.longest_pending_result(), max_chars, state.max_chars or max_chars)
        if longest // 2 * max(len(state.calls), 1) >= SHORTEST_EXTRACTS_CHARS // 2 and longest > 1:
            entry = {"results": 0, "turns": 0} | entry | {"max_chars": longest // 2}
    if not entry:
        return None
    windows = filter(None, [state.window, _next_tokens(state, max_chars)])
    return entry | {"step": state.step + 1, "why": WINDOW_WAS_FULL, "window": min(windows, default=None)}


def _next_tokens(state: Checkpoint, max_chars: int) -> int:
    """An estimate of the next prompt, or 0 if the provider has not counted the history as it is now."""
    if not state.counted:
        return 0
    *_, input_tokens, output_tokens = state.counted
    return input_tokens + output_tokens + size_of(state.pending(max_chars)) // _CHARS_PER_TOKEN


def _old_turns(state: Checkpoint, goal: float) -> Json:
    """The history with its tool turns brought down to `goal` characters. Empty if nothing changes."""
    writer = state.writer
    # A paused turn can be continued only as it was, so it is closed first.
    short = shorten(writer, state.carried_over(writer) if state.is_paused else state.history, goal)
    if not (short.results or short.turns):
        return {}
    history = short.history
    if short.turns:
        before, after = (
            [item for item in items if not _is_note(item)]
            for items in (history[: short.gap], history[short.gap :])
        )
        history = before + writer.user(_note(state, short.calls_kept, goal)) + after
    return {"results": short.results, "turns": short.turns, "history": writer.after_edit(history)}


def _is_note(item: Json) -> bool:
    content = item.get("content")
    return item.get("role") == "user" and isinstance(content, str) and content.startswith(_NOTE)


def _note(state: Checkpoint, calls_kept: int, goal: float) -> str:
    """Tell the model what it has done, so that it does not do it again."""
    rows = [row for _, row in sorted(state.rows.items())]
    gone = rows[: max(len(rows) - calls_kept, 0)]
    lines: list[str] = []
    room = min(goal / 4, _MAX_LISTED_CHARS)
    for row in reversed(gone):
        line = f"{row.name} {row.arguments}"[:_MAX_CALL_CHARS] + (
            "" if row.state == "ok" else f" ({row.state})"
        )
        if (room := room - len(line)) < 0:
            break
        lines.insert(0, line)
    listed = "\n".join([f" They made {len(gone)} tool calls. The latest were:", *lines]) if lines else ""
    return f"{_NOTE}{listed}]"
