# /// script
# dependencies = ["smolagents[litellm]==1.26.0"]
# ///
"""A smolagents agent, on LiteLLM's sync client."""

from sales_report import TASK, read_page
from smolagents import LiteLLMModel, ToolCallingAgent, tool

import runcap

runcap.install(usd=1)

model = LiteLLMModel("openai/gpt-6.1-sol", drop_params=True)
print(ToolCallingAgent([tool(read_page)], model, max_steps=10_000, verbosity_level=0).run(TASK))
