"""A sentence pair, and the cleaning of text that does not come from a file's lines."""

import re
import unicodedata
from typing import Any

from transept.core.errors import UserError

Pair = tuple[str, str]


def clean_text(text: Any, where: str) -> str:
    """Text as the line reader would give it: one stripped line in NFC. `where` names it in errors."""
    if not isinstance(text, str):
        raise UserError(f"{where}: expected text, not {type(text).__name__}.")
    if re.search("[\0\ud800-\udfff]", text):
        raise UserError(f"{where}: the text holds a NUL or half a surrogate pair. Remove it.")
    return unicodedata.normalize("NFC", re.sub(r"\r?\n", " ", text).replace("\ufeff", "")).strip()
