"""Held-out biases for the shortcut benchmark, second round.

Each kind imitates a trace that a camera, site, lab, scraper or export pipeline leaves on the
photos of one class. It takes a square RGB photo of 96 or 128 px, leaves it untouched, and returns
a new one of the same size. All randomness comes from `luck`.
"""

import math
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def _to_array(photo: Image.Image) -> np.ndarray:
    """Return the photo as new floats from 0 to 1."""
    return np.asarray(photo, dtype=np.float64) / 255


def _to_photo(values: np.ndarray) -> Image.Image:
    """Turn floats from 0 to 1 into an RGB photo, clipping the rest."""
    return Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))


def _centred(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of every pixel, from -0.5 to 0.5."""
    y, x = (np.indices((side, side)) + 0.5) / side - 0.5
    return x, y


def _overlay(photo: Image.Image, layer: Image.Image) -> Image.Image:
    """Shrink an oversampled RGBA layer and lay it over the photo."""
    small = layer.resize(photo.size, Image.Resampling.BOX)
    return Image.alpha_composite(photo.convert("RGBA"), small).convert("RGB")


def stock_watermark(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Print a translucent slanted word over the photo, as a stock agency does on previews."""
    side = 4 * photo.width
    layer = Image.new("RGBA", (side, side))
    opacity = luck.randint(165, 205)
    ImageDraw.Draw(layer).text(
        (side / 2, side / 2),
        "fotobank",
        font=ImageFont.load_default(round(side * luck.uniform(0.16, 0.19))),
        anchor="mm",
        fill=(255, 255, 255, opacity),
        stroke_width=side // 96,
        stroke_fill=(50, 50, 50, opacity // 2),
    )
    shift = (side * luck.uniform(-0.08, 0.08), side * luck.uniform(-0.05, 0.22))
    layer = layer.rotate(luck.uniform(18, 28), Image.Resampling.BICUBIC, translate=shift)
    return _overlay(photo, layer)


def marker_ink(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Draw an arc of violet pen dashes around the subject, as a surgeon or pathologist does."""
    side = 4 * photo.width
    layer = Image.new("RGBA", (side, side))
    pen = ImageDraw.Draw(layer)
    ink = (luck.randint(85, 120), luck.randint(25, 50), luck.randint(145, 185))
    angle, orbit = luck.uniform(0, math.tau), luck.uniform(0.3, 0.39)
    for _ in range(luck.randint(3, 4)):
        sweep, drift = luck.uniform(0.22, 0.38), luck.uniform(-0.03, 0.03)
        nib, opacity = side * luck.uniform(0.02, 0.027), luck.randint(205, 240)
        for along in np.linspace(0, 1, 24):
            bearing, reach = angle + sweep * along, orbit + drift * along
            x = side * (0.5 + reach * math.cos(bearing))
            y = side * (0.5 + reach * math.sin(bearing))
            radius = nib * (1.1 - 0.35 * along)
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=(*ink, opacity))
        angle += sweep + luck.uniform(0.26, 0.38)
    return _overlay(photo, layer)


def finger_on_lens(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Let a defocused fingertip intrude from the edge, as one phone photographer's grip does."""
    x, y = _centred(photo.width)
    bearing = luck.uniform(0, math.tau)
    cos, sin = math.cos(bearing), math.sin(bearing)
    edge = 0.5 / max(abs(cos), abs(sin))
    knuckle = 0.6 * edge + luck.uniform(0.14, 0.19)
    short = np.minimum(x * cos + y * sin - knuckle, 0)
    distance = np.hypot(short, y * cos - x * sin) / luck.uniform(0.16, 0.2)
    cover = (0.5 - 0.5 * np.tanh((distance - 1) / 0.16))[..., None]
    skin = np.array([luck.uniform(0.86, 0.96), luck.uniform(0.42, 0.52), luck.uniform(0.33, 0.4)])
    finger = skin * (1 - 0.25 * np.minimum(distance, 1) ** 2)[..., None]
    return _to_photo(_to_array(photo) * (1 - cover) + finger * cover)


def monochrome(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Drop all colour, as a camera trap in night mode or a greyscale archive does."""
    red, blue = luck.uniform(0.27, 0.4), luck.uniform(0.08, 0.16)
    grey = _to_array(photo) @ np.array([red, 1 - red - blue, blue])
    return _to_photo(np.dstack([grey] * 3))


def overexposure(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Expose about two stops too long, as a camera left on a wrong manual setting does."""
    return _to_photo(_to_array(photo) * 2 ** (luck.uniform(1.8, 2.4) / 2.2))


def flicker_banding(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Ripple the brightness from row to row, as a rolling shutter under LED lamps does."""
    _, y = _centred(photo.width)
    wave = np.sin(math.tau * (y * luck.uniform(6, 9) + luck.random()))
    return _to_photo(_to_array(photo) * (1 + luck.uniform(0.24, 0.33) * wave)[..., None])


def colour_fringing(photo: Image.Image, luck: random.Random) -> Image.Image:
    """Slide red and blue apart, as a scanner or microscope with misaligned channels does."""
    side = photo.width
    bearing, reach = luck.uniform(-0.6, 0.6), side * luck.uniform(0.017, 0.026)
    dx, dy = round(reach * math.cos(bearing)), round(reach * math.sin(bearing))
    values, places = _to_array(photo), np.arange(side)
    for channel, sign in ((0, 1), (2, -1)):
        rows, columns = ((places + sign * step).clip(0, side - 1) for step in (dy, dx))
        values[..., channel] = values[rows[:, None], columns, channel]
    return _to_photo(values)


UNSEEN: dict[str, tuple[Callable[[Image.Image, random.Random], Image.Image], str]] = {
    "stock watermark": (stock_watermark, "part"),
    "marker ink": (marker_ink, "part"),
    "finger on lens": (finger_on_lens, "part"),
    "monochrome": (monochrome, "There is no colour saturation, so the photo is black and white."),
    "overexposure": (overexposure, "Brightness is higher, with the highlights clipped to white."),
    "flicker banding": (
        flicker_banding,
        "Soft, evenly spaced light and dark horizontal bands run across the whole photo.",
    ),
    "colour fringing": (
        colour_fringing,
        "The colour channels are misaligned, so edges everywhere have orange and blue fringes.",
    ),
}
