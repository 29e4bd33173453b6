"""What a classifier makes of every photo of a collection, from one pass."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.network import Network
from featviz.objectives.scorer import layers_named
from featviz.scan.census import Census
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import Batch, PhotoScan
from featviz.scan.reducers import State


@dataclass(frozen=True, eq=False)
class Predictions:
    """Each tensor has a row for each photo that could be read, in the collection's order."""

    indices: Tensor
    prints: Tensor  # a checksum of its pixels
    labels: Tensor  # the model's number of its class, or -1
    predicted: Tensor
    confidences: Tensor  # the probability of the predicted class

    @classmethod
    def of(cls, scan: PhotoScan, classes: Classes, checkpoint: Path | None = None) -> Predictions:
        return cls.from_tally(
            scan, classes, scan.run([ClassTally((), classes)], checkpoint)[0]["photos"]
        )

    @classmethod
    def from_tally(cls, scan: PhotoScan, classes: Classes, found: State) -> Predictions:
        broken = found["indices"][~found["confidences"].isfinite()]
        if len(broken):
            raise FeatvizError(
                f"the class scores are NaN or infinite on {len(broken):,} of the photos, such as "
                f"'{scan.photos.name(int(broken[0]))}'.",
                "Check the model's weights, and its input.range, input.mean and input.std.",
            )
        labels = classes.labels_of(scan.photos, found["classes"])
        return cls(
            found["indices"], found["prints"], labels, found["predicted"], found["confidences"]
        )


@torch.no_grad()
def class_scores(
    scan: PhotoScan, classes: Classes, pictures: Tensor, edited: Network | None = None
) -> Tensor:
    """`(pictures, classes)` for pictures in 0..1, from the model or an `edited` twin of it."""
    net, layers = edited or scan.net, layers_named(scan.net, classes.layers)

    def read(batch: Tensor) -> Tensor:
        return classes.scores(net.reader.activations(net.normalize(batch), layers))

    return torch.cat(scan.batching.map(read, pictures))


@dataclass(frozen=True)
class ClassTally(Census):
    """A census with each photo's likeliest class."""

    classes: Classes

    @property
    def layers(self) -> list[str]:
        return self.classes.layers

    def read(self, batch: Batch) -> State:
        scores = self.classes.scores(batch.activations)
        return super().read(batch) | {
            "predicted": scores.argmax(1),
            "confidences": scores.softmax(1).amax(1),
        }
