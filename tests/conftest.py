"""Every test gets its own store and settings, no keys, and base URLs that lead nowhere."""

import os

import pytest

from runcap.store import close_stores
from runcap.testing import FakeProvider

NOWHERE = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_")) or name == "RUNCAP_CONFIG":
            monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", NOWHERE)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{NOWHERE}/v1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("RUNCAP_STORE", str(tmp_path / "runcap.db"))
    monkeypatch.chdir(tmp_path)
    yield
    close_stores()


@pytest.fixture
def configure(tmp_path):
    """Adds TOML to the working folder's runcap.toml."""

    def add(text):
        with (tmp_path / "runcap.toml").open("a") as file:
            file.write(f"{text}\n")

    return add


@pytest.fixture
def quick_retries(configure):
    configure("[retries]\nfirst_wait_seconds = 0.01\nmax_wait_seconds = 0.05")


@pytest.fixture
def provider(isolated, monkeypatch):
    """A fake provider, which default clients and child processes are pointed at."""
    with FakeProvider() as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake
