"""`concepts`, and what it returns."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image
from torch import Tensor

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, plural
from featviz.features.concepts.explanation import Explanation
from featviz.features.concepts.maps import map_figure
from featviz.features.concepts.record import MeasuredConcept, without_it
from featviz.features.concepts.splitting import split
from featviz.features.concepts.targets import Target, TargetPhotos
from featviz.images.figures import Shown, as_html, captioned
from featviz.images.photo_set import Photos
from featviz.images.pictures import cropped, to_image, viewable
from featviz.network import Network, check_network
from featviz.network.provenance import Provenance
from featviz.objectives import Objective
from featviz.objectives.concepts import found_in
from featviz.objectives.objective import check_objective
from featviz.optimize.render import render
from featviz.progress import progress_bar
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.region_search import one_photo
from featviz.schema import checked

_CAPTION_LETTERS = 28  # that fit under one picture of a sheet


@dataclass(frozen=True, kw_only=True, eq=False)
class Concept(Objective, MeasuredConcept):
    """One concept. It is an objective, so every function that takes units takes it."""

    target: str
    layer: str
    vector: Tensor = field(repr=False)
    presence: dict[str, float] = field(repr=False)
    explanation: Explanation = field(repr=False)

    def __repr__(self) -> str:
        return f"Concept({self.number} of {self.target}, in {self.layer}, share={self.share:.1%})"

    def __hash__(self) -> int:
        return hash(self.key)

    @functools.cached_property
    def picture(self) -> Image.Image:
        """Its default picture, which is drawn when it is first asked for."""
        return to_image(render(self.explanation.scan.net, self)[0].image)

    def crops(self) -> list[Image.Image]:
        indices = [photo.index for photo in self.strongest]
        photos = self.explanation.scan.photos.pictures(indices) if indices else ()
        pairs = zip(photos, self.strongest, strict=True)
        return [to_image(cropped(viewable(picture), photo.box)) for picture, photo in pairs]

    @property
    def _in_words(self) -> str:
        target = self.explanation.target
        what = f"the {'score' if target.scored else 'response'} of {target.name}"
        return without_it(self.ablated, self.checked, what)

    def _repr_html_(self) -> str:
        note = f"{self._in_words} It is seen in {plural(self.having, 'photo')}."
        return as_html(f"{self.layer}, concept {self.number}", note, _rows_of([("", self.crops())]))


class Concepts(Shown[Concept]):
    """The most important first."""

    @property
    def unexplained(self) -> dict[str, float]:
        """For each target, what makes its shares add up to 1. It is negative if they overlap."""
        return {x.target: x.explanation.split.unexplained for x in self}

    def sheet(self) -> Image.Image:
        """Draw each concept, and put its picture beside its crops."""
        rows = [
            (textwrap.fill(x._in_words, _CAPTION_LETTERS), [x.picture, *x.crops()]) for x in self
        ]
        return _rows_of(rows, f"Concepts in {', '.join(dict.fromkeys(x.layer for x in self))}")

    def map(
        self, photo: Photos, target: Objective | None = None, *, normalized: bool = False
    ) -> Image.Image:
        """Show which concept is where in any photo, and where the evidence for a target lies.

        Args:
            photo: A file, a PIL image, or an array or tensor in 0..1.
            target: One class, whose evidence is taken over its best rival, or any other unit, such
                as one class minus another. By default, the concepts' own, or the likeliest of them.
            normalized: The tensor is already what the model receives.
        """
        every = list(dict.fromkeys(x.explanation for x in self))
        net = every[0].scan.net
        with net.borrow():
            name, picture = one_photo(net, photo, normalized)
            wanted = target and targets_of(net, target, every[0].target.source.name)[0]
            classes = Classes.of(net) if every[1:] and every[0].target.number is not None else None
            ranked = [wanted.number] if wanted else classes.ranked(picture) if classes else []
            own = next((x for n in ranked for x in every if x.target.number == n), every[0])
            if own.regions is None:
                raise FeatvizError(f"'{own.target.source.name}' can't be shown as a flat map.")
            found = own.map(picture, name, 0, wanted or own.target)
        legend = [(x.number, x.picture) for x in self if x.explanation is own]
        return map_figure(to_image(viewable(picture)), found, legend)


def concepts(
    net: Network,
    images: Photos,
    target: Objective | None = None,
    layer: str | None = None,
    count: int = 8,
    *,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> Concepts:
    """Split a class, a unit or a layer into a few things that a person can see.

    It gives a list, the most important first. Each concept is an objective, which `render`,
    `exemplars`, `circuit`, `describe` and `remove` take. It has its `layer`, its `vector`, its
    `target`, and as `presence` its strongest code on each of the target's photos, by name. Its
    `share` is by how much the target's score falls without it, as measured on `checked` photos.
    `ablated` is the same figure, and `expected` is what gradients predict for it. The list has a
    `sheet()` of pictures and crops, a `map(photo)`, and as `unexplained` 1 less the shares' sum.

    Args:
        net: The model, from `load` or `Network`.
        images: Photos, as `exemplars` takes them. A class is explained on its own photos if they
            have labels, and any other unit on its strongest. One photo is split by itself.
        target: The units to explain, such as `channel(None, "bees")`. Each gets its own concepts.
            Without one, the layer is split for its own sake, and shares are of its energy.
        layer: The layer to split. By default the last stage but one, or for a unit that is no
            class, the block before it.
        count: How many concepts to find for each target, from 1 to 32.
        batch_size: How many photos pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    count = checked("count", count, limits.ConceptCount)
    with check_network(net).borrow():
        targets = targets_of(net, target, layer)
        scan = PhotoScan.of(net, images, None, batch_size, workers, normalized)
        provenance = Provenance.of(net)
        found = [x for one in explained(scan, targets, count) for x in concepts_of(one, provenance)]
    return Concepts(sorted(found, key=lambda concept: -concept.share))


def targets_of(net: Network, objective: Objective | None, source: str | None) -> list[Target]:
    if objective is None:
        return [Target.of(net, None, source)]
    units = {(x.layer, x.key): x for x in check_objective(objective).units(net)}
    return [Target.of(net, unit, source) for unit in units.values()]


def explained(scan: PhotoScan, targets: Sequence[Target], count: int) -> list[Explanation]:
    photos, found = TargetPhotos(scan, targets, count), []
    photos.check()
    chosen = [photos.of(target) for target in targets]
    with progress_bar(len(targets), "targets") as advance:
        for target, own in zip(targets, chosen, strict=True):
            one = split(scan, target, own, count)
            name = digest(one.mixture, length=10)
            found.append(Explanation(scan, target, one, name, f"in {target.name}"))
            advance(1)
    return found


def concepts_of(one: Explanation, provenance: Provenance) -> list[Concept]:
    return [
        Concept(
            units=found_in(provenance, [one.units[x.number]]).units,
            **vars(x),
            target=one.target.name,
            layer=one.target.source.name,
            vector=one.split.mixture.vectors[x.number].clone(),
            presence=one.presence(x.number),
            explanation=one,
        )
        for x in one.breakdown().concepts
    ]


def _rows_of(rows: Sequence[tuple[str, Sequence[Image.Image]]], title: str = "") -> Image.Image:
    """A row for each concept: its caption, under the first of its pictures."""
    columns, blank = 7, Image.new("RGB", (1, 1), "white")
    pictures = [x for _, own in rows for x in [*own, *[blank] * columns][:columns]]
    captions = [x for caption, _ in rows for x in (caption, *[""] * (columns - 1))]
    return captioned(pictures, captions, columns, 144, title)
