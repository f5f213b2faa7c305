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
    return Detector() if policy == "off" else ProgressDetector(can_block)


class _StrictDetector(Detector):
    """`Strict`. Declared polls and turns without a call are not counted: the default rules judge them."""

    def __init__(self, policy: Strict, can_block: bool) -> None:
        self._policy = policy
        self._can_block = can_block
        self._counts: Counter[bytes] = Counter()
        self._default = ProgressDetector(can_block)

    def before(self, request: ToolRequest) -> Verdict:
        if request.polling or request.waits:
            return self._default.before(request)
        call = CallFingerprint(request.tool, request.args)
        self._counts[call.key] += 1
        count = self._counts[call.key]
        evidence = f"{call.tool} was asked for {count} times with the same arguments."
        if count >= self._policy.stop_at:
            return Verdict("stop", evidence)
        if count >= self._policy.block_at and self._can_block:
            return Verdict("block", f"{evidence} This call was not run. {INSTEAD}")
        return ALLOW

    def after(self, request: ToolRequest, result: str, is_error: bool | None) -> Verdict:
        if request.polling or request.waits:
            return self._default.after(request, result, is_error)
        self._default.note_work()
        return ALLOW

    def turn(self, said: str, heard: str, time: float | None = None) -> Verdict:
        return self._default.turn(said, heard, time)

    def news(self, text: str) -> Verdict:
        return self._default.news(text)
