"""The recent steps of a conversation, and what each new step adds to them.

A step *repeats* an earlier one if it makes the same call, or a rewording, and gets the same result.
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
# A complaint is taken for noise if it came with another answer among this many results of the tool.
NOISE_STEPS = 12


class Novelty(Enum):
    NEW = auto()
    SIMILAR = auto()
    """A slightly changed call with a slightly changed result. New, if barely."""
    RETURN = auto()
    IDLE = auto()
    REFUSED = auto()
    """Another call, the same failure, and nothing new between them."""
    NEUTRAL = auto()
    """No evidence either way: a poll, a first failure, or a copy of a call in the same turn."""


@dataclass(slots=True)
class Step:
    call: CallFingerprint
    result: ResultFingerprint
    index: int
    turn: int
    kind: Novelty = Novelty.NEW
    origin: int = -1
    """The index of the first step that had this outcome."""
    repeats: int | None = None
    """The index of the latest step that had this outcome, if any."""
    times: int = 1
    """How many times running this very call has had this result."""
    attempts: int = 1
    """How many variations on one request, in a row for this tool, have failed alike."""
    unchanged: int = 1
    """How many times this outcome has come with nothing new in between."""
    gap: int = 0
    """How many steps ago this very call last had this result."""
    is_routine: bool = False
    """Whether it is one of the chores that follow each piece of new work."""
    ran_at: float | None = None

    @property
    def adds_nothing(self) -> bool:
        return self.kind not in (Novelty.NEW, Novelty.NEUTRAL) and not self.is_routine

    @property
    def is_setback(self) -> bool:
        """Whether it failed, said that it found nothing, or added little to what was known."""
        return self.kind is not Novelty.NEW or (_is_fruitless(self) and not self.result.is_blank)


class History:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=WINDOW_STEPS)
        self.count = 0
        self.last_new = -1
        self.advances = 0
        """How many steps of the whole conversation were new and worked."""

    def last_of(self, call: CallFingerprint) -> Step | None:
        return next((step for step in reversed(self.steps) if step.call.key == call.key), None)

    def recent(self, count: int) -> list[Step]:
        """Newest first."""
        return list(islice(reversed(self.steps), count))

    def since_new(self) -> list[Step]:
        return self.recent(self.count - 1 - self.last_new)

    def fingerprint(self, call: CallFingerprint, text: str, is_error: bool | None) -> ResultFingerprint:
        result = ResultFingerprint(text, is_error)
        same_tool = ((old.call, old.result) for old in reversed(self.steps) if old.call.tool == call.tool)
        result.ignore_noise(call, list(islice(same_tool, NOISE_STEPS)))
        return result

    def read(self, call: CallFingerprint, result: ResultFingerprint, turn: int) -> Step:
        """Place a step against those before it, without adding it."""
        step = Step(call, result, self.count, turn, origin=self.count)
        previous = self.last_of(call)
        if previous and result.equals(previous.result):
            step.times, step.gap = previous.times + 1, step.index - previous.index
            step.is_routine = not self.is_idle(previous) and _is_chore(step, previous)
        # The model has not seen the results of its own turn, so it cannot be ignoring them.
        if previous and previous.turn == turn and step.times > 1:
            self._link(step, previous, Novelty.NEUTRAL)
            step.kind = Novelty.NEUTRAL
            return step
        known = [old for old in reversed(self.steps) if old.turn != turn]
        alike = _relations(step, [old for old in known if old.call.tool == call.tool])
        step.attempts = self._attempts(step, alike)
        if old := next((old for old, relation in alike if _repeats(step, old, relation)), None):
            self._link(step, old, Novelty.IDLE)
        elif previous and previous.index < step.index - 1:
            step.kind = Novelty.NEW  # Other work has changed this call's result.
        elif old := _same_refusal(step, known[:ALIKE_STEPS]):
            self._link(step, old, Novelty.REFUSED)
        elif result.failure is not None and previous is None:
            step.kind = Novelty.NEUTRAL
        elif previous is None and _is_similar(step, alike):
            step.kind = Novelty.SIMILAR
        return step

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.count += 1
        self.advances += not step.is_setback
        if step.kind in (Novelty.NEW, Novelty.SIMILAR):
            self.last_new = step.index

    def is_idle(self, repeated: Step) -> bool:
        return repeated.index >= self.last_new

    def _link(self, step: Step, repeated: Step, kind_if_idle: Novelty) -> None:
        step.origin, step.repeats = repeated.origin, repeated.index
        if self.is_idle(repeated):
            step.kind, step.unchanged = kind_if_idle, repeated.unchanged + 1
        else:
            step.kind = Novelty.RETURN

    def _attempts(self, step: Step, alike: list[tuple[Step, Relation]]) -> int:
        if not alike:
            return 1
        last = alike[0][0]
        refused = not step.result.is_miss and _fails_alike(step, last)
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
        return last.attempts if step.result.failure is not None else 1


def _relations(step: Step, earlier: list[Step]) -> list[tuple[Step, Relation]]:
    """How the step's call relates to earlier calls of its tool, newest first."""
    call, found = step.call, []
    in_batch = False
    for age, old in enumerate(earlier):
        if old.call.key == call.key:
            found.append((old, Relation.SAME))
        elif age < ALIKE_STEPS and not in_batch:
            relation = call.relation(old.call)
            # Page 3 follows page 2. That it also extends the call for the first page is no rewording.
            in_batch = age == 0 and relation is Relation.NEXT_ITEM
            if relation in (Relation.REPHRASED, Relation.TICKED) and _asks_the_same(step, old, relation):
                relation = Relation.REWORDED
            found.append((old, relation))
    return found


def _asks_the_same(step: Step, old: Step, relation: Relation) -> bool:
    """Whether the result shows that a call in other words was after the same thing as an earlier one."""
    # Many commands succeed in silence or with "ok", so those are too little to go on.
    if step.result.is_blank or step.result.is_receipt:
        return False
    return _is_fruitless(step) or (relation is Relation.REPHRASED and step.result.equals(old.result))


def _repeats(step: Step, old: Step, relation: Relation) -> bool:
    new, known = step.result, old.result
    if relation is Relation.SAME:
        # The numbers in a failure count here: five failing tests, then three, is progress.
        return new.equals(known) or new.failure_changes(known, step.call, old.call) == frozenset()
    if relation is not Relation.REWORDED:
        return False
    if new.is_receipt and not step.call.terms <= old.call.terms:
        return False  # Saving a little more than last time.
    return (new.is_miss and known.is_miss) or new.equals(known) or _fails_alike(step, old)


def _is_chore(step: Step, previous: Step) -> bool:
    """Whether a call that has had its old result again, after new work, is part of that work."""
    # Two pushes read alike but for their hashes, which show that each delivered something else.
    delivers = step.result.refusal is None and not step.result.is_identical(previous.result)
    return delivers or step.result.is_receipt or step.gap == previous.gap


def _is_fruitless(step: Step) -> bool:
    return step.result.is_miss or step.result.failure is not None


def _fails_alike(step: Step, old: Step) -> bool:
    changes = step.result.failure_changes(old.result, step.call, old.call)
    return changes is not None and all(word.isdigit() for word in changes)


def _same_refusal(step: Step, known: list[Step]) -> Step | None:
    if step.result.refusal is None or step.result.is_miss:
        return None
    return next((old for old in known if _fails_alike(step, old)), None)


def _is_similar(step: Step, alike: list[tuple[Step, Relation]]) -> bool:
    return step.result.failure is None and any(
        relation in (Relation.REWORDED, Relation.REPHRASED, Relation.REVISED)
        and not step.result.equals(old.result)
        and step.result.resembles(old.result)
        for old, relation in alike
    )
