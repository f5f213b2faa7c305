"""Run the real Claude Code, the real Codex and a Node.js program under `runcap exec`, on the fake provider.

    python benchmarks/coding_agents.py [--packages FOLDER] [--show] [NAME ...]

It needs Node.js and npm, and installs the makers' packages into FOLDER (by default a scratch one) unless
they are there. Every program gets an empty home, dummy keys, loopback base URLs and an HTTPS proxy that
leads nowhere, with telemetry and updates off. The exit status is 1 if a check fails.
"""

import argparse
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from runcap.testing import FakeProvider, Fault, Reply, ToolCall

PACKAGES = [
    "@anthropic-ai/claude-code@2.1.358",
    "@anthropic-ai/sdk@1.25.0",
    "@openai/codex@0.177.3",
    "openai@6.49.0",
]
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
}
CODEX_QUIET = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
"""
CODEX_OWN_PROVIDER = """
model_provider = "mine"
model_providers.mine = {name = "Mine", base_url = "%s/v1", env_key = "OPENAI_API_KEY", wire_api = "responses"}
"""
NODE_LOOP = """
const Anthropic = require("@anthropic-ai/sdk"), OpenAI = require("openai");
const anthropic = new Anthropic(), openai = new OpenAI();
(async () => {
  for (let page = 1; ; page++) {
    const messages = [{role: "user", content: `Summarise page ${page}: ` + "word ".repeat(1600)}];
    await anthropic.messages.stream({model: "claude-opus-5-5", max_tokens: 1024, messages}).finalMessage();
    await openai.responses.stream({model: "gpt-6.1-sol", input: messages}).finalResponse();
    await openai.chat.completions.stream({model: "gpt-6.1-sol", messages}).finalChatCompletion();
  }
})();
"""
MOST_REFUSALS = 2
"""More requests than these after a stop would be a retry storm."""


@dataclass
class Program:
    name: str
    command: list[str]
    call: Callable[[str], ToolCall]
    """A call of its own tool that prints this text."""
    own_provider: bool = False


@dataclass
class Outcome:
    code: int
    shown: str
    """What the program itself printed, without runcap's summary."""
    summary: str
    fake: FakeProvider
    logged: Decimal
    refused: int


def programs(packages: Path) -> Iterator[Program]:
    tools = packages / "node_modules" / ".bin"
    claude = [str(tools / "claude"), "-p", "Say hi", "--allowedTools", "Bash(echo:*)"]
    yield Program("claude", claude, lambda text: ToolCall("Bash", {"command": f"echo {text}"}))
    codex = [str(tools / "codex"), "exec", "--skip-git-repo-check", "Say hi"]
    yield Program("codex", codex, lambda text: ToolCall("exec", f'text("{text}")'))
    codex = [*codex[:-1], "-c", "model_reasoning_effort=low", "Say hi"]
    yield Program("codex-own-provider", codex, lambda text: ToolCall("exec", f'text("{text}")'), True)


def run(program: Program, packages: Path, script: Any, *limits: str) -> Outcome:
    with (
        FakeProvider(script) as fake,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        socket.socket() as nowhere,
    ):
        nowhere.bind(("127.0.0.1", 0))
        Path(home, ".codex").mkdir()
        own = CODEX_OWN_PROVIDER % fake.url if program.own_provider else ""
        Path(home, ".codex", "config.toml").write_text(CODEX_QUIET + own)
        environment = {
            **QUIET,
            **fake.env,
            "PATH": os.environ["PATH"],
            "HOME": home,
            "NODE_PATH": str(packages / "node_modules"),
            "RUNCAP_STORE": f"{home}/runcap.db",
            "CODEX_API_KEY": fake.env["OPENAI_API_KEY"],
            "HTTPS_PROXY": f"http://127.0.0.1:{nowhere.getsockname()[1]}",
        }
        options: Any = {"env": environment, "cwd": home, "text": True, "timeout": 600}
        runcap = [sys.executable, "-m", "runcap"]
        done = subprocess.run(
            [*runcap, "exec", *limits, "--", *program.command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            **options,
        )
        log = subprocess.check_output([*runcap, "log", "--json"], **options)
    logged = sum((json.loads(line, parse_float=Decimal)["usd"] for line in log.splitlines()), Decimal(0))
    own_lines, mark, rest = f"\n{done.stderr}".partition("\nruncap: ")
    refused = re.search(r"(\d+) refused", rest)
    shown = done.stdout + own_lines
    return Outcome(done.returncode, shown, mark + rest, fake, logged, int(refused[1]) if refused else 0)


def stopped(outcome: Outcome, why: str) -> dict[str, bool]:
    return {
        "exit code 3": outcome.code == 3,
        "within the cap": outcome.fake.bill <= outcome.logged <= 1,
        "no retry storm": 1 <= outcome.refused <= MOST_REFUSALS,
        "the program shows why": why in " ".join(outcome.shown.split()),
        "the summary says why": why in outcome.summary,
    }


def check_agent(program: Program, packages: Path) -> Iterator[tuple[str, Outcome, dict[str, bool]]]:
    def task(request: Any) -> Reply:
        if request.tool_results or not request.tools:
            return Reply("All done.", thinking="Enough.")
        return Reply("Looking.", thinking="Let me see.", tool_calls=[program.call("hello-there")])

    done = run(program, packages, task, "--usd", "5")
    results = [result.text for request in done.fake.requests for result in request.tool_results]
    marks = {
        "exit code 0": done.code == 0,
        "its tool ran": any("hello-there" in text for text in results),
        "the answer is shown": "All done." in done.shown,
        "the log covers the bill": 0 < done.fake.bill <= done.logged <= done.fake.bill * Decimal("1.1"),
    }
    yield "short task", done, marks

    pages = itertools.count()

    def runaway(request: Any) -> Reply:
        page = next(pages)
        words = " ".join(f"w{page}x{index}" for index in range(100))
        return Reply(tool_calls=[program.call(words)], output_tokens=2_000)

    done = run(program, packages, runaway, "--usd", "1")
    yield "runaway", done, stopped(done, "limit of $1.00")

    done = run(program, packages, lambda _: program.call("same"), "--usd", "1")
    yield "stuck on one call", done, stopped(done, "Stopped as a loop")

    done = run(program, packages, Reply("A long essay.", output_tokens=100_000), "--usd", "1")
    yield "reply cut short", done, stopped(done, "cut a reply short")

    done = run(program, packages, Fault.endless("and so on, ", pace=0.001), "--usd", "1")
    yield "babbling stream", done, stopped(done, "Stopped as a loop")


def check_node(packages: Path) -> Iterator[tuple[str, Outcome, dict[str, bool]]]:
    program = Program("node", ["node", "-e", NODE_LOOP], lambda _: ToolCall("", {}))
    done = run(program, packages, Reply("A summary.", output_tokens=500), "--usd", "1")
    marks = {
        "at least $0.85": done.fake.bill >= Decimal("0.85"),
        "the log agrees": done.logged == done.fake.bill,
    }
    yield "endless loop", done, stopped(done, "limit of $1.00") | marks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="node, claude, codex or codex-own-provider; by default all")
    parser.add_argument("--packages", type=Path, help="where to keep the npm packages")
    parser.add_argument("--show", action="store_true", help="print what each program showed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        packages = (arguments.packages or Path(scratch)).absolute()
        checks = {"node": check_node(packages)} | {
            p.name: check_agent(p, packages) for p in programs(packages)
        }
        if unknown := set(arguments.names) - set(checks):
            parser.error(f"no such program: {', '.join(unknown)}")
        if not (packages / "node_modules").exists():
            install = ["npm", "install", "--no-audit", "--no-fund", "--prefix", str(packages), *PACKAGES]
            subprocess.run(install, check=True)
        failed = False
        print(f"{'program':19} {'scenario':18} exit calls refused    bill  logged")
        for name in arguments.names or checks:
            for scenario, done, marks in checks[name]:
                missed = [mark for mark, is_met in marks.items() if not is_met]
                calls = sum(request.api is not None for request in done.fake.requests)
                print(
                    f"{name:19} {scenario:18} {done.code:4} {calls:5} {done.refused:7} {done.fake.bill:7.4f}"
                    f" {done.logged:7.4f}  {'MISSED: ' + ', '.join(missed) if missed else 'ok'}",
                    flush=True,
                )
                if missed or arguments.show:
                    print(f"{done.shown[-1200:]}\n{done.summary}", flush=True)
                failed |= bool(missed)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
