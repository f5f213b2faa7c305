"""Tells from a call alone whether its purpose is to wait."""

import re

from runcap.loops._calls import CallFingerprint

# The tools with which coding agents look at a command or a sub-agent that runs in the background.
_BACKGROUND_TOOLS = frozenset({"agentoutputtool", "bashoutput", "monitor", "schedulewakeup", "taskoutput"})
_WAITING_NAME = re.compile(r"(?:^|[\W_])(?:a?wait|sleep|poll)(?:[\W_]|for|$)")
_WAITING_TEXT = re.compile(
    r"""\bsleep (?:\ +(?:-\w+\ +)? | \() (?:[1-9$]|\{)     # sleep 30, Start-Sleep -Seconds 30, time.sleep(30)
      | \b(?:run|kubectl|docker|aws\ \w+)\ (?:watch|wait)\b | \ --(?:watch|wait)\b
      | ^(?:wait|sleep)$                                   # the action of a tool that does many things
      | \bwrite_stdin\( (?![^)]*\bchars["']?:\ *(?:"[^"]|'[^']))   # from a script, with nothing typed
    """,
    re.VERBOSE,
)
_DURATION_FIELD = re.compile(r"duration|wait|yield|delay")


def is_waiting(call: CallFingerprint) -> bool:
    """Whether the call sleeps, watches something, or reads a terminal without typing into it."""
    name = call.tool.casefold().rpartition(".")[2]
    if name in _BACKGROUND_TOOLS or _WAITING_NAME.search(name):
        return True
    if not call.is_short:
        return False  # A file's content may mention sleeping.
    if name == "write_stdin":
        return not any(text.strip() for path, text in call.sample if path == "/chars")
    if any(_WAITING_TEXT.search(text) for _, text in call.sample):
        return True
    # Any terminal tool waits if it is given a duration and no keys to press.
    others = [text for path, text in call.sample if not _DURATION_FIELD.search(path)]
    return 0 < len(others) < len(call.sample) and not any(text.strip() for text in others)
