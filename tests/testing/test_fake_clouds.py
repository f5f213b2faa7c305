"""Gemini, Bedrock, Vertex, Azure, Groq and Mistral, through their real SDKs, set up by `env` alone."""

import asyncio
import json
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest
from sdks import SDKS, bedrock, gemini, vertex
from support import python

from runcap.testing import Fault, Reply, ToolCall

HI = [{"role": "user", "content": "hi"}]
CONVERSE_HI = [{"role": "user", "content": [{"text": "hi"}]}]
SIZED = Reply("Done.", input_tokens=1000, output_tokens=100)
streams = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(params=SDKS)
def sdk(request, provider):
    return SDKS[request.param](provider.url)


@streams
def test_the_reply_and_its_usage_arrive_as_billed(provider, sdk, stream):
    provider.script = Reply("Héllo there, world.", thinking="Hm, well.", output_tokens=50)
    said = sdk.ask("hi", stream=stream)
    (request,) = provider.requests
    assert (request.last_user_text, request.stream, request.output_cap) == ("hi", stream, 1000)
    assert said == ("Héllo there, world.", request.input_tokens, 50)
    assert provider.bill * 1_000_000 == request.input_tokens * 3 + 50 * 15


def test_output_stops_at_the_cap(provider, sdk):
    provider.script = Fault.endless()
    assert sdk.ask("hi", cap=40).output_tokens == provider.requests[0].output_tokens == 40


@streams
@pytest.mark.parametrize(
    "fault", [Fault.status(400), Fault.drop(SIZED), Fault.cut(SIZED)], ids=lambda f: f.kind
)
def test_faults_reach_the_client_and_only_http_errors_are_free(provider, sdk, stream, fault):
    provider.script = fault
    with pytest.raises(Exception) as raised:
        sdk.ask("hi", stream=stream)
    assert not isinstance(raised.value, LookupError | AttributeError | TypeError)
    assert {request.usd for request in provider.requests} == {
        0 if fault.kind == "status" else Decimal("0.0045")
    }


@pytest.mark.parametrize("name", [name for name in SDKS if name not in ("mistral", "interactions")])
def test_an_error_inside_a_stream_is_raised(provider, name):
    provider.script = Fault.stream_error(status=503)
    with pytest.raises(Exception, match="failed while it was answering"):
        SDKS[name](provider.url).ask("hi", stream=True)


@pytest.mark.parametrize("name", ["gemini", "interactions", "groq", "azure"])
def test_a_repeated_prompt_is_read_from_the_cache(provider, name):
    for _ in range(2):
        SDKS[name](provider.url).ask("x" * 8000)
    assert [request.cache_read_tokens > 2000 for request in provider.requests] == [False, True]


def researcher(request):
    if request.tool_results:
        (result,) = request.tool_results
        return f"{result.name} {result.arguments['q']} {result.text}"
    return Reply(thinking="Hm.", tool_calls=[ToolCall(request.tools[0], {"q": "cats"})])


@streams
def test_gemini_runs_a_tool(provider, stream):
    def search(q: str) -> str:
        return "found"

    provider.script, client = researcher, gemini()
    chat = client.chats.create(model="m", config={"tools": [search]})
    chunks = list(chat.send_message_stream("hi")) if stream else [chat.send_message("hi")]
    assert "".join(part.text or "" for chunk in chunks for part in chunk.parts) == "search cats found"


def test_gemini_rejects_a_call_without_its_result(provider):
    call = {"role": "model", "parts": [{"function_call": {"name": "search", "args": {}}}]}
    client = gemini()
    with pytest.raises(Exception, match=r"400 INVALID_ARGUMENT.*function response"):
        client.models.generate_content(model="m", contents=["hi", call, "more"])
    assert provider.bill == 0


def test_gemini_streams_to_an_async_client(provider):
    async def main():
        async with gemini().aio as client:
            return [
                chunk.text
                async for chunk in await client.models.generate_content_stream(model="m", contents="hi")
            ]

    assert "".join(asyncio.run(main())) == "Done."


@pytest.mark.parametrize("script", ["Done.", Fault.stream_error()])
def test_gemini_streams_an_array_unless_asked_for_events(provider, script):
    provider.script = script
    body = {"contents": {"parts": {"text": "hi"}}, "generation_config": {"max_output_tokens": 77}}
    *early, last = httpx2.post(f"{provider.url}/v1beta/models/m:streamGenerateContent", json=body).json()
    assert early and not any("totalTokenCount" in chunk["usageMetadata"] for chunk in early)
    assert last["usageMetadata"]["candidatesTokenCount"] == 2 if script == "Done." else last["error"]
    assert provider.requests[0].output_cap == 77


def test_gemini_bills_thoughts_candidates_tiers_and_searches(provider):
    client = gemini()

    def cost(script, **config):
        provider.script = script
        client.models.generate_content(model="gemini-4-argon", contents="hi", config=config)
        return provider.requests[-1].usd * 1_000_000

    assert (
        cost(SIZED) == cost(Reply("Done.", thinking="Hm." * 50, input_tokens=1000, output_tokens=100)) == 6000
    )
    assert cost(SIZED, candidate_count=3) == 10_000
    assert [cost(SIZED, service_tier=tier) for tier in ("flex", "priority")] == [3000, 10_800]
    grounded = {"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]}
    assert cost(Reply(input_tokens=0, output_tokens=0, extra=grounded)) == 28_000


@pytest.mark.parametrize("make", [gemini, vertex])
def test_gemini_counts_and_embeds(provider, make):
    client, asked = make(), {"model": "m", "contents": "é" * 500}
    counted = client.models.count_tokens(**asked).total_tokens
    assert counted == client.models.generate_content(**asked).usage_metadata.prompt_token_count > 250
    first, second = client.models.embed_content(model="gemini-embedding-001", contents=["a", "b"]).embeddings
    assert first.values != second.values
    request = provider.requests[-1]
    assert (request.api, request.usd * 1_000_000) == (
        "gemini-embeddings",
        request.size // 4 * Decimal("0.15"),
    )
    if make is vertex:
        older = client.models.embed_content(model="text-embedding-005", contents=["a", "bc", "d"]).embeddings
        assert sum(each.statistics.token_count for each in older) == provider.requests[-1].input_tokens


def test_an_interaction_goes_on_from_a_stored_one(provider):
    provider.script, client = researcher, gemini()
    asked = {"model": "m", "tools": [{"type": "function", "name": "search"}]}
    first = client.interactions.create(**asked, input="x" * 4000)
    asked["previous_interaction_id"] = first.id
    with pytest.raises(Exception, match="has no result"):
        client.interactions.create(**asked, input="more")
    result = {"type": "function_result", "call_id": first.steps[-1].id, "result": "found"}
    second = client.interactions.create(**asked, input=[result])
    assert (first.status, second.output_text) == ("requires_action", "search cats found")
    assert second.usage.total_input_tokens > first.usage.total_input_tokens


def test_converse_runs_a_tool_and_checks_the_history(provider):
    provider.script, client = researcher, bedrock()
    tools = {"tools": [{"toolSpec": {"name": "search", "inputSchema": {"json": {"type": "object"}}}}]}
    said = client.converse(modelId="m", messages=CONVERSE_HI, toolConfig=tools)["output"]["message"]
    result = {"toolUseId": said["content"][-1]["toolUse"]["toolUseId"], "content": [{"text": "found"}]}
    history = [*CONVERSE_HI, said, {"role": "user", "content": [{"toolResult": result}]}]
    reply = client.converse(modelId="m", messages=history, toolConfig=tools)
    assert reply["output"]["message"]["content"] == [{"text": "search cats found"}]
    with pytest.raises(client.exceptions.ValidationException):
        client.converse(modelId="m", messages=[*CONVERSE_HI, said, *CONVERSE_HI], toolConfig=tools)


def test_converse_caches_to_a_cache_point_and_counts_exactly(provider):
    client = bedrock()
    messages = [{"role": "user", "content": [{"text": "é" * 4000}, {"cachePoint": {"type": "default"}}]}]
    counted = client.count_tokens(modelId="m", input={"converse": {"messages": messages}})["inputTokens"]
    first, second = (client.converse(modelId="m", messages=messages)["usage"] for _ in range(2))
    assert (
        second["cacheReadInputTokens"]
        == first["cacheWriteInputTokens"]
        == counted - first["inputTokens"]
        > 2000
    )


@pytest.mark.parametrize(
    ("model", "micros"),
    [
        ("global.anthropic.claude-opus-5-5", 6000),
        ("eu.anthropic.claude-opus-5-5", 6600),
        ("anthropic.claude-opus-5-5-20261001-v1:0", 6600),
        ("arn:aws:bedrock:us-gov-west-1:1:inference-profile/us-gov.anthropic.claude-opus-5-5", 7200),
        ("us.amazon.nova-pro-v1:0", 1120),
    ],
)
def test_bedrock_prices_by_region(provider, model, micros):
    provider.script, client = SIZED, bedrock()
    client.converse(modelId=model, messages=CONVERSE_HI)
    body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 500, "messages": HI})
    headers = client.invoke_model(modelId=model, body=body)["ResponseMetadata"]["HTTPHeaders"]
    assert headers["x-amzn-bedrock-input-token-count"] == "1000"
    assert [(request.model, request.usd * 1_000_000) for request in provider.requests] == [
        (model, micros)
    ] * 2


def test_bedrock_refuses_a_body_that_changed_after_signing(provider):
    def edit(request, **_):
        request.body = request.body.replace(b"hi", b"ho")

    client = bedrock()
    client.meta.events.register("before-send.bedrock-runtime.*", edit)
    with pytest.raises(client.exceptions.ClientError, match="InvalidSignatureException"):
        client.converse(modelId="m", messages=CONVERSE_HI)


def test_claude_on_the_clouds_counts_what_it_bills_and_costs_more_in_a_region(provider):
    regions = [anthropic.AnthropicVertex(region=name, access_token="k") for name in ("global", "us-east5")]
    asked = {"model": "claude-opus-5-5@20261001", "messages": HI}
    for client in (anthropic.AnthropicBedrock(), *regions):
        counted = client.messages.count_tokens(**asked).input_tokens
        assert counted == client.messages.create(**asked, max_tokens=9).usage.input_tokens
    everywhere, regional = [request.usd for request in provider.requests if request.api][1:]
    assert regional == everywhere * Decimal("1.1") == Decimal(counted * 4 + 2 * 20) * Decimal("1.1e-6")


def test_an_azure_deployment_decides_the_model(provider):
    provider.script = SIZED
    client = openai.AzureOpenAI(azure_deployment="gpt-6.3-astra")
    assert client.chat.completions.create(model="gpt-6-luna", messages=HI).model == "gpt-6.3-astra"
    assert provider.bill == Decimal("0.012")
    assert openai.AzureOpenAI().responses.create(model="m", input="hi").output_text == "Done."
    assert client.embeddings.create(model="m", input="hi").data


def test_openais_module_level_client_is_not_confused_by_the_other_variables(provider):
    python("import openai; openai.responses.create(model='m', input='hi')").communicate()
    assert [request.path for request in provider.requests] == ["/v1/responses"]
