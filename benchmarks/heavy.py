"""Do heavy bodies hold up the gateway's other clients, or fill its memory? Exits 1 on a miss.

    python benchmarks/heavy.py [delay] [sliding] [idle] [packed]

Each part starts a real `runcap gateway --keys`, whose key has `--models`, so a body is read for its model
as well as for its cost. The provider answers without parsing, so that it takes no core from the gateway.
Peak memory is read from /proc, which needs Linux.
"""

import asyncio
import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from proxies import serving
from workloads import MODEL

from runcap.testing import scratch

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MB = 10**6
ROUNDS = 3
SESSIONS = 300
RUNCAP = [sys.executable, "-m", "runcap"]
REPLY = {
    "type": "message",
    "model": MODEL,
    "content": [{"type": "text", "text": "Yes."}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 9, "output_tokens": 2},
}


def body_of(texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]
    return json.dumps({"model": MODEL, "max_tokens": 99, "messages": messages}).encode()


class Gateway:
    def __init__(self, session, process, url, key):
        self._session, self._process, self._url, self._key = session, process, url, key

    async def call(self, body, status=200, **headers):
        """The seconds that it took."""
        began = time.perf_counter()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["x-api-key"] = self._key
        async with self._session.post(f"{self._url}/v1/messages", data=body, headers=headers) as reply:
            text = await reply.text()
            assert reply.status == status, text
        return time.perf_counter() - began

    def memory(self, field="VmRSS"):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


async def delay(gateway):
    """Small requests go one after another for as long as the heavy one takes."""
    small, rounds = body_of(["Hi"]), []
    alone = statistics.median([await gateway.call(small) for _ in range(50)])
    for round_number in range(ROUNDS):
        body = body_of(f"{round_number} message {number}" for number in range(400_001))
        heavy, beside = asyncio.create_task(gateway.call(body)), []
        while not heavy.done():
            beside.append(await gateway.call(small))
            await asyncio.sleep(0.01)
        rounds.append((heavy.result(), max(beside), statistics.median(beside)))
    whole, longest, usual = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"A body of {len(body) / MB:.0f} MB took {whole:.2f} s. A small request took {alone * 1000:.0f} ms"
        f" alone; beside it, {usual * 1000:.0f} ms at the median and {longest * 1000:.0f} ms at worst."
    )
    return [("Longest small request, against the heavy one", longest / whole, 0.1)]


async def sliding(gateway):
    """Each call drops the two oldest messages of a history, and adds two."""
    texts = [f"Turn {turn}. {'word ' * 100}" for turn in range(9_101)]
    bodies = [body_of(texts[step : step + 9_001]) for step in range(0, 100, 2)]
    await gateway.call(body_of(["Hi"]))
    new = [await gateway.call(bodies[0], x_runcap_run=f"run-{number}") for number in range(5)]
    slid = [await gateway.call(body, x_runcap_run="run-4") for body in bodies[1:]]
    first, later = statistics.median(new), statistics.median(slid)
    size = f"{len(bodies[0]) / MB:.0f} MB"
    print(f"A history of {size} took {first * 1000:.0f} ms when new, and {later * 1000:.0f} ms as it slid.")
    return [("A sliding history, against a new one", later / first, 0.5)]


async def idle(gateway):
    await gateway.call(body_of(["Hi"]))
    before, sent = gateway.memory(), 0
    for session in range(SESSIONS):
        body = body_of(f"Session {session}, turn {turn}. {'word ' * 2000}" for turn in range(101))
        await gateway.call(body, x_runcap_run=f"session-{session}")
        sent += len(body)
    grown = gateway.memory() - before
    print(f"{SESSIONS} sessions sent {sent / MB:.0f} MB. Memory grew by {grown / MB:.0f} MB.")
    return [("Memory kept for idle sessions, against what they sent", grown / sent, 0.5)]


async def packed(gateway):
    """Each body would unpack to 4 GiB. The last asks for the largest window that zstd allows by default."""
    window = {zstd.CompressionParameter.window_log: 27}
    bodies = [
        ("gzip", "gzip", gzip.compress(b" " * 2**24) * 256),
        ("zstd", "zstd", zstd.compress(b" " * 2**24) * 256),
        ("zstd with a 128 MiB window", "zstd", zstd.compress(b" " * 2**29, options=window) * 8),
    ]
    await gateway.call(body_of(["Hi"]))
    before, rows = gateway.memory("VmHWM"), []
    for name, encoding, body in bodies:
        seconds = await gateway.call(body, 413, content_encoding=encoding)
        grown = gateway.memory("VmHWM") - before
        print(f"{name}: refused in {seconds:.2f} s, and the peak of memory rose by {grown / MB:.0f} MB.")
        rows.append((f"Rise in peak memory against the size limit, {name}", grown / 2**28, 0.6))
    return rows


@contextmanager
def gateway_to(upstream):
    with scratch('[[limits]]\nper = "day"\nusd = 1000000') as store:
        others = ("OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL")
        env = os.environ | dict.fromkeys(("ANTHROPIC_BASE_URL", *others), upstream)
        env["ANTHROPIC_API_KEY"] = "sk-benchmark-on-loopback-only"
        create = [*RUNCAP, "keys", "create", "ada", "--label", "user=ada", "--models", MODEL]
        key = subprocess.check_output(create, env=env, text=True).strip()
        with serving([*RUNCAP, "gateway", "--keys", "--port"], store.parent, env) as (process, url):
            yield process, url, key


async def answer(request):
    while await request.content.readany():
        pass
    return web.json_response(REPLY)


async def main(parts):
    provider, rows = web.ServerRunner(web.Server(answer, access_log=None)), []
    await provider.setup()
    await web.TCPSite(provider, "127.0.0.1", 0).start()
    for part in parts:
        with gateway_to(f"http://127.0.0.1:{provider.addresses[0][1]}") as started:
            async with aiohttp.ClientSession() as session:
                rows += await part(Gateway(session, *started))
    await provider.cleanup()
    for name, ratio, mark in rows:
        print(f"{name:<75} {ratio:5.2f}  (mark {mark}){'' if ratio <= mark else '  MISSED'}")
    return all(ratio <= mark for _, ratio, mark in rows)


if __name__ == "__main__":
    chosen = [
        part for part in (delay, sliding, idle, packed) if part.__name__ in sys.argv[1:] or not sys.argv[1:]
    ]
    sys.exit(not asyncio.run(main(chosen)))
