"""Whether a call fits, and with what output cap. Pure arithmetic.

Every limit is a ceiling with an amount used and an amount held by calls in flight. A call needs a
fixed part of it plus a part per output token, so each ceiling affords some number of output tokens:
one number now, and a larger one once the calls in flight are back. The smallest over all ceilings decides.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runcap._money import to_nanos
from runcap._status import Reason
from runcap.store import Allowance, RunRow

CLOSING_OUTPUT_TOKENS = 2_000
"""Set aside for the closing answer, unless that is over `CLOSING_SHARE` of the limit."""
CLOSING_SHARE = 0.15
CLOSING_INPUT_TOKENS = 2_000
"""Set aside for the request to close, and for an extract of the last tool results."""
STRICT_SHARE = 0.3
"""While more than this share of a limit is left, the set-aside counts on the cache hitting as it last did."""
_QUOTED_PER_WRITTEN_TOKEN = 5
"""A quote counts the last reply twice: by its tokens, and by its bytes."""


class Need(NamedTuple):
    """What a call can take of one kind of limit."""

    fixed: int
    per_output_token: int = 0
    per_input_token: int = 0

    def at(self, output_tokens: int) -> int:
        return self.fixed + self.per_output_token * output_tokens


@dataclass(frozen=True)
class Ask:
    nanos: Need
    tokens: Need
    wanted: int
    """The output cap that it would like."""
    floor: int
    """The lowest output cap that is of use."""
    unbounded: str | None = None
    """Why its body shows no ceiling, if so."""
    is_agents: bool = False
    """One of an `Agent`'s own calls, as against one that its tools make."""
    sets_aside: bool = False
    """It must leave room for a closing call."""
    spare_nanos: int = 0
    """How far the quotes overstate it and the closing call, if the cache hits as it last did."""


class Ceiling(NamedTuple):
    reason: Reason
    owner: RunRow | Allowance
    limit: int
    used: int
    held: int
    need: Need
    reserved: int = 0
    """Set aside for closing calls: others', and this run's own."""

    @property
    def only_watches(self) -> bool:
        return isinstance(self.owner, RunRow) and bool(self.owner.watch)

    @property
    def settled(self) -> int:
        """Grows as calls under it are charged."""
        return self.used or (self.owner.spent_nanos if isinstance(self.owner, RunRow) else 0)

    def affords(self, *, now: bool) -> float:
        """In output tokens; negative if not even the fixed part fits."""
        room = self.limit - self.used - self.reserved - self.need.fixed - (self.held if now else 0)
        if room < 0:
            return -1
        return room // self.need.per_output_token if self.need.per_output_token else math.inf


class Go(NamedTuple):
    output_tokens: int
    lowered_by: Ceiling | None


class Wait(NamedTuple):
    """Only calls in flight are in the way."""

    ceiling: Ceiling


class Refuse(NamedTuple):
    ceilings: list[Ceiling]


def fit(ask: Ask, ceilings: Sequence[Ceiling], *, patient: bool) -> Go | Wait | Refuse:
    if not ceilings:
        return Go(ask.wanted, None)
    later = [ceiling.affords(now=False) for ceiling in ceilings]
    if min(later) < ask.floor:
        return Refuse([ceiling for ceiling, most in zip(ceilings, later, strict=True) if most < ask.floor])
    tightest = min(ceilings, key=lambda ceiling: ceiling.affords(now=True))
    now = tightest.affords(now=True)
    if now >= ask.wanted:
        return Go(ask.wanted, None)
    if now < ask.floor or (patient and now < min(later)):
        return Wait(tightest)
    return Go(int(now), tightest)


def closing_need(need: Need, output_tokens: int, floor: int, limit: float) -> int:
    """The most that a closing call can take, after a step that writes `output_tokens`."""
    answer = need.per_output_token * CLOSING_OUTPUT_TOKENS
    answer = int(min(answer, max(limit * CLOSING_SHARE, need.per_output_token * floor)))
    return need.fixed + need.per_input_token * (output_tokens + CLOSING_INPUT_TOKENS) + answer


def ceilings_of(ask: Ask, family: Sequence[RunRow], allowances: Sequence[Allowance]) -> list[Ceiling]:
    """The run's first, then its ancestors', then the standing limits."""
    ceilings = [*_run_ceilings(ask, family), *_standing_ceilings(ask, allowances)]
    return [_leaving_room(ask, ceiling) for ceiling in ceilings] if ask.sets_aside else ceilings


def _run_ceilings(ask: Ask, family: Sequence[RunRow]) -> Iterator[Ceiling]:
    own = family[0]
    if own.limit_steps is not None:
        yield Ceiling(Reason.STEPS, own, own.limit_steps, own.steps, own.held_steps, Need(1))
    nanos = tokens = 0
    for run in family:
        if run is not own or not ask.is_agents:
            nanos, tokens = nanos + run.reserved_nanos, tokens + run.reserved_tokens
        if run.limit_nanos is not None:
            yield Ceiling(Reason.USD, run, run.limit_nanos, run.spent_nanos, run.held_nanos, ask.nanos, nanos)
        if run.limit_tokens is not None:
            yield Ceiling(
                Reason.TOKENS, run, run.limit_tokens, run.tokens, run.held_tokens, ask.tokens, tokens
            )
        if ask.unbounded and (run.limit_nanos is not None or run.limit_tokens is not None):
            yield Ceiling(Reason.UNBOUNDED, run, 1, 0, run.unbounded, Need(1))


def _standing_ceilings(ask: Ask, allowances: Sequence[Allowance]) -> Iterator[Ceiling]:
    for allowance in allowances:
        limit, used = allowance.limit, allowance.used
        if limit.usd is not None:
            yield Ceiling(Reason.USD, allowance, to_nanos(limit.usd), *used[:2], ask.nanos)
        if limit.calls is not None:
            yield Ceiling(Reason.CALLS, allowance, limit.calls, used.calls, 0, Need(1))


def _leaving_room(ask: Ask, ceiling: Ceiling) -> Ceiling:
    if ceiling.reason == Reason.UNBOUNDED:
        return ceiling
    need = ceiling.need
    aside = closing_need(need, 0, ask.floor, ceiling.limit)
    near_end = ceiling.limit - ceiling.used <= STRICT_SHARE * ceiling.limit
    if ceiling.reason == Reason.USD and not near_end:
        # Two full-price prompts would otherwise end a well-cached run with half of its cap unspent.
        aside = max(0, aside - ask.spare_nanos)
    # What the step writes is read again by the closing call.
    reread = need.per_input_token * (_QUOTED_PER_WRITTEN_TOKEN if near_end else 1)
    need = need._replace(per_output_token=need.per_output_token + reread)
    return ceiling._replace(need=need, reserved=ceiling.reserved + aside)
