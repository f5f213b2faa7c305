"""`Agent`: the loop, its retries, its closing call and its checkpoints."""

from runcap.agent._agent import Agent, adapted, resumed_events, spec_of, started_events
from runcap.agent._checkpoint import stored_result, stored_setup
from runcap.agent._checks import complete_text
from runcap.agent._decisions import decide, undecided_calls
from runcap.agent._loading import load_agent
from runcap.agent._result import Event, PendingCall, Result, ToolResult

__all__ = [
    "Agent",
    "Event",
    "PendingCall",
    "Result",
    "ToolResult",
    "adapted",
    "complete_text",
    "decide",
    "load_agent",
    "resumed_events",
    "spec_of",
    "started_events",
    "stored_result",
    "stored_setup",
    "undecided_calls",
]
