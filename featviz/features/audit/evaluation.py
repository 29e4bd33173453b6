"""How often a classifier is right, and which photos it gets wrong."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from featviz.errors import plural
from featviz.network import Network
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import Predictions, class_scores

_MOST_DENSE = 4096  # classes. The confusion matrix of more is a sparse tensor


@dataclass(frozen=True)
class Prediction:
    """What the model makes of one photo. `label` and `predicted` are numbers of classes."""

    name: str
    index: int
    label: int
    predicted: int
    confidence: float  # the probability of the predicted class


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Of the photos that have a label."""

    scan: PhotoScan
    classes: Classes
    found: Predictions

    @cached_property
    def names(self) -> list[str]:
        """Of the classes."""
        return self.classes.names_in(self.scan.photos)

    def __repr__(self) -> str:
        return f"Evaluation({self.accuracy:.1%} of {plural(self.count, 'photo')} are right)"

    @cached_property
    def labelled(self) -> Tensor:
        return self.found.labels >= 0

    @cached_property
    def wrong(self) -> Tensor:
        return self.labelled & (self.found.labels != self.found.predicted)

    @property
    def count(self) -> int:
        return int(self.labelled.sum())

    @property
    def left_out(self) -> list[str]:
        """How many photos aren't counted, and why."""
        skipped, unlabelled = self.scan.photos.left_out, len(self.labelled) - self.count
        found = [skipped] if skipped else []
        if unlabelled:
            found.append(f"{plural(unlabelled, 'photo')} without a label")
        return found

    @property
    def accuracy(self) -> float:
        return (self.count - int(self.wrong.sum())) / self.count

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of the accuracy."""
        from scipy.stats import binomtest

        test = binomtest(self.count - int(self.wrong.sum()), self.count)
        low, high = test.proportion_ci(method="wilson")
        return float(low), float(high)

    @cached_property
    def sizes(self) -> Tensor:
        """How many photos each class has."""
        return self.found.labels[self.labelled].bincount(minlength=self.classes.count)

    @cached_property
    def hits(self) -> Tensor:
        """How many of those the model gets right."""
        return self.sizes - self.found.labels[self.wrong].bincount(minlength=self.classes.count)

    @property
    def recalls(self) -> Tensor:
        """NaN for a class without photos."""
        return self.hits.double() / self.sizes

    @cached_property
    def cells(self) -> dict[tuple[int, int], int]:
        """How many photos each pair of a true and a predicted class has, where it has any."""
        pairs = torch.stack([self.found.labels, self.found.predicted], 1)[self.labelled]
        pairs, counts = pairs.unique(dim=0, return_counts=True)
        return dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True))

    @cached_property
    def confusion(self) -> Tensor:
        """Counts of photos, by `[true, predicted]`."""
        places, shape = torch.tensor(list(self.cells)).T, (self.classes.count,) * 2
        matrix = torch.sparse_coo_tensor(
            places, list(self.cells.values()), shape, check_invariants=True
        )
        return matrix.to_dense() if self.classes.count <= _MOST_DENSE else matrix.coalesce()

    @cached_property
    def predictions(self) -> list[Prediction]:
        """In the order of the photos."""
        return self.listed(self.labelled.nonzero()[:, 0])

    @cached_property
    def mistakes(self) -> list[Prediction]:
        """The most confident first."""
        return self.listed(self.most_confident(self.wrong))

    def most_confident(self, chosen: Tensor) -> Tensor:
        rows = chosen.nonzero()[:, 0]
        return rows[self.found.confidences[rows].argsort(descending=True, stable=True)]

    def listed(self, rows: Tensor) -> list[Prediction]:
        found = self.found
        columns = (found.indices, found.labels, found.predicted, found.confidences)
        each = zip(*(column[rows].tolist() for column in columns), strict=True)
        return [Prediction(self.scan.photos.name(row[0]), *row) for row in each]

    def by(self, other: Network) -> Evaluation:
        """Of the same photos, by an edited or an unedited twin of the model."""
        photos, read = self.scan.photos.again(self.found.indices.tolist()), dict[int, Tensor]()
        while batch := dict(itertools.islice(photos, self.scan.batching.size)):
            scores = class_scores(self.scan, self.classes, torch.stack([*batch.values()]), other)
            read |= zip(batch, torch.stack(scores.softmax(1).max(1), 1), strict=True)
        confidences, answers = torch.stack([read[x] for x in self.found.indices.tolist()]).T
        found = replace(self.found, predicted=answers.long(), confidences=confidences)
        return Evaluation(self.scan, self.classes, found)

    def weakest_first(self) -> list[int]:
        """The classes that have photos, by how often they are missed, or taken for another.

        A right answer counts as far as the model doubts it, which orders a perfect model's too.
        """
        found, count = self.found, self.classes.count
        doubts = (1 - found.confidences).where(~self.wrong, 1)[self.labelled]
        trouble = found.labels[self.labelled].bincount(doubts, count)
        trouble += found.predicted[self.wrong].bincount(minlength=count)
        order = (trouble / self.sizes.clamp(min=1)).argsort(descending=True, stable=True)
        return order[self.sizes[order] > 0].tolist()
