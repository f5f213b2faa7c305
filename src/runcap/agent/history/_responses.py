"""Writes histories and requests for OpenAI's Responses API."""

from collections.abc import Callable, Sequence

from runcap.agent.history._neutral import Item, ItemResult, Part, as_data_url
from runcap.agent.history._schemas import strict_format
from runcap.agent.history._sdks import OPENAI
from runcap.agent.history._writer import NO_REPLY, Prompt, ToolAnswer, Writer, arguments_text, merge
from runcap.wire import Json, Reply, ToolCall, as_dicts, as_text, original_arguments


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
                item = item | {"arguments": arguments_text(text)}
            elif item.get("type") == "message" and not item.get("content"):
                item = item | {"content": [{"type": "output_text", "text": NO_REPLY, "annotations": []}]}
            items.append(item)
        # Reasoning is rejected without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": answer.call.id, "output": answer.content}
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
        if prompt.forbids_tools:
            own["tool_choice"] = "none"
        return merge(body, extra, own=own)

    def write_part(self, part: Part) -> Json:
        if part.kind == "image":
            return {"type": "input_image", "image_url": part.value, "detail": "auto"}
        if part.kind == "file" and part.value.startswith("data:"):
            return {
                "type": "input_file",
                "filename": part.file_name or "document.pdf",
                "file_data": part.value,
            }
        if part.kind == "file":
            return {"type": "input_file", "file_url": part.value}
        return {"type": "input_text", "text": part.text}

    def read_part(self, part: Json) -> Part:
        if "text" in part or "refusal" in part:
            return Part("text", as_text(part.get("text") or part.get("refusal")))
        if url := as_text(part.get("image_url")):
            return Part("image", url)
        if url := as_text(part.get("file_url")) or as_data_url(as_text(part.get("file_data"))):
            return Part("file", url, as_text(part.get("filename")))
        return Part("other", as_text(part.get("type")))

    def read_item(self, item: Json) -> Item:
        kind, call_id = as_text(item.get("type")), as_text(item.get("call_id"))
        if "role" in item:
            return Item(item["role"] == "assistant", self.read_content(item.get("content")))
        if call_id and kind.endswith("_output"):
            return Item(False, results=[ItemResult(call_id, self.read_text(item.get("output")))])
        if call_id and kind.endswith("_call") and item.get("execution") != "server":
            arguments = as_text(item.get("arguments") or item.get("input")) or "{}"
            return Item(True, calls=[ToolCall(call_id, as_text(item.get("name")) or kind, arguments)])
        return Item(True)

    def write_turn(self, text: str, calls: Sequence[ToolCall]) -> list[Json]:
        # The items have no `id`, by which the provider would look for the reasoning that led to them.
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items: list[Json] = [{"type": "message", "role": "assistant", "content": content}] if text else []
        return items + [
            {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": arguments_text(call.arguments),
            }
            for call in calls
        ]

    def edit_results(self, item: Json, edit: Callable[[object], object]) -> Json:
        is_result = item.get("type") == "function_call_output" and "output" in item
        return item | {"output": edit(item["output"])} if is_result else item
