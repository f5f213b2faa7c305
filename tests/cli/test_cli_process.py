"""What only a real process shows: signals, terminals and pipes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
from support import agent_on, cli, json_lines

from runcap.testing import Fault, Reply, ToolCall

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and pseudo-terminals")


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "runcap", *arguments], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_resumably(command, provider, number):
    provider.script = [Fault.timeout(), "Finished."]
    with started("run", "Go") as process:
        provider.wait_for_requests(1, 60)
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (128 + number, "")
    assert "Traceback" not in err
    [call] = json_lines(command("log", "--json").out)
    assert (call["outcome"], call["basis"]) == ("abandoned", "assumed")
    advice = re.search(r"To go on: runcap (.*)", err)[1]
    assert command(*advice.split()).out == "Finished.\n"


def test_a_killed_runs_hold_shows_as_charged(command, provider):
    provider.script = [Fault.timeout(), "Finished."]
    with started("run", "Go", "--key", "k"):
        provider.wait_for_requests(1, 60)
        busy = command("resume", "k")
        assert (busy.code, "is running" in busy.err) == (1, True)
    [call] = json_lines(command("log", "--json").out)
    assert call["outcome"] == "crashed"
    assert call["usd"] == call["held_usd"] > 0
    assert "stopped (crashed)" in command("runs").out
    assert command("resume", "k").out == "Finished.\n"


def test_stop_ends_a_run_in_another_process(command, provider, write_agent):
    gate = threading.Event()
    provider.script = Reply(tool_calls=[ToolCall("read", {"page": 1})], gate=gate)
    with started("run", "Go", "--agent", write_agent(), "--key", "k") as process:
        provider.wait_for_requests(1, 60)
        assert command("stop", "k").out.startswith("Stopped run")
        gate.set()
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, len(provider.requests)) == (3, "", 1)
    assert "stopped (cancelled)" in err


def test_a_terminal_shows_step_tool_and_spend_against_the_cap(provider, write_agent, tmp_path):
    provider.script = [ToolCall("read", {"page": 1}), "Finished."]
    agent = write_agent(body="while not os.path.exists('seen'): time.sleep(0.02)", before="import os, time")
    ours, theirs = os.openpty()
    screen = ""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with started("run", "Go", "--agent", agent, "--usd", "0.5", stderr=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                screen += chunk.decode(errors="ignore")
                if re.search(r"step 1 of 25  \$0\.\d+ of \$0\.50  \S*read", screen):
                    (tmp_path / "seen").touch()
        assert process.stdout.read() == "Finished.\n"
    assert (tmp_path / "seen").exists()
    assert "completed: $" in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l"), "the cursor is shown again"


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield {"stdout": writer, "stderr": subprocess.PIPE, "capture_output": False}
    os.close(writer)


def test_a_closed_pipe_gets_no_traceback(provider, closed_pipe):
    result = agent_on().run("Go")
    for arguments in (["log", "--json"], ["log"]):
        assert cli(*arguments, **closed_pipe).stderr == ""
    done = cli("resume", result.id, **closed_pipe)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert f"runcap show {result.id}" in line


def test_an_answer_is_printed_whatever_the_locale(provider):
    provider.script = "Grüße, 世界"
    done = cli("resume", agent_on().run("Go").id, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, "Gr\\xfc\\xdfe, \\u4e16\\u754c\n")


def test_info_records_stay_out_even_if_the_agent_turns_logging_on(provider, write_agent):
    provider.script = [ToolCall("read", {"page": 1}), "Done."]
    before = "import logging\nlogging.basicConfig(level=logging.INFO)"
    done = cli("run", "Go", "--agent", write_agent(body="raise OSError('\\x1b[2J')", before=before))
    assert done.stderr.count("The tool read raised") == 1
    assert done.stderr.count("runcap: ") == 1
    assert "\x1b" not in done.stderr
