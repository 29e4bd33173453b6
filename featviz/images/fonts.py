"""Fonts in which a user's labels can be read."""

from __future__ import annotations

import functools

from anyascii import anyascii
from PIL import ImageFont

NOTO_CJK = "NotoSansCJK-Regular.ttc"
_SYSTEM_FONTS = ("DejaVuSans.ttf", NOTO_CJK, "Arial Unicode.ttf", "arial.ttf", "msyh.ttc")
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def legible(text: str, size: int) -> tuple[str, Font]:
    """The first font that has all these letters. If none has, the text is spelled in ASCII."""
    font = None if text.isascii() else font_for(text, size)
    return (text, font) if font else (anyascii(text), _built_in_font(size))


def font_for(text: str, size: int, *preferred: str) -> ImageFont.FreeTypeFont | None:
    """The first of these font files, and then of the system's, that has all the letters."""
    for name in (*preferred, *_SYSTEM_FONTS):
        if font := _system_font(name, size):
            box = bytes(font.getmask("\U0010ffff"))
            if all(letter.isspace() or bytes(font.getmask(letter)) != box for letter in text):
                return font
    return None


_built_in_font = functools.cache(ImageFont.load_default)


@functools.cache
def _system_font(name: str, size: int) -> ImageFont.FreeTypeFont | None:
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        return None
