"""A budget for one run, attachments in a task, and answers that get one more try."""

from decimal import Decimal

import pytest
from pydantic import BaseModel
from support import agent_on, drive, each_api, each_mode, endless

import runcap
from runcap import Budget, UsageError
from runcap.testing import ToolCall

PDF = "JVBERi0xLjQKJSVFT0YK"
FILES = {
    "anthropic-messages": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
    },
    "openai-responses": {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": f"data:application/pdf;base64,{PDF}",
    },
    "openai-chat": {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"},
    },
}
AS_TEXT = [
    'Let me look.\n<function_calls>\n<invoke name="read">\n<parameter name="page">1</parameter>\n</invoke>',
    '<tool_call>\n{"name": "read", "arguments": {"page": 1}}\n</tool_call>',
    '<tool_call>{"arguments": {"page": 1}, "name": "read"}</tool_call>',
    "<function=read><parameter=page>1</parameter></function>",
    '[TOOL_CALLS][{"name": "read", "arguments": {"page": 1}}]',
    'assistant to=functions.read {"page": 1}',
    '```json\n{"name": "read", "parameters": {"page": 1}}\n```',
    '<read>{"page": 1}</read>',
]


class Score(BaseModel):
    score: int


def read(page: int) -> str:
    return f"page {page}"


@each_mode
def test_a_budget_binds_one_run_only(provider, mode):
    provider.script = endless()
    agent = agent_on(tools=[read], budget=Budget(steps=4))
    assert drive(agent, mode, budget=Budget(steps=2)).steps == 2
    assert drive(agent, mode).steps == 4


def test_a_stop_keeps_its_figures_through_raise_for_status(provider):
    provider.script = endless(output_tokens=2000)
    with pytest.raises(runcap.Stopped) as caught:
        agent_on(tools=[read]).run("Go", budget=Budget(usd="0.2")).raise_for_status()
    assert caught.value.limit_usd == Decimal("0.2") and 0 < caught.value.used_usd <= Decimal("0.2")


@each_api
def test_a_task_may_hold_files_and_its_key_knows_them(provider, api):
    agent, task = agent_on(api, budget=Budget(usd=20)), ["Sum this up.", FILES[api]]
    result = agent.run(task, key="k")
    [request] = provider.requests
    assert result.status == "completed" and request.last_user_text == "Sum this up."
    assert (request.body.get("messages") or request.body["input"])[0]["content"][1] == FILES[api]
    assert agent.run(task, key="k").id == result.id
    with pytest.raises(runcap.KeyConflict):
        agent.run(["Sum this up.", FILES[api] | {"title": "another"}], key="k")


@pytest.mark.parametrize(
    "task", [[], [" "], [{"text": "Go"}], [5], [b"png"], [{"role": "user", "content": "Go"}]]
)
def test_a_task_that_is_no_list_of_parts_is_refused(task):
    with pytest.raises(UsageError, match="The task"):
        agent_on().run(task)


@pytest.mark.parametrize("text", AS_TEXT)
def test_a_call_written_as_text_is_asked_for_again(provider, text):
    provider.script = [text, ToolCall("read", {"page": 1}), "Done."]
    committed = []
    agent_on(tools=[read], commit=lambda result: committed.append(result.text)).run("Go")
    assert committed == ["Done."] and "real tool call" in provider.requests[1].last_user_text


@each_api
def test_a_call_written_as_text_twice_is_kept_for_review_and_never_committed(provider, api):
    provider.script = AS_TEXT[0]
    events = list(agent_on(api, tools=[read], commit=pytest.fail).stream("Go"))
    result = events[-1].result
    assert (result.status, result.text, len(provider.requests)) == ("rejected", AS_TEXT[0], 2)
    assert [event.kind for event in events].count("discard") == 1


@pytest.mark.parametrize(
    "text",
    [
        "I used read(page=1), and the read tool said so.",
        'Models write `<invoke name="read">` for that.',
        'For example:\n```xml\n<invoke name="read">\n```\nThat is the format.',
        '<invoke name="unregistered">',
        '{"name": "read"}',
    ],
)
def test_an_answer_that_only_speaks_of_a_tool_is_left_alone(provider, text):
    provider.script = text
    assert agent_on(tools=[read]).run("Go").status == "completed" and len(provider.requests) == 1


@each_api
@pytest.mark.parametrize(
    ("second", "steps", "status", "requests"),
    [('{"score": 3}', 2, "completed", 2), ("{}", 9, "rejected", 2), ('{"score": 3}', 1, "rejected", 1)],
)
def test_bad_structure_gets_the_error_and_one_more_try_within_the_limits(
    provider, api, second, steps, status, requests
):
    provider.script = ['{"score": "high"}', second]
    result = agent_on(api, output=Score, budget=Budget(steps=steps)).run("Go")
    assert (result.status, len(provider.requests)) == (status, requests)
    assert result.output == (Score(score=3) if status == "completed" else None) and result.text
    assert requests == 1 or "score: Input should be a valid integer" in provider.requests[1].last_user_text


def test_a_picture_needs_no_caption_and_a_files_bytes_get_advice(provider):
    file = FILES["anthropic-messages"]
    agent = agent_on(budget=Budget(usd=20))
    assert agent.run(["", file]).messages[0]["content"] == [file]
    with pytest.raises(UsageError, match="as base64 text"):
        agent.run([file | {"source": {"type": "base64", "data": b"%PDF"}}])
