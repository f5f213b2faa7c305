"""The recent steps of a conversation, and what each new step adds to them.

A step *repeats* an earlier one if it makes the same call, or a rewording, and gets the same answer.
A repeat is *idle* if nothing new has happened since the step that it repeats. Otherwise it is a
*return*, which working runs make all the time: tests after an edit, a listing between two pages.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from runcap.loops._calls import CallFingerprint, Relation
from runcap.loops._results import ResultFingerprint

WINDOW_STEPS = 64
# The same call is looked for in the whole window; calls that are merely alike, among this many.
ALIKE_STEPS = 8


class Novelty(Enum):
    NEW = auto()
    SIMILAR = auto()
    """A slightly changed call with a slightly changed result. New, if barely."""
    RETURN = auto()
    IDLE = auto()
    REFUSED = auto()
    """Another call, the same failure, and nothing new between them."""
    NEUTRAL = auto()
    """No evidence either way: a poll, a first failure, or a twin of a call in the same turn."""


@dataclass(slots=True)
class Step:
    ask: CallFingerprint
    answer: ResultFingerprint
    index: int
    turn: int
    kind: Novelty = Novelty.NEW
    ground: int = -1
    """The index of the step that first covered this ground."""
    times: int = 1
    """How many times running this very call has had this answer."""
    attempts: int = 1
    """How many variations on one request, in a row for this tool, have failed alike."""
    polls: int = 1
    """How many polls in a row have brought no change."""
    gap: int = 0
    """How many steps ago this very call last had this answer."""
    is_routine: bool = False
    """Whether it is a receipt, or comes round at a steady beat, with new work between."""
    ran_at: float | None = None

    @property
    def is_old_ground(self) -> bool:
        return self.kind not in (Novelty.NEW, Novelty.NEUTRAL) and not self.is_routine

    @property
    def is_setback(self) -> bool:
        """Whether it failed, said that it found nothing, or added little to what was known."""
        return self.kind is not Novelty.NEW or (_is_fruitless(self) and not self.answer.is_blank)


class History:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=WINDOW_STEPS)
        self.count = 0
        self.last_new = -1

    def last_of(self, ask: CallFingerprint) -> Step | None:
        return next((step for step in reversed(self.steps) if step.ask.key == ask.key), None)

    def recent(self, count: int) -> list[Step]:
        """Newest first."""
        return list(islice(reversed(self.steps), count))

    def since_new(self) -> list[Step]:
        return self.recent(self.count - 1 - self.last_new)

    def read(self, ask: CallFingerprint, answer: ResultFingerprint, turn: int) -> Step:
        """Place a step against those before it, without adding it."""
        step = Step(ask, answer, self.count, turn, ground=self.count)
        twin = self.last_of(ask)
        if twin and answer.equals(twin.answer):
            step.times, step.gap = twin.times + 1, step.index - twin.index
            step.is_routine = not self.is_idle(twin) and (answer.is_receipt or step.gap == twin.gap)
        # The model has not seen the results of its own turn, so it cannot be ignoring them.
        if twin and twin.turn == turn and step.times > 1:
            step.kind, step.ground = Novelty.NEUTRAL, twin.ground
            return step
        known = [old for old in reversed(self.steps) if old.turn != turn]
        alike = _relations(step, [old for old in known if old.ask.tool == ask.tool])
        step.attempts = self._attempts(step, alike)
        if old := next((old for old, relation in alike if _repeats(step, old, relation)), None):
            step.kind, step.ground = Novelty.IDLE if self.is_idle(old) else Novelty.RETURN, old.ground
        elif twin and twin.index < step.index - 1:
            step.kind = Novelty.NEW  # Other work has changed this call's answer.
        elif old := _same_refusal(step, known[:ALIKE_STEPS]):
            step.kind, step.ground = Novelty.REFUSED if self.is_idle(old) else Novelty.RETURN, old.ground
        elif answer.failure is not None and twin is None:
            step.kind = Novelty.NEUTRAL
        elif twin is None and _is_similar(step, alike):
            step.kind = Novelty.SIMILAR
        return step

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.count += 1
        if step.kind in (Novelty.NEW, Novelty.SIMILAR):
            self.last_new = step.index

    def is_idle(self, repeated: Step) -> bool:
        return repeated.index >= self.last_new

    def _attempts(self, step: Step, alike: list[tuple[Step, Relation]]) -> int:
        if not alike:
            return 1
        last = alike[0][0]
        refused = not step.answer.is_miss and _fails_alike(step, last)
        for old, relation in alike:
            if relation is Relation.SAME and _repeats(step, old, relation) and _is_fruitless(last):
                # Running a failed check again after other work is not another attempt at it.
                return last.attempts + self.is_idle(old) if _is_fruitless(step) else 1
        for old, relation in alike:
            if relation is Relation.REWORDED and _is_fruitless(last) and _is_fruitless(step):
                if _repeats(step, old, relation):
                    return last.attempts + 1
            elif relation is Relation.VARIED and refused and _fails_alike(step, old):
                return last.attempts + 1
        return last.attempts if step.answer.failure is not None else 1


def _relations(step: Step, earlier: list[Step]) -> list[tuple[Step, Relation]]:
    """How the step's call relates to earlier calls of its tool, newest first."""
    ask, found = step.ask, []
    in_batch = False
    for age, old in enumerate(earlier):
        if old.ask.key == ask.key:
            found.append((old, Relation.SAME))
        elif age < ALIKE_STEPS and not in_batch:
            relation = ask.relation(old.ask)
            # Page 3 follows page 2. That it also extends the call for the first page is no rewording.
            in_batch = age == 0 and relation is Relation.NEXT_ITEM
            # Many commands succeed in silence, so silence is too little to go on here.
            if relation is Relation.REPHRASED and _is_fruitless(step) and not step.answer.is_blank:
                relation = Relation.REWORDED
            found.append((old, relation))
    return found


def _repeats(step: Step, old: Step, relation: Relation) -> bool:
    new, known = step.answer, old.answer
    if relation is Relation.SAME:
        # The numbers in a failure count here: five failing tests, then three, is progress.
        return new.equals(known) or new.failure_changes(known, step.ask, old.ask) == frozenset()
    if relation is not Relation.REWORDED:
        return False
    if new.is_receipt and not step.ask.terms <= old.ask.terms:
        return False  # Saving a little more than last time.
    return (new.is_miss and known.is_miss) or new.equals(known) or _fails_alike(step, old)


def _is_fruitless(step: Step) -> bool:
    return step.answer.is_miss or step.answer.failure is not None


def _fails_alike(step: Step, old: Step) -> bool:
    changes = step.answer.failure_changes(old.answer, step.ask, old.ask)
    return changes is not None and all(word.isdigit() for word in changes)


def _same_refusal(step: Step, known: list[Step]) -> Step | None:
    if step.answer.failure is None or step.answer.is_miss:
        return None
    return next((old for old in known if _fails_alike(step, old)), None)


def _is_similar(step: Step, alike: list[tuple[Step, Relation]]) -> bool:
    return step.answer.failure is None and any(
        relation in (Relation.REWORDED, Relation.REPHRASED, Relation.REVISED)
        and not step.answer.equals(old.answer)
        and step.answer.resembles(old.answer)
        for old, relation in alike
    )
