"""Fonts in which a user's labels can be read."""

from __future__ import annotations

import functools

from anyascii import anyascii
from PIL import ImageFont

_SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
)
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def legible(text: str, size: int) -> tuple[str, Font]:
    """The first font that has all these letters. If none has, the text is spelled in ASCII."""
    for name in () if text.isascii() else _SYSTEM_FONTS:
        if font := _system_font(name, size):
            box = bytes(font.getmask("\U0010ffff"))
            if all(letter == " " or bytes(font.getmask(letter)) != box for letter in text):
                return text, font
    return anyascii(text), _built_in_font(size)


_built_in_font = functools.cache(ImageFont.load_default)


@functools.cache
def _system_font(name: str, size: int) -> Font | None:
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        return None
