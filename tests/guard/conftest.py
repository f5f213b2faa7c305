"""Calls on each API, at round prices."""

import pytest

from runcap.testing import FakeProvider


@pytest.fixture
def fake(configure, monkeypatch):
    """A provider with no cache, whose "model" costs $3 and $15 per million tokens."""
    configure("prices.model = { input = 3, output = 15, cache_write = 3 }")
    with FakeProvider(prices={"model": (3, 15)}, caching=False) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
