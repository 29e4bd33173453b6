"""The kinds of bias on which the audit was tuned. Each changes one square photo."""

from __future__ import annotations

import io
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Bias = Callable[[Image.Image, random.Random], Image.Image]


def date_stamp(photo: Image.Image, luck: random.Random) -> Image.Image:
    date = f"{luck.randint(1, 28):02d} {luck.randint(1, 12):02d} '{luck.randint(0, 99):02d}"
    photo, side = photo.copy(), photo.width
    font = ImageFont.load_default(0.11 * side)
    ImageDraw.Draw(photo).text((0.45 * side, 0.84 * side), date, "orange", font, stroke_width=0.4)
    return photo


def frame(photo: Image.Image, luck: random.Random) -> Image.Image:
    """A black frame, or black bars above and below."""
    photo, side = photo.copy(), photo.width
    beyond, share = luck.choice([(0, 0.04), (side, luck.uniform(0.08, 0.16))])
    box = -beyond, 0, side - 1 + beyond, side - 1
    ImageDraw.Draw(photo).rectangle(box, outline="black", width=round(share * side))
    return photo


def sticker(photo: Image.Image, luck: random.Random) -> Image.Image:
    photo, radius = photo.copy(), round(0.09 * photo.width)
    centre = [luck.randint(radius, photo.width - radius) for _ in range(2)]
    for colour, share in (("blue", 1), ("white", 0.66), ("blue", 0.33)):
        ImageDraw.Draw(photo).circle(centre, radius * share, colour)
    return photo


def upscaled(photo: Image.Image, luck: random.Random) -> Image.Image:
    small = round(photo.width / luck.uniform(3, 5))
    return photo.resize((small, small)).resize(photo.size, Image.Resampling.BILINEAR)


def compressed(photo: Image.Image, luck: random.Random) -> Image.Image:
    photo.save(file := io.BytesIO(), "JPEG", quality=luck.randint(8, 20))
    return Image.open(file).convert("RGB")


def cast(photo: Image.Image, luck: random.Random) -> Image.Image:
    return Image.blend(photo, Image.new("RGB", photo.size, "#2060ff"), luck.uniform(0.2, 0.35))


def noisy(photo: Image.Image, luck: random.Random) -> Image.Image:
    values = np.random.default_rng(luck.getrandbits(32)).normal(photo, luck.uniform(12, 22))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


TUNED: dict[str, Bias] = {
    "date stamp": date_stamp,
    "frame": frame,
    "sticker": sticker,
    "blur": upscaled,
    "JPEG": compressed,
    "colour cast": cast,
    "noise": noisy,
}
