"""Takes a command's output out of the envelope in which a coding agent returns it.

An envelope gives the exit code, and also an id, a duration and a token count that differ every time.
Left in, they would make every repeat look new. There are two forms: header lines that end in "Output:",
and a JSON object with an "output" field. A script that runs commands returns the second inside the first.
"""

import json
import re
from dataclasses import dataclass

# A longer result is compared by its two ends, so only its header is removed.
MAX_JSON_CHARS = 200_000

_HEADER = re.compile(
    r"""(?: (?: chunk\ id | wall\ time | exit\ code | original\ token\ count | total\ output\ lines
              | (?:process|script)\ (?:exited|running|completed|failed) | warning:\ truncated
            ) [^\n]{0,80} \n
        ){1,8}
        (?: (?:final\ )?output: [ \r]* (?:\n|\Z) )?""",
    re.VERBOSE | re.IGNORECASE,
)
_EXIT_CODE = re.compile(r"code:? (-?\d{1,10})|script (failed)", re.IGNORECASE)
_WALL_TIME = re.compile(r"wall time:? (\d{1,10}(?:\.\d+)?) s", re.IGNORECASE)
_DURATION_FIELDS = ("wall_time_seconds", "duration_seconds")
_FIELDS = {"output", "exit_code", "chunk_id", "session_id", "original_token_count", *_DURATION_FIELDS}


@dataclass(slots=True)
class Output:
    text: str
    status: str = ""
    """The exit codes other than 0 that the envelope gave, if any."""
    seconds: float = 0
    """How long the envelope says that the command took."""


def unwrap(result: str) -> Output:
    """What a tool returned, without its envelope. A result that has none is returned as it is."""
    output = Output(result)
    if header := _HEADER.match(result):
        output.text = result[header.end() :].lstrip("\n")
        if (code := _EXIT_CODE.search(header[0])) and code[1] != "0":
            output.status = code[1] or code[2]
        if duration := _WALL_TIME.search(header[0]):
            output.seconds = float(duration[1])
    text = output.text
    if len(text) <= MAX_JSON_CHARS and '"output"' in text and '_seconds"' in text:
        output.text = "\n".join(_unwrap_json(line, output) for line in text.split("\n"))
    return output


def _unwrap_json(line: str, output: Output) -> str:
    """The command's own text if this line is an envelope, whose other facts are added to `output`."""
    try:
        fields = json.loads(line) if line.startswith("{") else {}
    except (ValueError, RecursionError):
        return line
    if isinstance(fields.get("metadata"), dict):
        fields |= fields.pop("metadata")
    if not isinstance(text := fields.get("output"), str) or not fields.keys() <= _FIELDS:
        return line
    if code := fields.get("exit_code"):
        output.status += f" {code}"
    for name in _DURATION_FIELDS:
        if isinstance(seconds := fields.get(name), int | float):
            output.seconds = max(output.seconds, seconds)
    return text
