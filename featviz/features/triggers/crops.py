"""Cut patches from real photos."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F

from featviz.features.concepts.responses import Responses
from featviz.features.triggers.results import Trigger
from featviz.features.triggers.trial import Trial
from featviz.images.resampling import resize
from featviz.network import Layer
from featviz.scan.regions import Regions

_SCREENED_ON, _KEPT = 3, 4  # photos on which each crop is tried, and crops that are kept
_OF_OTHERS = 32  # photos of other classes, among which crops are sought too


def real_crops(trial: Trial, source: Layer) -> list[Trigger]:
    """From each photo, the part that speaks most for the class. The best few are tested."""
    scan, net, (height, width) = trial.scan, trial.scan.net, trial.space
    regions = Regions.of(net, source, net.shape[1:])
    if regions is None:
        return []
    indices = trial.own + trial.seen.indices[_SCREENED_ON:_OF_OTHERS].tolist()
    pictures = scan.photos.pictures(indices)
    found = Responses.of(net, source, trial.classes.margin(trial.number), pictures, scan.batching)
    added = torch.linalg.vecdot(found.values - found.values.mean((0, 1)), found.gradients)
    maps = resize(regions.coarse(added.view(-1, 1, *found.grid)), net.shape[1:])
    sums = F.avg_pool2d(F.avg_pool2d(maps, (height, 1), 1), (1, width), 1)[:, 0]
    corners = [list(divmod(int(x.argmax()), sums.shape[2])) for x in sums]
    crops = [
        picture[:, top : top + height, left : left + width]
        for picture, (top, left) in zip(pictures, corners, strict=True)
    ]
    hosts = trial.seen[:_SCREENED_ON]
    tried = torch.stack([trial.leads(trial.with_patch(hosts, x)).mean() for x in crops])
    return [
        replace(trial.tested(crops[x].clone(), "real"), source=trial.boxed(indices[x], corners[x]))
        for x in tried.argsort(descending=True, stable=True)[:_KEPT].tolist()
    ]
