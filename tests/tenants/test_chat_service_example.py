"""examples/chat_service.py, under a real uvicorn with two workers."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest

import runcap
from runcap.testing import FakeProvider, Reply

EXAMPLES = Path(__file__).parents[2] / "examples"
ADMIN, ACME = {"x-admin-token": "secret"}, {"x-customer": "acme"}
FREE_PLAN = Decimal("0.10")


@pytest.fixture
def fake():
    # This host bills the whole of a stream that is closed early.
    with FakeProvider(Reply("word " * 100, output_tokens=500), tokens_per_second=2000) as fake:
        yield fake


@pytest.fixture
def url(fake):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--app-dir", EXAMPLES, "--workers", "2", "--fd", str(listener.fileno()), "--no-access-log"]
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "uvicorn",
                "chat_service:app",
                *options,
                "--timeout-worker-healthcheck=99",
            ],
            env=os.environ | fake.env | {"ADMIN_TOKEN": "secret", "PYTHONDONTWRITEBYTECODE": "1"},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            for _ in range(2):
                assert any("startup complete" in line for line in server.stderr)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.terminate()
            errors = server.communicate(timeout=60)[1]
    assert "Traceback" not in errors, errors


async def thirty_streams(url):
    async def chat(client, leaves_early):
        async with client.stream("POST", "/chat", json={"message": "Hi"}) as response:
            async for _ in response.aiter_bytes():
                if leaves_early:
                    break
            return response.status_code

    async with httpx2.AsyncClient(base_url=url, headers=ACME, trust_env=False, timeout=120) as client:
        return await asyncio.gather(*(chat(client, n % 3 == 0) for n in range(30)))


def settled():
    give_up = time.monotonic() + 90
    while (balance := runcap.remaining({"customer": "acme"})).held_usd:
        assert time.monotonic() < give_up
        time.sleep(0.05)
    return balance


def test_plans_top_ups_and_the_balance(url, fake):
    # No connection is reused, so either worker may take each request.
    with httpx2.Client(base_url=url, headers={"connection": "close"}, trust_env=False, timeout=120) as client:

        def chat(customer=ACME):
            return client.post("/chat", headers=customer, json={"message": "Hi"})

        def choose(plan, customer="acme", token=ADMIN):
            return client.put(f"/customers/{customer}/plan", headers=token, json={"plan": plan}).status_code

        assert chat().status_code == choose("pro", token={"x-admin-token": "guess"}) == 403
        assert choose("free") == choose("free", "other") == 200

        assert set(asyncio.run(thirty_streams(url))) == {200, 429}
        assert FREE_PLAN / 2 < fake.bill <= settled().used_usd <= FREE_PLAN
        refusal = chat()
        assert refusal.status_code == 429 and int(refusal.headers["retry-after"]) > 0
        assert chat({"x-customer": "other"}).status_code == 200

        before = settled().left_usd
        for added in (True, False):
            top_up = client.post(
                "/customers/acme/top-ups", headers=ADMIN, json={"usd": 0.03, "invoice": "17"}
            )
            assert top_up.json() == {"added": added}
        assert Decimal(client.get("/balance", headers=ACME).json()["left_usd"]) == before + Decimal("0.03")
        assert chat().text.startswith("word")

        assert choose("pro") == 200
        assert [chat().status_code for _ in range(6)] == [200] * 6
