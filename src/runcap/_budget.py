"""The limits of one run."""

import math
from dataclasses import dataclass
from decimal import Decimal

from runcap._errors import UsageError
from runcap._money import Dollars, parse_usd

MAX_COUNT = 10**15


@dataclass(frozen=True, init=False)
class Budget:
    """What one run may use. `None` lifts a limit; zero allows nothing."""

    usd: Decimal | None
    """Dollars, those of nested runs included. Held before each HTTP attempt."""
    steps: int | None
    """Model calls that were answered, in this run alone."""
    seconds: float | None
    """Active time, summed over resumes."""
    tokens: int | None
    """Input tokens, cached ones included, plus output tokens; those of nested runs too."""

    def __init__(
        self,
        usd: Dollars | None = 1,
        steps: int | None = 25,
        seconds: float | None = 600,
        tokens: int | None = None,
    ) -> None:
        object.__setattr__(self, "usd", None if usd is None else parse_usd(usd))
        object.__setattr__(self, "steps", _checked("steps", steps, int))
        object.__setattr__(self, "seconds", _checked("seconds", seconds, int, float))
        object.__setattr__(self, "tokens", _checked("tokens", tokens, int))


def only(
    usd: Dollars | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    tokens: int | None = None,
) -> Budget:
    """A budget with the named limits and none of the defaults."""
    return Budget(usd, steps, seconds, tokens)


def _checked(name: str, value: float | None, *kinds: type) -> float | None:
    if value is None:
        return None
    number = isinstance(value, kinds) and not isinstance(value, bool)
    if number and 0 <= value <= MAX_COUNT and math.isfinite(value):
        return value
    kind = "number" if float in kinds else "whole number"
    raise UsageError(f"{name} must be a {kind} from 0 up, or None for no limit; got {value!r}.")
