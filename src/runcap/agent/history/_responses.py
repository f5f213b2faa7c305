"""Writes histories and requests for OpenAI's Responses API."""

from collections.abc import Sequence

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
from runcap.wire import Json, Reply, as_dicts, as_text, dump_text, original_arguments


class ResponsesWriter(Writer):
    api = "openai-responses"
    sdk = OPENAI
    path = "/responses"
    history_field = "input"

    def assistant(self, reply: Reply) -> list[Json]:
        items = []
        for item in as_dicts(reply.body.get("output")):
            if item.get("type") == "function_call":
                text = original_arguments(as_text(item.get("arguments")))
                valid = isinstance(parse_arguments(text), dict)
                item = item | {"arguments": text if valid else dump_text(safe_arguments(text))}
            elif item.get("type") == "message" and not item.get("content"):
                item = item | {"content": [{"type": "output_text", "text": NO_REPLY, "annotations": []}]}
            items.append(item)
        # Reasoning is rejected without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": answer.call.id, "output": answer.text or NO_RESULT}
            for answer in answers
        ]

    def request(self, prompt: Prompt) -> Json:
        extra = dict(prompt.extra)
        body = {
            "input": prompt.history,
            "instructions": prompt.system or None,
            "max_output_tokens": extra.pop("max_tokens", None),
            "reasoning": {"effort": extra.pop("effort")} if "effort" in extra else None,
            # Strict mode, the default here, would make optional parameters required.
            "tools": [
                {"type": "function", "name": t.name, "description": t.description, "parameters": t.schema}
                | {"strict": False}
                for t in prompt.tools
            ],
        }
        own: Json = {"input": prompt.history, "model": prompt.model, "stream": prompt.stream or None}
        if prompt.output_schema is not None:
            own["text"] = {"format": {"type": "json_schema", **strict_format(prompt.output_schema)}}
        if prompt.closing and (prompt.tools or extra.get("tools")):
            own["tool_choice"] = "none"
        return merge(body, extra, own=own)
