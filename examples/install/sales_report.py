"""The task and the tool that these examples share. The report has no last page."""

TASK = "Read the whole sales report, then summarise it."
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}


def read_page(page: int) -> str:
    """Read one page of the sales report.

    Args:
        page: Its number.
    """
    return "\n".join(f"Page {page}, row {row}: {page * 1009 + row * 37} units sold." for row in range(60))
