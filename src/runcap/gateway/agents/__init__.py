"""The coding agents that `exec` knows: how each is found in a command, and pointed at the gateway."""

from runcap.gateway.agents._claude import claude_variables
from runcap.gateway.agents._find import AGENTS, assignments, find_agent, mentioned_agents
from runcap.gateway.agents._launch import CodingAgent, Launch, output_tokens_for

__all__ = [
    "AGENTS",
    "CodingAgent",
    "Launch",
    "assignments",
    "claude_variables",
    "find_agent",
    "mentioned_agents",
    "output_tokens_for",
]
