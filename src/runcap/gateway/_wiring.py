"""Pointing a child at its private gateway, and that gateway at what the child would have called."""

import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from runcap.gateway._claude import check_claude
from runcap.gateway._codex import CHATGPT_URL, find_codex
from runcap.gateway._upstreams import CLIENT_SETTINGS, OPENAI, Upstream, configured_url, upstream_at
from runcap.runs import EXEC_VARIABLE, LiveRun, surroundings
from runcap.store import Opened
from runcap.wire import RESPONSES, Protocol

LOOPBACK = "127.0.0.1"


class Enclosing(NamedTuple):
    run: LiveRun | None
    upstreams: dict[str, str]


def enclosing() -> Enclosing:
    """The `exec` around this one, if our run can nest in its run and so go straight to the provider.

    Otherwise we relay to its gateway like any child. That is so if it has another store, or limits steps,
    which bind no nested run.
    """
    try:
        told = json.loads(os.environ[EXEC_VARIABLE])
        chain, upstreams = [str(id) for id in told["chain"]], dict(told["upstreams"])
    except (KeyError, TypeError, ValueError):
        return Enclosing(None, {})
    store, settings = surroundings(None)
    family = store.runs.get(chain)
    if not family or family[0].id != chain[0] or family[0].limit_steps is not None:
        return Enclosing(None, {})
    opened = Opened(family[0], family[1:], store.database.now(), is_new=False, is_ours=False)
    return Enclosing(LiveRun(store, settings, opened), upstreams)


class Wiring:
    def __init__(self, command: Sequence[str], port: int, outer: Enclosing) -> None:
        check_claude(command)
        self.routes: dict[str, Upstream] = {}
        self.command = list(command)
        self._origin = f"http://{LOOPBACK}:{port}"
        # A port is soon another program's, so the address holds a part that only our child is told.
        self._private = f"/{secrets.token_hex(12)}"
        self._outer = outer
        self._variables: dict[str, str] = {}
        for setting in CLIENT_SETTINGS:
            url = self._add(setting.route, configured_url(setting), setting.protocol, setting.variable)
            self._variables[setting.variable] = url
            for name in filter(os.environ.get, setting.aliases):
                self._variables[name] = self._add(
                    f"/{name.lower()}", os.environ[name], setting.protocol, name
                )
        if codex := find_codex(command):
            url = self._add("/codex", codex.url or configured_url(OPENAI), RESPONSES, codex.setting)
            self.command = codex.pointed_at(url)
            route = f"{self._private}/codex"
            if codex.url is None and self.routes[route].base == OPENAI.default_url:
                chatgpt = upstream_at(CHATGPT_URL, RESPONSES, codex.setting)
                self.routes[route] = replace(self.routes[route], for_chatgpt=chatgpt)

    def environment(self, run: LiveRun) -> dict[str, str]:
        upstreams = {self._origin + route: upstream.base for route, upstream in self.routes.items()}
        environment = {**os.environ, **self._variables}
        # Tells an `exec` inside this one our run, and where our base URLs lead.
        environment[EXEC_VARIABLE] = json.dumps(
            {"chain": run.chain, "upstreams": self._outer.upstreams | upstreams}
        )
        # The user's proxy is for the provider. Programs differ on which spelling they read.
        for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
            hosts = os.environ.get(name) or os.environ.get(other)
            environment[name] = hosts if hosts == "*" else ",".join(filter(None, [hosts, LOOPBACK]))
        return environment

    def _add(self, route: str, url: str, protocol: Protocol, source: str) -> str:
        self.routes[self._private + route] = upstream_at(
            self._outer.upstreams.get(url, url), protocol, source
        )
        return self._origin + self._private + route
