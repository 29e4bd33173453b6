"""The canvas that a recipe asks for, at each size, and how a batch starts and ends on it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from featviz.images.resampling import resize
from featviz.methods.budget import Budget
from featviz.methods.canvas import Canvas, Phase, Pixels, Spectrum
from featviz.methods.cppn import Cppn, at_most
from featviz.objectives import Unit
from featviz.objectives.priors import Diversity
from featviz.optimize.plan import Plan

_IMAGENET_GAIN = 4.425  # from black to white, under the usual normalization


class Canvases:
    def __init__(self, plan: Plan, units: Sequence[Unit]) -> None:
        self.plan = plan
        starts_from_photos = plan.recipe.photo == "start" or not plan.steps
        self._photos = plan.photos(units) if starts_from_photos else None

    def start(self, space: tuple[int, ...], generators: Sequence[torch.Generator]) -> Tensor:
        """The first field: noise, or the photos. The views' numbers follow the noise's anyway."""
        canvas = self.at(space)
        noise = torch.cat([canvas.noise(generator) for generator in generators])
        return noise if self._photos is None else canvas.from_picture(resize(self._photos, space))

    def photo_field(self, space: Sequence[int]) -> Tensor | float:
        """That of the photos from which the pictures start, or 0."""
        if self._photos is None:
            return 0.0
        return self.at(tuple(space)).from_picture(resize(self._photos, space))

    def finished(self, field: Tensor) -> Tensor:
        """The pictures of any stage's field, at the final size."""
        final = self.plan.stages[-1].space
        if self.plan.recipe.canvas != "cppn" and field.shape[2:] != final:
            added = field - self.photo_field(field.shape[2:])
            field = resize(added, final, cubic=True) + self.photo_field(final)
        return self.plan.in_colour(self.at(final).picture(field))

    def for_steps(self, space: tuple[int, ...]) -> Canvas:
        """A CPPN is costly, so the steps compute it at no more than the recipe's `detail`."""
        recipe = self.plan.recipe
        return self.at(at_most(space, recipe.detail) if recipe.canvas == "cppn" else space)

    def at(self, space: tuple[int, ...]) -> Canvas:
        plan, recipe, normalize = self.plan, self.plan.recipe, self.plan.net.normalize
        where = plan.channels, space, plan.device
        colours = recipe.decay, recipe.chroma, recipe.knee, recipe.rolloff
        if recipe.canvas == "spectrum":
            return Spectrum(*where, *colours, recipe.burnt)
        if recipe.canvas == "phase":
            return Phase(*where, *colours, recipe.contrast)
        if recipe.canvas == "cppn":
            # Variants that all start as the same gray have no gradient that could part them.
            must_part = any(isinstance(x, Diversity) and x.weight > 0 for x in plan.priors)
            return Cppn(*where, starts_gray=not must_part)
        if recipe.canvas == "budget":
            gain = normalize.gain_at(space)
            gain = gain.norm(dim=0, keepdim=True) if recipe.gray else gain
            given = plan.request.mask
            mask = torch.ones(space) if given is None else resize(given[None, None], space)[0, 0]
            return Budget(*where, gain.to(plan.device), mask.to(plan.device), recipe.norm)
        gain, offset = (
            x.reshape(plan.channels, -1).mean(1).view(-1, *[1] * len(space)).float().to(plan.device)
            for x in (normalize.gain, normalize.offset)
        )
        if recipe.canvas == "pixels":
            gain, offset = torch.ones_like(gain), torch.zeros_like(offset)
        else:  # so that a rate means the same for an input of any scale
            factor = _IMAGENET_GAIN / gain.abs().mean()
            gain, offset = gain * factor, offset * factor
        return Pixels(*where, gain, offset, recipe.start, recipe.clip)
