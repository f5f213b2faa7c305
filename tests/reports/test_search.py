"""`runcap runs`, whose search and filters the dashboard's list shares."""

from datetime import UTC, datetime, timedelta

import anthropic
import pytest
from children import program
from support import agent_on, cli, endless

import runcap
from runcap.testing import Fault, Reply, ToolCall


@pytest.fixture
def found(command):
    def ids(*arguments):
        printed = command("runs", "--json", *arguments)
        assert printed.code == 0, printed.err
        return [run["id"] for run in printed.json]

    return ids


def test_a_search_finds_keys_ids_tasks_and_label_values(each_store, provider, found):
    brief = agent_on().run("Write a Brief on Northwind", key="order_17", labels={"customer": "acme"}).id
    russian = agent_on().run("Проверь счёт на 100%", key="order-17!").id

    assert found("northwind BRIEF") == found("der_1") == found(brief[:6]) == found("acme") == [brief]
    assert found("проверь") == found("%") == found("7!") == [russian]
    assert found("order") == [russian, brief]
    assert found("' OR 1=1 --") == found("customer") == found("brief счёт") == []


def test_a_label_matches_whole_and_exactly(each_store, found):
    runs = []
    for labels in [
        {"user": "u1"},
        {"user": "u10"},
        {"user": "U1"},
        {'x"user': "u1"},
        {"a": "{é}", "user": "u1"},
    ]:
        with runcap.cap(labels=labels) as run:
            runs.append(run.id)

    assert found("--label", "user=u1") == [runs[4], runs[0]]
    assert found("--label", "user=u1", "--label", "a={é}") == [runs[4]]
    assert found("--without", "user") == [runs[3]]


def test_a_run_counts_by_what_it_spent_in_the_period(each_store, ask, backdate, command):
    with runcap.cap() as old:
        ask()
    backdate(old.id, datetime.now(UTC) - timedelta(days=3))
    with runcap.cap() as long_lived:
        ask("One")
        backdate(long_lived.id, datetime.now(UTC) - timedelta(days=2))
        ask("Two " * 100)
    with runcap.cap() as idle:
        pass

    for sort, order in [("newest", [idle, long_lived]), ("spend", [long_lived, idle])]:
        listed = command("runs", "--json", "--since", "1h", "--sort", sort).json
        assert [run["id"] for run in listed] == [run.id for run in order]
    assert listed[0]["matching_usd"] == float(long_lived.calls[1].usd) < listed[0]["usd"]
    assert [run["id"] for run in command("runs", "--json", "--until", "4d").json] == [old.id]
    assert "2 runs shown, whose matching calls cost $" in command("runs", "--since", "1h").err


def test_nested_runs_add_up_to_the_bill(provider, command):
    def delegate(job: str) -> str:
        return agent_on("openai-chat").run(job).text

    provider.script = [ToolCall("delegate", {"job": "Look"}), "Found.", "Done."]
    with runcap.cap():
        agent_on(tools=[delegate]).run("Go")

    listed = command("runs", "--json").json
    assert sum(run["matching_usd"] for run in listed) == pytest.approx(float(provider.bill))
    assert [run["task"] for run in command("runs", "--json", "--model", "gpt-6.1-sol").json] == ["Look"]


def test_a_labels_spend_comes_from_the_calls(each_store, ask, command):
    for user, words in [("ann", 1), ("bob", 100)]:
        with runcap.cap(key="shared", labels={"user": user}) as run:
            ask("Hello " * words)

    for user, call in zip(("ann", "bob"), run.calls, strict=True):
        [listed] = command("runs", "--json", "--label", f"user={user}").json
        assert listed["matching_usd"] == float(call.usd)


def test_a_label_is_found_on_runs_of_any_format_and_on_a_call_that_an_exec_relayed(
    each_store, provider, add_runs, command
):
    add_runs(1, lambda number: {"labels": {"user": "ann"}})  # It is not indexed, like a run of format 1.
    code = """
        import httpx2, runcap
        http = runcap.guard(httpx2.Client(base_url=os.environ["ANTHROPIC_BASE_URL"]))
        messages = [{"role": "user", "content": "Hi"}]
        body = {"model": "claude-opus-5-5", "max_tokens": 600, "messages": messages}
        with runcap.cap(labels={"user": "ann"}):
            http.post("/v1/messages", json=body).raise_for_status()
    """
    assert cli("exec", "--usd", 1, "--", *program(code)).returncode == 0

    listed = command("runs", "--json", "--label", "user=ann").json
    assert [(run["kind"], run["matching_usd"]) for run in listed] == [
        ("cap", 0),
        ("exec", float(provider.bill)),
        ("agent", 0.01),
    ]


@pytest.mark.parametrize("others", [0, 2001], ids=["a rare label", "a common label"])
def test_a_labelled_run_is_found_by_a_call_long_after_its_start(
    each_store, clock, ask, add_runs, found, others
):
    add_runs(others, lambda number: {"labels": {"user": "bob"}})
    for key in ("idle", "busy"):
        with runcap.cap(key=key, labels={"user": "ann"}):
            ask()
    clock.advance(3 * 86_400)
    with runcap.cap(key="busy") as busy:
        ask()
    assert found("--label", "user=ann", "--since", "24h") == [busy.id]


def test_status_reason_scope_and_kind_of_call(each_store, provider, configure, ask, found):
    def read(page: int) -> str:
        return f"Page {page * 7919}"

    provider.script = [Reply("Done."), Fault.drop()]
    done = agent_on().run("Go").id
    with runcap.cap() as dropped, pytest.raises(anthropic.APIConnectionError):
        ask()
    provider.script = endless()
    own = agent_on(tools=[read], budget=runcap.Budget(steps=3)).run("Go").id
    configure('[[limits]]\nper = "month"\nusd = 0')
    refused = agent_on().run("Go").id

    assert found("--status", "completed") == [dropped.id, done]
    assert found("--status", "stopped,completed_partial") == [refused, own]
    assert found("--reason", "steps") == found("--scope", "run", "--status", "completed_partial") == [own]
    assert found("--scope", "limit") == [refused]
    assert found("--calls", "assumed") == [dropped.id]
    assert found("--sort", "steps", "--limit", "1") == [own]
    assert found("--sort", "oldest") == found()[::-1]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--status", "done"], "--status takes one of: running"),
        (["--sort", "cost"], "--sort takes one of: newest"),
        (["--label", "user="], "NAME=VALUE"),
        (["--label", "user=a", "--label", "user=b"], "name each once"),
        (["--label", "user=a", "--without", "user"], "name each once"),
        (["--scope", "daily"], "--scope takes one of: run"),
        (["--model", ""], "--model must be text"),
        (["--since", "soon"], "--since takes a date"),
        (["x" * 501], "The search must be text of 1 to 500"),
    ],
)
def test_bad_filters_name_the_fix(command, flags, said):
    printed = command("runs", *flags)
    assert (printed.code, printed.out) == (2, "")
    assert said in printed.err


def test_a_clock_that_was_set_back_hides_no_run(clock, ask, command):
    with runcap.cap() as run:
        ask()
    clock.advance(-60)
    assert [one["matching_usd"] for one in command("runs", "--json").json] == [float(run.usd)]


def test_a_fee_is_found_and_shown_by_its_name(command):
    with runcap.cap() as run:
        runcap.charge(0.005, "search")
    assert [one["matching_usd"] for one in command("runs", "--json", "--model", "search").json] == [0.005]
    assert "search: a fee\n" in command("show", run.id).out


def test_fees_are_counted_apart_from_calls(each_store, ask, command):
    with runcap.cap() as run:
        ask(), runcap.charge(0.005, "search"), runcap.charge(0.005, "search")
    report = command("report", "--json").json
    assert (report["calls"], report["fees"], report["usd"]) == (1, 2, float(run.usd))
    assert "1 call plus 2 fees" in command("report").out and "1 call plus 2 fees" in command("log").err
