"""A unit's score on each photo of an even sample, to which words are fitted later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featviz.images.pictures import encode_array
from featviz.scan.reducers import State

MOST_SAMPLED = 2048
SUFFIX = ".sample.npy"


@dataclass(frozen=True, eq=False)
class SampledScores:
    indices: tuple[int, ...]  # of the photos
    scores: Tensor

    def files(self) -> dict[str, bytes]:
        return {SUFFIX: encode_array(torch.stack([torch.tensor(self.indices), self.scores]))}

    @classmethod
    def read(cls, file: Path) -> SampledScores:
        indices, scores = torch.from_numpy(np.load(file))
        return cls(tuple(indices.long().tolist()), scores)


def sampled(old: State, indices: Tensor, scores: Tensor, count: int | None) -> State:
    """A reducer. Of a stream, whose `count` is unknown, it keeps the first photos."""
    step = -(-(count or 1) // MOST_SAMPLED)
    kept = (indices % step == 0) & (indices < step * MOST_SAMPLED)
    new = {"indices": indices[kept], "scores": scores[kept].float()}
    return {name: torch.cat([old[name], x]) if old else x for name, x in new.items()}


def samples_in(state: State) -> Sequence[SampledScores]:
    """Each unit's."""
    indices = tuple(state["indices"].tolist())
    return [SampledScores(indices, scores) for scores in state["scores"].T]
