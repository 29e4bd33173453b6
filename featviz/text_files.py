"""The one reader of text files that people have saved."""

from __future__ import annotations

from pathlib import Path

from featviz import limits
from featviz.errors import FeatvizError


def read_text(path: Path, most_bytes: int = limits.MAX_TEXT_BYTES) -> str:
    """A few words can't tell one old code page from another, so only the western one is trusted."""
    import chardet

    content = limits.file_bytes(path, most_bytes)
    encoding = chardet.detect(content, max_bytes=most_bytes)["encoding"]
    text = encoding and content.decode(encoding, "replace")
    if not encoding or not (
        encoding.lower().startswith("utf") or text == content.decode("cp1252", "replace")
    ):
        guess = f", but perhaps {encoding}" if encoding else ", and may not be text at all"
        raise FeatvizError(
            f"'{path}' is in no encoding that featviz can be sure of{guess}.",
            "Save it as UTF-8. Spreadsheets call that 'CSV UTF-8'.",
        )
    return text.strip("\x1a \t\r\n").replace("\r\n", "\n").replace("\r", "\n")
