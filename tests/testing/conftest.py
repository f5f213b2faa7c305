import pytest

from runcap.testing import FakeProvider

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def fake():
    with FakeProvider() as provider:
        yield provider


class Caller:
    """One request through the real SDK of an API, with no retries."""

    def __init__(self, fake, api):
        self.api = api
        self.fake = fake

    def __call__(self, messages=HI, *, cap=1000, model="test-model", **options):
        if self.api == "anthropic-messages":
            create, fields = self.fake.anthropic(max_retries=0).messages.create, ("messages", "max_tokens")
        elif self.api == "openai-responses":
            create, fields = self.fake.openai(max_retries=0).responses.create, ("input", "max_output_tokens")
        else:
            create = self.fake.openai(max_retries=0).chat.completions.create
            fields = ("messages", "max_completion_tokens")
        return create(model=model, **dict(zip(fields, (messages, cap), strict=True)), **options)

    def text(self, reply):
        if self.api == "anthropic-messages":
            return "".join(block.text for block in reply.content if block.type == "text")
        return reply.output_text if self.api == "openai-responses" else reply.choices[0].message.content

    def piece(self, event):
        if self.api == "anthropic-messages":
            return event.delta.text if event.type == "content_block_delta" else ""
        if self.api == "openai-responses":
            return event.delta if event.type == "response.output_text.delta" else ""
        return event.choices[0].delta.content or ""

    def is_terminal(self, event):
        if self.api == "openai-chat":
            return event.choices[0].finish_reason is not None
        return event.type in ("message_stop", "response.completed", "response.incomplete")

    def stop(self, reply):
        if self.api == "openai-responses":
            return reply.incomplete_details.reason if reply.incomplete_details else reply.status
        return reply.choices[0].finish_reason if self.api == "openai-chat" else reply.stop_reason

    @property
    def tools(self):
        schema = {"type": "object"}
        return {
            "anthropic-messages": [{"name": "search", "input_schema": schema}],
            "openai-responses": [{"type": "function", "name": "search", "parameters": schema}],
            "openai-chat": [{"type": "function", "function": {"name": "search", "parameters": schema}}],
        }[self.api]

    @property
    def no_tools(self):
        return {"type": "none"} if self.api == "anthropic-messages" else "none"

    def said(self, reply):
        if self.api == "anthropic-messages":
            return [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
        if self.api == "openai-responses":
            return [item.to_dict() for item in reply.output]
        return [reply.choices[0].message.to_dict()]

    def results(self, reply, text="found"):
        if self.api == "anthropic-messages":
            ids = [block.id for block in reply.content if block.type == "tool_use"]
            blocks = [{"type": "tool_result", "tool_use_id": each, "content": text} for each in ids]
            return [{"role": "user", "content": blocks}]
        if self.api == "openai-responses":
            ids = [item.call_id for item in reply.output if item.type == "function_call"]
            return [{"type": "function_call_output", "call_id": each, "output": text} for each in ids]
        calls = reply.choices[0].message.tool_calls
        return [{"role": "tool", "tool_call_id": call.id, "content": text} for call in calls]


@pytest.fixture(params=["anthropic-messages", "openai-responses", "openai-chat"])
def call(request, fake):
    return Caller(fake, request.param)


@pytest.fixture
def claude(fake):
    return Caller(fake, "anthropic-messages")


@pytest.fixture
def responses(fake):
    return Caller(fake, "openai-responses")


@pytest.fixture
def chat(fake):
    return Caller(fake, "openai-chat")
