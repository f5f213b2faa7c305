"""An agent that notes what it does in done.txt, for tests that run it in more than one process."""

import os
import signal

import runcap


def errand_agent(model="claude-opus-5-5", api="anthropic-messages", dies_after=None):
    def done(what):
        with open("done.txt", "a") as file:
            file.write(f"{what}\n")
        if what == dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
        return what

    def read(page: int) -> str:
        return done(f"read {page}")

    @runcap.tool(side_effect=True)
    def pay(cents: int) -> str:
        return done("pay")

    budget = runcap.Budget(usd=9)
    return runcap.Agent(model, [read, pay], api=api, budget=budget, commit=lambda result: done("commit"))
