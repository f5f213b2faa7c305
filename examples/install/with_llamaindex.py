# /// script
# dependencies = ["llama-index-core==0.14.26", "llama-index-llms-openai==0.9.1"]
# ///
"""A LlamaIndex agent, which streams."""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI
from sales_report import TASK, read_page

import runcap

runcap.install(usd=1)


async def main():
    agent = FunctionAgent(tools=[read_page], llm=OpenAI(model="gpt-6.1-sol"))
    return await agent.run(TASK, max_iterations=10_000)


print(asyncio.run(main()))
