"""Codex takes its base URL from settings, so `exec` finds the one in force and overrides that alone."""

import json
import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runcap._errors import UsageError

CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_LAUNCHERS = frozenset({"npx", "bunx", "pnpx", "pnpm", "yarn", "node", "env"})


class Codex(NamedTuple):
    command: Sequence[str]
    place: int
    """Where in the command our settings go: after the user's own, since the last one wins."""
    setting: str
    """The one that holds its base URL."""
    url: str | None
    """That setting's value so far."""

    def pointed_at(self, url: str) -> list[str]:
        settings = [f"{self.setting}={json.dumps(url)}", "features.enable_request_compression=false"]
        ours = [word for setting in settings for word in ("-c", setting)]
        return [*self.command[: self.place], *ours, *self.command[self.place :]]


def find_codex(command: Sequence[str]) -> Codex | None:
    """None for another program, and for a provider that is built into Codex and is not OpenAI."""
    words = command if Path(command[0]).name in _LAUNCHERS else command[:1]
    at = next((at for at, word in enumerate(words) if Path(word).name.partition("@")[0] == "codex"), None)
    if at is None or "--oss" in command:
        return None
    home = Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()
    files = [] if "--ignore-user-config" in command else ["config.toml"]
    files += [f"{name}.config.toml" for _, name in _values(command, at, "-p", "--profile")]
    settings: dict[str, Any] = {}
    for name in files:
        settings |= _flat(_read(home / name))
    place = at + 1
    for place, pair in _values(command, at, "-c", "--config"):  # noqa: B007
        settings |= _flat(_override(pair))
    provider = settings.get("model_provider", "openai")
    setting = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    if provider != "openai" and not any(name.startswith(f"model_providers.{provider}.") for name in settings):
        return None
    return Codex(command, place, setting, str(settings.get(setting) or "") or None)


def _values(command: Sequence[str], at: int, short: str, long: str) -> Iterator[tuple[int, str]]:
    """Each value of an option, with the place that follows it."""
    for index in range(at + 1, len(command)):
        word = command[index]
        if word == "--":
            return
        if command[index - 1] in (short, long):
            yield index + 1, word
        elif word.startswith((short, f"{long}=")) and word != short:
            yield index + 1, word.removeprefix(long if word.startswith(long) else short).removeprefix("=")


def _override(pair: str) -> dict[str, Any]:
    name, _, value = pair.partition("=")
    try:
        return {name.strip(): tomllib.loads(f"value = {value}")["value"]}
    except tomllib.TOMLDecodeError:
        return {name.strip(): value.strip()}  # as Codex does


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"Codex's provider cannot be read from {path}: {error}. Fix that file.") from None


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
