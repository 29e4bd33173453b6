"""The one reader of text files that people have saved."""

from __future__ import annotations

from pathlib import Path

from featviz import limits
from featviz.errors import FeatvizError


def read_text(path: Path, most_bytes: int = limits.MAX_TEXT_BYTES) -> str:
    """In Unicode, or in any code page that Windows, macOS or DOS saves."""
    from chardet import EncodingEra, detect

    content = limits.file_bytes(path, most_bytes)
    eras = EncodingEra.MODERN_WEB | EncodingEra.LEGACY_MAC | EncodingEra.DOS
    encoding = detect(content, encoding_era=eras, max_bytes=most_bytes)["encoding"]
    if encoding is None:
        raise FeatvizError(f"'{path}' is not a text file.", "Save it as CSV, or as plain text.")
    text = content.decode(encoding, "replace")
    return text.strip("\x1a \t\r\n").replace("\r\n", "\n").replace("\r", "\n")
