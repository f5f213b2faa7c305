"""Costs other than model calls, such as a search API's fee. They pass the same gate and share its ledger."""

from functools import partial

from runcap import alerts, telemetry
from runcap._errors import Stopped
from runcap._io import IO
from runcap._status import Basis, Outcome, Reason
from runcap.gate._admit import has_open_stream
from runcap.gate._ceilings import Demand, Need
from runcap.gate._hold import Claim, hold, new_call_id
from runcap.gate._memory import memory_of
from runcap.gate._queue import wake_queues
from runcap.runs import LiveRun
from runcap.store import FEE, Charge


async def charge_fee(run: LiveRun, io: IO, nanos: int, name: str, *, may_wait: bool = True) -> None:
    """Charge a fee, or raise `Stopped`. It counts in dollars alone, and is no step or call."""
    demand = Demand(Need(nanos), Need(0), wanted=0, floor=0, expected_nanos=nanos, is_fee=True)
    claim = Claim(demand, FEE, "", name, Reason.SECONDS if run.is_watched_overdue() else None)
    store, call_id = run.store, new_call_id()
    seconds = run.settings.gate.wait_seconds if may_wait and not has_open_stream(run, memory_of(run)) else 0
    try:
        held = await hold(run, io, call_id, lambda: claim, seconds, keeps_order=False)
    except BaseException as error:
        if not isinstance(error, Stopped) or error.reason == Reason.STORE:
            # The hold may stand, though the caller will not go on to incur the fee.
            store.lease.recover(
                error, partial(store.ledger.settle, call_id, Charge(Outcome.UNSENT, Basis.REPORTED))
            )
        raise

    def settle() -> None:
        if settled := store.ledger.settle(call_id, Charge(Outcome.OK, Basis.REPORTED, nanos)):
            run.row = settled.run
            wake_queues(store, (ceiling.id for ceiling in held.verdict.ceilings))
            telemetry.call_settled(settled.call)
            alerts.call_settled(store, run.settings, settled, claim.breaker)

    await store.do(io, lambda: store.lease.write(settle))
