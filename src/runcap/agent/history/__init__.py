"""Writing an agent's history and requests, with one module for each API. The rest of `agent` names none."""

from runcap.agent.history._choice import WRITERS, ApiName, choose_writer, shares_client
from runcap.agent.history._encoder import BodyEncoder
from runcap.agent.history._neutral import Part
from runcap.agent.history._rewrite import Shortened, carry_over, shorten, size_of, tool_turns_size
from runcap.agent.history._schemas import arguments_schema
from runcap.agent.history._writer import Prompt, ToolAnswer, ToolSpec, Writer

__all__ = [
    "WRITERS",
    "ApiName",
    "BodyEncoder",
    "Part",
    "Prompt",
    "Shortened",
    "ToolAnswer",
    "ToolSpec",
    "Writer",
    "arguments_schema",
    "carry_over",
    "choose_writer",
    "shares_client",
    "shorten",
    "size_of",
    "tool_turns_size",
]
