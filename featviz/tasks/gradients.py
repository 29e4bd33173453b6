"""`task=gradients`: for each photo, the raw gradient and a heat map beside the photo."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from featviz import limits
from featviz.analyses.gradients import gradient, top_signs
from featviz.digest import digest
from featviz.errors import log
from featviz.images import photos, pictures
from featviz.images.encoding import encode
from featviz.images.photo_set import PhotoSet
from featviz.images.photos import Photo
from featviz.network import Layers, Network
from featviz.objectives import Unit, channel
from featviz.objectives.channels import Channels
from featviz.objectives.scorer import layers_of, means_on
from featviz.progress import Advance
from featviz.runner.task import Output, Task, unusual
from featviz.store import Record, Run, is_own
from featviz.store.records import GradientRecord, Status

_MOST_NAMED = 20


class _OnPhoto(Unit):
    """A channel's gradient on a photo."""

    @functools.cached_property
    def key(self) -> str:
        return f"gradient-{digest(self.photo, self.channel)}"

    @property
    def title(self) -> str:
        return f"{self.photo and self.photo.name}, channel {self.channel}"


@dataclasses.dataclass
class GradientsTask(Task[int]):
    """Without `channels`, each photo's top channel is explained."""

    name = "gradients"
    net: Network
    images: str
    layers: Layers | None
    channels: Channels | None
    size: limits.Size | None
    guided: bool
    smooth: int
    seed: int

    def __post_init__(self) -> None:
        with self.net.borrow():
            objective = channel(self.layers, 0 if self.channels is None else self.channels)
            self.units = list(objective.units(self.net))
            self.shape = self.net.reader.shape_for(layers_of(self.net, self.units), self.size)
        self.source = PhotoSet(self.images, self.shape, self.net.preparation, is_own)
        self.net.check_input(self.source)
        limits.selection(len(self.source.files or ()) * len(self.units))
        self._skipped: dict[str, str] = {}
        self._tops: dict[str, list[Unit]] = {}

    def settings(self) -> dict[str, object]:
        options = {"guided": self.guided, "smooth": self.smooth, "seed": self.seed}
        return options | {
            "size": self.shape[1:],
            "photos": dataclasses.asdict(self.net.preparation),
        }

    def about(self) -> dict[str, object]:
        size = self.shape[1:], self.net.shape[1:]
        return unusual(
            guided=(self.guided, False), smooth=(self.smooth, 0), seed=(self.seed, 0), size=size
        )

    def items(self) -> Iterator[int]:
        return iter(range(self.source.count or 0))

    def targets(self, item: int) -> list[Unit]:
        name, picture = self.source.name(item), self.source[item]
        if isinstance(picture, str):
            self._skipped[name] = picture
            return []
        photo = Photo(name, picture)
        units = self._top_units(photo) if self.channels is None else self.units
        return [_OnPhoto(unit.parts, photo=photo, label=unit.label) for unit in units]

    def check(self, items: Sequence[int]) -> None:
        count = len(self._skipped)
        photos.report_skipped(list(self._skipped.items()), count, (self.source.count or 0) - count)

    def compute(self, run: Run, items: Iterator[int], advance: Advance) -> Iterator[Output]:
        for unit in (unit for item in items for unit in self.targets(item)):
            assert unit.photo is not None
            picture = unit.photo.picture
            (raw,) = gradient(
                self.net,
                self.net.normalize(picture[None]),
                None if self.channels is None else unit.channel,
                layer=unit.layer,
                guided=self.guided,
                smooth=self.smooth,
                seed=self.seed,
            )
            activation = self._activation(unit)
            status: Status = "ok"
            reason = None
            if not (raw.isfinite().all() and math.isfinite(activation)):
                status, reason = "failed", "the activation or its gradient is NaN or infinite"
            elif not raw.any():
                status, reason = "dead", "its gradient is zero on this photo"
            finite = activation if math.isfinite(activation) else None
            record = GradientRecord(
                status=status, reason=reason, activation=finite, photo=unit.photo.name
            )
            advance(1)
            yield Output(unit, record, functools.partial(_files, picture, raw))

    def score_again(self, run: Run, item: int, record: Record) -> float:
        wanted = record.layer, record.key
        return self._activation(next(x for x in self.targets(item) if (x.layer, x.key) == wanted))

    def _activation(self, unit: Unit) -> float:
        assert unit.photo is not None
        return float(means_on(self.net, unit.photo.picture, unit.layer)[unit.channel])

    def _top_units(self, photo: Photo) -> list[Unit]:
        if photo.name not in self._tops:
            self._tops[photo.name] = []
            for layer in (unit.layer for unit in self.units):
                means = means_on(self.net, photo.picture, layer)
                index = int(means.argmax())
                top = next(channel(layer, index).units(self.net))
                if (
                    top.label
                    and top_signs(self.net, self.net.catalog.layer(layer), means[None]) < 0
                ):
                    both = self.net.labels or self.net.own_labels or [top.label]
                    top = dataclasses.replace(top, label=both[0])
                self._tops[photo.name].append(top)
                if len(self._tops) <= _MOST_NAMED:
                    named = f" ({top.label})" if top.label else ""
                    log.info(f"{photo.name}: the top of {layer} is {index}{named}")
        return self._tops[photo.name]


def _files(photo: Tensor, raw: Tensor) -> dict[str, bytes]:
    beside = torch.cat([photo.expand(3, -1, -1), pictures.heat_map(raw)], 2)
    return {".png": encode(pictures.to_image(beside)), ".npy": pictures.encode_array(raw)}
