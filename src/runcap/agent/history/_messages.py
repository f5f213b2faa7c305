"""Writes histories and requests for Anthropic's Messages API."""

from collections.abc import Sequence

from runcap.agent.history._schemas import closed_schema
from runcap.agent.history._sdks import ANTHROPIC
from runcap.agent.history._writer import (
    NO_REPLY,
    NO_RESULT,
    Prompt,
    ToolAnswer,
    Writer,
    merge,
    safe_arguments,
)
from runcap.wire import Ending, Json, Reply, as_dicts, as_text, count_at, output_limits

DEFAULT_MAX_TOKENS = 16_000


class MessagesWriter(Writer):
    api = "anthropic-messages"
    sdk = ANTHROPIC
    path = "/v1/messages"

    def assistant(self, reply: Reply) -> list[Json]:
        calls = iter(reply.tool_calls)
        blocks = []
        for block in as_dicts(reply.body.get("content")):
            kind = block.get("type")
            if kind == "tool_use":
                blocks.append(block | {"input": safe_arguments(next(calls).arguments)})
            elif kind != "text" or as_text(block.get("text")).strip():
                blocks.append(block)
        if not blocks and reply.ending is Ending.CONTINUE:
            return []
        return [{"role": "assistant", "content": blocks or [{"type": "text", "text": NO_REPLY}]}]

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": answer.call.id, "content": answer.text or NO_RESULT}
            | ({"is_error": True} if answer.is_error else {})
            | ({"toolset_name": answer.call.toolset} if answer.call.toolset else {})
            for answer in answers
        ]
        return [{"role": "user", "content": blocks}] if blocks else []

    def request(self, prompt: Prompt) -> Json:
        extra = dict(prompt.extra)
        room_to_think = count_at(extra, "thinking", "budget_tokens")
        body = {
            "messages": prompt.history,
            "max_tokens": output_limits(prompt.model)[0] or DEFAULT_MAX_TOKENS + room_to_think,
            "system": prompt.system or None,
            "tools": [
                {"name": t.name, "description": t.description, "input_schema": t.schema} for t in prompt.tools
            ],
            # A new tool_choice loses the cached messages, and writing them again would only cost more.
            "cache_control": None if prompt.closing and prompt.tools else {"type": "ephemeral"},
            "output_config": {"effort": extra.pop("effort")} if "effort" in extra else None,
        }
        own: Json = {"messages": prompt.history, "model": prompt.model, "stream": prompt.stream or None}
        if prompt.output_schema is not None:
            own["output_config"] = {
                "format": {"type": "json_schema", "schema": closed_schema(prompt.output_schema)}
            }
        if prompt.closing and (prompt.tools or extra.get("tools")):
            own["tool_choice"] = {"type": "none"}
        return merge(body, extra, own=own)
