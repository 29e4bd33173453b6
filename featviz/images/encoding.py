"""PIL images as the bytes of files. The gallery uses this too, so it doesn't import torch."""

from __future__ import annotations

import base64
import io
import mimetypes
from collections.abc import Sequence

import numpy as np
from PIL import Image

_OPENCV_ORDER = {"L": "L", "RGB": "BGR", "RGBA": "BGRA"}


def encode(image: Image.Image) -> bytes:
    """A gray, RGB or RGBA image as a PNG.

    OpenCV takes a third of Pillow's least time, and a textured picture comes out no larger.
    """
    import cv2

    levels = np.frombuffer(image.tobytes("raw", _OPENCV_ORDER[image.mode]), np.uint8)
    return cv2.imencode(".png", levels.reshape(image.height, image.width, -1))[1].tobytes()


def encode_photo(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def data_url(name: str, content: bytes) -> str:
    """A file as an address, so that a page can hold it. Its name or suffix tells its type."""
    kind = "text/csv" if name.endswith(".csv") else mimetypes.guess_type(f"x{name}")[0]
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def cropped_image(image: Image.Image, box: Sequence[float] | None) -> Image.Image:
    """The part within `(top, left, bottom, right)`, given as shares. None stands for all of it."""
    (top, left, bottom, right), (wide, high) = box or (0, 0, 1, 1), image.size
    return image.crop((left * wide, top * high, right * wide, bottom * high))
