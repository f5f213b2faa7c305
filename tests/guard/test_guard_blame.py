"""Whose failure it is: the caller's own open no breaker, and its rejected requests count as a loop."""

import asyncio

import httpx2
import pytest
from guarded import bare, body, post, refusal, resolved

import runcap
from runcap.testing import Fault

each_client = pytest.mark.parametrize("kind", [httpx2.Client, httpx2.AsyncClient], ids=["sync", "async"])


@each_client
def test_a_callers_own_proxy_that_is_down_opens_no_breaker(fake, kind):
    async def main():
        for _ in range(6):
            with pytest.raises(httpx2.ConnectError):
                await resolved(post(bare(kind, proxy="http://127.0.0.1:9")))

    with runcap.cap() as run:
        asyncio.run(main())
        assert post(bare()).is_success
    assert run.usd == fake.bill


@each_client
def test_closing_a_client_under_its_stream_opens_no_breaker(fake, kind):
    async def main():
        is_async = kind is httpx2.AsyncClient
        for _ in range(6):
            http = bare(kind)
            request = http.build_request("POST", "/v1/messages", json=body(stream=True))
            stream = await resolved(http.send(request, stream=True))
            await resolved(http.aclose() if is_async else http.close())
            with pytest.raises(httpx2.ReadError):
                await resolved(stream.aread() if is_async else stream.read())

    fake.script = Fault.keepalives("Slow.", seconds=50)
    with runcap.cap():
        asyncio.run(main())
        fake.script = "Done."
        assert post(bare()).is_success


def test_a_rejection_inside_a_stream_is_a_wall_too(fake):
    def insist(http):
        for _ in range(408):
            post(http, stream=True)

    def reject(request):
        event = 'data: {"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}\n\n'
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, text=event)

    with runcap.cap(steps=25) as run:
        assert refusal(insist, bare(transport=httpx2.MockTransport(reject))).reason == "loop"
    assert len(run.calls) < 30


def test_redirects_are_no_wall(fake):
    moved = httpx2.MockTransport(lambda request: httpx2.Response(307, headers={"location": fake.url}))
    with runcap.cap(), bare(transport=moved) as http:
        # Calls that are made at once all meet the redirect before any of them is answered.
        assert {post(http).status_code for _ in range(30)} == {307}
        assert post(bare()).is_success
