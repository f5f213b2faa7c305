"""The providers' own SDKs, under `install` and under `guard`."""

import asyncio
import json

import pytest
from guarded import HELLO, body, holds, noise, refusal
from sdks import SDKS, bedrock, gemini

import runcap
from runcap.testing import Fault, Reply

each_way = pytest.mark.parametrize("way", ["install", "guard"])
CONVERSE = {"modelId": "model", "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}


def hook(client, way):
    runcap.install() if way == "install" else runcap.guard(client)
    return client


@each_way
@pytest.mark.parametrize("name", SDKS)
def test_each_sdk_is_metered_or_refused(fake, name, way):
    """The second output cap does not fit, so it is lowered, and a signed request is signed again."""
    sdk = SDKS[name](fake.url)
    hook(sdk.client, way)
    fake.script = "Hello there"
    with runcap.cap(usd="0.10") as run:
        assert sdk.ask("Hello").text == sdk.ask("Hello", stream=True, cap=20_000).text == "Hello there"
    assert [(call.basis, call.usd) for call in run.calls] == [("reported", one.usd) for one in fake.requests]
    assert (run.steps, fake.requests[-1].output_cap < 7000) == (2, True)
    sent = len(fake.requests)
    with runcap.cap(usd=0) as run:
        assert refusal(sdk.ask, "Hello").reason == run.stopped.reason == "usd"
    assert len(fake.requests) == sent
    assert not holds()


@pytest.mark.parametrize("name", ["gemini", "converse", "claude-bedrock", "claude-vertex"])
def test_a_count_goes_through_the_sdks_own_client(fake, name):
    run = runcap.install(usd="0.15")
    SDKS[name](fake.url).ask(noise(20_000), stream=True)
    assert (len(fake.counts), run.usd) == (1, fake.bill)


@pytest.mark.parametrize("name", ["gemini", "interactions", "converse", "groq", "mistral"])
def test_a_pinned_copy_of_each_sdk_keeps_its_run(fake, name):
    sdk = SDKS[name](fake.url)
    original = sdk.client
    sdk.ask("Before")
    with runcap.cap(usd=1) as run:
        sdk.client = run.guard(original)
    sdk.ask("Pinned")
    sdk.client = original
    sdk.ask("After")
    assert [call.usd for call in run.calls] == [fake.requests[1].usd]


@pytest.mark.parametrize("way", ["install", "guard", "pinned"])
def test_googles_async_client_is_metered_on_aiohttp_and_on_httpx(fake, way):
    async def main(client):
        async with client.aio as aio:
            asked = {"model": "model", "contents": "Hello"}
            assert (await aio.models.generate_content(**asked)).text == "Hello there"
            chunks = [chunk.text async for chunk in await aio.models.generate_content_stream(**asked)]
            assert "".join(filter(None, chunks)) == "Hello there"
            assert (await aio.interactions.create(model="model", input="Hello")).output_text == "Hello there"

    async def with_original(original):
        async with original.aio:
            await main(run.guard(original) if way == "pinned" else hook(original, way))

    fake.script = "Hello there"
    with runcap.cap(usd=1) as run:
        asyncio.run(with_original(gemini()))
    assert (run.steps, run.usd) == (3, fake.bill)


def test_googles_live_sessions_are_refused(fake):
    async def main():
        async with runcap.guard(gemini()).aio.live.connect(model="model"):
            pass

    assert "websocket" in refusal(asyncio.run, main()).message


@each_way
def test_botos_retries_are_each_held_and_a_refusal_is_not_retried(fake, way, monkeypatch):
    client, naps = hook(bedrock(attempts=3), way), []
    monkeypatch.setattr("botocore.endpoint.time", type("Clock", (), {"sleep": naps.append}))
    fake.script = [Fault.status(503), Fault.cut("Half"), "Whole"]
    with runcap.cap(usd=1, steps=1) as run:
        assert client.converse(**CONVERSE)["ResponseMetadata"]["RetryAttempts"] == 2
        assert refusal(client.converse, **CONVERSE).reason == "steps"
    assert ([call.outcome for call in run.calls], len(naps)) == (["error", "cut", "ok"], 2)


@each_way
def test_botos_invoke_is_metered_streamed_or_not(fake, way):
    client = hook(bedrock(), way)
    native = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 100_000, "messages": HELLO}
    asked = {"modelId": "us.anthropic.claude-opus-5-5", "body": json.dumps(native)}
    fake.script = "Hello there"
    with runcap.cap(usd=1) as run:
        assert json.load(client.invoke_model(**asked)["body"])["content"][0]["text"] == "Hello there"
        events = client.invoke_model_with_response_stream(**asked)["body"]
        assert json.loads(list(events)[-1]["chunk"]["bytes"])["type"] == "message_stop"
    assert (run.steps, run.usd) == (2, fake.bill)


def test_a_boto_stream_that_is_closed_early_costs_no_less_than_its_bill(fake):
    fake.script = Reply("word " * 2000)
    with runcap.cap(usd=1) as run:
        stream = runcap.guard(bedrock()).converse_stream(**CONVERSE)["stream"]
        next(iter(stream))
        stream.close()
    assert run.usd >= fake.bill > 0


@each_way
@pytest.mark.parametrize(
    "name", ["AnthropicAWS", "AsyncAnthropicAWS", "AnthropicBedrockMantle", "BedrockOpenAI"]
)
def test_the_body_is_final_before_it_is_signed(fake, name, way):
    import anthropic
    import openai

    if name == "BedrockOpenAI":
        client = hook(openai.BedrockOpenAI(base_url=f"{fake.url}/v1", aws_region="us-east-1"), way)
        ask = lambda: client.responses.create(model="model", input="Hello")  # noqa: E731
    else:
        options = {"workspace_id": "w"} if "AWS" in name else {}
        keys = {"aws_access_key": "fake-key", "aws_secret_key": "fake-key", "aws_region": "us-east-1"}
        client = hook(getattr(anthropic, name)(base_url=fake.url, **keys, **options), way)
        ask = lambda: client.messages.create(**body(20_000))  # noqa: E731
    with runcap.cap(usd="0.10") as run:
        asyncio.run(ask()) if name.startswith("Async") else ask()
    [request] = fake.requests
    assert request.headers["authorization"].startswith("AWS4-HMAC-SHA256")
    assert (request.status, request.output_cap < 7000, run.usd) == (200, True, fake.bill)


def test_a_signature_that_cannot_be_made_again_is_never_broken(fake):
    import httpx2

    signed = {
        "authorization": "AWS4-HMAC-SHA256 Credential=other/20260101/r/s/aws4_request, SignedHeaders=host"
    }
    runcap.install(usd="0.10")
    httpx2.post(f"{fake.url}/v1/messages", json=body(), headers=signed)
    stop = refusal(httpx2.post, f"{fake.url}/v1/messages", json=body(20_000), headers=signed)
    assert ("signed" in stop.message, len(fake.requests)) == (True, 1)


def test_an_sdk_that_retries_any_error_does_not_retry_a_refusal(fake, monkeypatch):
    import groq

    monkeypatch.setattr(groq.Groq, "_calculate_retry_timeout", lambda *_, **__: pytest.fail("It retried."))
    runcap.install(usd=0)
    assert refusal(groq.Groq(max_retries=2).chat.completions.create, **body()).reason == "usd"
    assert (
        refusal(asyncio.run, groq.AsyncGroq(max_retries=0).chat.completions.create(**body())).reason == "usd"
    )


def test_a_fallback_on_another_client_is_refused_too_and_the_run_tells_why(fake):
    """As LiteLLM's router does, this tries each client in turn and raises an error of its own."""

    def route():
        for name in ("azure", "converse", "gemini"):
            try:
                return SDKS[name](fake.url).ask("Hello")
            except Exception:
                continue
        raise RuntimeError("All deployments failed.")

    runcap.install()
    with pytest.raises(RuntimeError), runcap.cap(usd=0) as run:
        route()
    assert (run.stopped.reason, fake.requests) == ("usd", [])
