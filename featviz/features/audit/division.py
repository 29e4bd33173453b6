"""Which photos find concepts and suspects, and which are held back to test them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from featviz.scan.census import shuffled_rows

_BACKGROUND, _COMPARED = 64, 1000  # photos of other classes: for the model, and for plain figures


@dataclass(frozen=True, eq=False)
class Division:
    """Each tensor has a row for each photo. Exact copies of a photo fall on one side."""

    indices: Tensor  # rising
    prints: Tensor
    labels: Tensor
    ranks: Tensor  # its place in its class, in an order that follows its pixels alone; or -1
    finding: Tensor

    @classmethod
    def of(
        cls, indices: Tensor, prints: Tensor, labels: Tensor, most: int, share: float
    ) -> Division:
        """Up to `most` of each class's photos find things, and no more than this `share`."""
        rows = shuffled_rows(prints, labels >= 0)
        rows = rows[labels[rows].argsort(stable=True)]
        sizes = labels[rows].bincount()
        ranks, finding = torch.full_like(labels, -1), torch.zeros_like(labels, dtype=torch.bool)
        ranks[rows] = torch.arange(len(rows)) - (sizes.cumsum(0) - sizes)[labels[rows]]
        finding[rows] = ranks[rows] < (sizes * share).round().clamp(max=most)[labels[rows]]
        return cls(indices, prints, labels, ranks, finding)

    @cached_property
    def classes(self) -> int:
        """How many have photos that find things."""
        return len(self.labels[self.finding].unique())

    def rows_at(self, indices: Tensor) -> Tensor:
        return torch.searchsorted(self.indices, indices)

    def rows_of(self, number: int) -> Tensor:
        return shuffled_rows(self.prints, self.finding & (self.labels == number))

    def rows_of_others(self, number: int) -> Tensor:
        rows = self._in_turns[:_COMPARED]
        return rows[self.labels[rows] != number]

    @cached_property
    def background(self) -> Tensor:
        """Rows of all classes, such that each class has enough of the others."""
        return self._in_turns[: _BACKGROUND * self.classes // max(self.classes - 1, 1)]

    @cached_property
    def _in_turns(self) -> Tensor:
        rows = shuffled_rows(self.prints, self.finding)
        return rows[self.ranks[rows].argsort(stable=True)]

    def unseen(self, prints: Tensor) -> Tensor:
        """For each of these photos, of any collection, whether it has found nothing."""
        return ~torch.isin(prints, self.prints[self.finding])
