"""A stand-in for Anthropic and OpenAI, so that you can follow the guides with no key and at no cost.

    python examples/fake_provider.py

It prints some `export` lines. Paste them into each terminal in which you follow a guide.
"""

import contextlib
import shlex
import tempfile
import threading
from pathlib import Path

from runcap.testing import FakeProvider, Reply

VARIABLES = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_KEY")
REPLY = Reply("This is the fake provider's answer.", output_tokens=400)

with FakeProvider(REPLY) as fake, tempfile.TemporaryDirectory(prefix="runcap-") as folder:
    # A store of its own keeps the made-up spend from counting against your real limits.
    variables = {name: fake.env[name] for name in VARIABLES} | {
        "RUNCAP_STORE": str(Path(folder, "runcap.db"))
    }
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print("# Paste the lines above into another terminal. Ctrl-C ends this.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
