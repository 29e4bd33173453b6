"""`score`: any objective's value on each of the user's images."""

from __future__ import annotations

import array
import itertools

import torch
from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.images.photo_set import Photos
from featviz.images.photos import looks_like_photo
from featviz.images.skipped import report_skipped
from featviz.network import Network
from featviz.objectives import Objective
from featviz.objectives.scorer import read_layers, scores_of_all
from featviz.progress import progress_bar
from featviz.scan.photo_scan import refuse_erased


def score(
    net: Network,
    objective: Objective,
    images: Photos,
    *,
    size: limits.Size | None = None,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> Tensor:
    """Each unit's value on each image, as a tensor `(images, units)` in the order of the images.

    Its attribute `photos` has the name of each row, for a folder. An image that can't be read is an
    error, since the rows after it would move.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel("conv4", "all")`.
        images: Images as `exemplars` takes them. Floats of the model's own size go in as they are.
        size: The size at which the model sees them. By default, its own.
        batch_size: How many pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The tensors are already what the model receives, as a stimulus of `mei` is.
    """
    search = ExemplarScan.of(net, objective, images, 1, size, batch_size, workers, normalized)
    scan, photos, numbers = search.scan, search.scan.photos, itertools.count()
    # One buffer for all, since a small tensor kept of each batch would fragment the heap.
    values, names, skipped = array.array("d"), [], []
    with net.borrow(), torch.no_grad(), progress_bar(photos.count, "photos") as advance:
        layers = read_layers(net, search.units)
        refuse_erased(net, layers)

        def read(pictures: list[Tensor]) -> list[float]:
            activations = net.reader.activations(net.normalize(torch.stack(pictures)), layers)
            return scores_of_all(search.units, activations).flatten().tolist()

        for batch in photos.batches(0, scan.batching.size, scan.workers):
            for item, name in zip(batch, map(photos.name, numbers), strict=False):
                if isinstance(item, Tensor):
                    names.append(name)
                elif photos.files is None or looks_like_photo(name):
                    raise FeatvizError(f"'{name}' is {item}.", "Mend it, or take it out.")
                else:
                    skipped.append((name, item))
            for found in scan.batching.map(read, [x for x in batch if isinstance(x, Tensor)]):
                values.extend(found)
            advance(len(batch))
    report_skipped(skipped, len(names))
    scores = torch.frombuffer(values, dtype=torch.float64).float().view(len(names), -1)
    scores.photos = names  # type: ignore[attr-defined]
    return scores
