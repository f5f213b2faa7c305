"""`runcap.cap`: a run around any code."""

from collections.abc import Mapping
from decimal import Decimal
from types import TracebackType
from typing import Self

from runcap._budget import only
from runcap._call import Call
from runcap._errors import UsageError
from runcap._io import ASYNC, IO, SYNC, finish
from runcap._money import Dollars, to_usd
from runcap.loops import Policy, check_policy
from runcap.runs import LiveRun, Plan, current_run, ending_for, enter, leave, open_run
from runcap.store import RunRow
from runcap.transport._guard import Client, pinned
from runcap.transport._transports import Pin


class Run:
    """What `runcap.cap` gives. Its figures are read from the ledger, during the run or after it."""

    def __init__(self, plan: Plan, loops: Policy) -> None:
        self._plan = plan
        self._loops = loops
        self._opened: LiveRun | None = None

    @property
    def id(self) -> str:
        return self._live.id

    @property
    def usd(self) -> Decimal:
        """Settled spend, that of nested runs included."""
        return to_usd(self._row().spent_nanos)

    @property
    def steps(self) -> int:
        return self._row().steps

    @property
    def calls(self) -> list[Call]:
        """One record per HTTP attempt, those of nested runs included."""
        self._live.store.lease.catch_up()
        return [call.public() for call in self._live.store.ledger.calls(self.id)]

    def guard(self, client: Client) -> Client:
        """A guarded copy of the client that stays on this run, in any thread."""
        return pinned(client, Pin(self._live))

    @property
    def _live(self) -> LiveRun:
        if self._opened is None:
            raise UsageError("This run has not begun. Write: with runcap.cap(...) as run:")
        return self._opened

    def _row(self) -> RunRow:
        live = self._live
        live.store.lease.catch_up()
        return next(iter(live.store.runs.get([live.id])), live.row)

    async def _enter(self, io: IO) -> Self:
        if self._opened:
            raise UsageError(
                "A cap is entered once. Call runcap.cap() again; give both one key to share a run."
            )
        self._opened = await open_run(io, self._plan, current_run())
        self._opened.loops = self._loops
        enter(self._opened)
        return self

    async def _exit(self, io: IO, error: BaseException | None) -> None:
        leave(self._live)
        await self._live.store.do(io, lambda: self._live.end(ending_for(error)))

    def __enter__(self) -> Self:
        return finish(self._enter(SYNC))

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        finish(self._exit(SYNC, error))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNC)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        await self._exit(ASYNC, error)


def cap(
    usd: Dollars | None = None,
    *,
    steps: int | None = None,
    tokens: int | None = None,
    seconds: float | None = None,
    key: str | None = None,
    labels: Mapping[str, object] | None = None,
    loops: Policy = "progress",
    watch: bool = False,
) -> Run:
    """Open a run for the calls that guarded clients make inside a `with` or `async with` block.

    Only the limits that are named apply, beside the standing ones and those of enclosing runs.
    A call that does not fit raises `Stopped` before it is sent. `key` joins the run of that key, spend
    included. `watch` records what the run's own limits would have refused, and refuses nothing for them.
    """
    plan = Plan("cap", only(usd, steps, seconds, tokens), key=key, labels=labels, watch=watch)
    return Run(plan, check_policy(loops))
