# /// script
# dependencies = ["pydantic-ai-slim[openai]==2.82.0"]
# ///
"""A Pydantic AI agent, on OpenAI's Responses API."""

from pydantic_ai import Agent, UsageLimits
from sales_report import TASK, read_page

import runcap

runcap.install(usd=1)

agent = Agent("openai-responses:gpt-6.1-sol", tools=[read_page])
print(agent.run_sync(TASK, usage_limits=UsageLimits(request_limit=None)).output)
