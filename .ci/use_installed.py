"""Uses a runcap that was installed with no extras. `.ci/install-check` runs this."""

import json
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import runcap
from runcap.testing import FakeProvider, ToolCall, scratch


def command(*arguments: str, code: int = 0, **variables: str) -> str:
    program = Path(sys.executable).with_name("runcap")
    done = subprocess.run(
        [program, *arguments], env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == code, f"runcap {' '.join(arguments)}: {done.returncode}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr if code else done.stdout


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


assert Path(runcap.__file__).is_relative_to(sys.prefix), runcap.__file__
assert (files("runcap") / "py.typed").is_file()
assert "resume" in command("--help")
assert "completed_partial" in command("demo")

with scratch(), FakeProvider([ToolCall("add", {"a": 2, "b": 3}), "It is 5."]) as fake:
    result = runcap.Agent("claude-opus-5-5", [add], client=fake.anthropic()).run("What is 2 + 3?")
    assert (result.text, result.tool_counts, result.usd) == ("It is 5.", {"add": 1}, fake.bill), result
    assert command("run", "Again", "--model", "gpt-6.1-sol", **fake.env) == "It is 5.\n"
    assert [json.loads(line)["status"] for line in command("runs", "--json").splitlines()] == [
        "completed"
    ] * 2

    nowhere = "postgresql://127.0.0.1:9/runcap"
    for extra, said in {
        "browser": command("demo", "shop", code=2),
        "jobs": command("worker", code=2),
        "postgres": command("runs", code=2, RUNCAP_STORE=nowhere),
    }.items():
        assert f'pip install ".[{extra}]"' in said, said
print("It works.")
