"""What is decided before the first step, for all units of one form."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.accelerate.response import Response, measure_response
from featviz.digest import digest
from featviz.errors import FeatvizError, brief, out_of_memory
from featviz.images.resampling import middle, resize
from featviz.methods.cppn import at_most
from featviz.methods.recipe import Recipe, Stage
from featviz.methods.views import Backgrounds
from featviz.network import Layer, Network
from featviz.network.backward.soft_gradient import Anatomy
from featviz.network.naming.blocks import levels_under
from featviz.objectives import Unit
from featviz.objectives.priors import Diversity, Preserve, Prior
from featviz.objectives.scorer import Activations, Scorer, layers_named
from featviz.objectives.terms import Channel, Match, Neuron
from featviz.optimize.layer_kind import AnatomyOf, kind_of
from featviz.optimize.request import Request

_HELD = 4
_SMALL = 96  # the longest side up to which a method's `small` settings apply


@dataclass(frozen=True)
class Plan:
    request: Request
    net: Network  # the request's, or a faster copy of it
    responses: list[Response]  # of each layer that is read, in call order
    target: Layer  # the last one that the objective reads
    priors: list[Prior]
    grids: dict[str, tuple[int, ...]]  # each layer's positions on the finished picture
    cases: list[str]  # the sections of the method that apply
    recipe: Recipe
    stages: list[Stage]
    anatomy_of: AnatomyOf  # it measures when it is first asked, and only once
    held: Sequence[Layer]  # the layers that `lifelike` holds to the statistics of photos
    is_class: bool  # its units are single classes, among several
    backgrounds: Backgrounds | None = None  # if the picture is a patch

    @property
    def anatomy(self) -> Anatomy:
        return self.anatomy_of(tuple(layer.name for layer in self.layers))

    @property
    def channels(self) -> int:
        """Those of the canvas."""
        return 1 if self.recipe.gray else self.net.shape[0]

    @property
    def layers(self) -> list[Layer]:
        return [response.layer for response in self.responses]

    @property
    def last_map(self) -> Layer | None:
        """The last layer up to the unit that has positions, if they are the picture's axes."""
        layers = list(self.net.probe.layers.values())
        names = [layer.name for layer in layers]
        on_the_way = layers[: names.index(self.target.base) + 1]
        maps = [x for x in on_the_way if x.spatial and x.place[0] and x.mark and x.main]
        if not maps or maps[-1].layout is None or maps[-1].windows > 1:
            return None
        return maps[-1] if len(maps[-1].layout.positions) == len(self.net.shape) - 1 else None

    @property
    def device(self) -> torch.device:
        return self.net.weight.device

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def is_stimulus(self) -> bool:
        """Whether its pictures are exact inputs, which are neither rounded nor meant for warps."""
        return self.recipe.canvas == "budget"

    @property
    def sign(self) -> int:
        return -1 if self.recipe.minimize else 1

    def generators(self, units: Sequence[Unit], purpose: str) -> list[torch.Generator]:
        """One for each unit, so that no picture depends on its batch, its shard or a resume."""
        seeds = (int(digest(self.request.seed, x.layer, x.stream, purpose), 16) for x in units)
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def view_space(self, space: tuple[int, ...]) -> tuple[int, ...]:
        """The size at which the model sees a canvas of this size."""
        if self.recipe.crop or self.backgrounds:
            return self.net.shape[1:]
        if self.recipe.canvas == "cppn":
            space = at_most(space, max(self.net.shape[1:]), self.stages[-1].space)
        scale = self.recipe.padding / self.closeup
        return self.net.reader.space_for(self.layers, tuple(round(n * scale) for n in space))

    @property
    def closeup(self) -> float:
        """How far views must zoom in for the model to see the finished picture pixel by pixel."""
        larger = max(self.stages[-1].space) / max(self.net.shape[1:])
        return max(larger, 1) if self.recipe.closeups else 1

    def in_colour(self, pictures: Tensor) -> Tensor:
        """Pictures with all the model's channels, even if they are held to gray."""
        return pictures.expand(-1, self.net.shape[0], *pictures.shape[2:])

    def read(self, pictures: Tensor, layers: Sequence[Layer] | None = None) -> Activations:
        """The activations on finished pictures."""
        return self.net.reader.activations(self.inputs(pictures), layers or self.layers)

    def read_views(self, views: Tensor, layers: Sequence[Layer] | None = None) -> Activations:
        """The activations on what has the size and the scale of a step's views already."""
        inputs = self.net.reader.inputs_for(self.layers, self.in_colour(views))
        return self.net.reader.activations(inputs, layers or self.layers)

    def inputs(self, pictures: Tensor) -> Tensor:
        """Finished pictures as the model receives them, at the scale at which it saw them drawn.

        Of a picture that was drawn in crops, that is a crop in its middle. A CPPN shows the same
        at any size, so the model gets it at no more than its own.
        """
        if self.recipe.crop:
            pictures = resize(middle(pictures, self.recipe.usual_crop), self.net.shape[1:])
        elif self.recipe.canvas == "cppn":
            pictures = resize(pictures, at_most(pictures.shape[2:], max(self.net.shape[1:])))
        return self.net.reader.inputs_for(self.layers, self.in_colour(pictures))

    @property
    def has_rivals(self) -> bool:
        return self.is_class and self.recipe.rivals > 0 and not self.recipe.minimize

    def scores(self, units: Sequence[Unit], found: Activations, on_photos: Activations) -> Tensor:
        """Each unit's score on its own finished picture, from what was `read` there."""
        scorer = Scorer(units, 1, self.grids, self.device)
        return scorer.combine(scorer.terms(found, on_photos))

    def compared(self, unit: Unit) -> list[Layer]:
        """The layers in which a picture is compared with its photo."""
        names = {term.layer for term in unit.terms if isinstance(term, Match)}
        names |= {name for prior in self.priors if prior.compares_photo for name in prior.layers}
        return [layer for layer in self.layers if layer.name in names]

    def photos(self, units: Sequence[Unit]) -> Tensor | None:
        if units[0].photo is None:
            return None
        photos = torch.stack([unit.photo.picture for unit in units if unit.photo]).to(self.device)
        return photos.mean(1, keepdim=True) if self.recipe.gray else photos


def make_plan(request: Request, unit: Unit) -> Plan:
    """The plan for units of this one's form, on the user's own model. Mistakes show here."""
    net = request.net
    scored = layers_named(net, {term.layer for term in unit.terms})
    measured = {layer.name: measure_response(net, layer) for layer in scored}
    anatomy_of = functools.cache(lambda names: Anatomy.of(net, layers_named(net, names)))
    cases = [kind_of(net, measured[scored[-1].name], anatomy_of)]
    if cases != ["linear"] and measured[scored[-1].name].values.ndim == 2:
        cases.append("pooled" if cases == ["patches"] else "flat")
    if cases != ["linear"] and max(net.shape[1:]) <= _SMALL:
        cases.append("small")
    if cases[0] != "linear" and any(isinstance(term, Neuron) for term in unit.terms):
        cases.append("neuron")
    recipe = request.method.choose_recipe(*cases)
    if recipe.canvas == "budget" and net.reader.space_for(scored, request.space) != request.space:
        raise FeatvizError(
            f"{net.name} takes only the size {list(net.shape[1:])}.",
            "Leave out size=.",
        )
    priors = _priors(net, unit, recipe)
    held = _held_layers(net, scored[0]) if request.lifelike_photos else []
    layers = layers_named(
        net,
        {*measured, *(x.name for x in held), *(name for prior in priors for name in prior.layers)},
    )
    responses = [measured.get(layer.name) or measure_response(net, layer) for layer in layers]
    if any(response.straight_through for response in responses):
        net.say(
            f"rounding on the way to '{scored[-1].name}' leaves it no gradient, so featviz passes "
            "the gradient straight through that. The scores are still the model's own.",
            warning=True,
        )
    return Plan(
        request,
        net,
        responses,
        scored[-1],
        priors,
        _try_objective(net, unit, responses, net.shape[1:] if recipe.crop else request.space),
        cases,
        recipe,
        recipe.schedule(request.space, request.steps),
        anatomy_of,
        held,
        _is_class(net, unit, scored[-1]),
    )


def _is_class(net: Network, unit: Unit, layer: Layer) -> bool:
    is_one_of_several = type(unit.only) is Channel and not layer.spatial and layer.channels != 1
    return is_one_of_several and layer == net.catalog.only_logits()


def _held_layers(net: Network, scored: Layer) -> list[Layer]:
    """A few layers with positions, spread from the picture up to the unit's own."""
    own = net.catalog.layer(scored.base)
    chain = (level[0] for level in levels_under(net.names, [own], len(net.probe.layers)))
    maps = [x for x in chain if x.spatial and x.layout]
    if not maps:
        raise FeatvizError(
            f"no layer up to '{own.name}' has positions, so photos have no statistics there.",
            "Choose another method.",
        )
    if maps[1:] and maps[0].layout and maps[0].layout.special and not scored.spatial:
        del maps[0]  # nothing reads the last block's patches
    return layers_named(net, {x[0].name for x in levels_under(net.names, maps[:1], _HELD)})


def _priors(net: Network, unit: Unit, recipe: Recipe) -> list[Prior]:
    series = unit.series
    priors: list[Prior] = []
    if recipe.preserve and unit.photo:
        priors.append(Preserve((_preserved_layer(net, unit, recipe).name,), recipe.preserve))
    if series and unit.together > 1:
        priors.append(Diversity((series.layer,), series.diversity, series.count))
    return priors


def _preserved_layer(net: Network, unit: Unit, recipe: Recipe) -> Layer:
    """The layer held near the photo's: the method's choice, or one halfway to the unit's own."""
    if recipe.preserve_layer:
        return net.catalog.layer(recipe.preserve_layer)
    own = net.catalog.layer(unit.layer)
    earlier = [layer for layer in net.names.before(own) if layer.spatial]
    return earlier[len(earlier) // 2] if earlier else own


def _try_objective(
    net: Network, unit: Unit, responses: list[Response], space: tuple[int, ...]
) -> dict[str, tuple[int, ...]]:
    """Score the unit once at this size, and return each layer's positions there."""
    layers = [response.layer for response in responses]
    activations = {response.layer.name: response.values[:1].float() for response in responses}
    if net.reader.space_for(layers, space) != net.shape[1:]:
        with torch.no_grad():
            gray = torch.full((1, net.shape[0], *space), 0.5)
            activations = net.reader.activations(net.normalize(gray), layers)
    grids = {name: tuple(values.shape[2:]) for name, values in activations.items()}
    try:
        device = net.weight.device
        trial = {name: x.detach().to(device).requires_grad_() for name, x in activations.items()}
        Scorer([unit], 1, grids, device).terms(trial, trial)
    except Exception as error:
        if isinstance(error, FeatvizError) or out_of_memory(error):
            raise
        raise FeatvizError(f"{unit.title} raised {brief(error)}") from error
    return grids
