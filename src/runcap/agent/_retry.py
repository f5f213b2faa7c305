"""Whether a failed attempt is worth another, and after how long."""

import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

from runcap._settings import RetrySettings
from runcap._status import Outcome
from runcap.gate import AttemptResult

LONGEST_WAIT_SECONDS = 3600
"""How long a run with no deadline obeys `Retry-After`."""
_JITTER = 0.2
_MAX_ERROR_CHARS = 500
_SILENT = {
    Outcome.UNSENT: "no connection could be made",
    Outcome.TIMEOUT: "the call timed out",
    Outcome.CUT: "the reply ended before it was whole",
}


class Failure(NamedTuple):
    why: str
    retryable: bool
    retry_after: float | None


def failure_of(attempt: AttemptResult) -> Failure:
    reply, headers = attempt.reply, attempt.headers
    if reply.error:
        why = f"HTTP {attempt.status}, {reply.error.code}: {reply.error.message[:_MAX_ERROR_CHARS]}"
        retryable = reply.error.retryable
    elif attempt.outcome == Outcome.CUT and headers.get("content-type", "").startswith("text/html"):
        why, retryable = "a web page came back, so check the base URL and any proxy", False
    elif reply.whole:
        why, retryable = f"the provider withdrew its reply ({reply.stop_reason})", True
    else:
        why = _SILENT.get(attempt.outcome, f"the call ended as {attempt.outcome}")
        retryable = attempt.outcome in _SILENT
    return Failure(why.rstrip("."), retryable and headers.get("x-should-retry") != "false", _asked(headers))


def wait_seconds(settings: RetrySettings, failures: int, retry_after: float | None) -> float:
    """Jitter only lengthens a wait, so that none is shorter than the provider asked."""
    backoff = min(settings.first_wait_seconds * 2 ** min(failures - 1, 64), settings.max_wait_seconds)
    return float((retry_after or backoff) + random.uniform(0, _JITTER * min(backoff, retry_after or backoff)))


def _asked(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        text = headers.get(name, "")
        with suppress(ValueError, OverflowError):
            date = parsedate_tz(text)
            if (seconds := mktime_tz(date) - time.time() if date else float(text) * unit) > 0:
                return seconds
    return None
