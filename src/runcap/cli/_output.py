"""Printing. Whatever came from a user, a model or a tool goes through `printable`."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from runcap._text import printable

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_GUARD = 3


def say(text: str) -> None:
    """A message for the person, apart from the command's output."""
    print(printable(text, keep="\n"), file=sys.stderr)


def print_json(value: Mapping[str, Any]) -> None:
    """One line. Dollars are numbers, and times are ISO 8601."""
    print(json.dumps(value, default=_jsonable))


def _jsonable(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else str(value)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Aligned columns, for lists that fit in memory. The headings in `right` are set flush right."""
    lines = [
        list(headings),
        *([printable("" if cell is None else str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(headings, line, widths, strict=True)
        print("  ".join(c.rjust(w) if name in right else c.ljust(w) for name, c, w in cells).rstrip())
