"""How the demos look. Colour appears only on a terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

import runcap

_WIDTH = 88

console = Console(highlight=False, markup=False)
console.width = min(console.width, _WIDTH)


def title(name: str, story: str) -> None:
    console.rule(Text(f"runcap demo: {name}", "bold"), style="dim", align="left")
    console.print(story)
    console.print("The model is scripted: no key, no network and no real money are used.", style="dim")


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def show(what: RenderableType, style: str = "") -> None:
    console.print(Padding(what, (0, 0, 0, 3), expand=False), style=style)


def step(event: runcap.Event, asked: str, outcome: str) -> None:
    """One tool call, and what the run has spent by then."""
    line = Text.assemble((f"step {event.step}  ${event.usd:.4f}  ", "dim"), asked, "  ")
    show(line.append(outcome, "yellow" if event.is_error else "dim"))


def table(headings: Sequence[str], rows: Iterable[Sequence[RenderableType]], right: Sequence[str]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", border_style="dim")
    for name in headings:
        grid.add_column(name, justify="right" if name in right else "left")
    for row in rows:
        grid.add_row(*row)
    show(grid)
