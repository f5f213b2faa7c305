"""Test agents with no key, no network and no bill to pay."""

from runcap.testing._check_tools import check_tools
from runcap.testing._provider import FakeProvider
from runcap.testing._record import Request, ToolResult
from runcap.testing._scratch import scratch
from runcap.testing._script import Fault, Reply, ToolCall

__all__ = ["FakeProvider", "Fault", "Reply", "Request", "ToolCall", "ToolResult", "check_tools", "scratch"]
