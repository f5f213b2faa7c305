"""What an attempt is charged: what the provider reported, or else the most that it can have cost."""

import math
from dataclasses import replace

from runcap._status import Basis, Outcome
from runcap.gate._hold import Hold
from runcap.pricing import Pricer
from runcap.store import Charge
from runcap.wire import Meter, Reply, Request

CLOSE_LAG_SECONDS = 2
"""How long a host may take to learn that a stream was closed."""


def reported_charge(outcome: Outcome, request: Request, reply: Reply, pricer: Pricer) -> Charge:
    usage = reply.usage
    assert usage
    return Charge(
        outcome,
        Basis.REPORTED,
        pricer.cost(request, reply),
        pricer.cache_savings_nanos(request, reply),
        usage.input_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_tokens,
    )


def interrupted_charge(
    outcome: Outcome, request: Request, hold: Hold, meter: Meter | None, open_seconds: float, pricer: Pricer
) -> Charge:
    """For a stream whose model has stopped writing: its input, and what it can have written by then.

    What arrived is not enough to go by, since reasoning may be hidden and more may have been on its way.
    """
    demand, choices = hold.claim.demand, request.choices
    by_time = math.ceil((open_seconds + CLOSE_LAG_SECONDS) * request.endpoint.row.tokens_per_second)
    arrived = math.ceil(meter.arrived_tokens / choices) if meter else 0
    each = min(hold.verdict.output_tokens, max(by_time, arrived))
    # At other hosts, the counts in an unfinished stream have been seen to change.
    usage = meter.partial_usage() if meter and request.stops_when_closed else None
    if meter and usage and not usage.iterations:
        output_tokens = max(each * choices + request.uncapped_tokens, usage.output_tokens)
        usage = replace(usage, output_tokens=output_tokens, reported_usd=None, unbilled=False)
        charge = reported_charge(outcome, request, replace(meter.reply(), usage=usage), pricer)
        return charge._replace(basis=Basis.ASSUMED)
    return Charge(
        outcome,
        Basis.ASSUMED,
        demand.nanos.at(each),
        input_tokens=demand.tokens.fixed,
        output_tokens=each * choices,
    )
