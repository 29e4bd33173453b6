"""Photos on which something is pasted, to see whether that turns the model's answer."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.images.photo_set import PhotoSet


@dataclass(frozen=True, eq=False)
class Hosts:
    indices: Tensor  # in their collection
    pictures: Tensor

    @classmethod
    def of(cls, photos: PhotoSet, indices: Tensor) -> Hosts:
        if not len(indices):
            return cls(indices, torch.zeros(0, *photos.shape))
        return cls(indices, photos.pictures(indices.tolist()))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Tensor | slice) -> Hosts:
        return Hosts(self.indices[rows], self.pictures[rows])

    def pasted(self, pieces: Tensor, masks: Tensor) -> Tensor:
        """Each host, with a piece in its place as far as that one's mask, in 0..1, says.

        Pieces and masks are as large as the hosts, and take turns if there are fewer.
        """
        turns = torch.arange(len(self))
        return self.pictures.lerp(pieces[turns % len(pieces)], masks[turns % len(masks)].float())
