"""The detector that each policy stands for."""

import json
from collections import Counter

from runcap.loops._values import ALLOW, Call, Policy, Strict, Verdict, check_policy


class Detector:
    """Judges the steps of one conversation, in order. This base allows everything."""

    def before(self, call: Call) -> Verdict:
        """Judge a call before it runs. Asked once for every call that the model requests."""
        return ALLOW

    def after(self, call: Call, result: str, is_error: bool | None) -> Verdict:
        """Judge a call that ran: allow or stop."""
        return ALLOW

    def turn(self, said: str, heard: str, time: float | None = None) -> Verdict:
        """Judge a model turn with no tool call, and the message that answered it: allow or stop."""
        return ALLOW


def _key(call: Call) -> str:
    return "".join(json.dumps([call.tool, call.args], sort_keys=True).casefold().split())


class _Counting(Detector):
    def __init__(self, policy: Strict, can_block: bool) -> None:
        self._policy, self._can_block = policy, can_block
        self._counts: Counter[str] = Counter()

    def before(self, call: Call) -> Verdict:
        self._counts[_key(call)] += 1
        count = self._counts[_key(call)]
        evidence = f"{call.tool} was called {count} times with the same arguments."
        if count >= self._policy.stop_at:
            return Verdict("stop", evidence)
        if count >= self._policy.block_at and self._can_block:
            return Verdict("block", f"{evidence} Use the earlier result.")
        return ALLOW


class _Repeats(Detector):
    def __init__(self, can_block: bool) -> None:
        self._can_block = can_block
        self._last = ("", "")
        self._streak = self._blocks = 0

    def before(self, call: Call) -> Verdict:
        if call.polling or self._streak < 2 or _key(call) != self._last[0]:
            return ALLOW
        self._blocks += 1
        evidence = f"{call.tool} returned the same result twice in a row."
        if self._blocks > 1:
            return Verdict("stop", evidence)
        return Verdict("block", f"{evidence} Try something else.") if self._can_block else ALLOW

    def after(self, call: Call, result: str, is_error: bool | None) -> Verdict:
        if (_key(call), result) != self._last:
            self._last, self._streak, self._blocks = (_key(call), result), 0, 0
        self._streak += 1
        return ALLOW


def detector(policy: Policy, *, can_block: bool = True) -> Detector:
    """A new detector. With `can_block=False` it answers only allow or stop."""
    policy = check_policy(policy)
    if isinstance(policy, Strict):
        return _Counting(policy, can_block)
    return _Repeats(can_block) if policy == "progress" else Detector()
