"""Which photos find concepts and edits, and which are kept to test them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.scan.census import shuffled_rows

_HOSTS = 64  # of other classes, for each class


@dataclass(frozen=True, eq=False)
class Division:
    """Each tensor has a row for each photo. Exact copies of a photo fall on one side."""

    prints: Tensor
    labels: Tensor
    ranks: Tensor  # its place in its class, in an order that follows its pixels alone; or -1
    finding: Tensor

    @classmethod
    def of(cls, prints: Tensor, labels: Tensor, most: int, share: float) -> Division:
        """Up to `most` of each class's photos find things, and no more than this `share`."""
        rows = shuffled_rows(prints, labels >= 0)
        rows = rows[labels[rows].argsort(stable=True)]
        sizes = labels[rows].bincount()
        ranks, finding = torch.full_like(labels, -1), torch.zeros_like(labels, dtype=torch.bool)
        ranks[rows] = torch.arange(len(rows)) - (sizes.cumsum(0) - sizes)[labels[rows]]
        finding[rows] = ranks[rows] < (sizes * share).round().clamp(max=most)[labels[rows]]
        return cls(prints, labels, ranks, finding)

    def rows_of(self, number: int) -> Tensor:
        return shuffled_rows(self.prints, self.finding & (self.labels == number))

    def hosts(self) -> Tensor:
        """The classes take turns, until each has enough photos of the others."""
        rows = shuffled_rows(self.prints, self.finding)
        classes = len(self.labels[rows].unique())
        count = _HOSTS * classes // max(classes - 1, 1)
        return rows[self.ranks[rows].argsort(stable=True)[:count]]

    def unseen(self, prints: Tensor) -> Tensor:
        """For each of these photos, of any collection, whether it has found nothing."""
        return ~torch.isin(prints, self.prints[self.finding])
