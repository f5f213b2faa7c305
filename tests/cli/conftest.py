import sys
import textwrap

import pytest


@pytest.fixture
def write_agent(tmp_path, monkeypatch):
    """Writes mine.py, whose `agent` has a tool `read` and the given arguments."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(arguments="", body="return f'Page {page} says ' + str(page * 7919)", before=""):
        source = f'''import runcap
{textwrap.dedent(before)}
def read(page: int) -> str:
    """Read a page."""
    {body}

agent = runcap.Agent("claude-opus-5-5", [read], {arguments})
'''
        (tmp_path / "mine.py").write_text(source)
        return "mine:agent"

    yield write
    sys.modules.pop("mine", None)
