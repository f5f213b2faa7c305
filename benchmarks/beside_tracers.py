# /// script
# dependencies = [
#     "boto3==1.45.8",
#     "httpx==0.29.0",
#     "opentelemetry-instrumentation-aiohttp-client==0.66b1",
#     "opentelemetry-instrumentation-botocore==0.66b1",
#     "opentelemetry-instrumentation-httpx==0.66b1",
#     "opentelemetry-instrumentation-requests==0.66b1",
#     "opentelemetry-instrumentation-threading==0.66b1",
#     "opentelemetry-sdk",
#     "requests",
#     "sentry-sdk",
# ]
# ///
"""Checks runcap beside OpenTelemetry and Sentry. The argument says which patches first: runcap or tracers."""

import asyncio
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import boto3
import httpx
import requests
import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.botocore import BotocoreInstrumentor
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import runcap

URL = f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages"
BODY = {"model": "claude-opus-5-5", "max_tokens": 1024, "messages": [{"role": "user", "content": "Hello"}]}
INSTRUMENTORS = [
    AioHttpClientInstrumentor(),
    BotocoreInstrumentor(),
    HTTPXClientInstrumentor(),
    RequestsInstrumentor(),
    ThreadingInstrumentor(),
]
spans, transactions = InMemorySpanExporter(), []


def start_tracers():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    for instrumentor in INSTRUMENTORS:
        instrumentor.instrument()
    # Each transaction is kept here and dropped, so nothing is sent.
    sentry_sdk.init(
        "http://key@127.0.0.1:9/1",
        traces_sample_rate=1,
        before_send_transaction=lambda event, hint: transactions.append(event),
        send_client_reports=False,
    )


async def async_calls():
    async with httpx.AsyncClient() as client, aiohttp.ClientSession() as session:
        await client.post(URL, json=BODY)
        async with session.post(URL, json=BODY) as response:
            await response.json()


def five_calls():
    thread = threading.Thread(target=lambda: httpx.post(URL, json=BODY))
    thread.start()
    thread.join()
    with ThreadPoolExecutor() as pool:
        pool.submit(requests.post, URL, json=BODY).result()
    asyncio.run(async_calls())
    messages = [{"role": "user", "content": [{"text": "Hello"}]}]
    boto3.client("bedrock-runtime").converse(modelId="us.anthropic.claude-opus-5-5", messages=messages)


for start in (runcap.install, start_tracers) if sys.argv[1] == "runcap" else (start_tracers, runcap.install):
    start()
with runcap.cap(usd=1) as run, sentry_sdk.start_transaction(name="work"):
    five_calls()
theirs = [span for span in spans.get_finished_spans() if span.instrumentation_scope.name != "runcap"]
assert (run.steps, len(theirs)) == (5, 5), (run.steps, theirs)
assert sum(span["op"] == "http.client" for span in transactions[0]["spans"]) >= 4, transactions

for instrumentor in INSTRUMENTORS:
    instrumentor.uninstrument()
spans.clear()
with runcap.cap(usd=1) as run:
    five_calls()
assert run.steps == 5
assert all(span.instrumentation_scope.name == "runcap" for span in spans.get_finished_spans())
