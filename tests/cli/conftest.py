import logging
import sys
import textwrap
from types import SimpleNamespace

import pytest

from runcap.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, which saves loading an SDK each time."""
    log = logging.getLogger("runcap")
    monkeypatch.setattr(log, "propagate", True)

    def run(*arguments):
        monkeypatch.setattr(log, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["runcap", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err)

    return run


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
