import dataclasses
import json
import sys
from importlib.metadata import version

import pytest
from support import MODELS, agent_on, each_api, endless, json_lines

import runcap
from runcap.testing import Fault, Reply, ToolCall

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"


def count(text: str) -> int:
    """Count characters."""
    return len(text)


def only_run(command):
    [run] = json_lines(command("runs", "--json").out)
    return run


@each_api
def test_the_answer_is_alone_on_stdout_and_the_summary_on_stderr(command, provider, api):
    provider.script = "Line one.\n\tLine [bold]two[/bold]."
    done = command("run", "Go", "--model", MODELS[api], "--api", api, "--system", "Be brief.")
    assert (done.code, done.out) == (0, "Line one.\n\tLine [bold]two[/bold].\n")
    assert done.err.startswith(f"Run {only_run(command)['id']} completed: $")
    [request] = provider.requests
    assert request.api == api
    assert "Be brief." in json.dumps(request.body)


def test_the_default_model_follows_the_key(command, provider, monkeypatch):
    command("run", "Go")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    command("run", "Go")
    assert [request.api for request in provider.requests] == ["anthropic-messages", "openai-responses"]


def test_json_has_the_results_fields(command, provider, write_agent):
    before = "import pydantic\nclass Answer(pydantic.BaseModel):\n    pages: int"
    provider.script = [ToolCall("read", {"page": 1}), '{"pages": 1}']
    done = command("run", "Go", "--agent", write_agent("output=Answer", before=before), "--json")
    result = json.loads(done.out)
    assert list(result) == [field.name for field in dataclasses.fields(runcap.Result)]
    assert (result["status"], result["reason"], result["output"]) == ("completed", "done", {"pages": 1})
    assert result["usd"] == float(provider.bill)
    assert result["tool_results"] == [
        {"name": "read", "arguments": {"page": 1}, "text": "Page 1 says 7919", "is_error": False}
    ]


def test_discarded_text_is_never_printed(command, provider, quick_retries):
    provider.script = [Fault.cut(Reply("HALF " * 100)), "Whole."]
    done = command("run", "Go")
    assert (done.code, done.out) == (0, "Whole.\n")
    assert "HALF" not in done.err
    assert "runcap: Attempt 1" in done.err


def test_a_failure_exits_1_with_no_answer(command, provider):
    provider.script = Fault.no_money()
    done = command("run", "Go")
    assert (done.code, done.out) == (1, "")
    assert "failed (provider)" in done.err


def test_a_rejected_answer_exits_1_and_is_not_printed(command, provider, write_agent):
    done = command("run", "Go", "--agent", write_agent("check=runcap.complete_text()"))
    assert (done.code, done.out) == (1, "")
    assert "rejected (check)" in done.err
    assert "runcap show" in done.err


def test_flags_override_only_the_limits_that_they_name(command, provider, write_agent):
    agent = write_agent("budget=runcap.Budget(usd=3, steps=7, seconds=90)")
    command("run", "Go", "--agent", agent, "--usd", "0.5", "--seconds", "none", "--label", "user=u1")
    run = only_run(command)
    assert run["budget"] == {"usd": 0.5, "steps": 7, "seconds": None, "tokens": None}
    assert run["labels"] == {"user": "u1"}


def test_a_limit_exits_3_and_resume_finds_the_agent_again(command, provider, write_agent):
    provider.script = endless()
    stopped = command("run", "Go", "--agent", write_agent(), "--steps", 3, "--key", "job-1")
    assert stopped.code == 3
    assert stopped.out.strip()
    assert stopped.err.count(f"runcap resume {only_run(command)['id']} --steps") == 1

    provider.script = "Finished."
    result = json.loads(command("resume", "job-1", "--steps", 9, "--json").out)
    assert (result["status"], result["steps"], result["tool_counts"]) == ("completed", 4, {"read": 2})
    assert result["usd"] == float(provider.bill)


def test_resume_rebuilds_the_agent_that_flags_made(command, provider):
    assert command("run", "Go", "--api", "openai-chat", "--system", "Be brief.", "--usd", 0).code == 3
    assert not provider.requests
    done = command("resume", only_run(command)["id"][:6], "--usd", 1)
    assert (done.code, done.out) == (0, "Done.\n")
    assert provider.requests[0].body["messages"][0]["content"] == "Be brief."


def test_resume_rebuilds_a_plain_agent_from_python(command, provider):
    stopped = agent_on(system="Be brief.", budget=runcap.Budget(steps=0)).run("Go")
    assert command("resume", stopped.id, "--steps", 1).out == "Done.\n"


@pytest.mark.parametrize("part", ["tools", "commit", "client"])
def test_resume_asks_for_an_agent_whose_code_matters(command, provider, part):
    parts = {"tools": [count], "commit": print, "client": provider.anthropic()}
    stopped = agent_on(budget=runcap.Budget(steps=0), **{part: parts[part]}).run("Go")
    done = command("resume", stopped.id, "--steps", 1)
    assert done.code == 2
    assert f"runcap resume {stopped.id} --agent" in done.err
    assert not provider.requests


def test_resume_in_another_folder_names_the_first(command, provider, write_agent, tmp_path, monkeypatch):
    command("run", "Go", "--agent", write_agent(), "--steps", 0, "--key", "k")
    del sys.modules["mine"]
    sys.path.remove(str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    done = command("resume", "k")
    assert done.code == 2
    assert f"began with --agent mine:agent in {tmp_path}." in done.err


def test_a_finished_run_is_printed_again_for_nothing(command, provider, monkeypatch):
    assert command("run", "Go", "--key", "k").out == command("run", "Go", "--key", "k").out == "Done.\n"
    assert command("run", "Something else", "--key", "k").code == 2
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert command("resume", "k").out == "Done.\n"
    assert len(provider.requests) == 1


def test_what_the_agents_code_prints_stays_off_stdout(command, provider, write_agent):
    provider.script = [ToolCall("read", {"page": 1}), "Done."]
    done = command("run", "Go", "--agent", write_agent(body="print('reading')", before="print('loading')"))
    assert done.out == "Done.\n"
    assert done.err.startswith("loading\nreading\n")


def test_a_commit_that_raises_shows_why_and_how_to_go_on(command, provider, write_agent):
    done = command("run", "Go", "--agent", write_agent("commit=lambda result: 1 / 0"))
    assert (done.code, done.out) == (1, "")
    assert "ZeroDivisionError" in done.err
    assert f"To go on: runcap resume {only_run(command)['id']}" in done.err


def test_model_text_never_drives_the_terminal(command, provider, write_agent):
    provider.script = [ToolCall("read", {"page": 1}), f"Hello {ESCAPES}"]
    agent = write_agent(body=f"raise OSError({ESCAPES!r})")
    done = command("run", f"Go {ESCAPES}", "--agent", agent, "--key", f"k{ESCAPES}")
    assert "Hello \\x1b]0;title" in done.out
    assert "OSError: \\x1b]0;title" in done.err
    everything = done.out + done.err + command("runs").out + command("log").out
    assert everything.replace("\n", "").isprintable()
    assert json.loads(command("resume", only_run(command)["id"], "--json").out)["text"] == f"Hello {ESCAPES}"


def test_an_unpriced_model_is_refused_with_the_fix(command, provider):
    done = command("run", "Go", "--model", "my-own-model")
    assert (done.code, provider.requests) == (3, [])
    assert '[prices."my-own-model"]' in done.err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["run", "Go"], "set ANTHROPIC_API_KEY"),
        (["run", "Go", "--model", "gpt-6.1-sol"], "set OPENAI_API_KEY"),
        (["run", "Go", "--usd", "-1"], "'-1'"),
        (["run", "Go", "--usd", "NaN"], "'NaN'"),
        (["run", "Go", "--usd", "1,50"], "like 1.50"),
        (["run", "Go", "--steps", "2.5"], "whole number"),
        (["run", "Go", "--seconds", "inf"], "seconds must be"),
        (["run", "Go", "--label", "user"], "NAME=VALUE"),
        (["run", "Go", "--api", "chat"], "openai-chat"),
        (["run", "Go", "--model", ""], "model must be"),
        (["run", "Go", "--browse", "ftp://localhost"], "not a host or an http(s) URL"),
        (["run", "Go", "--browse", "http://me:secret@localhost"], "no user name or password"),
        (["run", "Go", "--agent", "absent:agent"], "could not be imported"),
        (["run", "Go", "--agent", "a:b", "--model", "m"], "--model cannot be used with --agent"),
        (["run", "Go", "--ussd", "1"], "--usd"),
        (["run", "Go", "--usd"], "requires an argument"),
        (["run", " "], "The task must be"),
        (["run"], "TASK"),
        (["resume", "nothing"], "`runcap runs` lists them"),
        (["log", "nothing"], "`runcap runs` lists them"),
        (["stop"], "--all"),
        (["stop", "abcd", "--all"], "--all"),
        (["runs", "--limit", "0"], "--limit"),
        (["demo", "outage"], "overnight-outage"),
        (["limts"], "limits"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_2(command, arguments, says):
    done = command(*arguments)
    assert (done.code, done.out) == (2, "")
    [line] = done.err.splitlines()
    assert line.startswith("runcap: ")
    assert says in line


@pytest.mark.parametrize("arguments", [["run", "Go"], ["runs"], ["log"], ["limits"], ["prices"]])
def test_a_misspelt_setting_gets_one_line(command, provider, configure, arguments):
    configure('[[limits]]\nper = "day"\nussd = 5')
    done = command(*arguments)
    assert (done.code, provider.requests) == (2, [])
    [line] = done.err.splitlines()
    assert "Did you mean usd?" in line


@pytest.mark.parametrize("arguments", [["run", "Go"], ["runs"]])
def test_a_corrupt_store_exits_1(on_sqlite, command, provider, arguments):
    on_sqlite.write_bytes(b"not a database" * 100)
    done = command(*arguments)
    assert (done.code, provider.requests) == (1, [])
    assert "runcap.db" in done.err
    assert "resume" not in done.err


def test_version_and_help(command):
    assert command("--version").out == f"runcap {version('runcap')}\n"
    bare = command()
    assert bare.code == 0
    assert all(name in bare.out for name in ("demo", "resume", "gateway", "prune"))
