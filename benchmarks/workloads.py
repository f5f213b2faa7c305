"""The programs that speed.py measures, each in a process of its own: `python workloads.py NAME SIZE`.

Each warms up first, so that imports are left out, and prints its CPU seconds and its growth in memory.
The peers' environment has no runcap, so nothing is imported at the top that both do not have.
"""

import asyncio
import gc
import json
import os
import resource
import sys
import time

MODEL = "claude-opus-5-5"
MAX_TOKENS = 1024
TOOL = {
    "name": "read",
    "description": "Read a page.",
    "input_schema": {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]},
}
FILLER = "".join(f"Row {row} of page PAGE: {row * 37} units were sold.\n" for row in range(250))


def read(page: int) -> str:
    """Read a page."""
    return FILLER.replace("PAGE", str(page))[: int(os.environ.get("RESULT_CHARS", 8000))]


def converse(client, steps):
    """The cheapest loop that the SDK allows: its history is plain dicts."""
    messages = [{"role": "user", "content": f"steps {steps}"}]
    while True:
        reply = client.messages.create(
            model=MODEL,
            max_tokens=MAX_TOKENS,
            tools=[TOOL],
            messages=messages,
            cache_control={"type": "ephemeral"},
        )
        if reply.stop_reason != "tool_use":
            return
        [call] = reply.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": read(**call.input)}
        messages += [
            {"role": "assistant", "content": [call.to_dict()]},
            {"role": "user", "content": [result]},
        ]


def bare():
    import anthropic

    client = anthropic.Anthropic()
    return lambda steps: converse(client, steps)


def guard():
    import anthropic

    import runcap

    client = runcap.guard(anthropic.Anthropic())

    def run(steps):
        with runcap.cap(usd=10_000):
            converse(client, steps)

    return run


def install():
    import anthropic

    import runcap

    runcap.install(usd=10_000)
    client = anthropic.Anthropic()
    return lambda steps: converse(client, steps)


def new_agent(tool):
    import runcap

    budget = runcap.Budget(usd=10_000, steps=10_000, seconds=3600)
    return runcap.Agent(MODEL, tools=[tool], budget=budget, request={"max_tokens": MAX_TOKENS})


def agent():
    reader = new_agent(read)
    return lambda steps: reader.run(f"steps {steps}").raise_for_status()


def pydantic_ai():
    from pydantic_ai import Agent, UsageLimits

    reader = Agent(f"anthropic:{MODEL}", tools=[read], model_settings={"max_tokens": MAX_TOKENS})
    return lambda steps: reader.run_sync(f"steps {steps}", usage_limits=UsageLimits(request_limit=None))


def langchain():
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    reader = create_agent(ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS), [read])
    return lambda steps: reader.invoke({"messages": f"steps {steps}"}, {"recursion_limit": 10_000})


def at_once():
    """Three steps each. Every run waits in its first tool for all the others, so all are live together."""

    async def run(count):
        everyone = asyncio.Barrier(count)

        async def read(page: int) -> str:
            if page == 1:
                await everyone.wait()
            return f"Page {page}"

        reader = new_agent(read)
        for result in await asyncio.gather(*(reader.arun("steps 3") for _ in range(count))):
            result.raise_for_status()

    return lambda count: asyncio.run(run(count))


def relay():
    """A proxy that does nothing else, on the port that it is given."""
    import aiohttp
    from aiohttp import web

    async def serve(port):
        async def forward(request):
            headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
            async with session.post(request.path, data=await request.read(), headers=headers) as reply:
                if reply.content_type == "application/json":
                    return web.Response(body=await reply.read(), content_type=reply.content_type)
                response = web.StreamResponse(headers={"content-type": reply.content_type})
                await response.prepare(request)
                while chunk := await reply.content.readany():
                    await response.write(chunk)
                return response

        async with aiohttp.ClientSession(os.environ["ANTHROPIC_BASE_URL"]) as session:
            runner = web.ServerRunner(web.Server(forward, access_log=None))
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", port).start()
            await asyncio.Event().wait()

    asyncio.run(serve(int(sys.argv[2])))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(8192, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), hard)
    )
    work = globals()[sys.argv[1]]()
    work(3)
    gc.collect()  # imports leave a full collection due, which would land in the measurement
    memory, cpu = peak_bytes(), time.process_time()
    work(int(sys.argv[2]))
    print(json.dumps({"cpu": time.process_time() - cpu, "memory": peak_bytes() - memory}))
