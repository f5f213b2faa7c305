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
#     "sentry-sdk==3.1.0",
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
spans, sent_to_sentry = InMemorySpanExporter(), []


class KeptHere(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        sent_to_sentry.append(envelope.serialize())


def start_tracers():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    for instrumentor in INSTRUMENTORS:
        instrumentor.instrument()
    sentry_sdk.init("http://key@127.0.0.1:9/1", traces_sample_rate=1, transport=KeptHere)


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
with runcap.cap(usd=1) as run, sentry_sdk.traces.start_span(name="work"):
    five_calls()
theirs = [span for span in spans.get_finished_spans() if span.instrumentation_scope.name != "runcap"]
assert (run.steps, len(theirs)) == (5, 5), (run.steps, theirs)
sentry_sdk.flush()
# Sentry reports four of the five calls without runcap too.
assert b"".join(sent_to_sentry).count(b'"sentry.op"') >= 4, sent_to_sentry

for instrumentor in INSTRUMENTORS:
    instrumentor.uninstrument()
spans.clear()
with runcap.cap(usd=1) as run:
    five_calls()
assert run.steps == 5
# This instrumentation patches the very methods that runcap does, and must have been the one to go.
assert not any("httpx" in span.instrumentation_scope.name for span in spans.get_finished_spans())
