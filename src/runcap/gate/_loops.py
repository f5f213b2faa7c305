"""Finding loops in the requests of code that runcap does not drive."""

import time
from weakref import WeakKeyDictionary

from runcap.loops import Detector, Policy, ToolRequest, detector
from runcap.wire import Conversation, Request, Turn

_detectors: WeakKeyDictionary[Conversation, Detector] = WeakKeyDictionary()


def loop_evidence(policy: Policy, request: Request) -> str | None:
    """Judge the steps that this request adds to its conversation, and give the evidence of a loop."""
    if policy == "off":
        return None
    is_new = request.conversation not in _detectors
    if is_new:
        _detectors[request.conversation] = detector(policy, can_block=False)
    watcher, evidence = _detectors[request.conversation], None
    # Of a history that arrives whole we know no times, and only its present state matters.
    now = None if is_new else time.time()
    for step in request.steps:
        if isinstance(step, Turn):
            if step.said is None:
                evidence = None if watcher.news(step.heard).is_fresh_start else evidence
                continue
            verdicts = [watcher.turn(step.said, step.heard, now)]
        else:
            call = ToolRequest(step.tool, step.args, now)
            verdicts = [watcher.before(call), watcher.after(call, step.result, step.is_error)]
        stops = (verdict.evidence for verdict in verdicts if verdict.action == "stop")
        evidence = next(stops, None if is_new else evidence)
    return evidence
