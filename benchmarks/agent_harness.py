"""Running other makers' programs under runcap, apart from the user's own files, keys and network."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from runcap.testing import FakeProvider

RUNCAP = [sys.executable, "-m", "runcap"]
TEAM_GUIDE = Path(__file__).parents[1] / "docs/guides/team.md"
COMPANY_KEY = "sk-the-companys-own"
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "GEMINI_CLI_TRUST_WORKSPACE": "true",
    "METADATA_SERVER_DETECTION": "none",
    "npm_config_offline": "true",
}
CODEX_QUIET = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
"""
GEMINI_QUIET = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|.)|\s")
_TERMINAL_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}


@dataclass
class Outcome:
    code: int
    shown: str
    """What the program itself printed, without runcap's summary."""
    summary: str
    fake: FakeProvider
    logged: Decimal
    refused: int


Check = tuple[str, Outcome, dict[str, bool]]
"""A scenario's name, how it went, and whether each of its marks was met."""


class Home:
    """An empty home with a store of its own, and a fake provider."""

    def __init__(self, path: Path, fake: FakeProvider, environment: dict[str, str]) -> None:
        self.path, self.fake, self.environment = path, fake, environment
        self.work = path / "work"
        self.work.mkdir()
        trusted = f'projects."{self.work}".trust_level = "trusted"\n'
        self.write(".codex/config.toml", CODEX_QUIET + trusted)
        self.write(".codex/auth.json", {"OPENAI_API_KEY": environment["OPENAI_API_KEY"]})
        self.write(".gemini/settings.json", GEMINI_QUIET)
        onboarded = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [environment["ANTHROPIC_API_KEY"][-20:]]},
            "projects": {str(self.work): {"hasTrustDialogAccepted": True}},
        }
        self.write(".claude.json", onboarded)

    def write(self, name: str, content: object) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[str]":
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=self.environment, cwd=self.work, text=True, **pipes | options)

    def runcap(self, *arguments: str) -> str:
        return self.start([*RUNCAP, *arguments]).communicate(timeout=60)[0]

    def begin(self, flags: str, command: Sequence[str]) -> "subprocess.Popen[str]":
        return self.start([*RUNCAP, "exec", *flags.split(), "--", *command])

    def finish(self, process: "subprocess.Popen[str]") -> Outcome:
        try:
            out, errors = process.communicate(timeout=600)
        finally:
            process.terminate()
        ours = re.compile(r"^runcap: .*\n", re.M)
        return self.outcome(process.returncode, out + ours.sub("", errors), "".join(ours.findall(errors)))

    def run(self, flags: str, command: Sequence[str]) -> Outcome:
        return self.finish(self.begin(flags, command))

    def outcome(self, code: int, shown: str, summary: str) -> Outcome:
        log = self.runcap("log", "--json").splitlines()
        logged = sum((json.loads(line, parse_float=Decimal)["usd"] for line in log), Decimal(0))
        refused = re.search(r"(\d+) refused", summary)
        return Outcome(code, shown, summary, self.fake, logged, int(refused[1]) if refused else 0)

    @contextlib.contextmanager
    def team_gateway(self) -> Iterator[str]:
        """Gives the address of a `runcap gateway --keys` that holds the company's key."""
        self.environment |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), COMPANY_KEY)
        with self.start([*RUNCAP, "gateway", "--keys", "--port", "0"]) as gateway:
            try:
                yield re.search(r"http://[\d.]+:\d+", gateway.stderr.readline())[0]
            finally:
                gateway.terminate()

    def become_client(self, url: str, key: str) -> None:
        """From now on, programs have no other key, and Codex has the team guide's settings."""
        self.environment = {
            name: value for name, value in self.environment.items() if not name.endswith("_API_KEY")
        }
        self.environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
        self.environment |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
        self.environment["NO_PROXY"] = "127.0.0.1"  # The proxy that leads nowhere is for other hosts.
        (self.path / ".codex/auth.json").unlink()
        recipe = re.search(r"```toml\n(# ~/.codex/config.toml\n.*?)```", TEAM_GUIDE.read_text(), re.S)[1]
        config = self.path / ".codex/config.toml"
        config.write_text(config.read_text() + re.sub(r"https?://[^/]+", url, recipe))

    def wait_for_pause(self, process: "subprocess.Popen[str]") -> bool:
        return wait_until(lambda: process.poll() is not None or "paused" in self.runcap("status"), pause=1)

    def raise_to(self, usd: int) -> None:
        [run, *_] = self.runcap("runs", "--json").splitlines()
        self.runcap("raise", json.loads(run)["id"], "--usd", str(usd))


@contextlib.contextmanager
def new_home(packages: Path, script: Any, **options: Any) -> Iterator[Home]:
    with (
        FakeProvider(script, **options) as fake,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        socket.socket() as nowhere,
    ):
        nowhere.bind(("127.0.0.1", 0))
        folders = [packages / "node_modules" / ".bin", packages / "aider" / "bin", os.environ["PATH"]]
        environment = {
            **QUIET,
            **fake.env,
            "PATH": os.pathsep.join(map(str, folders)),
            "HOME": home,
            "TERM": "xterm-256color",
            "NODE_PATH": str(packages / "node_modules"),
            "RUNCAP_STORE": f"{home}/runcap.db",
            "CODEX_API_KEY": fake.env["OPENAI_API_KEY"],
            "HTTPS_PROXY": f"http://127.0.0.1:{nowhere.getsockname()[1]}",
        }
        yield Home(Path(home), fake, environment)


def wait_until(condition: Callable[[], object], seconds: float = 240, pause: float = 0.1) -> bool:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(pause)
    return True


class Terminal:
    """`runcap exec` on a pseudo-terminal, with a person at its keyboard."""

    def __init__(self, home: Home, flags: str, command: Sequence[str]) -> None:
        self._home, self._output, self._read_to = home, b"", 0
        self._fd, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (50, 160))
        login = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
        self.process = home.start([*login, *RUNCAP, "exec", *flags.split(), "--", *command], stdin=theirs)
        os.close(theirs)

    def shows(self, text: str, seconds: float = 120) -> bool:
        """Whether the text appears after the last key. Spaces are ignored, since a cursor may skip them."""
        wanted = _ESCAPES.sub("", text)
        return wait_until(lambda: wanted in _ESCAPES.sub("", self._read()), seconds, pause=0.2)

    def watch(self, seconds: float) -> None:
        wait_until(lambda: self._read() is None, seconds)

    def press(self, keys: str) -> None:
        self._read()
        self._read_to = len(self._output)
        with contextlib.suppress(OSError):
            os.write(self._fd, keys.encode())

    def say(self, text: str) -> None:
        self.press(text)
        self.watch(1.5)  # Both agents take a quick Enter for part of a paste.
        self.press("\r")

    def leave(self) -> Outcome:
        self.say("/exit")
        if not wait_until(lambda: (self._read(), self.process.poll())[1] is not None, 60):
            self.process.terminate()
        code = self.process.wait()
        os.close(self._fd)
        text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", " ", self._output.decode(errors="replace"))
        text = re.sub(r"\s+", " ", text).replace("\x1b", "")
        shown, mark, summary = text.rpartition("runcap: Run ")
        return self._home.outcome(code, shown, mark + summary)

    def _read(self) -> str:
        with contextlib.suppress(OSError):  # The other side has closed.
            while select.select([self._fd], [], [], 0)[0] and (data := os.read(self._fd, 65536)):
                self._output += data
                for question, answer in _TERMINAL_ANSWERS.items():
                    os.write(self._fd, answer * data.count(question))
        return self._output[self._read_to :].decode(errors="replace")
