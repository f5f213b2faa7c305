# /// script
# dependencies = ["google-genai==3.12.0"]
# ///
"""Gemini's automatic function calling, on the async client."""

import asyncio

from google import genai
from sales_report import TASK, read_page

import runcap

runcap.install(usd=1)


async def main():
    config = {"tools": [read_page], "automatic_function_calling": {"maximum_remote_calls": 10_000}}
    async with genai.Client().aio as client:
        chat = client.chats.create(model="gemini-4-argon", config=config)
        return (await chat.send_message(TASK)).text


print(asyncio.run(main()))
