"""The coding agents that `exec` knows: how each is found in a command, and pointed at the gateway."""

from runcap.gateway.agents._claude import CLAUDE, claude_variables
from runcap.gateway.agents._find import AGENTS, Mention, find_agent, mentioned_agents
from runcap.gateway.agents._launch import CodingAgent, Launch

__all__ = [
    "AGENTS",
    "CLAUDE",
    "CodingAgent",
    "Launch",
    "Mention",
    "claude_variables",
    "find_agent",
    "mentioned_agents",
]
