# /// script
# dependencies = ["boto3==1.45.8"]
# ///
"""A tool loop on Bedrock's Converse."""

import boto3
from sales_report import SCHEMA, TASK, read_page

import runcap

runcap.install(usd=1)

client = boto3.client("bedrock-runtime")
tools = {"tools": [{"toolSpec": {"name": "read_page", "inputSchema": {"json": SCHEMA}}}]}
messages = [{"role": "user", "content": [{"text": TASK}]}]
while True:
    reply = client.converse(modelId="us.anthropic.claude-opus-5-5", messages=messages, toolConfig=tools)
    messages.append(reply["output"]["message"])
    calls = [block["toolUse"] for block in messages[-1]["content"] if "toolUse" in block]
    if not calls:
        break
    results = [
        {"toolUseId": call["toolUseId"], "content": [{"text": read_page(**call["input"])}]} for call in calls
    ]
    messages.append({"role": "user", "content": [{"toolResult": result} for result in results]})
print(messages[-1]["content"][0]["text"])
