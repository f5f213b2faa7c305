"""`runcap.toml`: what it may say, where it is found, and how two of them combine."""

import contextlib
import logging
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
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
from runcap._hosts import HOSTS
from runcap._money import parse_usd, to_nanos
from runcap._settings_mistakes import explain

log = logging.getLogger("runcap")

FILE_NAME = "runcap.toml"
STORED = "the store"
"""The source of a limit that `set_limit` made."""
MAX_FILE_BYTES = 1_000_000
MAX_LIMITS = 100
"""In one file. Every call is checked against each."""

_TOO_DEEP = "is nested too deeply; no setting goes below three levels."
# The parser takes time by the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}""")


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'{name!r:.80} is no time zone; write one like "Europe/Berlin"') from None
    return name


def _webhook(url: str) -> str:
    """The message leaves the URL out, since it is a secret."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if re.fullmatch(r"https?://\S+", url) and parts.hostname and parts.port != 0:
            return url
    raise ValueError('it must be a URL with no spaces, like "https://example.com/hook"')


def _date(value: object) -> date:
    """Pydantic would also take a number, such as a day of the month, for seconds since 1970."""
    if isinstance(value, date | str):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(str(value)).date()
    raise ValueError("it must be a date, like 2026-01-31")


Per = Literal["hour", "day", "week", "month"]
Stamp = tuple[Path, int, int, int]
"""A file's path, size, time and inode, which together change with every edit."""


def _host_row(name: str) -> str:
    if name not in HOSTS:
        raise ValueError(f"it must be one of {', '.join(HOSTS)}")
    return name


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[\w.:-]+", name):
        raise ValueError('name a host, with or without its port, like "llm.corp.example" or "localhost:4000"')
    return name.lower()


def _variable(name: str) -> str:
    """The message leaves the value out, since it may be the key itself."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name, re.IGNORECASE):
        raise ValueError('it must name an environment variable, like "MY_API_KEY", and not hold the key')
    return name


Usd = Annotated[Decimal, BeforeValidator(lambda value: parse_usd(value, "it"))]
Count = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]
Positive = Annotated[int, Field(strict=True, gt=0, le=MAX_COUNT)]
Seconds = Annotated[float, Field(strict=True, ge=0, le=10**9)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)


class Limit(_Table):
    """A standing limit, on top of each run's budget."""

    per: Per
    usd: Usd | None = None
    overdraft: Usd = Decimal(0)
    """What worst cases may borrow beyond `usd`. Expected costs must still fit `usd`."""
    calls: Count | None = None
    each: Annotated[str, Field(min_length=1)] | None = None
    """One allowance per value of this label; runs without the label share one."""
    latch: bool = False
    """Once hit, refuse every call until `runcap reset`."""
    starts: Annotated[date, BeforeValidator(_date)] | None = None
    """Weeks begin on this date's weekday, and months on its day of the month."""

    _source: str = PrivateAttr("")
    _timezone: str | None = PrivateAttr(None)
    _is_kept: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.usd is None and self.calls is None:
            raise ValueError("a limit needs usd, calls or both")
        if self.overdraft and self.usd is None:
            raise ValueError("an overdraft needs usd beside it")
        return self

    def set_in(self, source: str, timezone: str | None) -> Self:
        """Record where it comes from. Call it once, before the limit is used."""
        self._source, self._timezone = source, timezone
        vars(self).pop("timezone", None)
        return self

    @cached_property
    def kept(self) -> Self:
        """The same limit, for a run that keeps it whatever its file comes to say."""
        copy = self.model_copy()
        copy._is_kept = True
        return copy

    @property
    def how_to_raise(self) -> str:
        return f"raise it in {self._source}{', and start `runcap exec` again' if self._is_kept else ''}."

    @cached_property
    def nanos(self) -> int | None:
        return None if self.usd is None else to_nanos(self.usd)

    @property
    def source(self) -> str:
        """The file that set this limit, or `STORED`."""
        return self._source

    @cached_property
    def timezone(self) -> str | None:
        """Taken from that file, so that a project cannot move the user's midnight. None is local time."""
        return self._timezone

    def per_words(self, value: str) -> str:
        """Whose allowance it is, as in "per day for user 'u1'"."""
        if not self.each:
            return f"per {self.per}"
        return f"per {self.per} for " + (f"{self.each} {value!r}" if value else f"runs with no {self.each}")


class Price(_Table):
    """USD per million tokens, or the model whose prices apply."""

    input: Usd | None
    output: Usd | None
    cache_read: Usd | None = None
    cache_write: Usd | None = None
    like: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _like_replaces_rates(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and "like" in given):
            return given
        if any(given.get(name) is not None for name in cls.model_fields.keys() - {"like"}):
            raise ValueError("a price has either like or its own rates, not both")
        return given | {"input": None, "output": None}


class HostAlias(_Table):
    """A proxy in front of a provider, which takes that provider's row in the table of hosts."""

    like: Annotated[str, AfterValidator(_host_row)]


class NamedUpstream(_Table):
    """Where `runcap gateway` sends the requests for some models."""

    url: str = Field(repr=False)
    key_env: Annotated[str, AfterValidator(_variable)] | None = None
    """The environment variable that holds its key."""
    models: Annotated[tuple[str, ...], Field(min_length=1)]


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
    interrupted_streams: Literal["timed", "hold"] = "timed"
    """`hold` charges an interrupted stream its whole hold, for a proxy that may not pass a close on."""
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
    webhook: Annotated[str, AfterValidator(_webhook)] | None = Field(default=None, repr=False)
    spike_floor_usd: Usd = Decimal(1)
    """A feature that has spent less this hour is no spike."""


_FOLLOWED_TABLES = ("prices", "hosts", "gate", "breaker")


class Settings(_Table):
    timezone: Annotated[str, AfterValidator(_zone)] | None = None
    tenant_labels: tuple[str, ...] = ("user", "customer", "tenant")
    """Runs that give one of these labels different values belong to different tenants."""
    limits: tuple[Limit, ...] = ()
    prices: dict[str, Price] = {}
    hosts: dict[Annotated[str, AfterValidator(_host_name)], HostAlias] = {}
    upstreams: dict[str, NamedUpstream] = {}
    gate: GateSettings = Field(default_factory=GateSettings)
    retries: RetrySettings = Field(default_factory=RetrySettings)
    breaker: BreakerSettings = Field(default_factory=BreakerSettings)
    tools: ToolSettings = Field(default_factory=ToolSettings)
    store: StoreSettings = Field(default_factory=StoreSettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)

    _users_webhook: str | None = PrivateAttr(None)
    _overruled: tuple[str, ...] = PrivateAttr(())
    _files: "_Files | None" = PrivateAttr(None)

    def limits_now(self) -> tuple[Limit, ...]:
        """The limits that the same files hold now, so that an edit binds a run that is already open."""
        return files.now().limits if (files := self._files) else self.limits

    @property
    def limits_last_seen(self) -> tuple[Limit, ...]:
        """What `limits_now` gave when it was last asked. It spares a look at the files."""
        return files.last_seen.limits if (files := self._files) else self.limits

    @property
    def is_up_to_date(self) -> bool:
        """Whether its files are as they were when it was read from them."""
        return (files := self._files) is not None and files.are_unchanged()

    def edited(self) -> Self:
        """With the tables that judge a call as the same files hold them now, since refusals advise edits."""
        now = self._files.now() if self._files else self
        if now.prices is self.prices:
            return self
        return self.model_copy(update={name: getattr(now, name) for name in _FOLLOWED_TABLES})

    def without_edits(self) -> Self:
        """A copy whose limits stay as they are, for a process that judges each edit itself."""
        copy = self.model_copy()
        copy._files = None
        return copy

    @cached_property
    def webhooks(self) -> tuple[str, ...]:
        """Those of both files, so that a project cannot silence the user's."""
        return tuple(dict.fromkeys(filter(None, (self._users_webhook, self.alerts.webhook))))

    @property
    def overruled(self) -> tuple[str, ...]:
        """The project's settings that gave way to the user's."""
        return self._overruled


def _users(users: Any, projects: Any) -> Any:
    return users


# Where both files name a setting that could loosen the user's guards, these choose between the two.
_STRICTER: dict[tuple[str, str], Callable[[Any, Any], Any]] = {
    ("gate", "unbounded"): lambda *both: "refuse" if "refuse" in both else "allow",
    ("gate", "interrupted_streams"): lambda *both: "hold" if "hold" in both else "timed",
    ("gate", "unbounded_tokens"): max,
    ("gate", "allow_unmetered"): lambda users, projects: tuple(name for name in projects if name in users),
    ("gate", "tier"): _users,
    ("gate", "region"): _users,
    ("gate", "max_depth"): min,
    ("gate", "max_descendants"): min,
    ("store", "transcripts"): min,
    ("store", "retention_days"): _users,
    ("alerts", "spike_floor_usd"): min,
}


def user_file() -> Path:
    return platformdirs.user_config_path("runcap") / FILE_NAME


def pinned_path(variable: str) -> str:
    """The path in an environment variable, made absolute there, so that a change of folder cannot move it."""
    path = os.path.abspath(os.path.expanduser(os.environ[variable]))
    if path != os.environ[variable]:
        os.environ[variable] = path
    return path


def project_file() -> Path:
    """Where the project's settings would be, from here."""
    named = os.environ.get("RUNCAP_CONFIG")
    try:
        path = Path(pinned_path("RUNCAP_CONFIG") if named else os.path.abspath(FILE_NAME))
    except FileNotFoundError:
        raise UsageError(f"The working folder was deleted, so its {FILE_NAME} cannot be read.") from None
    if named and not os.path.lexists(path):
        raise UsageError(f"RUNCAP_CONFIG names {path}, which does not exist. Create it or unset that.")
    return path


_found_before: dict[Path, Path] = {}
"""By the user's file, the last project file that this process found in a working folder."""


def _paths() -> tuple[Path, ...]:
    """A folder with no settings keeps those found before, or its limits would vanish with a `chdir`."""
    users, project = user_file(), project_file()
    if not os.environ.get("RUNCAP_CONFIG"):
        before = _found_before.get(users, project)
        if os.path.lexists(project):
            _found_before[users] = project
            if before != project:
                log.warning("New runs take their settings from %s now, in place of %s.", project, before)
        else:
            project = before
    return tuple(dict.fromkeys([users, project]))


def settings_files() -> list[Path]:
    """The files in force: the user's, then the project's."""
    return [path for path, *_ in _stamps(_paths())]


def load_settings() -> Settings:
    """The settings as the files stand now."""
    paths = _paths()
    return _combine(paths, tuple(_stamps(paths)))


class _Files:
    """The files behind one `Settings`, and the last good settings that they were seen to hold."""

    def __init__(self, paths: tuple[Path, ...], stamps: tuple[Stamp, ...], settings: Settings) -> None:
        self._paths, self._first_stamps, self._stamps = paths, stamps, stamps
        self.last_seen = settings
        self._problem = ""

    def are_unchanged(self) -> bool:
        return tuple(_stamps(self._paths)) == self._first_stamps

    def now(self) -> Settings:
        """A file that is broken or gone, as in the middle of an edit, neither ends a run nor frees it."""
        try:
            stamps = tuple(_stamps(self._paths))
            if stamps != self._stamps:
                before, after = ({one[0] for one in some if one[1]} for some in (self._stamps, stamps))
                for path in before - after:
                    raise UsageError(f"{path} is gone or empty.")
                self.last_seen = _combine(self._paths, stamps)
                self._stamps = stamps
        except UsageError as problem:
            if str(problem) != self._problem:
                self._problem = str(problem)
                log.warning("Runs that are open keep the limits that they had. %s", problem)
        return self.last_seen


def _stamps(paths: Iterable[Path]) -> Iterator[Stamp]:
    """A file that is there but cannot be read may hold limits, so it is never passed over."""
    for path in paths:
        is_link = False
        try:
            found = os.lstat(path)
            if is_link := stat.S_ISLNK(found.st_mode):
                found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            if is_link:
                raise UsageError(f"{path} is a link to a file that does not exist.") from None
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}. Make its folder readable.") from None
        else:
            if not stat.S_ISREG(found.st_mode):
                raise UsageError(f"{path} is not a plain file. Settings are read from a TOML file.")
            yield path, found.st_size, found.st_mtime_ns, found.st_ino


@lru_cache(maxsize=8)
def _combine(paths: tuple[Path, ...], files: tuple[Stamp, ...]) -> Settings:
    """The later file's values win, unless they would loosen the earlier one's. Limits add up."""
    merged: dict[str, Any] = {}
    limits: list[Limit] = []
    overruled: list[str] = []
    read = {path: _read(path, size) for path, size, *_ in files}
    for path, one in read.items():
        for name, value in one.model_dump(exclude_unset=True, exclude={"limits"}).items():
            if isinstance(value, dict):
                earlier = merged.get(name, {})
                chosen = _choose(name, earlier, value)
                overruled += [f"{name}.{key}" for key in value if chosen[key] != value[key]]
                value = earlier | chosen
            elif name == "tenant_labels":
                value = (*merged.get(name, ()), *value)
            merged[name] = value
        limits += [limit.set_in(str(path), merged.get("timezone")) for limit in one.limits]
    settings = Settings(**merged, limits=tuple(limits))
    settings._users_webhook = next((one.alerts.webhook for one in read.values()), None)
    settings._overruled = tuple(overruled)
    settings._files = _Files(paths, files, settings)
    return settings


def _choose(table: str, users: dict[str, Any], projects: dict[str, Any]) -> dict[str, Any]:
    """The values that hold for the project's keys of one table."""
    by_name = {name.lower(): value for name, value in users.items()}  # as models are matched
    chosen = dict(projects)
    for key, value in projects.items():
        for_whole_table = {"prices": _dearer, "hosts": _users, "upstreams": _users}
        rule = for_whole_table.get(table) or _STRICTER.get((table, key))
        if table == "hosts" and (whole_host := by_name.get(key.rpartition(":")[0])) and key not in by_name:
            chosen[key] = whole_host
        elif rule and key.lower() in by_name:
            chosen[key] = rule(users.get(key, by_name[key.lower()]), value)
    return chosen


def _dearer(users: dict[str, Decimal], projects: dict[str, Decimal]) -> dict[str, Decimal]:
    """A cache rate that the user left out follows from the input rate, and stays so."""
    if "like" in users or "like" in projects:
        return users
    return {name: max(rate, projects.get(name, rate)) for name, rate in users.items()}


def _read(path: Path, size: int) -> Settings:
    if size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for settings.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        settings = Settings.model_validate(_parse(path, text))
    except ValidationError as error:
        raise UsageError(f"{path}: {explain(error, Settings)}") from None
    if len(settings.limits) > MAX_LIMITS:
        raise UsageError(f'{path} has more than {MAX_LIMITS} limits. For one per user, write each = "user".')
    return settings


def _parse(path: Path, text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise UsageError(f"{path} {_TOO_DEEP}")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} {_TOO_DEEP}") from None
    except ValueError as error:
        # The line itself is not quoted, since it may hold the webhook.
        raise UsageError(
            f"{path} is not valid TOML: {error}. It must be UTF-8, with each name once, plain spaces, text"
            ' in straight "quotes", numbers like 1.50, and true or false in lower case.'
        ) from None


def checked_limit(**fields: Any) -> Limit:
    """A limit from a function's arguments, with the messages that a file's would get."""
    try:
        return Limit(**fields)
    except ValidationError as error:
        raise UsageError(explain(error, Settings)) from None
