"""Writes histories and requests for Chat Completions, which OpenAI and many compatible servers speak."""

from collections.abc import Sequence

from runcap._hosts import listed_host
from runcap._text import parse_arguments
from runcap.agent.history._schemas import strict_format
from runcap.agent.history._sdks import OPENAI
from runcap.agent.history._writer import (
    NO_REPLY,
    NO_RESULT,
    Prompt,
    ToolAnswer,
    Writer,
    merge,
    safe_arguments,
)
from runcap.wire import Json, Reply, as_dict, as_dicts, as_text, chat_cap_field, dump_text

# Where compatible servers put the thinking that they want back.
_REPLAYED = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")


class ChatWriter(Writer):
    api = "openai-chat"
    sdk = OPENAI
    path = "/chat/completions"

    def assistant(self, reply: Reply) -> list[Json]:
        given = as_dict(next(iter(as_dicts(reply.body.get("choices"))), {}).get("message"))
        message: Json = {"role": "assistant", "content": given.get("content") or None}
        message |= {key: given[key] for key in _REPLAYED if given.get(key)}
        calls = []
        # A call in the deprecated `function_call` form has no entry.
        entries = as_dicts(given.get("tool_calls")) or [{}] * len(reply.tool_calls)
        for call, entry in zip(reply.tool_calls, entries, strict=True):
            valid = isinstance(parse_arguments(call.arguments), dict)
            arguments = call.arguments if valid else dump_text(safe_arguments(call.arguments))
            calls.append(
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
                | {key: entry[key] for key in _REPLAYED if entry.get(key)}
            )
        if calls:
            message["tool_calls"] = calls
        elif message["content"] is None:
            message["content"] = as_text(given.get("refusal")) or NO_REPLY
        return [message]

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        return [
            {"role": "tool", "tool_call_id": answer.call.id, "content": answer.text or NO_RESULT}
            for answer in answers
        ]

    def request(self, prompt: Prompt) -> Json:
        extra = dict(prompt.extra)
        messages = (
            [{"role": "system", "content": prompt.system}, *prompt.history]
            if prompt.system
            else prompt.history
        )
        asks_for_cache = (
            prompt.host.endswith("openrouter.ai")
            and prompt.model.startswith("anthropic/")
            and not prompt.closing
        )
        body = {
            "messages": messages,
            chat_cap_field(prompt.model, listed_host(prompt.host)[0]): extra.pop("max_tokens", None),
            "reasoning_effort": extra.pop("effort", None),
            "cache_control": {"type": "ephemeral"} if asks_for_cache else None,
            "tools": [
                {
                    "type": "function",
                    "function": {"name": t.name, "description": t.description, "parameters": t.schema},
                }
                for t in prompt.tools
            ],
        }
        own: Json = {"messages": messages, "model": prompt.model, "stream": prompt.stream or None}
        if prompt.output_schema is not None:
            own["response_format"] = {
                "type": "json_schema",
                "json_schema": strict_format(prompt.output_schema),
            }
        if prompt.closing and (prompt.tools or extra.get("tools")):
            own["tool_choice"] = "none"
        return merge(body, extra, own=own)
