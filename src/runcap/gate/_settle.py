"""Turning a hold into a charge, and telling those who wait for that."""

from collections.abc import Callable

from runcap import alerts, telemetry
from runcap._io import IO, SYNC, finish
from runcap.gate._hold import Hold
from runcap.gate._queue import wake_queues
from runcap.runs import LiveRun
from runcap.store import CallRow, Charge, Health


async def settle(
    run: LiveRun,
    io: IO,
    hold: Hold,
    charge: Charge,
    health: Health | None = None,
    on_settled: Callable[[CallRow], None] = lambda call: None,
) -> None:
    """If the store fails, the write is made later. The hold binds meanwhile, and the caller goes on."""
    store = run.store

    async def write(io: IO) -> None:
        settlement = store.ledger.settlement(hold.call.id, charge, health)
        try:
            await store.ledger.make(io, settlement)
        finally:  # It may have been made although this task was cancelled.
            if settled := settlement.result:
                run.row = settled.run
                on_settled(settled.call)
                wake_queues(store, (ceiling.id for ceiling in hold.verdict.ceilings))
                telemetry.call_settled(settled.call)
                if look := alerts.after_call(store, run.settings, settled, hold.claim.breaker):
                    await store.do(io, look)

    try:
        await write(io)
    except BaseException as error:
        store.lease.put_off(error, lambda: finish(write(SYNC)))
