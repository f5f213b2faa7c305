import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import json_lines

import runcap
from runcap.cli import main
from runcap.store import open_store
from runcap.testing import ToolCall

HOSTILE = '=1+1 <img src=x onerror="window.owned=1"></script><a href="//x.invalid">\'%{x}\x1b[2J\x07\u202e'


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `runcap` in this process, which is quicker than starting one."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["runcap", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        parse = json_lines if arguments[0] == "runs" else json.loads
        is_json = "--json" in arguments and not exit.value.code
        return SimpleNamespace(code=exit.value.code, out=out, err=err, json=is_json and parse(out))

    return run


@pytest.fixture
def ask(provider):
    """Makes one guarded call."""
    client = runcap.guard(provider.anthropic(max_retries=0))

    def call(text="Hello", model="claude-opus-5-5", **options):
        messages = [{"role": "user", "content": text}]
        return client.messages.create(model=model, max_tokens=4000, messages=messages, **options)

    return call


@pytest.fixture
def backdate():
    def move(run_id, when):
        with open_store().database.transaction() as tx:
            tx.run("UPDATE runs SET started = ? WHERE id = ?", (when.timestamp(), run_id))
            tx.run("UPDATE calls SET time = ? WHERE run = ?", (when.timestamp(), run_id))

    return move


@pytest.fixture
def hostile_run(provider):
    """A stopped run with markup, a formula and terminal escapes wherever text can get in."""

    def read(page: str) -> str:
        return HOSTILE

    provider.script = [ToolCall("read", {"page": HOSTILE}), HOSTILE]
    agent = runcap.Agent("claude-opus-5-5", [read], name=HOSTILE, budget=runcap.Budget(steps=2))
    result = agent.run(HOSTILE, key=HOSTILE, labels={"feature": HOSTILE, HOSTILE: "x"})
    return SimpleNamespace(id=result.id, text=HOSTILE, shown=HOSTILE[:-6] + r"\x1b[2J\x07\u202e")


@pytest.fixture
def serve():
    """Starts a command that serves the dashboard, and gives its process and address."""
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "runcap", *(arguments or ("dashboard", "--port", "0"))]
        processes.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        said = ""
        for line in process.stdout:
            said += line
            if found := re.search(r"http://127.0.0.1:\d+", line):
                return SimpleNamespace(url=found[0], process=process, said=said)
        pytest.fail(f"It ended without an address: {said}")

    yield start
    for process in processes:
        process.terminate()
        process.communicate(timeout=30)
