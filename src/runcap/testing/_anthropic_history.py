"""Anthropic's rules for a valid conversation."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from runcap.testing._api import Rejected, text_of
from runcap.testing._cache import Chain, digest, encode
from runcap.testing._record import Json, ToolResult

MAX_CACHE_MARKS = 4


@dataclass(frozen=True)
class Turn:
    """Neighbouring messages of one role, which the API reads as one."""

    where: str
    role: str
    blocks: list[Json]


def read_turns(messages: list[Json]) -> list[Turn]:
    turns = []
    for role, group in groupby(enumerate(messages), key=lambda pair: pair[1]["role"]):
        numbered, blocks = list(group), []
        for index, message in numbered:
            if role not in ("user", "assistant", "system"):
                raise Rejected(f"messages.{index}.role: unexpected role {role!r}.")
            may_be_empty = role == "system" or (role == "assistant" and index == len(messages) - 1)
            if not message["content"] and not may_be_empty:
                raise Rejected(f"messages.{index}: all messages must have non-empty content.")
            blocks += _blocks(message["content"])
        turns.append(Turn(f"messages.{numbered[0][0]}", role, blocks))
        if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            raise Rejected(f"{turns[-1].where}: text content blocks must be non-empty.")
    return turns


def read_results(turns: list[Turn]) -> list[ToolResult]:
    """Pair every result with its call."""
    results = []
    calls: dict[str, Json] = {}
    due: set[str] = set()
    running: set[str] = set()
    for turn in turns:
        answers = [block for block in turn.blocks if block["type"] == "tool_result" and turn.role == "user"]
        for block in answers:
            call_id = block["tool_use_id"]
            if call_id not in due and call_id not in running:
                raise Rejected(
                    f"{turn.where}: unexpected `tool_use_id` in `tool_result` blocks: {call_id}. "
                    "Each result must answer one `tool_use` block of the previous message."
                )
            due.discard(call_id)
            (running.add if block.get("status") == "running" else running.discard)(call_id)
            call, text = calls[call_id], text_of(block.get("content"))
            results.append(ToolResult(call["name"], call["input"], text, bool(block.get("is_error"))))
        if any(block["type"] != "tool_result" for block in turn.blocks[: len(answers)]):
            raise Rejected(f"{turn.where}: `tool_result` blocks must come before any other content.")
        _require_answered(due, turn)
        for block in turn.blocks:
            if block["type"] == "tool_use":
                if block["id"] in calls:
                    raise Rejected(f"{turn.where}: `tool_use` ids must be unique.")
                if not isinstance(block["input"], dict):
                    raise Rejected(f"{turn.where}: `tool_use.input` must be an object.")
                calls[block["id"]] = block
                due.add(block["id"])
    _require_answered(due, turns[-1])
    return results


def _require_answered(due: set[str], turn: Turn) -> None:
    if due:
        raise Rejected(
            f"{turn.where}: `tool_use` ids were found without `tool_result` blocks "
            f"immediately after: {', '.join(sorted(due))}."
        )


class Prefix:
    """Hashes a conversation for the prompt cache, and checks its thinking blocks on the way.

    A signature holds all that is needed to check it, so a history may move to another `FakeProvider`.
    """

    def __init__(self, body: Json, turns: list[Turn]) -> None:
        self.chain = Chain(body["model"])
        self.bound = b""
        """All that a thinking block is tied to: tools, system and messages, less earlier thinking."""
        self.turn_starts: list[bytes] = []
        self._last_thinking = digest()
        self._has_thinking = False
        binding = (body.get("thinking") or {}).get("block_binding") or {}
        self._drops_stale = binding.get("prefix_mismatch_behavior") == "drop_block"

        for tool in body.get("tools") or ():
            self._add("tools", tool)
        for block in _blocks(body.get("system") or []):
            self._add("system", block)
        self.head_tokens = self.chain.tokens
        # Placed here, a change of these loses the message cache and keeps that of tools and system.
        effort = (body.get("output_config") or {}).get("effort")
        self.chain.add([body.get("tool_choice") or {"type": "auto"}, body.get("thinking"), effort])
        for turn in turns:
            self.turn_starts.append(self.bound)
            for block in turn.blocks:
                if block["type"] == "thinking":
                    self._add_thinking(turn, block)
                else:
                    self._add(turn.role, block)
        if body.get("cache_control"):
            self.chain.mark_end(_lifetime(body))
        if sum(link.lifetime is not None for link in self.chain.links) > MAX_CACHE_MARKS:
            raise Rejected(f"A maximum of {MAX_CACHE_MARKS} blocks with cache_control may be provided.")

    def sign(self, thinking: str) -> str:
        return "-".join(
            part[:8].hex() for part in (digest(encode(thinking)), self.bound, self._last_thinking)
        )

    def _add(self, role: str, block: Json) -> None:
        nested = block["content"] if block.get("type") == "tool_result" and block.get("content") else []
        inner = _blocks(nested)
        marked = next((each for each in (block, *inner) if each.get("cache_control")), None)
        bare = _bare(block) | ({"content": [_bare(each) for each in inner]} if inner else {})
        own = self.chain.add([role, bare], _lifetime(marked) if marked else None)
        self.bound = digest(self.bound, own)

    def _add_thinking(self, turn: Turn, block: Json) -> None:
        given, due = block["signature"].split("-"), self.sign(block["thinking"]).split("-")
        if len(given) != len(due) or given[0] != due[0]:
            raise Rejected(f"{turn.where}: Invalid `signature` in `thinking` block.")
        # The oldest thinking blocks may be removed, so the first one present may have had any forerunner.
        leaves_gap = self._has_thinking and given[2] != due[2]
        if given[1] != due[1] or leaves_gap:
            if self._drops_stale:
                return
            raise Rejected(
                f"{turn.where}: Invalid `signature` in `thinking` block. The block is bound to a different "
                "conversation: `system`, `tools` or an earlier message has changed."
            )
        self._last_thinking = self.chain.add(block["signature"])
        self._has_thinking = True


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content)


def _bare(block: Json) -> Json:
    return {key: value for key, value in block.items() if value is not None and key != "cache_control"}


def _lifetime(marked: Json) -> str:
    return str(marked["cache_control"].get("ttl") or "5m")
