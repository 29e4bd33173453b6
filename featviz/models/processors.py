"""What a transformers image processor does to a photo, found by running it on test pictures."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from featviz.errors import FeatvizError
from featviz.images.preparation import Letterbox, Preparation

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_SIDE = 512
_TOLERANCE = 0.01  # of the range from black to white


def unprocessed(config: Any) -> dict[str, Any]:
    """The fields of `Built` for a model that has no processor."""
    size = getattr(config, "image_size", None)
    space = (size, size) if isinstance(size, int) else size
    shape = (getattr(config, "num_channels", 3), *space) if space else None
    preparation = Preparation(squash=True, crop_rounds_down=True)
    return {"shape": shape, "preparation": preparation}


def measure_processor(processor: Any, config: Any) -> dict[str, Any]:
    """The fields of `Built` that give a model the input that its processor would."""
    channels = getattr(config, "num_channels", 3)
    usual = max((unprocessed(config)["shape"] or (channels, 224))[1:])

    def run(pixels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(pixels.astype(np.uint8)).convert("L" if channels == 1 else "RGB")
        values = processor(images=image, return_tensors="pt")["pixel_values"]
        return values.reshape(-1, *values.shape[-3:])[0].double().numpy()

    def flat(colour: Any) -> np.ndarray:
        values = run(np.full((usual, usual, 3), colour))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white = flat(0), flat(255)
    orange = np.array([230, 140, 30])
    shares = (flat(orange) - black) / (white - black)
    orders = [1]
    if channels == 3:
        orders = [x for x in (1, -1) if np.allclose(shares[::x], orange / 255, 0, _TOLERANCE)]
    if not orders:
        raise FeatvizError(
            f"{type(processor).__name__} does more to colours than scale and reorder them.",
            "Wrap the model yourself with fv.Network, and repeat that step in its forward=.",
        )

    def seen(pixels: np.ndarray) -> np.ndarray:
        """`(height, width, channels)` in 0..1, as the processor lays the picture out."""
        return ((np.moveaxis(run(pixels), 0, -1) - black) / (white - black))[..., :: orders[0]]

    space = seen(np.zeros((usual, usual, 3))).shape[:2]
    mean, std = _statistics(processor, black[:: orders[0]], white[:: orders[0]])
    resample: Any = getattr(processor, "resample", None)
    timm_filter = getattr(processor, "data_config", {}).get("interpolation", "bilinear")
    interpolation = str(_FILTERS.get(resample, getattr(resample, "value", timm_filter)))
    return {
        "shape": (len(black), *space),
        "mean": mean,
        "std": std,
        "reversed_channels": orders[0] == -1,
        "preparation": _geometry(seen, space, interpolation),
    }


def _statistics(processor: Any, black: np.ndarray, white: np.ndarray) -> tuple[Any, Any]:
    """The mean and deviation. Declared ones that prove right are exact, so they are preferred."""
    std = 1 / (white - black)
    mean = -black * std
    declared: list[Any] = [getattr(processor, name, None) for name in ("image_mean", "image_std")]
    are_shaped = all(np.shape(x) == mean.shape for x in declared)
    if are_shaped and np.allclose(declared, [mean, std], 1e-4):
        return list(declared[0]), list(declared[1])
    return mean.round(6).tolist(), [float(f"{x:.6g}") for x in std]


def _geometry(seen: Any, space: tuple[int, ...], interpolation: str) -> Preparation:
    """Read off where the columns of a ramp from black to white end up."""

    def visible(height: int) -> tuple[float, np.ndarray]:
        ramp = (np.arange(_SIDE) + 0.5) / _SIDE * 255
        values = seen(np.broadcast_to(ramp.round()[None, :, None], (height, _SIDE, 3)))
        row, margin = values[len(values) // 8, :, 0], values.shape[1] // 8
        slope = np.polyfit(np.arange(len(row))[margin:-margin], row[margin:-margin], 1)[0]
        return slope * len(row), values

    (square, _), (wide, values) = visible(_SIDE), visible(_SIDE // 2)
    resized = round(space[1] / square)
    crop = 1.0 if resized == space[1] else space[1] / (resized + 1e-6)
    is_padded = np.ptp(values[-1, :, 0]) < _TOLERANCE < np.ptp(values[0, :, 0])
    if values.shape[:2] == space and is_padded:
        return Letterbox(1.0, interpolation, fill=tuple(values[-1, 0].round(4).tolist()))
    squash = values.shape[:2] == space and wide > 0.75 * square
    return Preparation(crop, interpolation, bool(squash), crop_rounds_down=True)
