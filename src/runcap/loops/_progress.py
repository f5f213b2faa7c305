"""The default policy: the rules that turn a history of steps into verdicts."""

from collections import Counter
from dataclasses import dataclass

from runcap.loops._calls import CallFingerprint
from runcap.loops._history import History, Novelty, Step
from runcap.loops._messages import RecentMessages
from runcap.loops._results import ResultFingerprint
from runcap.loops._values import ALLOW, Detector, ToolRequest, Verdict

# Calls a minute apart are an agent with slow steps. Waiting starts well beyond that.
PAUSE_SECONDS = 90
POLL_ALLOWANCE = 20
POLL_FIRST_GAP_SECONDS = 1.0
POLL_GAP_GROWTH = 1.5
POLL_LONGEST_GAP_SECONDS = 30.0
STALE_TURNS = 4
TURN_CALLS = 32
STALL_WINDOW_STEPS = 48

INSTEAD = "Use the result that you have, try a different approach, or answer now and say what is missing."


@dataclass(frozen=True)
class Thresholds:
    """The numbers that were chosen on recorded runs. The benchmark varies them; users do not."""

    circling: int = 3
    """Repeats in a row, all but one of them idle."""
    attempts: int = 4
    """Variations on one request that fail alike."""
    refusals: int = 9
    """Calls in a row, whatever their arguments, that fail alike."""
    stall: int = 10
    """Steps over old ground among the last STALL_WINDOW_STEPS."""


class ProgressDetector(Detector):
    def __init__(self, can_block: bool, thresholds: Thresholds | None = None) -> None:
        self._can_block = can_block
        self._limits = thresholds or Thresholds()
        self._history = History()
        self._talk = RecentMessages()
        self._stale_turns = 0
        self._turn = 0
        self._turn_start = 0
        self._answered = False
        self._asked_new = False
        self._time: float | None = None
        self._last_pause = -1
        self._waits: dict[bytes, float] = {}
        self._warned_turn: int | None = None

    def before(self, call: ToolRequest) -> Verdict:
        # Calls asked for at one moment are one turn. The bound is for a clock that stands still.
        together = call.time is not None and call.time == self._time
        if self._answered and not (together and self._history.count - self._turn_start < TURN_CALLS):
            self._turn += 1
            self._turn_start = self._history.count
            self._answered = self._asked_new = False
        if self._paused(call.time):
            self._last_pause = self._history.count
        ask = CallFingerprint(call)
        twin = self._history.last_of(ask)
        if twin is None:
            self._asked_new = True
            return ALLOW
        if self._is_poll(call, twin):
            return self._space_out(call, twin) if call.polling else ALLOW
        # Next to a new call, such as an edit, an old one may well get a new result.
        if not self._can_block or self._asked_new or twin.times < 2:
            return ALLOW
        # The call would get the same answer again, so judge it as if it had.
        step = self._history.read(ask, twin.answer, self._turn)
        verdict = self._judge(step)
        if verdict.action != "allow":
            self._answered = True
            self._history.add(step)
        return verdict

    def after(self, call: ToolRequest, result: str, is_error: bool | None) -> Verdict:
        self._answered = True
        step = self._history.read(CallFingerprint(call), ResultFingerprint(result, is_error), self._turn)
        step.ran_at = None if call.time is None else call.time + self._waits.pop(step.ask.key, 0)
        twin = self._history.last_of(step.ask)
        if twin and self._is_poll(call, twin):
            verdict = self._count_poll(step, twin)
        elif (verdict := self._judge(step)).action == "block":
            # It is too late to block, so this rung of the ladder passes in silence.
            verdict = ALLOW
        self._history.add(step)
        if self._history.last_new == step.index:
            self.note_work()
        if call.polling:
            # Whatever else repeats between two polls, such as a sleep, is part of the waiting.
            self._last_pause = self._history.count
        return verdict

    def turn(self, said: str, heard: str, time: float | None = None) -> Verdict:
        paused = self._paused(time)
        if paused:
            self._last_pause = self._history.count
        if not self._talk.is_stale(said, heard):
            # The user has asked for something, and may well want an old call made again.
            self._history.steps.clear()
            self.note_work()
            return ALLOW
        self._stale_turns += 1
        if self._stale_turns < (POLL_ALLOWANCE if paused else STALE_TURNS):
            return ALLOW
        return Verdict("stop", f"The last {self._stale_turns} exchanges of messages said nothing new.")

    def note_work(self) -> None:
        """Something new has happened, which forgives an earlier block and earlier small talk."""
        self._warned_turn = None
        self._stale_turns = 0

    def _judge(self, step: Step) -> Verdict:
        """The ladder. A plain repeat is blocked first; the slower patterns are evidence enough to stop."""
        if step.times < 3 or any(old.ask.key != step.ask.key for old in self._history.recent(2)):
            evidence = self._evidence(step)
            return Verdict("stop", evidence) if evidence else ALLOW
        evidence = f"{step.ask.tool} returned the same result twice in a row for these arguments."
        if self._warned_turn is not None and self._warned_turn < self._turn:
            return Verdict("stop", f"{evidence} The model kept asking for it.")
        self._warned_turn = self._turn
        return Verdict("block", f"{evidence} This call was not run. {INSTEAD}")

    def _evidence(self, step: Step) -> str:
        """Why the run is stuck as of this step, or nothing."""
        limits, tool = self._limits, step.ask.tool
        setbacks = sum(old.is_setback for old in self._history.recent(limits.attempts - 1))
        # A run that was getting nowhere just before these attempts is given one fewer.
        if step.attempts >= limits.attempts - (setbacks == limits.attempts - 1):
            outcome = "found nothing" if step.answer.is_miss else "failed in the same way"
            return f"{step.attempts} attempts at much the same call to {tool} {outcome}."
        if step.kind in (Novelty.NEW, Novelty.SIMILAR, Novelty.NEUTRAL):
            return ""
        streak = [old for old in [step, *self._history.since_new()] if old.kind is not Novelty.NEUTRAL]
        kinds = Counter(old.kind for old in streak)
        # The first failure is not in the streak, hence the one more.
        if (
            step.kind is Novelty.REFUSED
            and kinds[Novelty.REFUSED] + kinds[Novelty.IDLE] + 1 >= limits.refusals
        ):
            return f"{len(streak) + 1} calls in a row failed in the same way, whatever their arguments."
        repeats = [old for old in streak if old.kind is not Novelty.REFUSED]
        if step.kind is Novelty.IDLE and min(len(repeats), kinds[Novelty.IDLE] + 1) >= limits.circling:
            tools = ", ".join(sorted({old.ask.tool for old in repeats})[:5])
            return f"{len(repeats)} calls ({tools}) repeated or reworded others, with nothing new between."
        window = [step, *self._history.recent(STALL_WINDOW_STEPS - 1)]
        grounds = Counter(old.ground for old in window if old.is_old_ground)
        # Each ground counts twice at most, so coming back to one listing or one test never adds up.
        stalled = sum(min(2, count) for count in grounds.values()) >= limits.stall
        if stalled and step.is_old_ground and grounds[step.ground] >= 2:
            return (
                f"{grounds.total()} of the last {len(window)} calls went over old ground, "
                f"and {tool} has had the same outcome yet again."
            )
        return ""

    def _paused(self, time: float | None) -> bool:
        last, self._time = self._time, time
        return time is not None and last is not None and time - last >= PAUSE_SECONDS

    def _is_poll(self, call: ToolRequest, twin: Step) -> bool:
        if call.polling:
            # A status tool that is down is an outage like any other.
            return not twin.answer.is_error and twin.answer.chars > 0
        return self._last_pause > twin.index

    def _space_out(self, call: ToolRequest, twin: Step) -> Verdict:
        gap = min(
            POLL_FIRST_GAP_SECONDS * POLL_GAP_GROWTH ** min(twin.polls - 1, POLL_ALLOWANCE),
            POLL_LONGEST_GAP_SECONDS,
        )
        if call.time is not None and twin.ran_at is not None:
            gap = max(0.0, gap - max(0.0, call.time - twin.ran_at))
        self._waits[twin.ask.key] = gap
        return Verdict("allow", wait_seconds=gap)

    def _count_poll(self, step: Step, twin: Step) -> Verdict:
        if step.kind is Novelty.NEW and not (step.answer.is_miss and twin.answer.is_miss):
            return ALLOW
        step.kind, step.attempts = Novelty.NEUTRAL, 1
        if self._history.is_idle(twin):
            step.polls = twin.polls + 1
        if step.polls < POLL_ALLOWANCE:
            return ALLOW
        return Verdict("stop", f"{step.ask.tool} was polled {step.polls} times and nothing changed.")
