"""Reading the dashboard's pages in a browser."""

import re
import subprocess
import sys
from decimal import Decimal


def usd(text):
    """The first amount in the text."""
    return Decimal(re.search(r"\$([\d,.]*\d)", text)[1].replace(",", ""))


def amounts(page, selector):
    return [usd(text) for text in page.locator(selector).all_inner_texts()]


def follow(page, selector):
    with page.expect_navigation():
        page.click(selector)


def refresh(page):
    """What the page does by itself every three seconds."""
    page.evaluate("refresh()")


def copy_command(page):
    page.click("[data-copy]")
    page.wait_for_selector("text=Copied")
    return page.evaluate("navigator.clipboard.readText()")


def paste(command, environment):
    """Run it as in a new terminal: in another folder, and with none of runcap's variables."""
    script = f'runcap() {{ "{sys.executable}" -m runcap "$@"; }}\n{command}'
    clean = {name: value for name, value in environment.items() if not name.startswith("RUNCAP_")}
    return subprocess.run(
        ["bash", "-c", script], cwd="/", env=clean, capture_output=True, text=True, timeout=120
    )


def read(page: int) -> str:
    return f"Page {page} is about subject number {page * 7919}."
