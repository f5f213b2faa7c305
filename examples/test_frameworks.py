"""Runs each example as a user would, against the fake provider. `examples/test.sh` runs this file."""

import itertools
import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from runcap.testing import FakeProvider, Reply, ToolCall

HERE = Path(__file__).parent
each_example = pytest.mark.parametrize(
    "name", ["anthropic_tool_runner", "langchain_agent", "openai_agents_sdk", "pydantic_ai_agent"]
)
RECIPES = re.findall(r"```python\n(.*?)```", (HERE.parent / "docs/integrations.md").read_text(), re.DOTALL)


def run(fake, folder, *arguments):
    environment = fake.env | {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "RUNCAP_STORE": str(folder / "runcap.db"),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=folder, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def spent(output):
    return Decimal(re.search(r"Spent \$([\d.]+)", output)[1])


@each_example
def test_an_endless_loop_ends_within_the_cap(name, tmp_path):
    """Each step adds a tool result of about 2,000 tokens, and 500 output tokens."""
    pages = itertools.count(1)

    def script(request):
        return Reply(tool_calls=[ToolCall("read_page", {"page": next(pages)})], output_tokens=500)

    with FakeProvider(script, caching=False) as fake:
        output = run(fake, tmp_path, HERE / f"{name}.py")
    print(f"{name}: ${fake.bill} in {len(fake.requests)} calls")
    assert "Stopped (usd)" in output
    assert Decimal("0.75") <= fake.bill <= 1
    assert spent(output) == fake.bill
    assert len(fake.requests[-1].tool_results[-1].text) >= 8000


@each_example
def test_a_task_that_fits_is_answered(name, tmp_path):
    with FakeProvider([ToolCall("read_page", {"page": 1}), "Sales are up."]) as fake:
        output = run(fake, tmp_path, HERE / f"{name}.py")
    assert "Sales are up." in output
    assert spent(output) == fake.bill > 0


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.splitlines()[0])
def test_each_recipe_in_the_docs_counts_every_call(recipe, tmp_path):
    with FakeProvider() as fake:
        output = run(fake, tmp_path, "-c", f"import runcap\n{recipe}\nprint(f'Spent ${{run.usd}}')")
    assert spent(output) == fake.bill > 0
