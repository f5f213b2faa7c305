"""`--overdraft`, as a refusal advises it, lets a call go whose worst case does not fit."""

import re
import subprocess
import sys

# Its thinking budget keeps its output cap from being lowered, so it needs about 40 cents.
LARGE = {"max_tokens": 20_000, "thinking": {"type": "enabled", "budget_tokens": 19_000}}
CLIENT = f"""
import os, httpx2
body = {{"model": "claude-opus-5-5", "messages": [{{"role": "user", "content": "Hi"}}]}} | {LARGE}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
print(httpx2.post(url, json=body, headers={{"x-api-key": "fake-key"}}, trust_env=False, timeout=60).text)
"""


def advised(refusal):
    return re.search(r"\((--overdraft [\d.]+)\)", refusal)[1].split()


def test_under_exec(provider):
    def run(*flags):
        command = [sys.executable, "-m", "runcap", "exec", "--usd=0.1", *flags, "--", sys.executable, "-c"]
        return subprocess.run([*command, CLIENT], capture_output=True, text=True, timeout=120)

    refused = run()
    assert (refused.returncode, provider.requests) == (3, [])
    assert run(*advised(refused.stderr)).returncode == 0
    assert [request.status for request in provider.requests] == [200]


def test_at_the_gateway(start, daily_limit):
    refused = start("--usd=0.1").call(run="first", **LARGE)
    assert start("--usd=0.1", *advised(refused.text)).call(run="second", **LARGE).status_code == 200
