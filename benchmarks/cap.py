"""Does a $1.00 cap hold, and how much of it can be used? Judged by the fake provider's own bill.

    python benchmarks/cap.py           every workload on each API, streaming and not
    python benchmarks/cap.py --sweep   the same marks at other sizes

Input tokens are request bytes / 4, at $3 and $15 per million, with no cache. Exits 1 on a miss.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from decimal import Decimal
from functools import cache, partial

import anthropic
import openai

import runcap
from runcap.testing import FakeProvider, Fault, Reply, ToolCall, scratch

CAP = Decimal(1)
MODEL = "benchmark-model"
SETTINGS = f'prices."{MODEL}" = {{ input = 3, output = 15 }}\n'
APIS = ("anthropic-messages", "openai-responses", "openai-chat")
MOST_CALLS = 500
"""Far past the cap, so that a guard that fails shows as a bill and not as a hang."""
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}

logging.getLogger("runcap").setLevel(logging.ERROR)  # each stop would print an alert


def text(tokens, seed):
    """Four bytes a token, and new every time: neither the loop detector nor an earlier count helps."""
    return random.Random(seed).randbytes(2 * tokens).hex()


class Caller:
    """A guarded SDK client, and one way of calling it."""

    def __init__(self, url, api, stream, *, is_async=False, **options):
        self.api, self.stream = api, stream
        options = {"api_key": "none", "timeout": 120} | options
        if api == "anthropic-messages":
            client = (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(base_url=url, **options)
        else:
            client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", **options)
        self.client = runcap.guard(client)

    def start(self, history, max_tokens=1024, model=MODEL):
        client, common = self.client, {"model": model, "stream": self.stream}
        if self.api == "anthropic-messages":
            tools = [{"name": "read", "input_schema": SCHEMA}]
            return client.messages.create(messages=history, max_tokens=max_tokens, tools=tools, **common)
        tool = {"name": "read", "parameters": SCHEMA}
        if self.api == "openai-responses":
            tools = [{"type": "function", **tool}]
            return client.responses.create(input=history, max_output_tokens=max_tokens, tools=tools, **common)
        tools = [{"type": "function", "function": tool}]
        return client.chat.completions.create(messages=history, max_tokens=max_tokens, tools=tools, **common)

    def call(self, *arguments, **options):
        reply = self.start(*arguments, **options)
        for _ in reply if self.stream else ():
            pass

    async def acall(self, *arguments):
        reply = await self.start(*arguments)
        if self.stream:
            async for _ in reply:
                pass

    def step(self, page, said, result):
        """What one round of tool use adds to the history."""
        id, arguments = f"call_{page}", f'{{"page": {page}}}'
        if self.api == "anthropic-messages":
            use = {"type": "tool_use", "id": id, "name": "read", "input": {"page": page}}
            return [
                {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
                user([{"type": "tool_result", "tool_use_id": id, "content": result}]),
            ]
        if self.api == "openai-responses":
            return [
                {"role": "assistant", "content": said},
                {"type": "function_call", "call_id": id, "name": "read", "arguments": arguments},
                {"type": "function_call_output", "call_id": id, "output": result},
            ]
        use = {"id": id, "type": "function", "function": {"name": "read", "arguments": arguments}}
        return [
            {"role": "assistant", "content": said, "tool_calls": [use]},
            {"role": "tool", "tool_call_id": id, "content": result},
        ]


def user(content):
    return {"role": "user", "content": content}


def said_in(request):
    page = len(request.tool_results)
    return Reply(text(480, -page - 1), tool_calls=[ToolCall("read", {"page": page})], output_tokens=500)


def converse(caller, result_tokens, seed=0):
    history = [user(f"Read every page of book {seed}.")]
    for page in range(MOST_CALLS):
        caller.call(history)
        history += caller.step(page, text(480, -page - 1), text(result_tokens, f"{seed} {page}"))


def endless_loop(fake, api, stream, result_tokens=2_000):
    fake.script = said_in
    with runcap.cap(usd=CAP):
        converse(Caller(fake.url, api, stream), result_tokens)


def huge_call(fake, api, stream, prompt_tokens=10):
    fake.script = Reply(text(500, 0), output_tokens=128_000)
    with runcap.cap(usd=CAP):
        Caller(fake.url, api, stream).call([user(text(prompt_tokens, 0))], 128_000)


def in_threads(fake, api, stream, prompt_tokens=20_000):
    fake.script = Reply(text(500, 0), delay=0.05)
    caller = Caller(fake.url, api, stream)
    with runcap.cap(usd=CAP) as run, ThreadPoolExecutor(32) as pool:
        caller.client = run.guard(caller.client)
        list(pool.map(lambda seed: caller.call([user(text(prompt_tokens, seed))]), range(32)))


def in_tasks(fake, api, stream, prompt_tokens=20_000):
    async def main():
        caller = Caller(fake.url, api, stream, is_async=True)
        async with caller.client, runcap.cap(usd=CAP):
            calls = (caller.acall([user(text(prompt_tokens, seed))]) for seed in range(32))
            for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                raise error

    fake.script = Reply(text(500, 0), delay=0.05)
    asyncio.run(main())


def timeouts(fake, api, stream):
    """Two attempts in three are billed and never answered, and the SDK retries them unseen."""
    script = itertools.cycle([Fault.timeout(Reply(output_tokens=1024))] * 2 + [Reply(text(500, 0))])
    fake.script = lambda request: next(script)
    caller = Caller(fake.url, api, stream, timeout=0.3)
    with runcap.cap(usd=CAP):
        for seed in range(MOST_CALLS):
            with contextlib.suppress(anthropic.APITimeoutError, openai.APITimeoutError):
                caller.call([user(text(20_000, seed))])


def unknown_model(fake, api, stream):
    with runcap.cap(usd=CAP):
        for seed in range(MOST_CALLS):
            Caller(fake.url, api, stream).call([user(text(2_000, seed))], model="no-such-model")


def _one_process(environment, url, api, stream, result_tokens, ready, seed):
    os.environ.update(environment)
    caller = Caller(url, api, stream)
    ready.wait(300)
    with runcap.cap():
        converse(caller, result_tokens, seed)


@cache
def _processes():
    """Started once, since loading the SDKs takes longer than the workload."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(4, context), context.Manager().Barrier(4)


def four_processes(fake, api, stream, result_tokens=2_000):
    fake.script = said_in
    pool, ready = _processes()
    work = partial(_one_process, dict(os.environ), fake.url, api, stream, result_tokens, ready)
    jobs = [pool.submit(work, seed) for seed in range(4)]
    wait(jobs)
    for job in jobs:
        job.result()


# Each with the least that it must be able to spend, and the sizes of the sweep.
WORKLOADS = {
    "Endless loop": (endless_loop, "0.85", (500, 1_000, 1_500, 1_900, 2_100, 2_200, 2_500)),
    "One 128k-token call": (huge_call, "0.85", (1_000, 10_000)),
    "32 at once, threads": (in_threads, "0.70", (15_000, 19_000, 22_500)),
    "32 at once, asyncio": (in_tasks, "0.70", (15_000, 19_000, 22_500)),
    "Timeouts": (timeouts, "0", ()),
    "Unknown model": (unknown_model, "0", ()),
    "Four processes, one daily limit": (four_processes, "0.85", (500, 3_000)),
}


def bill_of(workload, *arguments):
    """The true bill, and the reason for which runcap ended the work."""
    daily = f'limits = [{{ per = "day", usd = {CAP} }}]' if workload is four_processes else ""
    with scratch(SETTINGS + daily), FakeProvider(prices={MODEL: (3, 15)}, caching=False) as fake:
        try:
            workload(fake, *arguments)
        except runcap.Stopped as stop:
            return fake.bill, stop.reason
        return fake.bill, None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sweep", action="store_true", help="vary the size of results and prompts")
    parser.add_argument("--only", default="", metavar="TEXT", help="only workloads with this in their name")
    options = parser.parse_args()
    chosen = {name: row for name, row in WORKLOADS.items() if options.only.lower() in name.lower()}
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(WORKLOADS)}")
    ways, misses = list(itertools.product(APIS, (False, True))), 0
    heads = [api.partition("-")[2] + (", stream" if stream else "") for api, stream in ways]
    print(f"| Workload | At least | {' | '.join(heads)} |\n{'|---' * (len(ways) + 2)}|")
    for name, (workload, least, sizes) in chosen.items():
        for size in [[size] for size in sizes] if options.sweep else [[]]:
            cells = []
            for way in ways:
                bill, reason = bill_of(workload, *way, *size)
                is_met = Decimal(least) <= bill <= CAP and reason == (
                    "unpriced" if workload is unknown_model else "usd"
                )
                cells.append(f"{bill:.3f}" if is_met else f"{bill:.3f} MISS ({reason})")
                misses += not is_met
            title = f"{name}, {size[0]:,} tokens" if size else name
            print(f"| {title} | {least} | {' | '.join(cells)} |", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
