"""The shop demo's scripted model. All that it knows of the shop is in the pages that it is sent."""

import re
from decimal import Decimal
from typing import NamedTuple

from runcap.testing import Request, ToolCall

_URL = re.compile(r"http://\S+/")
_BACKPACK_LINK = re.compile(r"\]\((\S+/backpacks/\S+)\)")
_FACTS = re.compile(
    r"^Title: (.+?)$.*Price: \$([\d.]+).*Capacity: (\d+) litres.*Weight: (\d+) g", re.S | re.M
)


class Backpack(NamedTuple):
    name: str
    usd: Decimal
    litres: int
    grams: int

    @property
    def usd_per_litre(self) -> Decimal:
        return self.usd / self.litres


class Shopper:
    """Reads the front page and each backpack's. Before the last, it goes back `revisits` times."""

    def __init__(self, revisits: int = 0) -> None:
        self._revisits = revisits

    def __call__(self, request: Request) -> ToolCall | str:
        asked = [result.arguments["url"] for result in request.tool_results]
        if not asked:
            return _visit(_URL.findall(request.last_user_text)[0])
        pages = [result.text for result in request.tool_results]
        links = _BACKPACK_LINK.findall(pages[0])
        unread = [link for link in links if link not in asked]
        if request.tools_forbidden or not unread:
            return _answer(pages, len(links))
        if len(unread) == 1 and asked.count(links[0]) <= self._revisits:
            return _visit(links[0])
        return _visit(unread[0])


def _visit(url: str) -> ToolCall:
    return ToolCall("visit_page", {"url": url})


def _answer(pages: list[str], listed: int) -> str:
    found = dict.fromkeys(facts.groups() for facts in map(_FACTS.search, pages) if facts)
    packs = [Backpack(name, Decimal(usd), int(litres), int(grams)) for name, usd, litres, grams in found]
    if not packs:
        return "I could read no backpack's page, so there is nothing to compare."
    best = min(packs, key=lambda pack: pack.usd_per_litre)
    lines = [
        "| Backpack       |   Price | Capacity | Weight | Per litre |",
        "|----------------|--------:|---------:|-------:|----------:|",
        *(
            f"| {pack.name:<14} | {f'${pack.usd}':>7} | {pack.litres:>6} l | {pack.grams:>4} g"
            f" | {f'${pack.usd_per_litre:.2f}':>9} |"
            for pack in packs
        ),
        f"\nBest value: {best.name}, at ${best.usd_per_litre:.2f} a litre.",
    ]
    if len(packs) < listed:
        lines.append(
            f"Missing: {listed - len(packs)} of the {listed} backpacks, which I did not get to read."
        )
    return "\n".join(lines)
