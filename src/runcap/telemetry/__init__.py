"""Log records, spans and metrics. Nothing here may raise into a call."""

from runcap.store import CallRow, RunRow, ToolRow


def run_began(run: RunRow) -> None:
    pass


def run_ended(run: RunRow) -> None:
    pass


def call_settled(call: CallRow) -> None:
    pass


def tool_finished(tool: ToolRow) -> None:
    pass
