import anthropic
import httpx2
import openai
import pytest

from runcap.testing import FakeProvider, Reply, ToolCall

HI = [{"role": "user", "content": "hi"}]
THINK_AND_CALL = Reply(thinking="Search first.", tool_calls=[ToolCall("search")])


def assert_rejected(call, why, *arguments, **options):
    with pytest.raises((anthropic.BadRequestError, openai.BadRequestError), match=why) as raised:
        call(*arguments, **options)
    assert raised.value.response.json()["error"]["type"] == "invalid_request_error"
    assert call.fake.requests[-1].usd == 0


def converse(call, steps, **options):
    call.fake.script = THINK_AND_CALL
    history = list(HI)
    for _ in range(steps):
        reply = call(history, **options)
        history += call.said(reply) + call.results(reply)
    return history


def test_a_call_needs_its_result(fake, call):
    fake.script = [ToolCall("search"), "Next."]
    said = call.said(call())
    why = "without `tool_result`|No tool output|must be followed by tool messages"
    assert_rejected(call, why, HI + said)
    assert_rejected(call, why, HI + said + HI)
    assert call.text(call()) == "Next.", "a rejected request takes nothing from the script"


def test_a_result_needs_its_call_and_comes_once(fake, call):
    fake.script = ToolCall("search")
    reply = call()
    why = "unexpected `tool_use_id`|No tool call found|must be a response"
    assert_rejected(call, why, HI + call.results(reply))
    assert_rejected(call, why, HI + call.said(reply) + call.results(reply) * 2)


def test_results_come_before_anything_else(claude, chat):
    for call, why in ((claude, "before any other content"), (chat, "must be followed")):
        history = converse(call, 1)
        assert_rejected(call, why, history[:2] + HI + history[2:])
        call(history + HI)


def test_a_running_result_keeps_its_call_open(claude):
    history = converse(claude, 1)
    (result,) = history[2]["content"]
    running = {"role": "user", "content": [result | {"status": "running"}]}
    claude([*history[:2], running, {"role": "assistant", "content": "Waiting."}, history[2]])
    assert len(claude.fake.requests[-1].tool_results) == 2


@pytest.mark.parametrize("content", ["", [], [{"type": "text", "text": ""}], " \n"])
def test_anthropic_takes_no_empty_content(claude, content):
    assert_rejected(claude, "non-empty", [*HI, {"role": "assistant", "content": content}, *HI])


def test_chat_takes_no_null_content(chat):
    assert_rejected(chat, "got null", [*HI, {"role": "assistant", "content": None}, *HI])


def test_only_a_paused_turn_may_end_the_history(fake, claude):
    fake.script = ["Hello.", *[Reply("Searching.", stop_reason="pause_turn")] * 2, "Done."]
    assert_rejected(claude, "prefill", HI + claude.said(claude()))
    history = HI + claude.said(claude())
    history += claude.said(claude(history))
    assert claude.text(claude(history)) == "Done."


def test_thinking_is_bound_to_all_that_came_before(claude):
    options = {"system": "Be brief.", "tools": claude.tools}
    history = converse(claude, 2, **options)
    claude(history, cap=50, tool_choice={"type": "none"}, cache_control={"type": "ephemeral"}, **options)
    assert_rejected(claude, "different conversation", history, system="Be brief.")
    assert_rejected(claude, "different conversation", history, **options | {"system": "Be long."})
    history[2]["content"][0]["content"] = "shortened"
    assert_rejected(claude, "different conversation", history, **options)
    binding = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    claude(history, thinking=binding, **options)


def test_thinking_may_not_be_edited(claude):
    history = converse(claude, 1)
    history[1]["content"][0]["thinking"] = "Something else."
    assert_rejected(claude, "Invalid `signature`", history)


def test_thinking_may_be_removed_but_leave_no_gap(claude):
    history = converse(claude, 3)
    del history[3]["content"][0]
    assert_rejected(claude, "different conversation", history)
    del history[1]["content"][0], history[5]["content"][0]
    claude(history)


def test_a_history_is_valid_at_another_fake_provider(call):
    history = converse(call, 2)
    with FakeProvider("Resumed.") as call.fake:
        assert call.text(call(history)) == "Resumed."


def test_reasoning_stays_with_its_follower(responses):
    user, reasoning, function_call, output = converse(responses, 1)
    assert_rejected(responses, "required following item", [user, reasoning, user, function_call, output])
    assert_rejected(responses, "required 'reasoning' item", [user, function_call, output])
    tampered = reasoning | {"encrypted_content": "edited"}
    assert_rejected(responses, "could not be verified", [user, tampered, function_call, output])


def test_unknown_server_held_history_is_refused(claude, responses):
    assert_rejected(responses, "not found", previous_response_id=responses(store=False).id)
    with pytest.raises(anthropic.NotFoundError, match="thread_not_found"):
        claude(extra_body={"thread": {"type": "continue", "previous_message_id": claude().id}})


def test_output_cap_rules(claude, responses, chat):
    thinking = {"type": "enabled", "budget_tokens": 2000}
    assert_rejected(claude, "must be greater than", cap=2000, thinking=thinking)
    assert_rejected(claude, "at least 1024", cap=2000, thinking=thinking | {"budget_tokens": 1023})
    assert_rejected(claude, "max_tokens: Field required", extra_body={"max_tokens": None})
    assert_rejected(responses, ">= 16", cap=15)
    assert_rejected(chat, "together", max_tokens=10)
    claude(cap=2001, thinking=thinking)
    responses(cap=16)
    assert claude(cap=0).usage.output_tokens == 0


@pytest.mark.parametrize("path", ["messages", "responses", "chat/completions", "embeddings"])
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"{}", b'{"model": "m", "max_tokens": 9, "messages": [1], "input": 1}'],
)
def test_a_malformed_body_is_a_400(fake, path, body):
    reply = httpx2.post(f"{fake.url}/v1/{path}", content=body)
    assert reply.status_code == 400 and reply.json()["error"]["message"] == fake.requests[0].error
