"""What a call needs, and the limits that it must fit under. Pure arithmetic.

Every limit is a ceiling with an amount used and an amount held by calls in flight. A call needs a
fixed part of it plus a part per output token, so each ceiling affords some number of output tokens:
one number now, and a larger one once the calls in flight are back. The smallest over all ceilings decides.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runcap._status import Reason
from runcap.store import Allowance, RunRow


class Need(NamedTuple):
    """The most that a call can take of one kind of limit."""

    fixed: int
    per_output_token: int = 0
    per_input_token: int = 0
    """The rate at which its input went into `fixed`."""

    def at(self, output_tokens: int) -> int:
        return self.fixed + self.per_output_token * output_tokens


class AgentStep(NamedTuple):
    """Marks one of an `Agent`'s own calls, as against a call that its tools make."""

    closing: bool
    overstated_nanos: int = 0
    """How far the quotes of this call and the closing call are too high, if the cache hits as it last did."""


@dataclass(frozen=True)
class Demand:
    """All that the gate's verdict needs to know of a request."""

    nanos: Need
    tokens: Need
    wanted: int
    """The output cap that the request would like."""
    floor: int
    """The lowest output cap that is of use to it."""
    unbounded: str | None = None
    """Why its body shows no upper bound, if so."""
    agent: AgentStep | None = None

    @property
    def closing(self) -> bool:
        return self.agent is not None and self.agent.closing


class Ceiling(NamedTuple):
    reason: Reason
    owner: RunRow | Allowance
    limit: int
    used: int
    held: int
    need: Need
    reserved: int = 0
    """What is set aside for the closing calls of agents."""

    @property
    def only_watches(self) -> bool:
        return isinstance(self.owner, RunRow) and bool(self.owner.watch)

    @property
    def settled(self) -> int:
        """A number that grows as the calls under this ceiling are charged."""
        return self.used or (self.owner.spent_nanos if isinstance(self.owner, RunRow) else 0)

    def affords(self, *, now: bool) -> float:
        """The output tokens that fit. The number is negative if not even the fixed part does."""
        room = self.limit - self.used - self.reserved - self.need.fixed - (self.held if now else 0)
        if room < 0:
            return -1
        return room // self.need.per_output_token if self.need.per_output_token else math.inf


def ceilings_of(demand: Demand, family: Sequence[RunRow], allowances: Sequence[Allowance]) -> list[Ceiling]:
    """The run's own come first, then its ancestors', then the standing limits."""
    return [*_run_ceilings(demand, family), *_standing_ceilings(demand, allowances)]


def _run_ceilings(demand: Demand, family: Sequence[RunRow]) -> Iterator[Ceiling]:
    own = family[0]
    if own.limit_steps is not None:
        yield Ceiling(Reason.STEPS, own, own.limit_steps, own.steps, own.held_steps, Need(1))
    nanos = tokens = 0
    for run in family:
        if run is not own or not demand.agent:
            nanos, tokens = nanos + run.reserved_nanos, tokens + run.reserved_tokens
        if (limit := run.limit_nanos) is not None:
            yield Ceiling(Reason.USD, run, limit, run.spent_nanos, run.held_nanos, demand.nanos, nanos)
        if (limit := run.limit_tokens) is not None:
            yield Ceiling(Reason.TOKENS, run, limit, run.tokens, run.held_tokens, demand.tokens, tokens)
        if demand.unbounded and (run.limit_nanos is not None or run.limit_tokens is not None):
            yield Ceiling(Reason.UNBOUNDED, run, 1, 0, run.unbounded, Need(1))


def _standing_ceilings(demand: Demand, allowances: Sequence[Allowance]) -> Iterator[Ceiling]:
    for allowance in allowances:
        limit, used = allowance.limit, allowance.used
        if allowance.nanos is not None:
            yield Ceiling(Reason.USD, allowance, allowance.nanos, *used[:2], demand.nanos)
        if limit.calls is not None:
            yield Ceiling(Reason.CALLS, allowance, limit.calls, used.calls, 0, Need(1))
