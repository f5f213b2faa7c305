"""The detector that each policy stands for."""

from collections import Counter

from runcap.loops._calls import CallFingerprint
from runcap.loops._progress import INSTEAD, ProgressDetector
from runcap.loops._values import ALLOW, Detector, Policy, Strict, ToolRequest, Verdict, check_policy


def detector(policy: Policy, *, can_block: bool = True) -> Detector:
    """A new detector for one conversation. With `can_block=False` it answers only allow or stop.

    It reads no clock and no random source, so the same steps always rebuild the same state.
    """
    policy = check_policy(policy)
    if isinstance(policy, Strict):
        return _StrictDetector(policy, can_block)
    return ProgressDetector(can_block) if policy == "progress" else Detector()


class _StrictDetector(Detector):
    """`Strict`. Declared polls and turns without a call are not counted: the default rules judge them."""

    def __init__(self, policy: Strict, can_block: bool) -> None:
        self._policy = policy
        self._can_block = can_block
        self._counts: Counter[bytes] = Counter()
        self._default = ProgressDetector(can_block)

    def before(self, call: ToolRequest) -> Verdict:
        if call.polling:
            return self._default.before(call)
        ask = CallFingerprint(call)
        self._counts[ask.key] += 1
        count = self._counts[ask.key]
        evidence = f"{ask.tool} was asked for {count} times with the same arguments."
        if count >= self._policy.stop_at:
            return Verdict("stop", evidence)
        if count >= self._policy.block_at and self._can_block:
            return Verdict("block", f"{evidence} This call was not run. {INSTEAD}")
        return ALLOW

    def after(self, call: ToolRequest, result: str, is_error: bool | None) -> Verdict:
        if call.polling:
            return self._default.after(call, result, is_error)
        self._default.note_work()
        return ALLOW

    def turn(self, said: str, heard: str, time: float | None = None) -> Verdict:
        return self._default.turn(said, heard, time)
