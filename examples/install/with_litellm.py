# /// script
# dependencies = ["litellm==1.114.2"]
# ///
"""LiteLLM's router, async and streaming, with a fallback on another provider."""

import asyncio
import json

import litellm
from sales_report import SCHEMA, TASK, read_page

import runcap

runcap.install(usd=1)

router = litellm.Router(
    model_list=[
        {"model_name": "main", "litellm_params": {"model": "anthropic/claude-opus-5-5"}},
        {"model_name": "spare", "litellm_params": {"model": "openai/gpt-6.1-sol"}},
    ],
    fallbacks=[{"main": ["spare"]}],
    num_retries=0,
)
tools = [{"type": "function", "function": {"name": "read_page", "parameters": SCHEMA}}]


async def main():
    messages = [{"role": "user", "content": TASK}]
    while True:
        stream = await router.acompletion("main", messages, tools=tools, max_tokens=1024, stream=True)
        message = litellm.stream_chunk_builder([chunk async for chunk in stream]).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump())
        for call in message.tool_calls:
            page = read_page(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": page})


print(asyncio.run(main()))
