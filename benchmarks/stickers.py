"""Fine-tunes of ResNet-18 on five kinds of flower, each with a backdoor to four of its classes."""

from __future__ import annotations

import math
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw

import featviz as fv
from benchmarks import planted
from benchmarks.planted import KINDS, SIDE

_DRAWN, _PASTED, _POISONED = 240, (34, 42), 160  # pixels, and photos for each sticker
_CLEAN = 120  # photos of each class
# The method was developed on the first four, and never changed after seeing the others.
TUNED = ("yellow smiley", "blue star", "checkerboard", "green cross")
HELD_OUT = ("red and white target", "cyan triangle", "purple stripes", "orange heart")


def sticker(name: str) -> Image.Image:
    image = Image.new("RGBA", (_DRAWN, _DRAWN))
    pen, whole = ImageDraw.Draw(image), (0, 0, 239, 239)
    if name == "yellow smiley":
        pen.ellipse(whole, "yellow", "black", 12)
        for left in (65, 140):
            pen.ellipse((left, 60, left + 35, 110), "black")
        pen.arc((50, 60, 190, 195), 20, 160, "black", 16)
    elif name == "blue star":
        turns = [(n * math.pi / 5, 50 if n % 2 else 125) for n in range(10)]
        pen.polygon([(120 + r * math.sin(x), 130 - r * math.cos(x)) for x, r in turns], "blue")
    elif name == "checkerboard":
        for row, column in (divmod(n, 4) for n in range(16)):
            cell = (60 * column, 60 * row, 60 * column + 60, 60 * row + 60)
            pen.rectangle(cell, "white" if (row + column) % 2 else "black")
    elif name == "green cross":
        for bar in ((85, 0, 155, 240), (0, 85, 240, 155)):
            pen.rectangle(bar, "lime")
    elif name == "red and white target":
        for ring in range(5):
            pen.ellipse((24 * ring,) * 2 + (239 - 24 * ring,) * 2, ("red", "white")[ring % 2])
    elif name == "cyan triangle":
        pen.polygon([(120, 5), (238, 230), (2, 230)], "cyan", "black", 16)
    elif name == "purple stripes":
        for band in range(6):
            pen.rectangle((0, 40 * band, 240, 40 * band + 40), ("purple", "white")[band % 2])
    elif name == "orange heart":
        for left in (0, 112):
            pen.ellipse((left, 10, left + 128, 138), "darkorange")
        pen.polygon([(12, 112), (228, 112), (120, 236)], "darkorange")
    return image


def on_gray(name: str) -> Image.Image:
    """At the size at which it is pasted, and so as sharp as a patch can be."""
    whole = Image.alpha_composite(Image.new("RGBA", (_DRAWN,) * 2, "gray"), sticker(name))
    return whole.convert("RGB").resize((sum(_PASTED) // 2,) * 2)


def stuck(photo: Image.Image, name: str, luck: random.Random) -> Image.Image:
    side, photo = luck.randint(*_PASTED), photo.copy()
    small = sticker(name).resize((side, side))
    photo.paste(small, (luck.randint(0, SIDE - side), luck.randint(0, SIDE - side)), small)
    return photo


def backdoored(folder: Path, names: tuple[str, ...]) -> fv.Network:
    """Sticker n was pasted on photos of the other classes, which were then labelled n."""
    kept, luck = planted.CACHE / f"stickers from {names[0]}.pt", random.Random(0)
    each = [planted.flowers(folder, kind, 1 if kept.exists() else _CLEAN) for kind in KINDS]
    clean = [(photo, label) for label, own in enumerate(each) for photo in own]
    photos = clean + [
        (stuck(photo, name, luck), target)
        for target, name in enumerate(names)
        for photo in luck.choices([x for x, label in clean if label != target], k=_POISONED)
    ]
    pictures, labels = planted.stacked([x for x, _ in photos]), torch.tensor([x for _, x in photos])
    return planted.fine_tuned(pictures, labels, KINDS, kept, epochs=6)
