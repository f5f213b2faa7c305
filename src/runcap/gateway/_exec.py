"""`runcap exec`: one child, one run, and a gateway that lives as long as they do."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runcap._errors import RuncapError, Stopped, UsageError
from runcap._io import ASYNC
from runcap._status import Reason, Status
from runcap.gateway._access import AccessPolicy
from runcap.gateway._server import Server, listen
from runcap.gateway._wiring import LOOPBACK, Wiring, enclosing
from runcap.loops import Policy
from runcap.runs import LiveRun, Plan, ending_for, open_run
from runcap.store import CallRow, Ending, RunRow

if TYPE_CHECKING:
    from runcap.gateway._child import Child

GRACE_SECONDS = 5
"""After a stop, for the child to show why and end by itself."""
SETTLE_SECONDS = 5
"""After the child's end, for replies that it left behind to tell their true cost."""
_LOOK_SECONDS = 0.25
_MAX_REFUSALS = 5


@dataclass
class Summary:
    run: RunRow
    code: int | None = None
    """The child's exit code, or minus the signal that ended it."""
    failure: OSError | None = None
    """Why the child could not be started."""
    had_terminal: bool = False
    stop: Stopped | None = None
    """What ended the run, if a guard did."""
    refusals: list[str] = field(default_factory=list)
    """The first few that differ."""
    refused_count: int = 0
    calls: list[CallRow] = field(default_factory=list)
    """This time's, those of nested runs included."""
    counted_twice: bool = False
    """A runcap inside the child put the same calls in the same store."""


class _OneRun:
    def __init__(self, run: LiveRun) -> None:
        self.only = run
        self.refusals: list[str] = []
        self.refused_count = 0
        self.refused_at = 0.0
        self.last_refusal: RuncapError | None = None
        """Unless a call was let through since."""

    async def check(self) -> None:
        await self.only.store.do(ASYNC, self.only.stopped)

    async def acquire(self, headers: Mapping[str, str]) -> LiveRun:
        self.last_refusal = None
        return self.only

    async def release(self, run: LiveRun, refused: RuncapError | None) -> None:
        if refused:
            self.rejected(refused)

    def rejected(self, error: RuncapError) -> None:
        self.last_refusal, self.refused_at = error, time.monotonic()
        self.refused_count += 1
        if str(error) not in self.refusals and len(self.refusals) < _MAX_REFUSALS:
            self.refusals.append(str(error))

    def cause_of(self, code: int | None) -> Stopped | None:
        """A refusal that the child failed on. Some, as of an unknown model, leave no stop in the ledger."""
        failed_at_once = (code or 0) > 0 and time.monotonic() - self.refused_at < GRACE_SECONDS
        return self.last_refusal if failed_at_once and isinstance(self.last_refusal, Stopped) else None


def execute(command: Sequence[str], plan: Plan, loops: Policy) -> Summary:
    if os.name != "posix":
        raise UsageError("runcap exec needs Linux, macOS or WSL. Here, use runcap gateway.")
    return asyncio.run(_execute(command, plan, loops))


async def _execute(command: Sequence[str], plan: Plan, loops: Policy) -> Summary:
    outer = enclosing()
    with listen(LOOPBACK, 0) as listener:
        port = listener.getsockname()[1]
        wiring = Wiring(command, port, outer)
        run = await open_run(ASYNC, plan, outer.run)
        run.loops, began = loops, run.store.database.now()
        runs, summary = _OneRun(run), Summary(run.row)
        server = Server(AccessPolicy(wiring.routes, not_found_hint="It belongs to one `runcap exec`."), runs)
        try:
            await server.start(listener)
            summary.stop = await _stop_of(run)
            if summary.stop is None:
                await _supervise(run, wiring, summary)
                summary.stop = summary.stop or runs.cause_of(summary.code)
        finally:
            await server.close(0 if summary.stop else SETTLE_SECONDS)
    summary.refusals, summary.refused_count = runs.refusals, runs.refused_count
    await run.store.do(ASYNC, lambda: _conclude(run, summary, began, f"{LOOPBACK}:{port}"))
    return summary


async def _supervise(run: LiveRun, wiring: Wiring, summary: Summary) -> None:
    from runcap.gateway._child import Child  # POSIX only

    try:
        child = Child(wiring.command, wiring.environment(run))
    except OSError as error:
        summary.failure = error
        return
    was_ended = True
    try:
        while summary.code is None and summary.stop is None:
            summary.code = await _wait(child, _LOOK_SECONDS)
            summary.stop = await _stop_of(run, minds_time=summary.code is None)
        was_ended = await _wait(child, GRACE_SECONDS) is None
    finally:
        if was_ended or summary.stop:
            await child.end_group()
        child.release(was_ended=was_ended)
    summary.code, summary.had_terminal = child.poll(), child.had_terminal


async def _wait(child: "Child", seconds: float) -> int | None:
    from runcap.gateway._child import POLL_SECONDS

    give_up = time.monotonic() + seconds
    while (code := child.poll()) is None and time.monotonic() < give_up:
        await asyncio.sleep(POLL_SECONDS)
    return code


async def _stop_of(run: LiveRun, *, minds_time: bool = True) -> Stopped | None:
    """From the ledger, where `runcap stop` and other processes put theirs too."""

    def look() -> Stopped | None:
        try:
            stop, left = run.stopped(), run.seconds_left()
        except Stopped as problem:
            # While the store is away every call is refused, and the child may outlast that.
            return None if problem.reason == Reason.STORE else problem
        is_overdue = minds_time and left is not None and left <= 0
        return stop or (run.stop(run.out_of_time()) if is_overdue else None)

    return await run.store.do(ASYNC, look)


def _conclude(run: LiveRun, summary: Summary, began: float, address: str) -> None:
    if summary.stop or summary.failure or summary.code == 0:
        run.end(ending_for(summary.stop or summary.failure))
    elif (code := summary.code or 0) < 0:
        run.end(Ending(Status.STOPPED, Reason.CANCELLED, "run", f"Signal {-code} ended the command."))
    else:
        run.end(Ending(Status.FAILED, Reason.ERROR, None, f"The command exited with {code}."))
    summary.run = run.row
    summary.calls = [call for call in run.store.ledger.calls(run.id) if call.time >= began]
    sql = "SELECT 1 FROM calls WHERE time >= ? AND host = ? LIMIT 1"
    summary.counted_twice = bool(run.store.database.rows(sql, (began, address)))
