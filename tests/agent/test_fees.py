"""Costs other than model calls: `runcap.charge` and `tool(usd=)`."""

import asyncio
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from decimal import Decimal

import httpx2
import pytest
from guarded import arrived, bare, post, refusal
from support import agent_on, cli, drive, each_mode, endless, python

import runcap
from runcap import Budget, Stopped, UsageError
from runcap.testing import Reply, ToolCall


def fees(run):
    return [(call.model, call.usd) for call in run.calls if not call.input_tokens]


def test_charges_fill_a_cap_exactly_and_the_next_one_stops_the_run(each_store):
    def charged(_):
        try:
            runcap.charge("0.01", "search")
        except Stopped as stop:
            return stop.reason
        return "charged"

    with runcap.cap(usd="0.05") as outer, runcap.cap() as inner, ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(copy_context().run, charged, n) for n in range(12)]
        assert sorted(one.result() for one in tries) == ["charged"] * 5 + ["usd"] * 7
    assert fees(outer) == fees(inner) == [("search", Decimal("0.01"))] * 5
    assert inner.stopped.reason == "usd" and outer.usd == Decimal("0.05")


def test_a_fee_uses_no_step_or_call_and_is_in_the_reports(provider, configure, command):
    with runcap.cap(steps=1, tokens=100_000, labels={"user": "u1"}) as run:
        runcap.charge(0.25, "scrape")
    configure('[[limits]]\nper = "day"\ncalls = 1\n[[limits]]\nper = "day"\neach = "user"\nusd = 0.6')
    with runcap.cap(steps=1, labels={"user": "u1"}) as run:
        runcap.charge(0.25, "scrape")
        message = [{"role": "user", "content": "Hi"}]
        runcap.guard(provider.anthropic()).messages.create(
            model="claude-opus-5-5", max_tokens=9, messages=message
        )
        runcap.charge(0.01, "scrape")
        with pytest.raises(Stopped) as caught:
            runcap.charge(0.25, "scrape")
    assert caught.value.scope == "limit:day:user=u1"
    assert [(call.step, call.attempt) for call in run.calls if call.input_tokens] == [(1, 1)]
    assert "scrape" in command("report", "--by", "model").out and "scrape" in command("show", run.id).out


def test_a_charge_needs_a_run_and_sound_arguments():
    with pytest.raises(Stopped, match="outside any run"):
        runcap.charge(1, "search")
    for usd, name in [(-1, "search"), (float("nan"), "search"), (None, "search"), (1, ""), (1, None)]:
        with runcap.cap(), pytest.raises(UsageError):
            runcap.charge(usd, name)
    with pytest.raises(UsageError):
        runcap.tool(usd=-1)


def test_after_install_a_charge_outside_any_cap_is_under_the_standing_limits(configure):
    configure('[[limits]]\nper = "day"\nusd = 1')
    program = """
        import runcap
        runcap.install()
        runcap.charge(0.6, "search")
        try:
            runcap.charge(0.6, "search")
        except runcap.Stopped as stop:
            print(stop.scope)
    """
    assert python(program).communicate()[0] == "limit:day\n"


@each_mode
def test_a_tool_whose_fee_does_not_fit_is_not_run_and_the_agent_closes(provider, mode):
    @runcap.tool(usd="0.3")
    def read(page: int) -> str:
        return f"page {page}"

    pages = endless()
    provider.script = lambda request: "So far." if request.tools_forbidden else pages(request)
    agent = agent_on(tools=[read], budget=Budget(usd=1))
    result = drive(agent, mode)
    assert (result.status, result.reason, result.tool_counts) == ("completed_partial", "usd", {"read": 3})
    assert (result.usd, result.steps) == (provider.bill + Decimal("0.9"), len(provider.requests))


def test_a_fee_is_charged_once_for_each_execution_however_the_tool_is_called(provider):
    @runcap.tool(usd="0.01")
    async def search(query: str, site: str) -> str:
        return "found"

    wrapped = runcap.tool(functools.partial(search, site="a"), timeout=30)
    assert asyncio.run(search("outside any run", "a")) == "found"
    provider.script = [ToolCall("search", {"query": "q"}), ToolCall("search", {"wrong": 1}), "Done."]
    with runcap.cap() as run:
        agent_on(tools=[wrapped]).run("Go")
        assert len(fees(run)) == 1
        asyncio.run(wrapped("q"))
        asyncio.run(search("q", "a"))
    assert fees(run) == [("search", Decimal("0.01"))] * 3


def test_async_code_can_wait_for_a_call_that_holds_the_money(provider):
    @runcap.tool(usd="0.6")
    async def search() -> str:
        return "found"

    async def main(run):
        async with bare(httpx2.AsyncClient) as http:
            call = asyncio.create_task(post(http, cap=45_000, model="claude-opus-5-5"))
            await arrived(provider, 1)
            stop = refusal(runcap.charge, "0.3", "scrape")
            assert "await asyncio.to_thread(runcap.charge" in stop.message and not run.stopped
            waiting = asyncio.gather(search(), asyncio.to_thread(runcap.charge, "0.3", "scrape"))
            await asyncio.wait([waiting], timeout=0.2)
            assert not waiting.done()
            answer.set()
            await call
            assert await waiting == ["found", None]

    answer = threading.Event()
    provider.script = Reply("Done.", gate=answer)
    with runcap.cap(usd=1) as run:
        asyncio.run(main(run))
    assert run.usd == provider.bill + Decimal("0.9")


def test_under_exec_a_charge_counts_against_its_cap(provider):
    program = "import runcap\nfor n in (1, 2): runcap.charge(0.6, 'search'); print(n)"
    ended = cli("exec", "--usd", 1, "--", sys.executable, "-c", program)
    assert ended.stdout == "1\n" and "$0.60" in ended.stderr
