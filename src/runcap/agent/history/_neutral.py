"""A history's items in no API's own words, so that they can be measured or written for another API."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from runcap.wire import ToolCall


class Part(NamedTuple):
    """A piece of a message's content."""

    kind: Literal["text", "image", "file", "other"]
    value: str
    """The text; or the URL of an image or a file, which may be a `data:` URL; or else the part's own type."""
    file_name: str = ""

    @property
    def text(self) -> str:
        """The text, or a note that stands in for what cannot be sent."""
        if self.kind == "text":
            return self.value
        what = self.value if self.kind == "other" else self.kind
        where = f" It is at {self.value}" if self.value.startswith("http") else ""
        return f"[An attachment ({what}) was here, and cannot be shown to you. Say so if it matters.{where}]"


class ItemResult(NamedTuple):
    """A tool's result, as a history holds it."""

    call_id: str
    text: str
    is_error: bool = False


class Item(NamedTuple):
    """One item of a history, without its thinking and without the work of the provider's own tools."""

    is_assistants: bool
    parts: Sequence[Part] = ()
    calls: Sequence[ToolCall] = ()
    results: Sequence[ItemResult] = ()


def text_of(parts: Sequence[Part]) -> str:
    return "\n".join(part.text for part in parts if part.text.strip())


def as_data_url(file_data: str) -> str:
    """A file may be given as bare base64, which is then a PDF."""
    is_bare = file_data and not file_data.startswith("data:")
    return f"data:application/pdf;base64,{file_data}" if is_bare else file_data
