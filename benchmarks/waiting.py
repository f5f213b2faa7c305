"""What does it cost to wait for money? Each figure is a ratio from one run. Exits 1 on a miss.

    python benchmarks/waiting.py [CALLS]

The crowd is 3,000 calls gathered at once under a cap that has room for ten, against the same calls behind a
semaphore of ten. The siblings are four conversations that each ask for more output than the cap can pay for.
"""

import asyncio
import logging
import statistics
import subprocess
import sys
import time

import anthropic

import runcap
from runcap.testing import scratch

SETTINGS = "prices.model = { input = 0.01, output = 15, cache_write = 0.01 }"
SERVER = """
from runcap.testing import FakeProvider, Reply
script = lambda request: Reply("Yes.", delay=0.5 if request.output_cap > 16_000 else 0.02)
with FakeProvider(script, caching=False) as fake:
    print(fake.url, flush=True)
    input()
"""

logging.getLogger("runcap").setLevel(logging.ERROR)


async def ask(client, text, max_tokens):
    await client.messages.create(
        model="model", max_tokens=max_tokens, messages=[{"role": "user", "content": text}]
    )


async def crowd(client, calls, at_once):
    """CPU seconds a call, and the median latency of an unrelated run's calls meanwhile."""
    turns, latencies = asyncio.Semaphore(at_once), []

    async def one(number):
        async with turns:
            await ask(client, f"Item {number}", 16_000)

    async def gathered():
        async with runcap.cap(usd="2.60"):
            await asyncio.gather(*map(one, range(calls)))

    began, work = time.process_time(), asyncio.create_task(gathered())
    while not work.done():
        async with runcap.cap(usd=1):
            asked = time.monotonic()
            await ask(client, "Unrelated", 100)
            latencies.append(time.monotonic() - asked)
        await asyncio.wait([work], timeout=0.2)
    work.result()
    return (time.process_time() - began) / calls, statistics.median(latencies)


async def siblings(client, usd):
    async def converse(name):
        for step in range(6):
            await ask(client, f"Step {step} of {name}", 128_000)

    began = time.monotonic()
    async with runcap.cap(usd=usd):
        await asyncio.gather(*map(converse, "abcd"))
    return time.monotonic() - began


async def main(url, calls):
    async with runcap.guard(anthropic.AsyncAnthropic(base_url=url, api_key="none", timeout=600)) as client:
        await crowd(client, 20, 10)
        queued, gathered = await crowd(client, calls, 10), await crowd(client, calls, calls)
        rows = [
            ("Crowd: CPU a call, against a semaphore", gathered[0] / queued[0], 2),
            ("Crowd: an unrelated run's median latency, against the same", gathered[1] / queued[1], 2),
            (
                "Siblings: time under $1.75, against no cap",
                await siblings(client, 1.75) / await siblings(client, None),
                1.5,
            ),
        ]
    for name, ratio, mark in rows:
        print(f"{name:<60} {ratio:5.2f}  (mark {mark}){'' if ratio <= mark else '  MISSED'}")
    return all(ratio <= mark for _, ratio, mark in rows)


if __name__ == "__main__":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with scratch(SETTINGS), subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        try:
            met = asyncio.run(
                main(server.stdout.readline().strip(), int(sys.argv[1]) if sys.argv[1:] else 3_000)
            )
        finally:
            print(file=server.stdin, flush=True)
    sys.exit(not met)
