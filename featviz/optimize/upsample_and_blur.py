"""Between two stages: a cubic upsample, and a box blur of the width `method.stage_blur`.

`method.blur` is something else, a penalty at every step, and is in objectives/picture_priors.py.

A picture is never tiled or mirrored. That would score higher, but show a period that isn't the
unit's.
"""

from __future__ import annotations

import torch
from torch import Tensor

from featviz.images.resampling import box_blur, resize
from featviz.optimize.canvases import Canvases


def upsample_and_blur(field: Tensor, space: tuple[int, ...], canvases: Canvases) -> Tensor:
    """On a photo, only what was added to it is resampled, so that the photo keeps its detail."""
    recipe = canvases.plan.recipe
    if recipe.canvas == "cppn":  # its weights hold at every size
        return field
    added = field - canvases.photo_field(field.shape[2:])
    width = recipe.blur_width(canvases.plan.stages[-1].space)
    return grow(added, space, width, opencv=recipe.upsample == "opencv") + canvases.photo_field(
        space
    )


def grow(fields: Tensor, space: tuple[int, ...], blur: int, *, opencv: bool) -> Tensor:
    if not opencv or len(space) != 2:
        return box_blur(resize(fields, space, cubic=True), blur)
    import cv2

    grown = [
        cv2.blur(cv2.resize(plane, space[::-1], interpolation=cv2.INTER_CUBIC), (blur, blur))
        for plane in fields.flatten(0, 1).cpu().numpy()
    ]
    planes = torch.stack([torch.from_numpy(plane) for plane in grown])
    return planes.unflatten(0, fields.shape[:2]).to(fields.device)
