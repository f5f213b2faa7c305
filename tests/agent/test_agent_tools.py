"""Tool calls that go well, and every way in which they go wrong."""

import asyncio
import contextlib
import json
import threading

import pytest
from support import agent_on, drive, each_api, page_text, python, wait_until

import runcap
from runcap import Budget, ToolError
from runcap.testing import Reply, ToolCall, check_tools


def told(provider):
    return [one.text for one in provider.requests[-1].tool_results]


def calls(name, *arguments):
    return [ToolCall(name, one) for one in arguments]


@each_api
@pytest.mark.parametrize("mode", ["run", "arun"])
def test_a_turns_calls_run_side_by_side_and_return_in_order(provider, api, mode):
    everyone = threading.Barrier(4, timeout=30)

    def plain(n: int) -> int:
        everyone.wait()
        return n

    async def awaited(n: int) -> int:
        await asyncio.to_thread(everyone.wait)
        return n

    turn = calls("plain", {"n": 1}, {"n": 2}) + calls("awaited", {"n": 3}, {"n": 4})
    provider.script = [Reply(tool_calls=turn), "Done."]
    drive(agent_on(api, tools=[plain, awaited]), mode)
    assert told(provider) == ["1", "2", "3", "4"]


def test_a_hundred_calls_in_one_turn_all_get_their_result(provider):
    def square(n: int) -> int:
        return n * n

    provider.script = [Reply(tool_calls=calls("square", *({"n": n} for n in range(100)))), "Done."]
    agent_on(tools=[square]).run("Go")
    assert told(provider) == [str(n * n) for n in range(100)]


def test_async_tools_of_a_sync_run_share_one_event_loop(provider):
    loops = []

    async def note(n: int) -> int:
        loops.append(asyncio.get_running_loop())
        return n

    provider.script = [*calls("note", {"n": 1}, {"n": 2}), "Done."]
    agent_on(tools=[note]).run("Go")
    assert loops[0] is loops[1]


def test_context_reaches_the_tool_and_never_the_model(provider):
    seen = []

    def whoami(context: runcap.Context) -> str:
        seen.append(context)
        return "you"

    provider.script = [ToolCall("whoami", {}), "Done."]
    result = agent_on(tools=[whoami]).run("Go", context={"token": "hush"})
    assert (seen[0].run_id, seen[0].value) == (result.id, {"token": "hush"})
    sent = json.dumps(provider.requests[-1].body)
    assert seen[0].call_id in sent
    assert "hush" not in sent


@each_api
@pytest.mark.parametrize(
    ("call", "says"),
    [
        (ToolCall("search", '{"company": "North'), "could not be parsed"),
        (ToolCall("search", {"compny": "Northwind"}), "'company' is missing"),
        (ToolCall("find", {"company": "Northwind"}), "The tools are: search"),
    ],
)
def test_bad_tool_call_is_explained_and_uses_no_retry(provider, api, call, says):
    def search(company: str) -> str:
        return "found"

    provider.script = [call, ToolCall("search", {"company": "Northwind"}), "Done."]
    with runcap.cap() as outer:
        result = drive(agent_on(api, tools=[search]), "stream")
    assert (result.status, result.tool_counts) == ("completed", {"search": 1})
    assert says in told(provider)[0]
    assert {call.attempt for call in outer.calls} == {1}


@pytest.mark.parametrize("mode", ["run", "arun"])
@pytest.mark.parametrize("kind", [ConnectionError, StopIteration, asyncio.CancelledError])
def test_leaked_trace_reaches_the_log_and_never_the_model(provider, caplog, mode, kind):
    def search() -> str:
        raise kind("db7.internal refused")

    provider.script = [ToolCall("search", {}), "Done."]
    result = drive(agent_on(tools=[search]), mode)
    assert "error" in json.loads(told(provider)[0])
    assert "db7.internal" not in f"{provider.requests[-1].body} {result.messages} {result.tool_results}"
    assert "db7.internal" in caplog.text or kind is asyncio.CancelledError


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ("", "may have failed"),
        (None, "may have failed"),
        (" \n", "may have failed"),
        ([], "found nothing"),
        ({}.values(), "found nothing"),
        ([ToolError("Down", hint="Go on.")], '"hint":"Go on."'),
        (0, "0"),
        ({"größe": {1}}, '{"größe":[1]}'),
        (b"caf\xc3\xa9", "café"),
        (["a\udc80"], r'["a\udc80"]'),
        ("a\0b\ud800", r"a\x00b\ud800"),
    ],
)
def test_what_a_tool_returns_is_told_for_what_it_is(provider, value, says):
    def search():
        return value

    provider.script = [ToolCall("search", {}), "Done."]
    assert agent_on(tools=[search]).run("Go").status == "completed"
    assert says in told(provider)[0]


@each_api
def test_overnight_outage_runs_the_tool_twice(provider, api):
    def search_crm(company: str) -> str:
        return ""

    provider.script = ToolCall("search_crm", {"company": "Northwind"})
    result = agent_on(api, tools=[search_crm], budget=Budget(steps=10)).run("Go")
    assert (result.status, result.reason) == ("completed_partial", "loop")
    assert result.tool_counts == {"search_crm": 2}
    assert "returned nothing" in told(provider)[0]
    assert "not run" in told(provider)[2]


OUTAGE = """
    import runcap

    def search_crm(company: str) -> str:
        raise runcap.ToolError("CRM is down", retryable=False, hint="Go on without it.")

    print(runcap.Agent("claude-opus-5-5", tools=[search_crm]).run("Go").tool_counts)
"""


def test_declared_outage_gives_the_hint_and_opens_the_breaker_for_other_processes(provider):
    def search_crm(company: str) -> str:
        raise ToolError("CRM is down", retryable=False, hint="Go on without it.")

    agent = agent_on(tools=[search_crm])
    provider.script = lambda request: (
        "No CRM data." if len(request.tool_results) == 2 else ToolCall("search_crm", {"company": "Acme"})
    )
    counts = [agent.run("Go").tool_counts for _ in range(6)]
    assert counts == [{"search_crm": 1}] * 5 + [{}]
    error = {"error": "CRM is down", "retryable": False, "hint": "Go on without it."}
    assert [json.loads(one.text) for one in provider.requests[2].tool_results] == [error, error]

    assert python(OUTAGE).communicate()[0].strip() == "{}"
    assert json.loads(told(provider)[0])["hint"] == "Go on without it."


def test_a_tool_that_recovers_closes_its_breaker(provider, configure):
    configure("[tools]\nbreaker_failures = 1\nbreaker_seconds = 0")
    outcomes = iter([ToolError("Down", retryable=False), "up", "still up"])

    def ping(n: int) -> str:
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    provider.script = [*calls("ping", {"n": 1}, {"n": 1}, {"n": 2}), "Done."]
    agent_on(tools=[ping]).run("Go")
    assert told(provider)[1:] == ["up", "still up"]


@pytest.mark.parametrize(
    ("message", "retryable"),
    [("No customer named {}", True), ("Customer not found", False), ("{} is archived", False)],
)
def test_errors_about_single_calls_leave_the_tool_open(provider, message, retryable):
    def lookup(name: str) -> str:
        raise ToolError(message.format(name), retryable=retryable)

    names = ["Acme", "Borealis", "Cobalt", "Dunmore", "Eastgate", "Fjord", "Granite"]
    provider.script = [*calls("lookup", *({"name": name} for name in names)), "None of them."]
    assert agent_on(tools=[lookup]).run("Go").tool_counts == {"lookup": 7}


@pytest.mark.parametrize("mode", ["run", "arun"])
def test_a_tool_is_given_up_at_its_timeout(provider, mode):
    release, cancelled = threading.Event(), threading.Event()

    @runcap.tool(timeout=0.2)
    def plain() -> None:
        release.wait()

    @runcap.tool(timeout=0.2)
    async def awaited() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    provider.script = [Reply(tool_calls=[ToolCall("plain", {}), ToolCall("awaited", {})]), "Done."]
    assert drive(agent_on(tools=[plain, awaited]), mode).status == "completed"
    release.set()
    assert all("timed out" in text for text in told(provider))
    assert cancelled.wait(30)


def test_huge_result_is_an_extract_for_the_model_and_kept_whole(provider):
    whole = "START " + page_text(1, 5_000_000) + " END"

    def dump() -> str:
        return whole

    provider.script = [ToolCall("dump", {}), "Done."]
    agent = agent_on(tools=[dump])
    result = agent.run("Go")
    [seen] = told(provider)
    assert (seen[:5], seen[-3:], "left out" in seen, len(seen) < 21_000) == ("START", "END", True, True)
    assert agent.resume(result.id).tool_results[0].text == result.tool_results[0].text == whole


def test_an_identical_side_effect_is_delivered_once(provider):
    sent = []

    @runcap.tool(side_effect=True)
    def send(to: str, text: str) -> str:
        sent.append(to)
        return f"message {len(sent)}"

    one, reordered = {"to": "a", "text": "Hi"}, {"text": "Hi", "to": "a"}
    turns = [calls("send", one, reordered), calls("send", {"to": "b", "text": "Hi"}), calls("send", one)]
    provider.script = [*(Reply(tool_calls=turn) for turn in turns), "Done."]
    agent_on(tools=[send]).run("Go")
    assert sent == ["a", "b"]
    assert all("already done" in told(provider)[n] and "message 1" in told(provider)[n] for n in (1, 3))


@pytest.mark.parametrize(("error", "executions"), [(ToolError("Busy"), 2), (TimeoutError(), 1)])
def test_a_side_effect_is_tried_again_only_if_it_says_that_it_failed(provider, error, executions):
    @runcap.tool(side_effect=True)
    def pay() -> str:
        raise error

    provider.script = [ToolCall("pay", {}), ToolCall("pay", {}), "Done."]
    assert agent_on(tools=[pay]).run("Go").tool_counts == {"pay": executions}


def search(q: str) -> str:
    raise AssertionError("the real tool is never called")


def test_check_tools_passes_a_sound_agent_and_leaves_no_trace(tmp_path):
    @runcap.tool(side_effect=True, timeout=30)
    async def send(to: str) -> str:
        raise AssertionError("the real tool is never called")

    @runcap.tool(polling=True, timeout=5)
    def status() -> str:
        raise AssertionError("the real tool is never called")

    committed = []
    check_tools(runcap.Agent("house-model", tools=[search, send, status], commit=committed.append))
    assert (committed, list(tmp_path.glob("*.db"))) == ([], [])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"loops": "off"}, "When search returns nothing, it is executed 24 times"),
        ({"loops": "off", "budget": Budget(usd=None, steps=None)}, "still going"),
        ({"budget": Budget(seconds=None)}, "When search hangs, so does the run"),
        ({"budget": Budget(usd=0)}, "never reached it"),
    ],
)
def test_check_tools_names_what_is_unsound(options, problem):
    with pytest.raises(AssertionError, match=problem):
        check_tools(agent_on(tools=[search], **options))


def test_a_tool_that_returns_nothing_when_it_works_has_no_failures_in_a_row(provider, configure):
    configure("[tools]\nbreaker_failures = 2")

    def notify(n: int) -> None:
        if n % 2:
            raise ToolError("Busy")

    provider.script = [*calls("notify", *({"n": n} for n in range(6))), "Done."]
    assert agent_on(tools=[notify], loops="off").run("Go").tool_counts == {"notify": 6}


def test_an_outage_opens_the_breaker_though_an_argument_is_part_of_one_of_its_words(provider):
    def lookup(name: str, limit: int, language: str) -> str:
        raise ToolError("HTTP 503: down for maintenance", retryable=False)

    agent, counts = agent_on(tools=[lookup]), []
    for _ in range(6):
        provider.script = [ToolCall("lookup", {"name": "Acme", "limit": 5, "language": "en"}), "Done."]
        counts.append(agent.run("Go").tool_counts)
    assert counts == [{"lookup": 1}] * 5 + [{}]


def test_an_exception_among_a_tools_results_reaches_the_log_and_never_the_model(provider, caplog):
    async def fetch(host):
        if host == "b":
            raise ConnectionError("db7.internal refused")
        return "found"

    async def search() -> list:
        return await asyncio.gather(fetch("a"), fetch("b"), return_exceptions=True)

    provider.script = [ToolCall("search", {}), "Done."]
    agent_on(tools=[search]).run("Go")
    assert json.loads(told(provider)[0]) == ["found", {"error": "The tool failed with an internal error."}]
    assert "db7.internal" in caplog.text


def test_closing_a_stream_keeps_the_results_that_were_in(provider):
    threads = []

    def pay(n: int) -> str:
        threads.append(threading.current_thread())
        return f"paid {n}"

    provider.script = [Reply(tool_calls=calls("pay", {"n": 1}, {"n": 2}, {"n": 3})), "Done."]
    agent = agent_on(tools=[pay])
    with contextlib.closing(agent.stream("Go")) as events:
        first = next(event for event in events if event.kind == "tool_result")
        wait_until(lambda: len(threads) == 3 and not any(thread.is_alive() for thread in threads))
    assert agent.resume(first.run).tool_counts == {"pay": 3}
    assert told(provider) == ["paid 1", "paid 2", "paid 3"]


@pytest.mark.parametrize("mode", ["run", "arun"])
def test_the_agent_of_a_tool_that_timed_out_spends_no_more(provider, mode):
    root_is_done, children = threading.Event(), []

    @runcap.tool(timeout=0.1)
    def delegate() -> None:
        root_is_done.wait(30)
        children.append(agent_on().run("Help"))

    provider.script = [ToolCall("delegate", {}), "Done.", "Too late."]
    assert drive(agent_on(tools=[delegate]), mode).status == "completed"
    root_is_done.set()
    [child] = wait_until(lambda: children)
    assert (child.status, child.reason, len(provider.requests)) == ("stopped", "cancelled", 2)


@each_api
@pytest.mark.parametrize("mode", ["run", "arun"])
def test_racing_edits_run_one_at_a_time_in_the_models_order_beside_the_reads(provider, api, mode):
    happened, has_read = [], threading.Event()

    @runcap.tool(side_effect=True)
    def edit(n: int) -> str:
        happened.append(f"begin {n}")
        assert has_read.wait(30)
        happened.append(f"end {n}")
        return "edited"

    @runcap.tool(side_effect=True)
    async def save() -> str:
        happened.append("save")
        return "saved"

    def read() -> str:
        has_read.set()
        return "read"

    turn = [ToolCall("edit", {"n": 1}), ToolCall("save"), ToolCall("edit", {"n": 2}), ToolCall("read")]
    provider.script = [Reply(tool_calls=turn), "Done."]
    drive(agent_on(api, tools=[edit, save, read]), mode)
    assert happened == ["begin 1", "end 1", "save", "begin 2", "end 2"]


def test_a_side_effect_waits_for_the_thread_of_one_that_timed_out(provider):
    happened, release = [], threading.Event()

    @runcap.tool(side_effect=True, timeout=0.05)
    def slow() -> None:
        release.wait(30)
        happened.append("slow")

    @runcap.tool(side_effect=True)
    def quick() -> None:
        happened.append("quick")

    provider.script = [Reply(tool_calls=[ToolCall("slow"), ToolCall("quick")]), "Done."]
    for event in agent_on(tools=[slow, quick]).stream("Go"):
        if (event.kind, event.tool) == ("tool_result", "slow"):
            threading.Timer(0.3, release.set).start()
    assert happened == ["slow", "quick"]


@pytest.mark.parametrize(
    "text",
    [
        "401 for https://crm.example/v1?api_key={}&q=acme",
        "{{'Authorization': 'Bearer {}'}}",
        "postgresql://app:{}@db/crm",
        "Incorrect key sk-{}",
        "rejected: env-{}",
        "rejected: client-{}",
    ],
)
@pytest.mark.parametrize("kind", [RuntimeError, ToolError])
def test_a_key_in_a_tools_exception_never_reaches_the_log(provider, caplog, monkeypatch, text, kind):
    secret = "0123456789abcdefghij"
    monkeypatch.setenv("CRM_TOKEN", f"env-{secret}")
    caplog.set_level("INFO", "runcap")

    def search() -> str:
        raise kind(text.format(secret))

    provider.script = [ToolCall("search"), "Done."]
    agent_on(tools=[search], client=provider.anthropic(api_key=f"client-{secret}")).run("Go")
    assert secret not in caplog.text and "[key]" in caplog.text and "search" in caplog.text
    assert not any(secret in str(record.exc_info) + str(record.args) for record in caplog.records)
