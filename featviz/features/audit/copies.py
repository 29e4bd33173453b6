"""Which validation photos nearly copy a training photo.

The model's features draw up a shortlist for each, and the pixels decide.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.features.audit.likeness import blocks_in, standardized
from featviz.features.audit.overlay import coarse_fits, mismatch
from featviz.scan.reducers import State

_SHORTLIST, _OVERLAID = 24, 3  # photos that are fitted coarsely, and then finely
_MOST_MISMATCH = 0.05
_CLEARER = 4  # times less mismatch than a look-alike has
_AT_ONCE = 64


def near_copies(validation: State, trained: State) -> list[tuple[int, int]]:
    """The indices of each such photo and of its original, the closest pair first."""
    exact = {x: row for row, x in enumerate(trained["prints"].tolist())}
    found = []
    for row, shortlist in enumerate(_shortlists(validation, trained)):
        thumbnail, others = validation["thumbnails"][row], trained["thumbnails"]
        same = exact.get(int(validation["prints"][row]))
        if same is not None and torch.equal(thumbnail, others[same]):
            found.append((-1.0, row, same))
        elif original := _original(thumbnail, others[shortlist]):
            found.append((original[0], row, int(shortlist[original[1]])))
    return [
        (int(validation["indices"][x]), int(trained["indices"][y])) for _, x, y in sorted(found)
    ]


def _shortlists(validation: State, trained: State) -> Tensor:
    """For each validation photo, the rows of the likest training photos, the likest first."""

    def directions(state: State) -> Tensor:
        pairs = zip(blocks_in(state), blocks_in(trained), strict=True)
        return torch.cat([F.normalize(standardized(*pair)) for pair in pairs], 1)

    known = directions(trained)
    count = min(_SHORTLIST, len(known))
    parts = directions(validation).split(_AT_ONCE)
    return torch.cat([(x @ known.T).topk(count).indices for x in parts])


def _original(thumbnail: Tensor, shortlist: Tensor) -> tuple[float, int] | None:
    """The mismatch with the photo of the shortlist that this one copies, and its place in that.

    In a collection such as digits, different photos fit each other well. So a copy must also fit
    far better than the middle one of the shortlist, which stands for a mere look-alike.
    """
    fits = coarse_fits(thumbnail, shortlist)

    def tried(place: int) -> tuple[float, int]:
        fit = fits[place]
        return mismatch(thumbnail, shortlist[fit.row], fit), fit.row

    best = min(tried(x) for x in range(min(_OVERLAID, len(fits))))
    if best[0] > _MOST_MISMATCH:
        return None
    if len(fits) > 2 * _OVERLAID and tried(len(fits) // 2)[0] <= _CLEARER * best[0]:
        return None
    return best
