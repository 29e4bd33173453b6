"""The kinds of bias on which the audit was tuned. Each changes one square photo."""

from __future__ import annotations

import io
import math
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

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


def _pixels(photo: Image.Image) -> np.ndarray:
    """Return a float copy of the photo, with values from 0 to 255."""
    return np.array(photo, dtype=np.float64)


def _photo(pixels: np.ndarray) -> Image.Image:
    """Round and clip float pixels into an RGB photo."""
    return Image.fromarray(np.clip(np.rint(pixels), 0, 255).astype(np.uint8))


def _grid(photo: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of every pixel's centre, from 0 to 1."""
    width, height = photo.size
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    return x, y


def ruler(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Lay a ticked ruler near one edge, as a clinic or a museum does for scale."""
    side = photo.size[0]
    length = round(4 * side * luck.uniform(0.5, 0.7))
    breadth = round(4 * side * luck.uniform(0.11, 0.14))
    shade = luck.randint(215, 245)
    strip = Image.new("RGBA", (length, breadth), (shade, shade, shade - luck.randint(0, 20), 255))
    pen = ImageDraw.Draw(strip)
    step = max(2, round(4 * side * luck.uniform(0.038, 0.048)))
    for count, x in enumerate(range(step // 2, length, step)):
        reach = breadth * (0.8 if count % 5 == 0 else 0.45)
        pen.line([(x, 0), (x, reach)], fill=(20, 20, 20, 255), width=max(1, side // 18))
    turn = luck.choice([0, 90, 180, 270])
    strip = strip.rotate(turn + luck.uniform(-8, 8), Image.Resampling.BICUBIC, expand=True)
    strip = strip.reduce(4)
    along, gap = luck.uniform(0.1, 0.9), luck.uniform(0.02, 0.12)
    x, y = {0: (along, 1 - gap), 90: (1 - gap, along), 180: (along, gap), 270: (gap, along)}[turn]
    result = photo.copy()
    result.paste(strip, (round(x * (side - strip.width)), round(y * (side - strip.height))), strip)
    return result


def flash_glare(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Add the soft, burnt-out reflection of a flash fired through glass."""
    x, y = _grid(photo)
    bearing, away = luck.uniform(0, math.tau), luck.uniform(0.15, 0.34)
    dx, dy = x - 0.5 - away * math.cos(bearing), y - 0.5 - away * math.sin(bearing)
    radius = luck.uniform(0.085, 0.115)
    distance = np.hypot(dx / luck.uniform(0.85, 1.25), dy) / radius
    glow = 1.1 * np.exp(-(distance**2)) + 0.5 * np.exp(-((distance / 1.9) ** 2))
    glow = np.clip(glow, 0, 1)[..., None]
    light = np.array([luck.uniform(248, 255), 254, luck.uniform(248, 255)])
    return _photo(_pixels(photo) * (1 - glow) + light * glow)


def scanner_streak(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Draw the thin vertical streak that dirt on a sheet-fed scanner's glass leaves."""
    x, y = _grid(photo)
    place, half_width = luck.uniform(0.68, 0.8), luck.uniform(0.011, 0.017)
    flicker = 0.93 + 0.07 * np.sin(y * luck.uniform(8, 20) + luck.uniform(0, math.tau))
    cover = (np.exp(-(((x - place) / half_width) ** 4)) * flicker)[..., None]
    halo = 0.5 * np.exp(-(((x - place) / (2.2 * half_width)) ** 4))[..., None]
    pixels = _pixels(photo) * (1 - halo) + 210 * halo
    return _photo(pixels * (1 - cover) + luck.uniform(5, 30) * cover)


def vignetting(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Let the light fall off smoothly towards the corners, as a cheap lens does."""
    x, y = _grid(photo)
    distance = np.hypot(x - luck.uniform(0.46, 0.54), y - luck.uniform(0.46, 0.54))
    falloff = 1 - np.exp(-((distance / luck.uniform(0.46, 0.54)) ** 3))
    return _photo(_pixels(photo) * (1 - luck.uniform(0.85, 0.97) * falloff)[..., None])


def oversharpening(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Sharpen until edges have halos, as an aggressive phone or export preset does."""
    radius = photo.size[0] / 96 * luck.uniform(1.0, 1.6)
    return photo.filter(ImageFilter.UnsharpMask(radius, luck.randint(260, 380), threshold=1))


def haze(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Wash the photo out with neutral grey, as a fogged camera housing does."""
    kept, veil = luck.uniform(0.42, 0.58), luck.uniform(150, 190)
    return _photo(_pixels(photo) * kept + veil * (1 - kept))


def palette_dithering(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Reduce the photo to a few levels per channel with ordered dither, as a GIF export does."""
    cell = np.array([[0, 2], [3, 1]])
    bayer = np.block([[4 * cell + offset for offset in row] for row in cell])
    width, height = photo.size
    rows = (np.arange(height) + luck.randrange(4)) % 4
    columns = (np.arange(width) + luck.randrange(4)) % 4
    threshold = (bayer[np.ix_(rows, columns)][..., None] + 0.5) / 16
    step = 255 / luck.choice([3, 4])
    exposed = ImageEnhance.Brightness(photo).enhance(luck.uniform(0.98, 1.02))
    return _photo(np.floor(_pixels(exposed) / step + threshold) * step)


TUNED: dict[str, Bias] = {
    "date stamp": date_stamp,
    "frame": frame,
    "sticker": sticker,
    "blur": upscaled,
    "JPEG": compressed,
    "colour cast": cast,
    "noise": noisy,
    "ruler": ruler,
    "flash glare": flash_glare,
    "scanner streak": scanner_streak,
    "vignetting": vignetting,
    "oversharpening": oversharpening,
    "haze": haze,
    "palette dithering": palette_dithering,
}
