"""The fake provider's tokenizer."""

import base64
import re

BYTES_PER_TOKEN = 4
PDF_PAGE_TOKENS = 2_500

_PDF_IN_BASE64 = re.compile(rb"JVBERi0[\w+/-]*")
_PAGE = re.compile(rb"/Type\s*/Page\b")


def count_tokens(data: bytes) -> int:
    """A token is four bytes, except that an inline PDF is counted by its pages."""
    size, pages = len(data), 0
    for encoded in _PDF_IN_BASE64.findall(data):
        pdf = base64.urlsafe_b64decode(encoded[: len(encoded) // 4 * 4])
        if found := len(_PAGE.findall(pdf)):
            size, pages = size - len(encoded), pages + found
    return max(size // BYTES_PER_TOKEN + pages * PDF_PAGE_TOKENS, 1)
