import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest

from runcap.testing import FakeProvider, Fault, Reply

API_ERROR = (anthropic.APIError, openai.APIError)
STATUS_ERROR = (anthropic.APIStatusError, openai.APIStatusError)
CONNECTION_ERROR = (anthropic.APIConnectionError, openai.APIConnectionError)
TIMEOUT = (anthropic.APITimeoutError, openai.APITimeoutError)
TEXT = "0123456789" * 10
LONG = Reply(TEXT, output_tokens=500)


def text_before(error, call, **options):
    pieces = []
    with pytest.raises(error):
        for event in call(stream=True, **options):
            pieces.append(call.piece(event))
    return "".join(pieces)


@pytest.mark.parametrize("status", [400, 429, 500, 503, 529])
def test_an_http_error_is_free(fake, call, status):
    fake.script = Fault.status(status, retry_after=5, message="Not now.")
    with pytest.raises(STATUS_ERROR, match="Not now") as raised:
        call()
    assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (status, "5")
    assert fake.bill == 0 and fake.requests[0].status == status


def test_a_throttle_and_an_empty_balance_differ_only_in_the_body(fake, claude, chat):
    def error(call, fault):
        fake.script = fault
        with pytest.raises((anthropic.RateLimitError, openai.RateLimitError)) as raised:
            call()
        return raised.value.response.json()["error"]

    assert error(chat, Fault.status(429))["code"] == "rate_limit_exceeded"
    assert error(chat, Fault.no_money())["code"] == "insufficient_quota"
    assert "details" not in error(claude, Fault.status(429))
    assert error(claude, Fault.no_money())["details"] == {"error_code": "enforced_spend_limit_reached"}


def test_each_of_an_sdks_retries_is_a_request(fake):
    fake.script = [Fault.status(529, retry_after=0.001), Fault.status(500, retry_after=0.001), "Done."]
    assert fake.openai().responses.create(model="m", input="hi").output_text == "Done."
    assert [request.status for request in fake.requests] == [529, 500, 200]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fault", "error"), [(Fault.timeout, TIMEOUT), (Fault.drop, CONNECTION_ERROR)])
def test_a_request_that_is_never_answered_is_billed(fake, call, fault, error, stream):
    fake.script = fault(LONG)
    with pytest.raises(error) as raised:
        call(stream=stream, timeout=0.1 if error is TIMEOUT else 30)
    fake.wait_for_requests(1)
    assert isinstance(raised.value, TIMEOUT) == (error is TIMEOUT)
    assert (fake.requests[0].output_tokens, fake.requests[0].status) == (500, None)


@pytest.mark.parametrize(
    ("fault", "error", "timeout"),
    [(Fault.cut, CONNECTION_ERROR, 30), (Fault.stream_error, API_ERROR, 30), (Fault.stall, TIMEOUT, 0.5)],
)
def test_a_stream_fails_at_its_fraction_and_is_billed_whole(fake, call, fault, error, timeout):
    fake.script = fault(LONG, at=0.6)
    assert text_before(error, call, timeout=timeout) == TEXT[:60]
    assert fake.requests[0].output_tokens == 500 and fake.bill > 0


def test_a_cut_breaks_a_plain_reply_too(fake, call):
    fake.script = Fault.cut()
    with pytest.raises(CONNECTION_ERROR):
        call()


def test_a_polite_cut_has_all_the_text_and_no_terminal_event(fake, call):
    fake.script = Fault.polite_cut(LONG)
    events = list(call(stream=True))
    assert "".join(map(call.piece, events)) == TEXT
    assert not any(map(call.is_terminal, events))
    assert fake.requests[0].output_tokens == 500


def test_an_error_can_hide_in_a_200(fake):
    fake.script = Fault.error_in_200()
    reply = httpx2.post(f"{fake.url}/v1/responses", json={"model": "m", "input": "hi"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (200, "server_error")


@pytest.mark.parametrize("stream", [False, True])
def test_keepalives_outlast_a_read_timeout(fake, call, stream):
    fake.script = Fault.keepalives("Worth the wait.", seconds=0.6, every=0.01)
    started = time.monotonic()
    reply = call(stream=stream, timeout=0.5)
    assert ("".join(map(call.piece, reply)) if stream else call.text(reply)) == "Worth the wait."
    assert time.monotonic() - started >= 0.6


def test_an_endless_phrase_ends_only_at_the_output_cap(fake, call):
    fake.script = Fault.endless("and ")
    assert "".join(map(call.piece, call(stream=True, cap=200))) == "and " * 200
    assert fake.requests[0].output_tokens == 200


def test_a_client_that_leaves_is_noticed(fake, chat):
    fake.script = ["Done.", Fault.keepalives()]
    chat()
    chat(stream=True).close()
    deadline = time.monotonic() + 10
    while not fake.requests[1].abandoned and time.monotonic() < deadline:
        time.sleep(0.005)
    assert [request.abandoned for request in fake.requests] == [False, True]


def test_closing_ends_every_hanging_request():
    never = threading.Event()
    hangs = [
        Fault.timeout(),
        Fault.stall(),
        Fault.keepalives(),
        Fault.endless(pace=1),
        Reply("x", gate=never),
    ]
    before = set(threading.enumerate())
    with ThreadPoolExecutor(len(hangs)) as pool:
        with FakeProvider(hangs) as fake:
            (server,) = set(threading.enumerate()) - before
            body = {"model": "m", "input": "hi", "stream": True, "max_output_tokens": 1000}
            pending = [
                pool.submit(httpx2.post, f"{fake.url}/v1/responses", json=body, timeout=60) for _ in hangs
            ]
            fake.wait_for_requests(len(hangs))
        assert not server.is_alive()
        assert all(isinstance(each.exception(30), httpx2.TransportError) for each in pending)


def test_a_body_above_the_limit_is_refused_unread(fake):
    with socket.create_connection(("127.0.0.1", httpx2.URL(fake.url).port), timeout=30) as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: x\r\nContent-Length: 300000000\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 413"
