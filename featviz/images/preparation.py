"""How a photo of any size becomes a picture of the model's shape, in 0..1."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.images.pictures import from_image
from featviz.images.resampling import resize
from featviz.schema import Real, checked, choice

_FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
_LONGEST_ASPECT = 32


@dataclass(frozen=True)
class Preparation:
    """How a model's own evaluation brings a photo to its input size."""

    crop: float = 1.0  # the share of the resized photo's shorter side that is kept
    interpolation: str = "bilinear"
    squash: bool = False  # ignore the aspect ratio
    crop_rounds_down: bool = False  # transformers floors an odd margin; torchvision rounds it
    keeps_fitting: bool = False  # a photo that has the input's size goes in as it is
    ends: tuple[float, float] | None = None  # black and white, as the user has given them

    @staticmethod
    def of_timm(config: Mapping[str, Any]) -> Preparation:
        squash = config.get("crop_mode") == "squash"
        return Preparation(config.get("crop_pct") or 0.875, config["interpolation"], squash)

    @staticmethod
    def of_stored(settings: Mapping[str, Any]) -> Preparation:
        """From the fields of one, as a run keeps them."""
        fields: dict[str, Any] = {
            name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()
        }
        return Letterbox(**fields) if "fill" in fields else Preparation(**fields)

    def given(
        self,
        crop: float | str | None,
        interpolation: str | None,
        ends: Sequence[float] | None = None,
    ) -> Preparation:
        """With what the user has said in place of the model's own."""
        own = self
        if crop == "squash":
            own = Preparation(1.0, self.interpolation, squash=True)
        elif isinstance(crop, str):
            raise FeatvizError(
                f"input.crop must be a share, such as 0.875, or squash, not {crop!r}."
            )
        elif crop is not None:
            # The margin keeps int(side / share) from landing just under a whole number.
            share = checked("input.crop", crop, Real, ge=0.05, le=1) * (1 - 1e-9)
            own = Preparation(share, self.interpolation, crop_rounds_down=self.crop_rounds_down)
        if interpolation is not None:
            own = replace(own, interpolation=choice("input.interpolation", interpolation, _FILTERS))
        return replace(own, ends=(float(ends[0]), float(ends[1]))) if ends else own

    def resized(self, space: Sequence[int]) -> tuple[int, ...]:
        return tuple(int(length / self.crop) for length in space)

    def summary(self, space: Sequence[int]) -> str:
        resized, kept = ("×".join(map(str, x)) for x in (self.resized(space), space))
        fitted = f"squashed to {resized}" if self.squash else f"resized to cover {resized}"
        text = f"{fitted} ({self.interpolation})"
        if not self.squash or resized != kept:
            text += f", and the central {kept} is kept"
        if self.keeps_fitting and resized != kept:
            text += f"; one of {kept} goes in as it is"
        return text

    def fitted(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if self.keeps_fitting and image.size == (width, height):
            return image
        high, wide = self.resized((height, width))
        if not self.squash:
            # A sliver would grow to gigabytes before its ends were cropped off.
            longest = _LONGEST_ASPECT * min(image.size) * max(height, width) // min(height, width)
            if max(image.size) > longest:
                image = _centre(image, min(image.width, longest), min(image.height, longest), True)
            if image.width * high >= image.height * wide:
                wide = high * image.width // image.height
            else:
                high = wide * image.height // image.width
        image = image.resize((wide, high), Image.Resampling[self.interpolation.upper()])
        return _centre(image, width, height, self.crop_rounds_down)

    def filled(self, picture: Tensor, shape: tuple[int, ...]) -> Tensor:
        return picture


@dataclass(frozen=True)
class Letterbox(Preparation):
    """The whole photo, at the top left, with the rest of the input in one colour."""

    fill: tuple[float, ...] = (0.0,)

    def summary(self, space: Sequence[int]) -> str:
        return f"resized to fit into {space[0]}×{space[1]} ({self.interpolation}), and padded"

    def fitted(self, image: Image.Image, height: int, width: int) -> Image.Image:
        scale = min(height / image.height, width / image.width)
        inner = max(round(image.height * scale), 1), max(round(image.width * scale), 1)
        return Preparation(1.0, self.interpolation, squash=True).fitted(image, *inner)

    def filled(self, picture: Tensor, shape: tuple[int, ...]) -> Tensor:
        whole = Tensor(self.fill)[:, None, None].expand(shape).clone()
        whole[:, : picture.shape[1], : picture.shape[2]] = picture
        return whole


@dataclass(frozen=True, kw_only=True)
class Rescaled(Preparation):
    """The part of a photo that `own` keeps for an input of the size `space`, at any other size."""

    own: Preparation
    space: tuple[int, ...]

    def fitted(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if self.own.keeps_fitting and image.size == self.space[::-1]:
            return image.resize((width, height), Image.Resampling.BICUBIC)
        own = replace(self.own, interpolation="bicubic", keeps_fitting=False)
        return own.fitted(image, height, width)

    def filled(self, picture: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.own.filled(picture, shape)


def prepare(image: Image.Image, shape: tuple[int, ...], preparation: Preparation) -> Tensor:
    """An 8-bit image as a gray or RGB picture: in sRGB, and on white where it was transparent.

    It is shrunk first, since converting a large photo's colours takes longer than reading it.
    """
    profile, wanted = image.info.get("icc_profile"), "L" if shape[0] == 1 else "RGB"
    own = image.mode if image.mode in ("L", "CMYK") else "RGB"
    mode = "RGBA" if image.has_transparency_data else own if profile else wanted
    image = preparation.fitted(image if image.mode == mode else image.convert(mode), *shape[1:])
    if mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if profile:
        # Like a viewer, ignore a profile that is damaged or doesn't fit the pixels.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    return preparation.filled(from_image(image.convert(wanted)), shape)


def fit_bands(
    bands: Iterable[np.ndarray], shape: tuple[int, ...], preparation: Preparation
) -> Tensor:
    """Bands of floats, each resized and cropped as a photo is. Signals and volumes are squashed."""
    space = shape[1:]
    if len(space) == 2:
        fitted = (preparation.fitted(Image.fromarray(band), *space) for band in bands)
        picture = torch.stack([torch.from_numpy(np.array(band)) for band in fitted])
    else:
        picture = torch.cat([resize(torch.tensor(band)[None, None], space)[0] for band in bands])
    return preparation.filled(picture.clamp_(0, 1), shape)


def _centre(image: Image.Image, width: int, height: int, rounds_down: bool) -> Image.Image:
    margins = ((image.width - width) / 2, (image.height - height) / 2)
    left, top = (int(margin) if rounds_down else round(margin) for margin in margins)
    return image.crop((left, top, left + width, top + height))
