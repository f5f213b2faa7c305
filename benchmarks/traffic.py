"""Replay recorded provider traffic through a guarded client, and check runcap's counts and holds.

    RUNCAP_TRAFFIC=folder python benchmarks/traffic.py

The folder holds a gzipped JSON Lines file for each API; docs/prices.md describes the records. The
client's transport answers from the recording, so nothing is sent.
The exit status is 1 if a mark is missed.
"""

import base64
import gzip
import json
import os
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import genai_prices
import httpx2

import runcap

Record = dict[str, Any]

CAP_FIELDS = {
    "anthropic-messages": "max_tokens",
    "openai-chat": "max_completion_tokens",
    "openai-responses": "max_output_tokens",
    "gemini": "generationConfig.maxOutputTokens",
    "bedrock-invoke": "max_tokens",
    "bedrock-converse": "inferenceConfig.maxTokens",
}
# For each group: its files, and the marks for exact counts and for bounded text-only calls.
GROUPS = {
    "Anthropic, OpenAI and compatible hosts": (
        ("anthropic-messages", "openai-chat", "openai-responses"),
        0.995,
        0.97,
    ),
    "Gemini and Vertex": (("gemini",), 0.99, 0.95),
    "Bedrock": (("cloud",), 0.99, 0.95),
}
PROVIDERS = {
    r"api\.anthropic\.com": "anthropic",
    r"api\.openai\.com": "openai",
    r".*\.googleapis\.com": "google",
    r"bedrock-runtime\..*": "aws",
}
ROUTERS = {"openrouter.ai"}
CHUNK_BYTES = 509
SETTINGS = """
[prices."*"]
input = 3
output = 15

[breaker]
failures = 1_000_000
"""


@dataclass
class Replay:
    record: Record
    call: Any = None
    refusal: str | None = None

    @property
    def is_exact(self) -> bool:
        """Judged by the counts that come with the recording, which runcap had no part in."""
        call, usage = self.call, self.record["usage"]
        counted = call.input_tokens, call.cache_read_tokens, call.cache_write_tokens, call.output_tokens
        return counted == tuple(
            usage[k] for k in ("input_total", "cache_read", "cache_write", "output_total")
        )

    @property
    def usd(self) -> Decimal:
        """The larger of runcap's charge and what genai-prices' calculator makes of the recording."""
        usage, provider = self.record["usage"], provider_of(self.record["host"])
        if not (usage and provider):
            return self.call.usd
        tokens = genai_prices.Usage(
            input_tokens=usage["input_total"],
            cache_read_tokens=usage["cache_read"],
            cache_write_tokens=usage["cache_write"],
            output_tokens=usage["output_total"],
        )
        try:
            listed = genai_prices.calc_price(tokens, model_of(self.record), provider_id=provider)
        except LookupError:
            return self.call.usd
        return max(self.call.usd, listed.total_price)


def provider_of(host: str) -> str | None:
    return next((name for pattern, name in PROVIDERS.items() if re.fullmatch(pattern, host)), None)


def model_of(record: Record) -> str:
    in_path = re.search(r"/models/([^:]+):|/model/(.+)/", unquote(record["path"]))
    return (in_path[1] or in_path[2]) if in_path else record["request"]["model"]


def load(folder: Path, files: tuple[str, ...]) -> list[list[Record]]:
    """The recordings, each a list of exchanges in order."""
    records = []
    for name in files:
        with gzip.open(folder / f"{name}.jsonl.gz") as lines:
            records += map(json.loads, lines)
    records.sort(key=lambda record: (record["conversation"], record["index"]))
    return [list(group) for _, group in groupby(records, lambda record: record["conversation"])]


def tightened(record: Record) -> Record:
    """The request, with no more room for output than it used."""
    body = dict(record["request"])
    if record["usage"]:
        own = next((name for name in ("max_tokens", "max_tokens_to_sample") if name in body), None)
        outer, _, field = (own or CAP_FIELDS[record["api"]]).rpartition(".")
        cap = {field: max(record["usage"]["output_total"], 1)}
        body.pop("max_completion_tokens", None)
        body |= {outer: (body.get(outer) or {}) | cap} if outer else cap
    return body


def replay(record: Record, run: Any) -> Replay:
    def answer(request: httpx2.Request) -> httpx2.Response:
        binary = record.get("response_base64")
        data = base64.b64decode(binary) if binary else record["response"].encode()
        headers = {"content-type": "text/event-stream" if record["stream"] else "application/json"}
        chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
        return httpx2.Response(record["status"], headers=headers | record["response_headers"], content=chunks)

    with httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False) as client:
        try:
            runcap.guard(client).post(f"https://{record['host']}{record['path']}", json=tightened(record))
        except runcap.Stopped as stop:
            return Replay(record, refusal=str(stop.reason))
    return Replay(record, run.calls[-1])


def replay_all(runs: list[list[Record]]) -> list[Replay]:
    replays = []
    for records in runs:
        with runcap.cap(usd=100_000, loops="off") as run:
            replays += [replay(record, run) for record in records]
    return replays


def share(label: str, good: int, total: int, mark: float) -> bool:
    print(f"  {label}: {good:,} of {total:,} ({good / max(total, 1):.2%}; the mark is {mark:.1%})")
    return total > 0 and good >= mark * total


def report(title: str, replays: list[Replay], min_exact: float, min_bounded: float) -> bool:
    sent = [one for one in replays if one.call]
    refused = Counter(one.refusal for one in replays if one.refusal)
    print(f"{title}: {len(replays):,} exchanges, refused: {dict(refused)}")

    counted = [one for one in sent if one.record["usage"]]
    inexact = [one for one in counted if not one.is_exact]
    bounded = [one for one in sent if one.call.bounded]
    over = [one for one in bounded if one.usd > one.call.held_usd]
    text = [one for one in sent if "text-only" in one.record["tags"] and one.record["host"] not in ROUTERS]
    met = [
        share("Exact token counts", len(counted) - len(inexact), len(counted), min_exact),
        share("Bounded calls within their hold", len(bounded) - len(over), len(bounded), 1),
        share(
            "Text-only calls that are bounded", sum(one.call.bounded for one in text), len(text), min_bounded
        ),
    ]
    unbounded = [one for one in sent if not one.call.bounded]
    excess = [one.usd / one.call.held_usd for one in unbounded if one.usd > one.call.held_usd > 0]
    print(f"  Unbounded calls above their hold: {len(excess)} of {len(unbounded)}", end="")
    print(f", by up to {max(excess):.1f} times" if excess else "")
    for label, misses in (("inexact", inexact), ("above its hold", over)):
        for one in misses:
            print(f"    {label}: {one.record['id']} at {one.record['host']}, {one.record['tags']}")
    return all(met)


def main() -> int:
    folder = os.environ.get("RUNCAP_TRAFFIC")
    if not folder or not Path(folder).is_dir():
        sys.exit("Set RUNCAP_TRAFFIC to the folder of recordings. docs/prices.md describes it.")
    met = []
    with tempfile.TemporaryDirectory() as scratch:
        settings = Path(scratch, "runcap.toml")
        settings.write_text(SETTINGS)
        os.environ.update(
            RUNCAP_STORE=f"{scratch}/store.db", RUNCAP_CONFIG=str(settings), XDG_CONFIG_HOME=scratch
        )
        for group, (files, *marks) in GROUPS.items():
            recordings = load(Path(folder), files)
            # Alone first, and backwards: the process remembers stored history from one run to the next.
            alone = [[record] for records in recordings for record in reversed(records)]
            met.append(report(f"{group}, each exchange in a run of its own", replay_all(alone), *marks))
            met.append(report(f"{group}, each recording in one run", replay_all(recordings), *marks))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
