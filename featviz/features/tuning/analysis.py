"""`tuning`: one pass over the stimuli for a whole layer, and then each unit's own picture."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from featviz import limits, methods
from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError
from featviz.features.tuning import curves as preferences
from featviz.features.tuning.record import AXES
from featviz.features.tuning.stimuli import Stimuli
from featviz.images.figures import Shown, as_html
from featviz.images.paper import Curve
from featviz.network import Layer, Network
from featviz.network.backward.receptive_field import field_of_score, receptive_field
from featviz.network.batching import Batching
from featviz.network.layout import at_position
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.objectives.scorer import mean_score, scores_of, scores_of_all
from featviz.objectives.terms import Channel, Custom, Neuron
from featviz.optimize.batches import draw
from featviz.optimize.request import Request
from featviz.progress import Advance, progress_bar
from featviz.result import Result, grid
from featviz.scan.photo_scan import refuse_erased

_NEGLIGIBLE = 0.01  # of the best response. A curve that stays under it prefers nothing
# A layer, and a position in it, where None is the centre. Without positions, each unit is a place.
Place = tuple[str, tuple[int, ...] | Unit | None]


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """One unit's responses to the stimuli. Its picture is drawn when it is first needed."""

    unit: Unit
    bench: Bench
    gray: float  # its response to mid-gray
    rises: dict[str, Tensor]  # above that, for each family of stimuli

    def __repr__(self) -> str:
        return f"Tuning({self.layer}, {self.unit.title}, field={self.field})"

    def _repr_html_(self) -> str:
        note = f"Its receptive field is {self.field[0]}×{self.field[1]} pixels."
        figure = grid([self.picture, *self.curves.values()], 5)
        return as_html(f"{self.layer}, {self.unit.title}", note, figure)

    @property
    def layer(self) -> str:
        return self.unit.layer

    @property
    def channel(self) -> int | None:
        return self.unit.channel

    @property
    def field(self) -> tuple[int, int]:
        return self.bench.stimuli.field.size

    @property
    def centre(self) -> tuple[float, float]:
        return self.bench.stimuli.field.centre

    @property
    def curvature(self) -> float:
        return preferences.curvature(self.rises) if self.is_finite else math.nan

    @property
    def is_finite(self) -> bool:
        return all(bool(x.isfinite().all()) for x in self.rises.values())

    @functools.cached_property
    def picture(self) -> Result:
        request = self.bench.request
        with self.bench.borrow():
            (drawn,) = draw(request, [[at_one_position(request.net, self.unit)]], lambda _: None)
        return replace(drawn, origin=request.origin)

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        if not self.is_finite or self.picture.status == "failed":
            raise FeatvizError(
                f"{self.layer}, {self.unit.title}, is NaN or infinite on some stimuli."
            )
        with self.bench.borrow():
            return self.curves_with(self.picture)

    def curves_with(self, picture: Result) -> dict[str, Curve]:
        """Its network must be borrowed."""
        stimuli = self.bench.stimuli
        found = preferences.curves_of(stimuli, self.rises)
        for name, (x, pictures) in stimuli.changed(picture.image).items():
            y = (
                self.bench.responses([self.unit], [pictures])[:, 0].nan_to_num(self.gray)
                - self.gray
            )
            found[name] = x, y, None if preferences.is_flat(y) else float(x[y.argmax()])
        best = max(float(y.max()) for _, y, _ in found.values())
        scale = best if best > 0 else max(*(float(-y.min()) for _, y, _ in found.values()), 1e-30)
        curves = {}
        for name, (x, y, peak) in found.items():
            preferred, axis = None if y.max() < _NEGLIGIBLE * scale else peak, AXES[name]
            curves[name] = Curve(axis.caption, x.clone(), y / scale, preferred, axis.is_logarithmic)
        return curves


class Bench:
    """One place of a layer, and its stimuli. Its network must be borrowed."""

    def __init__(self, request: Request, unit: Unit) -> None:
        net, (name, place) = request.net, place_of(request.net, unit)
        self.at = None if isinstance(place, Unit) else place
        self.request, self.net, self.layer = request, net, net.catalog.layer(name)
        self.batching, self._model = Batching.on(net.device, request.batch_size), net.settings()
        if net.reader.space_for([self.layer], request.space) != request.space:
            raise FeatvizError(
                f"{net.name} takes only the size {list(net.shape[1:])}.", "Leave out size=."
            )
        refuse_erased(net, [self.layer])
        mean_score(net, unit, torch.zeros(1, net.shape[0], *request.space))  # which checks its `at`
        found = None
        if isinstance(place, Unit):
            found = field_of_score(
                net, self.layer, lambda x: scores_of(unit, {name: x}), request.space
            )
        # A unit that nothing moves takes its layer's field, and gets flat curves.
        found = found or receptive_field(net, self.layer, self.at, request.space)
        if found is None:
            raise FeatvizError(
                f"'{name}' has no gradient, or one that is NaN, so its receptive field is unknown.",
                "Choose another layer.",
            )
        self.stimuli = Stimuli(found, net.shape[0])

    def borrow(self) -> contextlib.AbstractContextManager[None]:
        """For later use, when the user may have trained the model on."""
        if self.net.settings() != self._model:
            raise FeatvizError("the model has changed since its tuning.", "Call fv.tuning again.")
        return self.net.borrow()

    def test(self, units: Sequence[Unit]) -> Iterator[Tuning]:
        stimuli = self.stimuli
        with progress_bar(stimuli.count, "stimuli") as advance:
            responses = self.responses(units, stimuli.batches(self.batching.size), advance)
        sizes = [math.prod(shape) for shape in stimuli.shapes.values()]
        for unit, own in zip(units, responses.T, strict=True):
            parts = zip(stimuli.shapes.items(), (own - own[0]).split(sizes), strict=True)
            yield Tuning(
                unit, self, float(own[0]), {name: x.view(shape) for (name, shape), x in parts}
            )

    @torch.no_grad()
    def responses(
        self, units: Sequence[Unit], batches: Iterable[Tensor], advance: Advance = lambda _: None
    ) -> Tensor:
        """`(pictures, units)`, for pictures in 0..1."""
        reader, name, rows = self.net.reader, self.layer.name, []

        def read(pictures: Tensor) -> Tensor:
            maps = reader.activations(self.net.normalize(pictures), [self.layer])[name]
            if _has_positions(self.layer):
                maps = at_position(maps, self.at)[..., None, None]
            return maps.clone()

        for batch in batches:
            rows += self.batching.map(read, batch)
            advance(len(batch))
        whole = [
            Unit.of(Channel(name, x.only.index)) if isinstance(x.only, Channel) else x
            for x in units
        ]
        return scores_of_all(whole, {name: torch.cat(rows)}).cpu().float()


def place_of(net: Network, unit: Unit) -> Place:
    """Where a unit is tested."""
    names = {term.layer for term in unit.terms}
    layer = net.catalog.layer(unit.terms[0].layer)
    if len(net.shape) != 3:
        raise FeatvizError(f"gratings and arcs are flat, but {net.name} takes {list(net.shape)}.")
    if (
        names != {layer.name}
        or unit.series
        or (not unit.only and any(getattr(x, "at", None) for x in unit.terms))
    ):
        raise FeatvizError(
            f"tuning tests one position of one layer, and {unit.title} is more than that.",
            "Test its parts one by one.",
        )
    return layer.name, getattr(unit.only, "at", None) if _has_positions(layer) else unit


def _has_positions(layer: Layer) -> bool:
    return layer.spatial and not (layer.layout and layer.layout.token is not None)


def at_one_position(net: Network, unit: Unit) -> Unit:
    """The unit as its stimuli test it."""
    only, name = unit.only, unit.terms[0].layer
    if not _has_positions(net.catalog.layer(name)):
        return unit
    if isinstance(only, Channel):
        return Unit.of(Neuron(name, only.index, getattr(only, "at", None)), unit.label)

    def at_the_centre(values: Tensor) -> Tensor:
        return scores_of(unit, {name: at_position(values)[..., None, None]})

    return Unit.of(Custom(name, at_the_centre), unit.title)


def tested(request: Request, units: Iterable[Unit]) -> Iterator[list[Tuning]]:
    """A list for each run of units that lie at one place."""
    for _, group in itertools.groupby(units, functools.partial(place_of, request.net)):
        alike = list(group)
        yield list(Bench(request, alike[0]).test(alike))


def tuning(
    net: Network,
    objective: Objective,
    *,
    size: limits.Size | None = None,
    steps: int | None = None,
    seed: int = 0,
    batch_size: int | str = "auto",
) -> list[Tuning]:
    """Test each unit with gratings, arcs and its own picture. A channel is read at its centre.

    Each result has the unit's `layer` and `channel`, its receptive `field` as `(height, width)`,
    the `centre` of that as `(row, column)`, its `curvature`, its `picture`, and its `curves` by
    name. A curve has `x`, `y` and the `preferred` x. Its `y` is 0 for mid-gray, and 1 for the
    unit's best picture or stimulus.

    All units of a layer with positions share one pass over the stimuli. In any other, such as a
    linear one, each gets its own, about the centre of its measured field. A unit's picture is drawn
    only when its `picture` or `curves` are first read.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel("conv3", "all")`.
        size: The size of the stimuli and of the pictures. By default, the model's input.
        steps: How many steps each picture gets. By default, as many as the default method says.
        seed: Chooses the pictures' starting noise.
        batch_size: How many stimuli pass through the model at once, or `"auto"`.
    """
    request = Request.of(net, methods.load("pyramid"), size, steps, seed, None, batch_size)
    with net.borrow(), keeping_memory():
        units = list(check_objective(objective).units(net))
        for unit in units:
            place_of(net, unit)
        return Shown(itertools.chain.from_iterable(tested(request, units)))
