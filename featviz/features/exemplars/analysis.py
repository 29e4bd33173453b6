"""The real photos that each of some units likes best and least."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError
from featviz.images.figures import as_html, captioned
from featviz.images.photo_set import Photos, PhotoSet
from featviz.images.pictures import cropped, to_image, viewable
from featviz.network import Network, check_network
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.objectives.scorer import field_of, read_layers
from featviz.records.evidence import Evidence
from featviz.records.photos import Exemplar
from featviz.scan.evidence_tally import EvidenceTally
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.regions import Regions
from featviz.scan.sample import SampledScores, samples_in
from featviz.schema import checked


@dataclass(frozen=True, kw_only=True)
class Crop(Exemplar):
    """A photo that can still be read."""

    load: Callable[[Sequence[int]], Tensor] = field(repr=False, compare=False)

    @property
    def caption(self) -> str:
        return self.name

    def to_pil(self) -> Image.Image:
        """The part in its `box`, as the model saw it. Without a box, all of it."""
        return to_image(cropped(viewable(self.load([self.index])[0]), self.box))


@dataclass(frozen=True, kw_only=True)
class Exemplars(Evidence):
    """A unit's evidence, with the unit."""

    layer: str
    channel: int | None
    title: str = field(repr=False)
    source: PhotoSet = field(repr=False, compare=False)
    sample: SampledScores = field(repr=False, compare=False)

    def load(self, indices: Sequence[int]) -> Tensor:
        """The photos of these indices, as the model saw them."""
        return self.source.pictures(indices)

    def _repr_html_(self) -> str:
        note = f"The strongest of {self.count:,} photos. It fires on {self.firing_rate or 0:.0%}."
        if not self.strongest:
            return as_html(f"{self.layer}, {self.title}", note)
        pairs = zip(self.load([x.index for x in self.strongest]), self.strongest, strict=True)
        crops = (to_image(cropped(viewable(picture), photo.box)) for picture, photo in pairs)
        captions = [f"{photo.activation:.3g}\n{photo.name}" for photo in self.strongest]
        return as_html(f"{self.layer}, {self.title}", note, captioned(crops, captions, 8, 112))


@dataclass(frozen=True)
class ExemplarScan:
    """Which units and which photos, checked against the model."""

    scan: PhotoScan
    units: list[Unit]
    top: int

    @classmethod
    def of(
        cls,
        net: Network,
        objective: Objective,
        images: Photos,
        top: int = 8,
        size: limits.Size | None = None,
        batch_size: int | str = "auto",
        workers: int | str = "auto",
        normalized: bool = False,
    ) -> ExemplarScan:
        with check_network(net).borrow():
            units = list(check_objective(objective).units(net))
            if any(unit.series for unit in units):
                raise FeatvizError(
                    "variants and frames are ways to draw, and have no photos of their own.",
                    "Give the objective without them.",
                )
            shape = net.reader.shape_for(read_layers(net, units), size)
        top = checked("top", top, limits.Top)
        return cls(PhotoScan.of(net, images, shape, batch_size, workers, normalized), units, top)

    def find(self, units: Sequence[Unit], checkpoint: Path | None = None) -> list[Evidence]:
        """The evidence of these of its units, from one pass."""
        return [evidence for evidence, _ in self.find_with_samples(units, checkpoint)]

    def find_with_samples(
        self, units: Sequence[Unit], checkpoint: Path | None = None
    ) -> list[tuple[Evidence, SampledScores]]:
        net, forms = self.scan.net, dict[object, dict[str, Unit]]()
        for unit in units:
            forms.setdefault((unit.form, unit.only is None), {})[unit.key] = unit
        tallies = []
        net.measured.check_maps(read_layers(net, units), self.scan.photos.shape[1:])
        for alike in (list(by_key.values()) for by_key in forms.values()):
            layer = net.catalog.layer(alike[0].terms[0].layer)
            regions = Regions.of(net, layer, self.scan.photos.shape[1:])
            box = field_of(net, alike[0], self.scan.photos.shape[1:])
            tallies.append(EvidenceTally(alike, self.top, regions, box, self.scan.photos.count))
        found = {
            (unit.layer, unit.key): (evidence, sample)
            for tally, states in zip(tallies, self.scan.run(tallies, checkpoint), strict=True)
            for unit, evidence, sample in zip(
                tally.units,
                tally.results(states, self.scan.photos),
                samples_in(states["sample"]),
                strict=True,
            )
        }
        return [found[unit.layer, unit.key] for unit in units]

    def with_unit(self, unit: Unit, evidence: Evidence, sample: SampledScores) -> Exemplars:
        names = {name: getattr(unit, name) for name in ("layer", "channel", "title")}
        load = self.scan.photos.pictures

        def crops(photos: list[Exemplar]) -> list[Exemplar]:
            return [Crop(**vars(photo), load=load) for photo in photos]

        own: dict[str, Any] = {x: crops(getattr(evidence, x)) for x in ("strongest", "weakest")}
        own["bands"] = [replace(band, photos=crops(band.photos)) for band in evidence.bands]
        return Exemplars(**vars(evidence) | names | own, source=self.scan.photos, sample=sample)
