from decimal import Decimal

import pytest
from guarded import bare, post

import runcap
from runcap.testing import FakeProvider, Reply

TOKENS_PER_USD = 1000


@pytest.fixture
def provider(isolated, monkeypatch, configure, clock):
    """For `model`, only output costs money. Every call writes all that it may, and none is given less."""
    configure('timezone = "UTC"\nprices.model = { input = 0, output = 1000 }')
    configure("gate = { min_output_tokens = 1000000, wait_seconds = 0 }")

    def script(request):
        return Reply("Done.", output_tokens=request.body["max_tokens"] if request.model == "model" else 10)

    with FakeProvider(script, prices={"model": (0, 1000)}) as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def call(provider):
    """Makes a call that costs this much in the current run. Gives its stop, or None if it went."""
    http = bare()

    def call(usd):
        try:
            post(http, int(Decimal(str(usd)) * TOKENS_PER_USD)).raise_for_status()
        except runcap.Stopped as stop:
            return stop
        return None

    return call


@pytest.fixture
def spend(call):
    """The same in a run of its own, which has these labels."""

    def spend(usd, **labels):
        with runcap.cap(labels=labels):
            return call(usd)

    return spend
