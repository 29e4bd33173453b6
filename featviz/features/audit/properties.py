"""The properties of whole photos: how each is measured, what it is called, and how it is given."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from featviz.features.audit import transfers as give
from featviz.features.audit.transfers import Donors, Transfer


class Property(NamedTuple):
    """Of several explanations of one figure, the one whose transfer fits best is taken."""

    figure: str  # of `measured`, `measured_files` or MARK
    sign: int  # 1 if photos that have it are high in that figure, and -1 if they are low
    name: str
    transfer: Transfer | None = None  # without one, the model never gets to see it
    may_be_real: bool = False  # things differ in it by nature, and not only by their cameras

    def given(self, hosts: Tensor, donors: Donors) -> Tensor:
        """The hosts, with it as the donors have it."""
        assert self.transfer is not None
        return self.transfer(hosts, donors).clamp(0, 1)


MARK = "mark"  # how well a photo's edges match those that a class has in fixed places

PROPERTIES = [
    Property("fine detail", -1, "blur", give.softening),
    Property("fine detail", -1, "blur", give.upscaling),
    Property("middling detail", -1, "blur", give.softening),
    Property("middling detail", -1, "blur", give.upscaling),
    Property("fine detail", 1, "sharper detail", give.sharpening),
    Property("fine detail", 1, "noise", give.grain),
    Property("middling detail", 1, "sharper detail", give.sharpening),
    Property("streaks", 1, "blur or streaks in one direction", give.streaks, True),
    Property("streaks", 1, "a pattern of fine lines", give.grain, True),
    Property("noise", 1, "noise", give.grain),
    Property("noise", -1, "smoothness, as from blur or denoising", give.softening),
    Property("grid", 1, "JPEG compression", give.jpeg),
    Property("grid", 1, "pixelation", give.pixelation),
    Property("grid", 1, "blur", give.upscaling),
    Property("grid", 1, "a pattern of fine lines", give.grain),
    Property("JPEG steps", 1, "JPEG compression", give.jpeg_of_files),
    Property(MARK, 1, "a mark in a fixed place, such as a stamp, watermark or frame", give.mark),
    Property("flat", 1, "flat areas, such as bars, borders or stickers", give.flat_areas),
    Property("flat", 1, "few levels of colour, as from posterizing", give.tones),
    Property("flat", 1, "JPEG compression", give.jpeg),
    Property("brightness", 1, "a brighter exposure", give.tones),
    Property("brightness", -1, "a darker exposure", give.tones),
    Property("black", 1, "washed-out shadows", give.tones),
    Property("white", -1, "dim highlights", give.tones),
    Property("contrast", 1, "high contrast", give.tones),
    Property("contrast", -1, "low contrast", give.tones),
    Property("red cast", 1, "a red colour cast", give.levels, True),
    Property("red cast", -1, "a green colour cast", give.levels, True),
    Property("blue cast", 1, "a blue colour cast", give.levels, True),
    Property("blue cast", -1, "a yellow colour cast", give.levels, True),
    Property("saturation", 1, "more saturated colour", give.saturation, True),
    Property("saturation", -1, "little or no colour", give.saturation, True),
    Property("range of hues", -1, "little or no colour", give.saturation, True),
    Property("range of hues", -1, "a colour tint, as in sepia", give.palette, True),
    Property("corner light", -1, "dark corners, as from vignetting", give.falloff),
    Property("edge light", 1, "a bright border or background", give.surround, True),
    Property("edge light", -1, "a dark border, corners or background", give.surround, True),
    Property("edge contrast", -1, "a plain border or background", give.surround, True),
    *(
        Property(figure, sign, name, transfer, True)
        for figure, sign, hue in (
            ("edge red", 1, "red"),
            ("edge red", -1, "green"),
            ("edge blue", 1, "blue"),
            ("edge blue", -1, "yellow"),
        )
        for name, transfer in (
            (f"more {hue} in the border or background", give.surround),
            (f"colours shifted towards {hue}", give.palette),
        )
    ),
    Property("pixels", -1, "files of fewer pixels"),
    Property("pixels", 1, "files of more pixels"),
    Property("aspect", 1, "a wider shape"),
    Property("aspect", -1, "a taller shape"),
    Property("bytes", -1, "smaller files"),
    Property("bytes", 1, "larger files"),
    *(Property(x, 1, f"the file format {x}") for x in ("JPEG", "PNG", "WEBP", "TIFF", "BMP")),
]
