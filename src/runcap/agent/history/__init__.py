"""Writing an agent's history and requests, with one module for each API. The rest of `agent` names none."""

from runcap.agent.history._choice import WRITERS, ApiName, choose_writer
from runcap.agent.history._encoder import BodyEncoder
from runcap.agent.history._writer import Prompt, ToolAnswer, ToolSpec, Writer

__all__ = ["WRITERS", "ApiName", "BodyEncoder", "Prompt", "ToolAnswer", "ToolSpec", "Writer", "choose_writer"]
