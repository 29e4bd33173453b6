"""One target's concepts as units, as figures, and as a map of one photo.

A concept's code says how much of it there is at one place. As a unit, it scores its strongest code.
It is seen in a photo if that is at least half of what the best photos reach.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from featviz.features.concepts.maps import PhotoMap
from featviz.features.concepts.record import Breakdown, MeasuredConcept
from featviz.features.concepts.responses import Responses, evidence_in
from featviz.features.concepts.splitting import Split
from featviz.features.concepts.targets import Target
from featviz.formats.csv_files import encode_table
from featviz.objectives import Unit
from featviz.objectives.concepts import ConceptCode
from featviz.records.photos import Exemplar
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.regions import Regions

_CROPS, _LISTED = 6, 48
_HAS_IT = 0.5  # of the median code of the photos that are cropped
_FAINT = 0.25  # a cell of which the concepts take up less than this has none


def least_code(presence: Tensor) -> float:
    """The code from which a photo has a concept, given each photo's strongest."""
    return _HAS_IT * float(presence.topk(min(_CROPS, len(presence)) // 2 + 1).values[-1])


@dataclass(frozen=True, eq=False)
class Explanation:
    """Its network must be borrowed. `name` is the mixture's, by which commands find it."""

    scan: PhotoScan
    target: Target
    split: Split
    name: str
    label: str | None  # of each concept

    @cached_property
    def units(self) -> list[Unit]:
        """In the order of the mixture."""
        mixture, layer = self.split.mixture, self.target.source.name
        terms = (ConceptCode(layer, self.name, x, mixture) for x in range(len(mixture.vectors)))
        return [Unit.of(term, self.label) for term in terms]

    def breakdown(self) -> Breakdown:
        split, target = self.split, self.target
        is_margin = target.scored is not target.unit and len(target.unit.terms) == 1
        order = split.shares.argsort(descending=True, stable=True).tolist()
        is_whole = target.scored is None or self.scan.photos.is_single
        return Breakdown(
            source=target.source.name,
            measure="energy" if target.scored is None else "margin" if is_margin else "score",
            score=float(split.score),
            chosen="class" if split.of_class else "all" if is_whole else "strongest",
            count=len(split.indices),
            fitted=int(split.fitted),
            unexplained=split.unexplained,
            fit=float(split.fit),
            concepts=[self._measured(number) for number in order],
        )

    def presence(self, number: int) -> dict[str, float]:
        """The strongest first."""
        codes = self.split.presence[:, number]
        order = codes.argsort(descending=True, stable=True)
        names = map(self.scan.photos.name, self.split.indices[order].tolist())
        return dict(zip(names, codes[order].tolist(), strict=True))

    def having(self, number: int) -> list[tuple[str, float]]:
        """The photos that have the concept at least half as strongly as its best ones do."""
        least = least_code(self.split.presence[:, number])
        return [(name, x) for name, x in self.presence(number).items() if x >= least and x > 0]

    def table(self, number: int) -> bytes:
        return encode_table([("photo", "code"), *((x, f"{y:.4g}") for x, y in self.having(number))])

    def typical_maps(self) -> Iterator[PhotoMap]:
        """Of the photos on which the target scores most, usually and least."""
        photos, order = self.scan.photos, self.split.scores.argsort(descending=True, stable=True)
        rows = order[sorted({0, len(order) // 3, 2 * len(order) // 3, len(order) - 1})]
        indices = self.split.indices[rows].tolist() if self.regions else []
        for index, picture in zip(
            indices, photos.pictures(indices) if indices else (), strict=True
        ):
            yield self.map(picture, photos.name(index), index, self.target)

    def map(self, picture: Tensor, name: str, index: int, target: Target) -> PhotoMap:
        """Which concept is where, and the evidence for a target, or for a class over its rival."""
        net, mixture, regions = self.scan.net, self.split.mixture, self.regions
        assert regions is not None
        scored, against, classes = target.scored, None, Classes.of(net)
        if classes and target.number is not None:
            rival = next(x for x in classes.ranked(picture) if x != target.number)
            scored, against = classes.margin(target.number, rival), classes.name(rival)
        found = Responses.of(net, self.target.source, scored, picture[None], self.scan.batching)
        portions = mixture.portions(found.values, mixture.codes(found.values))
        portions = regions.coarse(portions.mT.unflatten(2, found.grid))[0]
        main = portions.argmax(0).where(portions.sum(0) >= _FAINT, -1).tolist()
        evidence = None
        if scored:
            added = evidence_in(net, self.target.source, scored, picture, mixture.neutral)
            added = regions.coarse(added.view(1, 1, *found.grid))[0, 0].double()
            evidence = (added / added.abs().max()).nan_to_num().round(decimals=3).tolist()
        return PhotoMap(
            name,
            index,
            float(found.scores),
            None,
            where=tuple(
                "".join("." if x < 0 else np.base_repr(x, 36) for x in row) for row in main
            ),
            evidence=evidence,
            towards=target.name if scored else None,
            against=against,
        )

    @cached_property
    def regions(self) -> Regions | None:
        """None unless the layer's positions are places in a flat picture."""
        found = Regions.of(self.scan.net, self.target.source, self.scan.photos.shape[1:])
        return found if found and found.is_flat else None

    def _measured(self, number: int) -> MeasuredConcept:
        split, having = self.split, self.having(number)
        share, checked = float(split.shares[number]), int(split.checked[number])
        codes = split.presence[:, number]
        best = codes.argsort(descending=True, stable=True)[:_CROPS]
        return MeasuredConcept(
            key=self.units[number].key,
            text=f"concept({self.name},{number})",
            number=number,
            share=share,
            is_look=number >= split.mixture.parts,
            checked=checked,
            expected=float(split.expected[number]) if checked else None,
            ablated=share if checked else None,
            having=len(having),
            photos=having[:_LISTED],
            strongest=[self._crop(row, number) for row in best.tolist() if codes[row] > 0],
        )

    def _crop(self, row: int, number: int) -> Exemplar:
        split, regions, at = self.split, self.regions, None
        if regions and number < split.mixture.parts:
            peak = torch.zeros(1, 1, *split.grid.tolist())
            peak.view(-1)[split.peaks[row, number]] = 1
            at = tuple(regions.peaks(peak)[0, 0, :2].tolist())
        index, box = int(split.indices[row]), regions.box_around(at) if regions and at else None
        name, code = self.scan.photos.name(index), float(split.presence[row, number])
        return Exemplar(name, index, code, at, box)
