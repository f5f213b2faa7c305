"""Claude Code's own settings outrank its environment. A warning after the run would come too late."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from runcap._errors import UsageError
from runcap.gateway._upstreams import ANTHROPIC

_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


def check_claude(command: Sequence[str]) -> None:
    """Refuse to start a Claude Code that would go around the gateway."""
    if Path(command[0]).name != "claude":
        return
    home = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    variables: dict[str, object] = dict(os.environ)
    for path in (home / "settings.json", Path(".claude/settings.json"), Path(".claude/settings.local.json")):
        variables |= (found := _variables_in(path))
        if found.get(ANTHROPIC.variable):
            raise UsageError(
                f"{path} sets {ANTHROPIC.variable}, so Claude Code would go around the cap. Set it in your"
                " shell instead, and runcap relays to it."
            )
    for name in _CLOUDS:
        if str(variables.get(name)).lower() in ("1", "true"):
            raise UsageError(f"With {name}, Claude Code uses an API that runcap cannot cap. Unset it.")


def _variables_in(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes())["env"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # then Claude Code takes none from it either
