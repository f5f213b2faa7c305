"""The shop: an agent compares backpacks through a real browser, and is kept from going round in circles."""

import runcap
from runcap.demo._screen import heading, show, step, table, title
from runcap.demo._shop_site import serve_shop
from runcap.demo._shopper import Shopper
from runcap.testing import FakeProvider


def main() -> None:
    with (
        serve_shop() as shop,
        runcap.browser_tool(shop.url) as browser,
        FakeProvider(Shopper(revisits=1)) as provider,
    ):
        title(
            "shop",
            "An agent compares three backpacks in a small shop, through real Chromium. The prices appear"
            " only once a page's script has run, and the model has a habit of going back.",
        )
        heading("The run")
        show("tools=[runcap.browser_tool(shop)], loops=runcap.Strict(block_at=2, stop_at=3)", "cyan")
        agent = runcap.Agent(
            "claude-opus-5-5",
            [browser],
            loops=runcap.Strict(block_at=2, stop_at=3),
            client=provider.anthropic(),
        )
        for event in agent.stream(f"Compare the backpacks at {shop.url} and say which is the best value."):
            if event.kind == "tool_result":
                path = "/" + event.arguments["url"].removeprefix(shop.url)
                step(event, f"visit_page {path:<23}", _outcome(event, path in shop.fetched))
            elif event.result:
                result = event.result

        heading("The answer, built from those pages")
        show(result.text, "green")
        heading("The bill")
        figures = (result.status, str(result.steps), str(len(shop.fetched)))
        money = (f"${result.usd:.6f}", f"${provider.bill:.6f}")
        headings = ("status", "steps", "pages fetched", "runcap's count", "provider's bill")
        table(headings, [(*figures, *money)], right=headings[1:])
    if result.tool_results[0].is_error:
        raise SystemExit("The browser could not read the shop. The log above says why.")


def _outcome(event: runcap.Event, was_fetched: bool) -> str:
    if not event.is_error:
        return f"read {len(event.text)} characters"
    return "a second visit: blocked" if was_fetched else "failed"
