"""The ways in which hosts differ: closed streams, counting, strictness and signatures."""

import base64
import time

import anthropic
import httpx2
import openai
import pytest

from runcap import UsageError
from runcap.testing import FakeProvider, Fault, Reply

HI = [{"role": "user", "content": "hi"}]
LONG = [{"role": "user", "content": "x" * 40_000}]
ESSAY = Reply("word " * 1000, output_tokens=60_000)
PDF = base64.b64encode(b"%PDF-1.4 /Type /Pages /Type /Page /Type/Page " + bytes(range(256)) * 400).decode()


@pytest.mark.parametrize("script", [ESSAY, Fault.stall(ESSAY, at=0)])
def test_a_host_that_stops_bills_a_closed_stream_by_its_time(call, script):
    with FakeProvider(script, tokens_per_second=100, close_lag=2) as call.fake:
        began = time.monotonic()
        with call(cap=64_000, stream=True) as stream:
            next(stream)
        (request,) = call.fake.requests
        assert 200 < request.output_tokens <= 100 * (time.monotonic() - began + 2) + 1
        assert request.abandoned
        assert request.usd * 1_000_000 == request.input_tokens * 3 + request.output_tokens * 15


def test_any_other_host_bills_the_whole_of_a_closed_stream(call):
    with FakeProvider(ESSAY, tokens_per_second=100) as call.fake:
        call(cap=64_000, stream=True).close()
    assert call.fake.requests[0].output_tokens == 60_000


def test_a_host_that_stops_still_bills_whole_replies(claude):
    with FakeProvider(Reply("Done.", output_tokens=100), tokens_per_second=2000, close_lag=0) as claude.fake:
        began = time.monotonic()
        list(claude(stream=True))
        assert time.monotonic() - began >= 100 / 2000
        claude.fake.script = Fault.drop(ESSAY)
        with pytest.raises(anthropic.APIConnectionError):
            claude()
        assert [request.output_tokens for request in claude.fake.requests] == [100, 1000]


def test_a_lag_needs_a_rate():
    with pytest.raises(UsageError, match="tokens_per_second"):
        FakeProvider(close_lag=1)


def test_a_pdf_is_counted_and_billed_by_its_pages(fake):
    source = {"type": "base64", "media_type": "application/pdf", "data": PDF}
    asked = {
        "model": "m",
        "messages": [{"role": "user", "content": [{"type": "document", "source": source}]}],
    }
    counted = fake.anthropic().messages.count_tokens(**asked).input_tokens
    assert 5000 < counted < 5100
    assert 0 <= fake.anthropic().messages.create(**asked, max_tokens=9).usage.input_tokens - counted < 10


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_stored_history_is_counted_as_it_is_billed(fake, link):
    gpt = fake.openai()
    conversation = {"conversation": gpt.conversations.create().id} if link == "conversation" else {}
    first = gpt.responses.create(model="m", input=LONG, **conversation)
    asked = {"model": "m", "input": "More", **(conversation or {link: first.id})}
    counted = gpt.responses.input_tokens.count(**asked).input_tokens
    assert counted == gpt.responses.create(**asked).usage.input_tokens > 10_000


def test_counts_can_fail_or_be_low_and_take_nothing_from_the_script(fake, claude):
    def count(**options):
        return fake.anthropic(max_retries=0).messages.count_tokens(model="m", messages=HI, **options)

    fake.script = [Reply("First", input_tokens=1000), "Second"]
    assert count().input_tokens == 1000
    fake.counting = 0.5
    assert count().input_tokens == 500
    for fake.counting in (Fault.status(500), lambda request: Fault.drop()):
        with pytest.raises(anthropic.APIError):
            count()
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        count(extra_body={"max_tokens": 1})
    assert (len(fake.counts), fake.bill, claude.text(claude())) == (5, 0, "First")


def test_runcaps_own_counts_stay_out_of_the_requests(fake):
    headers = {"user-agent": "sdk runcap-count"}
    fake.anthropic().messages.count_tokens(model="m", messages=HI, extra_headers=headers)
    assert (len(fake.counts), fake.requests) == (1, [])


def test_a_script_can_make_the_cache_miss(fake, chat):
    fake.script = ["Done.", "Done.", Reply("Done.", cache_miss=True)]
    for _ in range(3):
        chat(LONG)
    first, hit, miss = ((each.cache_read_tokens, each.cache_write_tokens) for each in fake.requests)
    assert first == miss == hit[::-1] != hit


def test_a_script_can_be_a_strict_server_that_obeys_only_max_tokens(fake, chat):
    def server(request):
        request.output_cap = request.body.get("max_tokens")
        return Fault.status(400) if "stream_options" in request.body else ESSAY

    fake.script = server
    assert chat(cap=500).usage.completion_tokens == 60_000
    with pytest.raises(openai.BadRequestError):
        chat(stream=True, stream_options={"include_usage": True})


class Editing(httpx2.HTTPTransport):
    def handle_request(self, request):
        body = request.read().replace(b"1000", b"2000")
        return super().handle_request(
            httpx2.Request("POST", request.url, headers=request.headers, content=body)
        )


@pytest.mark.parametrize("name", ["AnthropicAWS", "AnthropicBedrockMantle", "BedrockOpenAI"])
def test_a_body_that_changed_after_signing_is_refused(provider, name):
    def ask(transport):
        options = {"base_url": provider.url, "http_client": httpx2.Client(transport=transport)}
        if name == "BedrockOpenAI":
            client = openai.BedrockOpenAI(**options | {"base_url": f"{provider.url}/v1"})
            return client.responses.create(model="m", input="hi", max_output_tokens=1000)
        client = getattr(anthropic, name)(
            **options, **{"workspace_id": "w"} if name == "AnthropicAWS" else {}
        )
        return client.beta.messages.create(model="m", messages=HI, max_tokens=1000)

    assert ask(httpx2.HTTPTransport())._request_id.startswith("req_")
    with pytest.raises((anthropic.PermissionDeniedError, openai.PermissionDeniedError)):
        ask(Editing())
    assert [request.usd > 0 for request in provider.requests] == [True, False]
