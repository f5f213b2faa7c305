import os
import re
import shutil
import signal
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx2
import pytest
from support import CHROMIUM_NAMES, agent_on, endless, needs_chromium, python

import runcap
from runcap.store import close_stores, open_store
from runcap.testing import Fault, Reply

DAY_LIMIT = '[[limits]]\nper = "day"\nusd = 2\ncalls = 10\neach = "feature"'


def get(url, method="GET", **headers):
    return httpx2.request(method, url, headers=headers, trust_env=False, timeout=60)


def read(page: int) -> str:
    return f"Page {page} is about subject number {page * 7919}."


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=next(filter(None, map(shutil.which, CHROMIUM_NAMES)))
        )


@pytest.fixture
def visit(browser, serve):
    """Opens the dashboard. The test fails on any script error, policy violation or outside request."""
    context, problems = browser.new_context(), []

    def open_page(path="/"):
        page = context.new_page()
        page.served = served = serve()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "net::" in said.text or problems.append(said.text))
        page.on("request", lambda request: request.url.startswith(served.url) or problems.append(request.url))
        page.goto(served.url + path)
        return page

    yield open_page
    context.close()
    assert problems == []


def plotted(page, part):
    page.wait_for_selector(f"{part} .main-svg")
    return page.evaluate("part => document.querySelector(`${part} .chart`).data", part)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_foreign_hosts_and_other_methods_are_refused(serve):
    url = serve().url
    for host in ("example.invalid", "127.0.0.1.example.invalid", "localhost:1@example.invalid", ""):
        for path in ("/", "/assets/page.js", "/runs/abcd"):
            assert get(url + path, Host=host).status_code in (400, 403)
    assert get(url, Host="localhost:9999").status_code == 200
    assert {get(url, method).status_code for method in ("POST", "PUT", "DELETE")} == {405}
    assert get(f"{url}/assets/..%2F_server.py").status_code == 404
    for path in ("/", "/runs/none", "/nowhere"):
        policy = get(url + path).headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy


def test_it_listens_on_loopback_and_ctrl_c_ends_it(on_sqlite, serve):
    import psutil

    served = serve()
    assert [one.laddr.ip for one in psutil.Process(served.process.pid).net_connections()] == ["127.0.0.1"]
    served.process.send_signal(signal.SIGINT)
    assert served.process.wait(30) == 0


def test_a_busy_port_names_the_fix(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed = command("dashboard", "--port", str(taken.getsockname()[1]))
    assert printed.code == 2
    assert "Pick another with --port" in printed.err


def test_no_request_changes_the_store(on_sqlite, provider, configure, serve):
    result, url = agent_on().run("Go", labels={"feature": "briefs"}), serve().url
    close_stores()
    provider.script = Fault.timeout()
    child = python("import runcap; runcap.Agent('claude-opus-5-5').run('Doomed')")
    provider.wait_for_requests(2)
    child.kill()
    child.communicate()
    configure(DAY_LIMIT)  # a period that nothing has counted yet

    with closing(sqlite3.connect(on_sqlite)) as database:
        with database:
            database.execute("UPDATE owners SET expires = 0")
        before = list(database.iterdump())
        page = get(url).text
        assert get(f"{url}/runs/{result.id}").status_code == 200
        assert get(f"{url}/?since=junk&by=%00junk").status_code == 200
        assert get(f"{url}/runs/%00/results/1").status_code == 404
        assert list(database.iterdump()) == before
    assert "Its process is silent" in page
    assert "<b>1</b> of 10 calls" in page


def test_broken_settings_and_a_lost_store_are_named(on_sqlite, configure, serve):
    url = serve().url
    on_sqlite.unlink()
    assert "is gone" in get(url).text
    assert not on_sqlite.exists()
    configure("timezone = 3")
    answer = get(url)
    assert answer.status_code == 503
    assert "runcap.toml: timezone" in answer.text


def test_limits_tripwires_alerts_and_dead_letters_are_shown(each_store, provider, configure, serve):
    from runcap.store._jobs import JobRow

    configure('[[limits]]\nper = "day"\ncalls = 3\nlatch = true')
    provider.script = endless()
    result = agent_on(tools=[read]).run("Read everything")
    job = JobRow(
        "1", "mine:agent", "agent", "job-7", "A lost job", "", "{}", ".", state="dead", reason="loop"
    )
    open_store().jobs.add([job._replace(message="It looped.")])

    url = serve().url
    page = get(url).text
    for part in ("The tripwire day tripped", "<b>3</b> of 3 calls", ">Tripwire<", "A lost job", result.id):
        assert part in page
    assert "Read everything" in get(f"{url}/runs/{result.id}").text


@needs_chromium
def test_an_empty_page_fills_in_by_itself_and_says_when_it_is_cut_off(provider, visit):
    page = visit()
    assert page.inner_text("h1") == "No runs yet"
    page.evaluate("window.sameDocument = true")

    agent_on().run("The first task")
    page.wait_for_selector("#latest >> text=The first task")
    agent_on().run("The second task")
    page.wait_for_selector("#tiles >> text=2 calls")
    assert sum(plotted(page, "#spend")[0]["y"]) == pytest.approx(float(provider.bill))
    assert page.evaluate("window.sameDocument")

    page.served.process.terminate()
    page.wait_for_selector("#pulse >> text=Not connected")


@needs_chromium
def test_charts_show_the_bill_and_lead_to_a_runs_timeline(provider, visit):
    agent_on("openai-chat").run("A cheap one", labels={"feature": "support"})
    provider.script = endless(output_tokens=900)
    dear = agent_on(tools=[read], budget=runcap.Budget(steps=4)).run(
        "A dear one", labels={"feature": "briefs"}
    )

    page = visit()
    spend = {trace["name"]: sum(trace["y"]) for trace in plotted(page, "#spend")}
    assert spend == pytest.approx({"briefs": float(dear.usd), "support": float(provider.bill - dear.usd)})
    with page.expect_navigation():
        page.select_option("select", "model")
    with page.expect_navigation():
        page.click("text=24h")
    assert [trace["name"] for trace in plotted(page, "#spend")] == ["claude-opus-5-5", "gpt-6.1-sol"]

    page.wait_for_selector("#runs .point")
    page.locator("#runs .point").last.hover(force=True)
    page.wait_for_selector("#runs .hovertext >> text=Step limit")
    with page.expect_navigation():
        page.mouse.down()
        page.mouse.up()
    assert page.url.endswith(dear.id)
    assert plotted(page, "#curve")[1]["y"][-1] == pytest.approx(float(dear.usd))
    assert page.locator(".timeline .call").count() == 4
    assert page.inner_text(".command code") == f"runcap resume {dear.id} --agent MODULE:NAME --steps 8"


@needs_chromium
def test_a_live_run_grows_without_closing_what_is_being_read(provider, visit):
    provider.script = endless()
    events = agent_on(tools=[read]).stream("Keep reading")
    with closing(events):
        next(event for event in events if event.kind == "tool_result")
        page = visit()
        page.click("#live >> text=Keep reading")
        page.click("summary")
        provider.script = Reply("All read.")
        list(events)
    page.wait_for_selector("#texts >> text=All read.")
    assert page.inner_text("details[open] pre") == read(1)


@needs_chromium
def test_markup_formulas_and_escapes_stay_text(configure, hostile_run, visit):
    configure(DAY_LIMIT)
    page, shown = visit(), hostile_run.shown

    def is_harmless():
        return not page.evaluate("window.owned") and not page.locator("main img, main script, svg a").count()

    for part in ("#spend .legend", "#limits", "#alerts", "#latest"):
        assert shown in page.text_content(part)
    for part, mark in [("#spend", ".bars .point >> nth=-1"), ("#runs", ".point")]:
        page.locator(f"{part} {mark}").hover(force=True)
        page.wait_for_selector(f"{part} .hoverlayer text")
        assert shown[:40] in page.text_content(f"{part} .hoverlayer")
    assert is_harmless()

    page.click("#latest a")
    for part in ("h1", ".facts", "#texts", ".timeline pre"):
        assert shown in page.text_content(part)
    assert is_harmless()
    whole = get(f"{page.url}/results/1.1")
    assert (whole.text, whole.headers["Content-Type"]) == (shown, "text/plain; charset=utf-8")


@needs_chromium
def test_it_fits_a_phone_and_follows_the_theme(provider, visit):
    def colours():
        bar = page.locator("#spend .bars path").last.evaluate("bar => bar.style.fill")
        return page.evaluate("getComputedStyle(document.body).backgroundColor"), bar

    result = agent_on(name="n" * 300).run("unbroken" * 200, key="k" * 300, labels={"feature": "f" * 300})
    page = visit()
    page.set_viewport_size({"width": 360, "height": 700})
    light = colours()
    page.click("#theme")
    dark = colours()
    assert light[0] != dark[0]
    assert light[1] != dark[1]
    page.reload()
    assert colours() == dark
    assert fits(page)

    page.click("#theme")
    page.emulate_media(color_scheme="dark")
    page.reload()
    assert colours() == dark
    page.goto(f"{page.served.url}/runs/{result.id}")
    plotted(page, "#curve")
    assert fits(page)


def test_the_demo_serves_a_scripted_fortnight_and_leaves_nothing_behind(on_sqlite, configure, serve):
    configure('[[limits]]\nper = "day"\nusd = 0')
    demo = serve("demo", "dashboard")
    page = get(demo.url).text
    assert "scripted" in demo.said
    for part in ("briefs", "support", "Dollar limit", "Loop", "brief-41"):
        assert part in page
    store = Path(re.search(r"view of <code>(.*?)</code>", page)[1])
    assert store.exists()

    os.kill(demo.process.pid, signal.SIGINT)
    assert demo.process.wait(60) == 0
    assert not store.exists()
    assert not on_sqlite.exists()
    with pytest.raises(httpx2.ConnectError):
        get(demo.url)
