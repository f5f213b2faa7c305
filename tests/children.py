"""Small programs to run under `runcap exec`."""

import subprocess
import sys
import textwrap

RUNCAP = [sys.executable, "-m", "runcap"]
CALL = """
import json, os, sys, time, urllib.error, urllib.request

def send(model="gpt-6.1-sol", base=os.environ["OPENAI_BASE_URL"]):
    return urllib.request.urlopen(base + "/responses", json.dumps({"model": model, "input": "Hi"}).encode())

def call(*arguments, **options):
    try:
        return send(*arguments, **options).status
    except urllib.error.HTTPError as error:
        return error.code
"""


def program(code):
    """It has `call`, which is quicker to load than an SDK."""
    return [sys.executable, "-u", "-c", CALL + textwrap.dedent(code)]


def begin(*arguments):
    command = [*RUNCAP, "exec", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
