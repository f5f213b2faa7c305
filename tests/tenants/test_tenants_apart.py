"""One tenant never gets another's data, bill or outage. Billing, stopping and erasing go by label."""

import csv
import io
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import agent_on, json_lines, python

import runcap
from runcap.store import open_store
from runcap.testing import Reply, ToolCall

ACME, ZETA = {"customer": "acme"}, {"customer": "zeta"}


@pytest.mark.parametrize("label", ["customer", "listed", "in_file", "stored"])
def test_borrowed_answer(each_store, provider, configure, label):
    configure('tenant_labels = ["listed"]' if label == "listed" else "")
    configure('[[limits]]\nper = "day"\neach = "in_file"\nusd = 5')
    runcap.set_limit({"stored": "anyone"}, 5)
    first = agent_on().run("Go", key="k", labels={label: "acme", "feature": "a"})
    with pytest.raises(runcap.KeyConflict) as conflict, runcap.cap(labels={label: "zeta"}):
        agent_on().run("Go", key="k")
    assert "acme" not in str(conflict.value) and first.id not in str(conflict.value)
    assert agent_on().run("Go", key="k", labels={label: "acme", "feature": "b"}).id == first.id


def test_tenants_who_share_a_cap_each_pay_for_their_own_calls(each_store, call):
    runcap.set_limit(ACME, 1)
    with runcap.cap(usd=4, key="k", labels=ACME | {"feature": "chat"}) as run:
        assert call(1) is None and call(1).scope == "limit:month:customer=acme"
    with runcap.cap(key="k", labels=ZETA):
        assert call(1) is None
        with runcap.cap():
            assert call(1) is None
        assert call(2).scope == "run"
    assert [one.labels for one in run.calls] == [who | {"feature": "chat"} for who in (ACME, ZETA, ZETA)]
    assert runcap.remaining(ACME).used_usd == 1


def test_a_worker_process_calls_under_the_labels_of_the_tenant_who_joined(provider):
    runcap.set_limit(ACME, 9), runcap.set_limit(ZETA, 9)
    with runcap.cap(key="k", labels=ACME) as run:
        pass
    code = """
        import multiprocessing, os, httpx2, runcap
        def call():
            body = {"model": "model", "max_tokens": 1000, "messages": [{"role": "user", "content": "Hi"}]}
            httpx2.post(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", json=body)
        runcap.install(usd=9)
        with runcap.cap(key="k", labels={"customer": "zeta"}):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(call)
    """
    python(code).communicate()
    assert [one.labels for one in run.calls] == [ZETA]
    assert [runcap.remaining(who).left_usd for who in (ACME, ZETA)] == [9, 8]


def test_borrowed_hint(provider, configure):
    configure("tools.breaker_failures = 1")
    tried = []

    def crm(context: runcap.Context) -> str:
        """Look the account up."""
        tried.append(context.value)
        if context.value == "acme":
            raise runcap.ToolError("Login failed.", hint="The account acme-admin is locked.")
        return "Found."

    provider.script = lambda request: "Done." if request.tool_results else ToolCall("crm", {})
    told = []
    for customer in ("acme", "zeta", "acme"):
        agent_on(tools=[crm]).run("Go", labels={"customer": customer}, context=customer)
        told.append(provider.requests[-1].tool_results[0].text)
    assert tried == ["acme", "zeta"] and told[1] == "Found." and "acme-admin" in told[2]


def test_the_log_gives_one_customers_calls_for_a_spreadsheet(each_store, spend, command, clock, provider):
    for day, usd in ((1, 1), (2, 2), (3, 3)):
        clock.set(f"2027-01-0{day}T12:00Z")
        spend(usd, note='=1+1,"x"\n', **ACME), spend(5, **ZETA)
    flags = "--label", "customer=acme", "--since", "2027-01-02", "--until", "2027-01-02"
    [row] = csv.DictReader(io.StringIO(command("log", *flags, "--csv").out))
    assert (float(row["usd"]), row["label:customer"], row["label:note"]) == (2, "acme", '\'=1+1,"x"\\n')
    [call] = json_lines(command("log", *flags, "--json").out)
    assert call["host"] == row["host"] and call["host"] in provider.url
    assert call["request_id"] == row["request_id"] != ""
    assert "No calls match" in command("log", "--label", "customer=nobody").err


def test_stop_by_label_stops_that_customers_live_runs_only(call, command):
    with runcap.cap(key="joined", labels=ACME):
        pass
    with runcap.cap(key="joined", labels=ZETA) as joined:
        call(1)
        with runcap.cap(labels=ACME) as theirs:
            assert json.loads(command("stop", "--label", "customer=acme", "--json").out)["stopped"] == [
                theirs.id
            ]
            assert call(1).reason == "cancelled"
        assert joined.stopped is None and call(1) is None
    assert command("stop", "--all", "--label", "customer=acme").code == 2


def everything_stored(kind):
    database = open_store().database
    if kind == "sqlite":
        files = [open(database.name + suffix, "rb").read() for suffix in ("", "-wal")]  # noqa: SIM115
        return b"".join(files).decode("latin-1")
    tables = database.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'runcap'")
    return str([database.rows(f"SELECT * FROM {table}") for (table,) in tables])


def test_forget_leaves_no_trace_and_overall_totals_stay(
    each_store, provider, call, spend, configure, command, monkeypatch
):
    configure('tools.breaker_failures = 1\n[[limits]]\nper = "month"\nusd = 99')
    configure('[[limits]]\nper = "day"\neach = "user"\nusd = 1\nlatch = true')
    gone = {
        "customer": "SECRET-co's",
        "user": "SECRET-user",
        "email": "SECRET@example.com",
        "feature": "chat",
        "env": "prod",
    }
    runcap.set_limit({"customer": gone["customer"]}, 0)
    runcap.add_credit({"customer": gone["customer"]}, 3, key="SECRET-invoice")

    def crm(query: str) -> str:
        """Look it up."""
        raise runcap.ToolError("SECRET-error", hint="SECRET-hint")

    script = provider.script
    provider.script = [ToolCall("crm", {"query": "SECRET-query"}), "SECRET-answer", "Zeta's answer"]
    first = agent_on(tools=[crm]).run("SECRET-task", key="SECRET-key", labels=gone)
    agent_on().run("Zeta's task", key="kept", labels=ZETA | {"env": "prod", "user": "z"})
    provider.script = script
    with runcap.cap(usd=9, key="shared", labels=gone):
        call(0.9)
    with runcap.cap(key="shared", labels=ZETA | {"user": "z", "email": "z@example.com"}):
        call(0.5)
    with runcap.cap(key="shared", labels=gone):
        assert "SECRET-user" in call(0.9).message
    assert "SECRET" in everything_stored(each_store)
    used, label = runcap.remaining({}).used_usd, f"customer={gone['customer']}"

    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    asked = command("forget", "--label", label)
    assert asked.code == 2 and "user=SECRET-user" in asked.err and "credit" in asked.err
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert command("forget", "--label", label).code == 0

    assert "SECRET" not in everything_stored(each_store)
    report = json.loads(command("report", "--by", "feature", "--json").out)
    assert runcap.remaining({}).used_usd == used and report["usd"] == pytest.approx(float(used))
    assert "chat" in [group["group"] for group in report["groups"]]
    assert agent_on().run("Zeta's task", key="kept", labels=ZETA).text == "Zeta's answer"
    with runcap.cap(key="shared", labels=ZETA) as shared:
        assert float(shared.usd) == 1.4
    assert command("show", first.id).code == 0


def test_forgetting_a_user_keeps_her_companys_bill(spend, command):
    spend(1, user="ada", **ACME)
    assert command("forget", "--label", "user=ada", "--yes").code == 0
    assert [call["labels"] for call in json_lines(command("log", "--json").out)] == [
        ACME | {"user": "(forgotten)"}
    ]
    assert len(json_lines(command("runs", "--json", "--label", "user=(forgotten)").out)) == 1
    assert len(open_store().database.rows("SELECT * FROM run_labels")) == 2
    assert command("forget", "--label", "user=(forgotten)", "--yes").code == 2


def test_forget_refuses_while_the_customers_agent_runs(provider, command):
    answer = threading.Event()
    provider.script = Reply("Done.", gate=answer)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(agent_on().run, "Go", labels=ACME)
        provider.wait_for_requests(1)
        refused = command("forget", "--label", "customer=acme", "--yes")
        answer.set()
    assert (refused.code, result.result().text) == (1, "Done.") and "runcap stop" in refused.err
