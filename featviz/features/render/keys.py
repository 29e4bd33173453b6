"""The keys of `task=render`."""

from typing import Annotated

from featviz import limits
from featviz.cli.keys import DRAWING, MODEL, STORING, SUM, TEXT, UNITS, After, TaskKeys, key
from featviz.schema import Flag, Real, Schema, Text


class RenderKeys(Schema):
    variants: Annotated[limits.SeriesLength, After("photo")] = key(
        1, "Different pictures of each unit"
    )
    diversity: Real = key(1.0, "How hard the variants are pushed apart")
    towards: Annotated[Text | None, TEXT, SUM] = key(
        None, "An objective to interpolate to, such as `channel(conv4,9)`"
    )
    frames: limits.SeriesLength = key(5, "The length of that series")
    minimize: Flag = key(False, "Draw what lowers the score")

    norm: Annotated[Real | None, After("seed")] = key(
        None, "The budget of `method=mei`: its distance from mid-gray, in the model's units"
    )
    mask: Annotated[Text | None, TEXT] = key(
        None, "For `method=mei`: a `.npy` file or an image, with 0 where it stays gray"
    )
    gray: Flag = key(False, "Draw without colour")
    transparency: Flag = key(
        False, "Also save each picture with the parts that don't matter faded out"
    )
    animate: Flag = key(False, "Also save each optimization as a GIF")


_SHARED = MODEL | STORING | DRAWING | UNITS | {"images"}
_NEEDS = {"diversity": "variants=", "frames": "towards="}
TASKS = [
    TaskKeys("render", _SHARED, RenderKeys, _NEEDS, draws_from_images=True, built_in="command")
]
