"""The evidence of units of one form: read from each batch, reduced, and then spelled out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from featviz.images.photo_set import PhotoSet
from featviz.objectives import Unit
from featviz.objectives.scorer import scores_of_all
from featviz.objectives.terms import Channel, channel_means, main_channels
from featviz.records.evidence import Band, Evidence, Histogram
from featviz.records.photos import Box, Exemplar
from featviz.scan import reducers
from featviz.scan.photo_scan import Batch
from featviz.scan.reducers import State, States
from featviz.scan.regions import MOST_AXES, Regions, as_text, fire_somewhere
from featviz.scan.sample import sampled

_BANDS, _PHOTOS_IN_BAND, _MOST_LISTED = 4, 2, 8
_MOST_PRODUCTS = 1 << 25  # past this many pairs of channels, none are compared
_FEWEST_TO_CORRELATE = 6


@dataclass(frozen=True)
class EvidenceTally:
    units: Sequence[Unit]
    keep: int
    regions: Regions | None  # None if the layer's positions are no places in the picture
    field: Box | None = None  # the receptive field of neurons, which is their crop
    count: int | None = None  # of the photos, if it is known

    @property
    def layers(self) -> list[str]:
        return [term.layer for term in self.units[0].terms]

    @property
    def _channels(self) -> list[int]:
        return [unit.channel or 0 for unit in self.units]

    def read(self, batch: Batch) -> State:
        """One batch's readings, as the reducers take them."""
        activations = batch.activations
        terms, layer = [unit.only for unit in self.units], activations[self.units[0].terms[0].layer]
        maps = type(terms[0]).maps(terms, layer) if terms[0] and all(terms) else None
        if maps is None:
            maps = scores_of_all(self.units, activations)
        scores = self.units[0].terms[0].pooled(maps).cpu().double()
        fired, has_place = fire_somewhere(maps)
        places = torch.full((*scores.shape, MOST_AXES), math.nan)
        heat = torch.zeros(*scores.shape, 0, 0).byte()
        if self.regions and maps.ndim > 2:
            places = self.regions.peaks(maps).where(has_place[..., None], math.nan)
            heat = self.regions.heat_maps(maps) if self.regions.is_flat else heat
        numbers = torch.tensor([batch.classes, batch.indices]).T[:, None].expand(*scores.shape, 2)
        found = {
            "scores": scores,
            "fired": fired,
            "entries": torch.cat([scores[..., None], places, numbers.double()], 2),
            "heat": heat,
            "classes": torch.tensor(batch.classes),
        }
        if (
            type(terms[0]) is Channel
            and all(terms)
            and len(terms) * layer.shape[1] <= _MOST_PRODUCTS
        ):
            found["layer"] = scores if maps is layer else channel_means(layer).cpu().double()
        return found

    def reduced(self, old: States, batches: Sequence[State]) -> States:
        new = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        steps: dict[str, Callable[[State], State]] = {
            "strongest": lambda state: reducers.extremes(state, new, self.keep, 1),
            "weakest": lambda state: reducers.extremes(state, new, self.keep, -1),
            "moments": lambda state: reducers.moments(state, new),
            "histogram": lambda state: reducers.histogram(state, new),
        }
        steps["classes"] = lambda state: reducers.class_sums(state, new)
        indices = new["entries"][:, 0, -1].long()
        steps["sample"] = lambda state: sampled(state, indices, new["scores"], self.count)
        if "layer" in new:
            means = new["layer"].nan_to_num(0, 0, 0)
            steps["products"] = lambda x: reducers.products(x, means[:, self._channels], means)
        return {name: step(old.get(name, {})) for name, step in steps.items()}

    def results(self, states: States, photos: PhotoSet) -> Iterator[Evidence]:
        bins = states["histogram"]
        ends = [self._photos(states[name], photos) for name in ("strongest", "weakest")]
        chosen = _band_samples(bins)
        samples = self._photos(chosen, photos)
        (similar, chance), sizes = self._similar(states), states["classes"]["counts"]
        means = _best((states["classes"]["sums"] / sizes).T)
        for row in range(len(self.units)):
            classes = means[row] if means[row][1:] else []
            count, mean, squares, fired = states["moments"]["moments"][:, row].tolist()
            strongest, weakest = (listed[row] for listed in ends)
            if not count:
                yield Evidence(strongest=[], weakest=[], count=0, mean=None, std=None)
                continue
            counts, width = bins["counts"][row].tolist(), float(bins["width"][row])
            used = max(index for index, number in enumerate(counts) if number) + 1
            histogram = Histogram(float(bins["first"][row]) * width, width, counts[:used])
            yield Evidence(
                strongest=strongest,
                weakest=weakest,
                count=int(count),
                mean=mean,
                std=math.sqrt(squares / count),
                firing_rate=fired / count,
                similar=similar[row],
                channels=main_channels(self.units[row].only),
                chance=chance,
                classes=[(photos.class_name(number), mean) for number, mean in classes],
                class_sizes=[int(sizes[number, row]) for number, _ in classes],
                histogram=histogram,
                bands=_bands(histogram, samples[row]),
            )

    def _photos(self, state: State, source: PhotoSet) -> list[list[Exemplar]]:
        """Each unit's. A photo on which the unit doesn't fire has no box."""
        entries, heat, regions = state["entries"], state["heat"].flatten(0, 1), self.regions
        marks: Iterator[Any] = itertools.repeat((None, None))
        if regions and heat.numel():
            marks = zip(regions.boxes(heat), as_text(heat), strict=True)
        is_peak, photos = self.units[0].terms[0].is_peak, []
        for (value, *place, number, index), (box, rows) in zip(
            entries.flatten(0, 1).tolist(), marks, strict=False
        ):
            at = tuple(filter(math.isfinite, place)) or None
            if regions and box and at and is_peak:  # that one place has earned the score
                box = regions.box_around(at)
            name, label = (
                source.name(int(index)),
                source.class_name(int(number)) if number >= 0 else None,
            )
            box, rows = (box, rows) if at else (self.field, None)
            photos.append(Exemplar(name, int(index), value, at, box, rows, label))
        each = (photos[x : x + entries.shape[1]] for x in range(0, len(photos), entries.shape[1]))
        return [[photo for photo in row if math.isfinite(photo.activation)] for row in each]

    def _similar(self, states: States) -> tuple[list[list[tuple[int, float]]], float | None]:
        """Each unit's most similar channels, and the correlation that chance explains."""
        if "products" not in states or states["products"]["count"] < _FEWEST_TO_CORRELATE:
            return [[] for _ in self.units], None
        table = reducers.correlations(states["products"])
        table[range(len(table)), self._channels] = math.nan
        count = int(states["products"]["count"])
        return _best(table), reducers.chance_correlation(count, table.shape[1] - 1)


def _best(table: Tensor) -> list[list[tuple[int, float]]]:
    """The columns and values of each row's largest finite entries."""
    values, columns = table.nan_to_num(-math.inf, -math.inf, -math.inf).topk(
        min(_MOST_LISTED, table.shape[1])
    )
    return [
        [pair for pair in zip(*row, strict=True) if math.isfinite(pair[1])]
        for row in zip(columns.tolist(), values.tolist(), strict=True)
    ]


def _band_of(bins: Tensor | int, used: Tensor | int) -> Tensor | int:
    return bins * _BANDS // used


def _band_samples(bins: State) -> State:
    """Of the bins' photos, the first few of each band. The others get a score of NaN."""
    entries, numbers = bins["entries"], torch.arange(reducers.BINS)
    used = ((bins["counts"] > 0) * numbers).amax(1, keepdim=True) + 1
    ranks, rows, parts = (
        reducers.shuffled(entries[..., -1].long()).double(),
        torch.arange(len(entries))[:, None],
        [],
    )
    for band in range(_BANDS):
        inside = (bins["counts"] > 0) & (_band_of(numbers, used) == band)
        best = ranks.where(inside, math.inf).topk(_PHOTOS_IN_BAND, largest=False).indices
        taken = entries[rows, best]
        taken[..., 0].masked_fill_(~inside[rows, best], math.nan)
        parts.append((taken, bins["heat"][rows, best]))
    return {name: torch.cat([x[i] for x in parts], 1) for i, name in enumerate(("entries", "heat"))}


def _bands(histogram: Histogram, samples: list[Exemplar]) -> list[Band]:
    bands, used = [], len(histogram.counts)
    for _, group in itertools.groupby(range(used), lambda index: _band_of(index, used)):
        members = list(group)
        low, high = (histogram.start + x * histogram.width for x in (members[0], members[-1] + 1))
        photos = [photo for photo in samples if low <= photo.activation < high]
        photos.sort(key=lambda photo: -photo.activation)
        bands.append(Band(low, high, sum(histogram.counts[x] for x in members), photos))
    return bands[::-1]
