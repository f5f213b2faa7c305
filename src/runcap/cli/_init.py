"""`runcap init`: a first settings file."""

from pathlib import Path

from runcap._errors import UsageError
from runcap._settings import FILE_NAME

_TEMPLATE = """\
# Settings for runcap in this folder. After an edit, run: runcap check

# When days and months begin. By default the machine's own zone decides.
# timezone = "Europe/Berlin"

# A standing limit counts the calls of every run, on top of each run's own budget.
[[limits]]
per = "day"  # or "hour", "week" or "month"
usd = 50
# latch = true  # Once it is reached, refuse every call until `runcap reset`.

# One allowance for each value of a label, as in: runcap exec --label user=ada
# [[limits]]
# per = "month"
# each = "user"
# usd = 20

# Alerts are posted here: at 80% of a limit, when a run waits for more, and when one is stopped.
# [alerts]
# webhook = "https://example.com/hook"

# A model that `runcap prices` does not list is refused until it has a price, in dollars per million tokens.
# [prices."my-model"]
# input = 3
# output = 15

# Records are kept for good, unless this is set.
# [store]
# retention_days = 90
"""


def init() -> None:
    """Write a commented runcap.toml in this folder, with a limit of $50 a day."""
    path = Path(FILE_NAME).absolute()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_TEMPLATE)
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. To check it: runcap check") from None
    print(f"Wrote {FILE_NAME}, with a limit of $50 a day. Edit it, then run: runcap check")
