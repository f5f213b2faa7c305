"""`runcap.toml`: what it may say, where it is found, and how two of them combine."""

import difflib
import os
import tomllib
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import ZoneInfo

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from runcap._budget import MAX_COUNT
from runcap._errors import UsageError
from runcap._money import parse_usd

FILE_NAME = "runcap.toml"
MAX_FILE_BYTES = 1_000_000


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'{name!r} is no time zone; write one like "Europe/Berlin"') from None
    return name


Usd = Annotated[Decimal, BeforeValidator(lambda value: parse_usd(value, "it"))]
Count = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]
Positive = Annotated[int, Field(strict=True, gt=0, le=MAX_COUNT)]
Seconds = Annotated[float, Field(strict=True, ge=0, le=10**9)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Limit(_Table):
    """A standing limit, on top of each run's budget."""

    per: Literal["hour", "day", "month"]
    usd: Usd | None = None
    calls: Count | None = None
    each: Annotated[str, Field(min_length=1)] | None = None
    """One allowance per value of this label; runs without the label share one."""
    latch: bool = False
    """Once hit, refuse every call until `runcap reset`."""

    _source: str = PrivateAttr("")
    _timezone: str | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.usd is None and self.calls is None:
            raise ValueError("a limit needs usd, calls or both")
        return self

    @property
    def source(self) -> str:
        """The file that set this limit."""
        return self._source

    @property
    def timezone(self) -> str | None:
        """Taken from that file, so that a project cannot move the user's midnight. None is local time."""
        return self._timezone


class Price(_Table):
    """USD per million tokens."""

    input: Usd
    output: Usd
    cache_read: Usd | None = None
    cache_write: Usd | None = None


class GateSettings(_Table):
    default_output_tokens: Positive = 16_000
    """The output cap of a request that has none."""
    min_output_tokens: Positive = 256
    """The useful floor: rather than lower an output cap below this, refuse."""
    wait_seconds: Seconds = 120
    """How long a call waits for calls in flight to free the money that it needs."""
    unbounded: Literal["allow", "refuse"] = "allow"
    unbounded_tokens: Positive = 100_000
    """The input tokens held for whatever an unbounded request hides."""
    allow_unmetered: tuple[str, ...] = ()
    """Paid paths that pass uncounted, by the name that their refusal gives."""
    tier: str | None = None
    """The account's own service tier, where requests do not name one."""
    region: str | None = None
    """The account's own inference region, where requests do not name one."""
    max_depth: Count = 5
    max_descendants: Count = 100


class RetrySettings(_Table):
    attempts: Positive = 5
    first_wait_seconds: Seconds = 2
    max_wait_seconds: Seconds = 32
    idle_seconds: Annotated[Seconds, Field(gt=0)] = 120
    """The silence after which an `Agent` gives a stream up."""


class BreakerSettings(_Table):
    failures: Positive = 5
    seconds: Seconds = 60
    count: Literal["faults", "all"] = "faults"
    """`all` also counts rate limits and rejected requests."""


class ToolSettings(_Table):
    breaker_failures: Positive = 5
    breaker_seconds: Seconds = 60
    max_result_chars: Annotated[int, Field(strict=True, ge=500)] = 20_000
    chromium: str | None = None


class StoreSettings(_Table):
    transcripts: bool = True
    retention_days: Positive | None = None
    lease_seconds: Annotated[Seconds, Field(ge=1)] = 30
    """How long a silent process keeps its runs and holds."""


class AlertSettings(_Table):
    webhook: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    spike_floor_usd: Usd = Decimal(1)


class Settings(_Table):
    timezone: Annotated[str, AfterValidator(_zone)] | None = None
    limits: tuple[Limit, ...] = ()
    prices: dict[str, Price] = {}
    gate: GateSettings = Field(default_factory=GateSettings)
    retries: RetrySettings = Field(default_factory=RetrySettings)
    breaker: BreakerSettings = Field(default_factory=BreakerSettings)
    tools: ToolSettings = Field(default_factory=ToolSettings)
    store: StoreSettings = Field(default_factory=StoreSettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)

    @cached_property
    def webhooks(self) -> tuple[str, ...]:
        """Those of both files, so that a project cannot silence the user's."""
        return (self.alerts.webhook,) if self.alerts.webhook else ()


def settings_files() -> list[Path]:
    """The files in force: the user's, then the project's."""
    named = os.environ.get("RUNCAP_CONFIG")
    project = Path(named or FILE_NAME).expanduser().absolute()
    if named and not project.exists():
        raise UsageError(f"RUNCAP_CONFIG names {project}, which does not exist. Create it or unset that.")
    user = platformdirs.user_config_path("runcap") / FILE_NAME
    return [path for path in dict.fromkeys([user, project]) if path.exists()]


def load_settings() -> Settings:
    """The settings as the files stand now."""
    stamps = ((path, path.stat()) for path in settings_files())
    return _combine(tuple((path, stat.st_mtime_ns, stat.st_size) for path, stat in stamps))


@lru_cache(maxsize=8)
def _combine(files: tuple[tuple[Path, int, int], ...]) -> Settings:
    """The later file's values win, but limits add up: a project can never lift one."""
    merged: dict[str, Any] = {}
    limits: list[Limit] = []
    for path, _, size in files:
        one = _read(path, size)
        for name, value in one.model_dump(exclude_unset=True, exclude={"limits"}).items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
        for limit in one.limits:
            limit._source, limit._timezone = str(path), merged.get("timezone")
            limits.append(limit)
    return Settings(**merged, limits=tuple(limits))


def _read(path: Path, size: int) -> Settings:
    if size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for settings.")
    try:
        return Settings.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply; no setting goes below three levels.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _explain(error: ValidationError) -> str:
    # A misspelt name also makes the real one go missing, so it is the cause to report.
    problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    *parents, last = problem["loc"]
    place = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])[1:]
    if problem["type"] == "extra_forbidden":
        known = list(_table_of(str(parents[0])).model_fields if parents else Settings.model_fields)
        close = difflib.get_close_matches(str(last).lower(), known, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The settings there are: {', '.join(known)}."
        return f"{place!r} is not a setting. {advice}"
    if problem["loc"] == ("limits",):
        return "each limit needs a [[limits]] heading, with double brackets."
    return f"{place}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."


def _table_of(name: str) -> type[_Table]:
    annotation = Settings.model_fields[name].annotation
    kinds = (annotation, *get_args(annotation))
    return next(kind for kind in kinds if kind in _Table.__subclasses__() and kind is not None)
