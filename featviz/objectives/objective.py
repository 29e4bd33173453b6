"""The public objectives. Names and labels in them are resolved once a network is known."""

from __future__ import annotations

import itertools
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError
from featviz.network import Layer, Layers, Network
from featviz.network.layer import CLASS_TOKEN
from featviz.network.naming.logits import before_squashing
from featviz.objectives.channels import Channels, has_label, select
from featviz.objectives.terms import (
    Channel,
    Custom,
    Direction,
    Neuron,
    Peak,
    PeakDirection,
    Term,
    Token,
    WholeLayer,
)
from featviz.objectives.unit import Part, Series, Unit
from featviz.objectives.vectors import Vectors, read_vectors
from featviz.records.privacy import publishable
from featviz.schema import Real, checked, choice


@dataclass(frozen=True)
class Objective:
    """Two objectives combine unit by unit; one with a single unit pairs with each of the other."""

    units: Callable[[Network], Iterator[Unit]]
    terms: int = 1  # how many each unit has, with products multiplied out

    def __post_init__(self) -> None:
        if self.terms > limits.MAX_TERMS:
            raise FeatvizError(
                f"the objective is past the limit of {limits.MAX_TERMS} terms.",
                "A weighted sum of one layer's channels is a direction: give it as one vector.",
            )

    def __add__(self, other: Objective) -> Objective:
        if isinstance(other, numbers.Real):  # a constant changes no picture; sum() starts with one
            return self
        return self._paired(other, lambda a, b: [Unit(a.parts + b.parts)])

    def __mul__(self, other: Objective | float) -> Objective:
        if isinstance(other, Objective):
            return self._paired(other, lambda a, b: [Unit(_product(a.parts, b.parts))], True)
        factor = checked("an objective's factor", other, Real)
        return Objective(
            lambda net: (replace(unit, parts=_scaled(unit, factor)) for unit in self.units(net)),
            self.terms,
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Objective:
        return self * -1

    def __sub__(self, other: Objective) -> Objective:
        return self + -other

    def _paired(
        self, other: Objective, join: Callable[[Unit, Unit], list[Unit]], multiplies: bool = False
    ) -> Objective:
        terms = self.terms + check_objective(other).terms
        if multiplies:
            terms = max(terms, self.terms * other.terms)

        def units(net: Network) -> Iterator[Unit]:
            left, right = _plain(list(self.units(net))), _plain(list(other.units(net)))
            count = max(len(left), len(right))
            if {len(left), len(right)} - {1, count}:
                raise FeatvizError(
                    f"can't combine {len(left)} units with {len(right)}.",
                    "Give both sides the same number of units, or one side a single unit.",
                )
            limits.selection(count * len(join(left[0], right[0])))
            for index in range(count):
                yield from join(left[index % len(left)], right[index % len(right)])

        return Objective(units, terms)


@dataclass(frozen=True)
class Selection:
    """An objective's units on one network. They may be many, so each loop makes them anew."""

    objective: Objective
    net: Network

    def __iter__(self) -> Iterator[Unit]:
        return check_objective(self.objective).units(self.net)


def channel(
    layer: Layers | None, channels: Channels = 0, *, token: str | None = None, pool: str = "mean"
) -> Objective:
    """The mean of a channel over all its positions, or the score of a class.

    Args:
        layer: A name, a glob, a list of them or `"all"`. `None` stands for the class scores.
        channels: Numbers, `"0-15"`, `"all"` or class labels. Each is a unit of its own.
        token: `"cls"` reads a transformer's class token alone, in place of its patches.
        pool: `"max"` reads the strongest position or query, in place of the mean.
    """
    kind = {"mean": Channel, "max": Peak}[choice("pool", pool, ["mean", "max"])]
    if token is None:
        return _per_channel(layer, channels, lambda found, index: kind(found.name, index))
    choice("token", token, ["cls"])
    if kind is Peak:
        raise FeatvizError("token=cls is one position, so pool=max means nothing.", "Leave it out.")
    return _per_channel(
        layer, channels, lambda found, index: Token(found.name + CLASS_TOKEN, index)
    )


def neuron(
    layer: Layers, channels: Channels = 0, at: Sequence[int] | int | None = None
) -> Objective:
    """A channel at one position of its layer.

    Args:
        layer: A name, a glob, a list of them or `"all"`.
        channels: Numbers, `"0-15"` or `"all"`. Each is a unit of its own.
        at: The position, such as `(row, column)`, counted from 0. By default, the centre.
    """
    listed = at if isinstance(at, Sequence) else [at]
    place = None if at is None else tuple(checked("at", x, limits.Count) for x in listed)

    neurons = _per_channel(layer, channels, lambda found, index: Neuron(found.name, index, place))

    def units(net: Network) -> Iterator[Unit]:
        for found in chosen_layers(net, layer):
            if (places := net.measured.token_places(found)) is None:
                is_lost = found.windows > 1
            else:
                is_lost = not places.is_in_order and net.measured.is_refuted(found, net.shape[1:])
            if is_lost:
                raise FeatvizError(
                    f"can't tell where the positions of '{found.name}' lie in the picture: "
                    "they don't fill one grid, as when windows are padded or tokens shuffled.",
                    "Choose the block around it, or a whole channel.",
                )
        return neurons.units(net)

    return Objective(units)


def layer(layer: Layers) -> Objective:
    """The mean square of all of a layer's activations, as in DeepDream.

    Args:
        layer: A name, a glob, a list of them or `"all"`. Each layer is a unit of its own.
    """
    return Objective(lambda net: (Unit.of(WholeLayer(x.name)) for x in chosen_layers(net, layer)))


def direction(
    layer: Layers, vectors: Vectors, *, power: float = 0, rows: Channels = "all", pool: str = "mean"
) -> Objective:
    """A weighted sum of a layer's channels, such as a probe: the mean of `dot * cosine ** power`.

    The vectors aren't normalized. The cosine is taken at each position and floored at 0.1, as in
    lucid.

    Args:
        layer: A name, a glob, a list of them or `"all"`.
        vectors: An array `(units, channels)`, or a `.npy`, `.pt` or `.safetensors` file of one.
        power: Above 0, it favours activations that point along the vector over large ones.
        rows: Which vectors to take: numbers, `"0-15"` or `"all"`.
        pool: `"max"` reads the strongest position, in place of the mean.
    """
    kind = {"mean": Direction, "max": PeakDirection}[choice("pool", pool, ["mean", "max"])]
    matrix, power = read_vectors(vectors), checked("power", power, Real, ge=0, le=16)
    chosen = select(rows, len(matrix), "the dictionary of directions", None)
    file = publishable("directions", vectors) if isinstance(vectors, str | os.PathLike) else ""

    def units(net: Network) -> Iterator[Unit]:
        for found in chosen_layers(net, layer):
            if matrix.shape[1] != found.channels:
                raise FeatvizError(
                    f"the directions have the shape {list(matrix.shape)}, "
                    f"but '{found.name}' has {found.channels} channels.",
                    "Each row must be one direction"
                    + (": transpose them." if len(matrix) == found.channels else " in that layer."),
                )
            for row in chosen:
                yield Unit.of(kind(found.name, matrix[row], power, row, file))

    return Objective(units)


def custom(layer: Layers, function: Callable[[Tensor], Tensor]) -> Objective:
    """A score that you compute from a layer's activations.

    Args:
        layer: A name, a glob, a list of them or `"all"`.
        function: Maps `(batch, channels, *positions)` to one score for each image, in torch.
    """
    if not callable(function):
        raise FeatvizError(f"custom() needs a function of the activations, not {function!r}.")
    return Objective(
        lambda net: (Unit.of(Custom(x.name, function)) for x in chosen_layers(net, layer))
    )


def diverse(objective: Objective, count: int = 4, *, weight: float = 1.0) -> Objective:
    """Several pictures of each unit, pushed apart by their Gram matrices (Olah et al. 2017).

    Each loses a share of its score, which is `weight` times the cosine between its Gram matrix and
    those of the others. A class's are compared in the last layer that has positions.

    Args:
        objective: The units.
        count: How many pictures each gets, from 2 to 64.
        weight: How hard they are pushed apart.
    """
    check_objective(objective)
    count = checked("variants", count, limits.SeriesLength, ge=2)
    weight = checked("diversity", weight, Real, ge=0)

    def units(net: Network) -> Iterator[Unit]:
        plain = _plain(list(objective.units(net)))
        limits.selection(len(plain) * count)
        for name, of_layer in itertools.groupby(plain, lambda unit: unit.layer):
            # A Gram matrix needs positions, so a class is compared in an earlier layer.
            own = net.catalog.layer(name)
            style = next((x for x in (own, *net.names.before(own)[::-1]) if x.spatial), own)
            for unit, position in itertools.product(of_layer, range(count)):
                yield replace(unit, series=Series("variant", position, count, weight, style.name))

    return Objective(units, objective.terms)


def interpolate(start: Objective, end: Objective, frames: int = 5) -> Objective:
    """A series from one unit to another. Its frames share their random numbers, and line up.

    Args:
        start: The units of the first frame.
        end: The units of the last frame: as many as `start` has, or one.
        frames: The length of each series, from 2 to 64.
    """
    frames = checked("frames", frames, limits.SeriesLength, ge=2)

    def series(first: Unit, last: Unit) -> list[Unit]:
        shares = [position / (frames - 1) for position in range(frames)]
        mixes = [_scaled(first, 1 - share) + _scaled(last, share) for share in shares]
        return [Unit(mix, Series("frame", position, frames)) for position, mix in enumerate(mixes)]

    return check_objective(start)._paired(end, series)


def check_objective(objective: object) -> Objective:
    if not isinstance(objective, Objective):
        raise FeatvizError(
            f"expected an objective, not {objective!r}.", "For example: fv.channel('conv2', 0)"
        )
    return objective


def _per_channel(
    patterns: Layers | None, channels: Channels, term: Callable[[Layer, int], Term]
) -> Objective:
    selection = list(channels) if isinstance(channels, Iterator) else channels

    def units(net: Network) -> Iterator[Unit]:
        chosen = []
        for found in chosen_layers(net, patterns):
            labels = net.catalog.labels_of(found)
            if labels is None and net.class_names and has_label(selection):
                raise FeatvizError(
                    f"class labels belong to the logits, not to '{found.name}'.",
                    "Leave the layer out, or give a channel's number, 0-15, 0,3,9 or all.",
                )
            _refuse_the_negative_class(net, labels, selection)
            indices = select(selection, found.channels or 0, f"'{found.name}'", labels)
            chosen.append((found, indices, labels))
            limits.selection(sum(len(indices) for _, indices, _ in chosen))
        for found, indices, labels in chosen:
            for index in indices:
                yield Unit.of(term(found, index), labels[index] if labels else None)

    return Objective(units)


def _refuse_the_negative_class(net: Network, labels: list[str] | None, selection: Channels) -> None:
    both = net.class_names
    is_binary = (len(labels or ()), len(both)) == (1, 2)
    if is_binary and has_label(selection) and str(selection).casefold() == both[0].casefold():
        raise FeatvizError(
            f"{net.name} has one logit, which rises for '{both[1]}' and falls for '{both[0]}'.",
            "To draw that class, lower it: channel=0 minimize=true",
        )


def chosen_layers(net: Network, patterns: Layers | None) -> list[Layer]:
    found = [net.catalog.logits()] if patterns is None else net.catalog.select(patterns)
    for one in found:
        if one.mark and one.mark.squashed and one.mark.squashed[0] == "softmax":
            logits = before_squashing(net.probe, one)
            advice = f": use layer={logits.name}" if logits.name != one.name else ""
            net.say(
                f"'{one.name}' is a softmax, which rises most easily by suppressing the other "
                f"classes. The logits give better pictures{advice}.",
                warning=True,
            )
    return found


def _plain(units: list[Unit]) -> list[Unit]:
    if any(unit.series for unit in units):
        raise FeatvizError(
            "variants and frames can't be combined any further.",
            "Combine the objectives first, and make one series of the result.",
        )
    return units


def _scaled(unit: Unit, factor: float) -> tuple[Part, ...]:
    return tuple((weight * factor, product) for weight, product in unit.parts)


def _product(left: tuple[Part, ...], right: tuple[Part, ...]) -> tuple[Part, ...]:
    return tuple((w * v, these + those) for w, these in left for v, those in right)
