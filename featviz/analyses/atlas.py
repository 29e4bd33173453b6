"""An activation atlas (Carter et al. 2019): a layer's responses to photos, laid out on a grid."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.objectives import Unit
from featviz.objectives.scorer import Activations
from featviz.scan.reducers import State, shuffled
from featviz.scan.tally import States

MOST_SAMPLES = 4096
_MOST_FROM_A_PHOTO = 32
_FEWEST_IN_A_CELL = 2
_COMPONENTS = 50
_RIDGE = 0.1  # of the mean second moment, so that whitening can't blow up what never varies


@dataclass(frozen=True)
class Sampler:
    """A tally that keeps a random sample of a layer's vectors, from its inner positions."""

    units: Sequence[Unit]  # one, which names the layer
    photos: int | None

    def read(
        self, activations: Activations, indices: Sequence[int], classes: Sequence[int]
    ) -> State:
        values = activations[self.units[0].layer]
        inner = [torch.arange(n)[1:-1] if n > 3 else torch.arange(n) for n in values.shape[2:]]
        places = (
            torch.cartesian_prod(*inner).view(-1, len(inner)) if inner else torch.zeros(1, 0).long()
        )
        wanted = math.ceil(MOST_SAMPLES / (self.photos or MOST_SAMPLES // 4))
        rows = []
        for row, (index, folder) in enumerate(zip(indices, classes, strict=True)):
            order = torch.randperm(len(places), generator=torch.Generator().manual_seed(index))
            chosen = places[order[: min(wanted, _MOST_FROM_A_PHOTO)]]
            vectors = values[row].cpu().movedim(0, -1)[tuple(chosen.T)].reshape(len(chosen), -1)
            numbers = torch.arange(len(chosen)) + index * _MOST_FROM_A_PHOTO
            rows.append(
                {
                    "vectors": vectors.float(),
                    "places": (chosen + 0.5) / torch.tensor(values.shape[2:]),
                    "photos": torch.full_like(numbers, index),
                    "classes": torch.full_like(numbers, folder),
                    "ranks": shuffled(numbers),
                }
            )
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def reduced(self, old: States, batches: Sequence[State]) -> States:
        parts = [*old.values(), *batches]
        both = {name: torch.cat([part[name] for part in parts]) for name in batches[0]}
        usable = both["vectors"].isfinite().all(1) & both["vectors"].any(1)
        kept = usable.nonzero()[:, 0][both["ranks"][usable].argsort()[:MOST_SAMPLES]]
        return {"samples": {name: values[kept] for name, values in both.items()}}


def check_installed() -> None:
    if importlib.util.find_spec("sklearn") is None:
        raise FeatvizError(
            "task=atlas needs scikit-learn.", "In featviz's folder, run: pip install '.[atlas]'"
        )


def cells_of(vectors: Tensor, grid: int, seed: int) -> Tensor:
    """Each vector's cell, counted along the rows of a `grid` × `grid` map.

    t-SNE lays them out by their cosines. The plane is then cut into rows, and each row into cells,
    of equal counts, so that no cell is empty and dense regions get more room.
    """
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    count = len(vectors)
    if count < _FEWEST_IN_A_CELL * grid**2 or vectors.shape[1] < 2:
        raise FeatvizError(
            f"{count:,} samples of {vectors.shape[1]} channels are too few for {grid**2} cells.",
            "Give more photos, a wider layer, or a smaller grid=.",
        )
    reduced = PCA(min(_COMPONENTS, *vectors.shape), random_state=seed).fit_transform(
        F.normalize(vectors).numpy()
    )
    plane = torch.from_numpy(
        TSNE(perplexity=min(30, count / 4), random_state=seed).fit_transform(reduced)
    )
    cells = torch.zeros(count, dtype=torch.long)
    for row, members in enumerate(plane[:, 1].argsort(stable=True).tensor_split(grid)):
        for column, own in enumerate(
            members[plane[members, 0].argsort(stable=True)].tensor_split(grid)
        ):
            cells[own] = row * grid + column
    return cells


class Atlas:
    def __init__(self, samples: State, grid: int) -> None:
        """`samples` are a `Sampler`'s, with their `cells`."""
        self.samples, self.grid, vectors = samples, grid, samples["vectors"].double()
        self.means = torch.stack([vectors[self.members(cell)].mean(0) for cell in range(grid**2)])
        self._usual, self._spread = vectors.mean(0), vectors.std(0).clamp(min=1e-12)
        # Whitened, a cell's direction is what sets it apart, and not what all cells share.
        moments = vectors.T @ vectors / len(vectors)
        moments += _RIDGE * moments.diagonal().mean() * torch.eye(len(moments))
        self.directions = F.normalize(torch.linalg.solve(moments, self.means.T).T).float()

    def members(self, cell: int) -> Tensor:
        return (self.samples["cells"] == cell).nonzero()[:, 0]

    def cosines(self, cell: int) -> Tensor:
        """Of each of its members with the cell's mean."""
        vectors = self.samples["vectors"][self.members(cell)]
        return F.cosine_similarity(vectors, self.means[cell, None].float())

    def excess(self, cell: int) -> Tensor:
        """How far each channel is above its usual value there, in deviations."""
        return (self.means[cell] - self._usual) / self._spread

    def is_faithful(self, cell: int, response: Tensor) -> bool:
        """Whether a vector is most like this cell's mean, or one of its eight neighbours'."""
        nearest = int(F.cosine_similarity(self.means, response[None].double()).argmax())
        return all(
            abs(x - y) <= 1
            for x, y in zip(divmod(cell, self.grid), divmod(nearest, self.grid), strict=True)
        )
