"""`task=gradients`: for each photo, the raw gradient and a heat map beside the photo."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch

from featviz import gallery, limits
from featviz.digest import digest
from featviz.errors import log
from featviz.gradients.derivatives import gradient
from featviz.images import pictures
from featviz.images.photos import Photo, read_photos, walk
from featviz.network import Network
from featviz.objectives import Unit, channel
from featviz.objectives.terms import channel_means
from featviz.progress import progress_bar
from featviz.store import Run
from featviz.store.results import run_for
from featviz.store.share import Share

_MOST_NAMED = 20


def explain(
    net: Network,
    images: str,
    layer: Any,
    channels: Any,
    size: Any,
    options: dict[str, Any],
    share: Share,
) -> tuple[Path, int]:
    """The run's folder, and how many maps failed. Without `channels`, a photo's top one is used.

    `options` are the keywords of `gradient`.
    """
    with net.borrow():
        units = list(channel(layer, 0 if channels is None else channels).units(net))
        layers = [net.layer(name) for name in dict.fromkeys(unit.layer for unit in units)]
        shape = net.shape_for(layers, size)
        files = sum(1 for _ in share.of(walk(images)))
        limits.selection(files * len(units))
        settings = {**options, "size": shape[1:], "photos": dataclasses.asdict(net.preparation)}
        run = run_for(share.out, net, "gradients", "gradients", settings)
        log.info(f"plan: {len(units)} for each of up to {files:,} photos, in {run.path}")
        if share.dry_run:
            return run.path, 0
        touched, failed = set(), 0
        try:
            with progress_bar(files, "photos") as bar:
                photos = share.of(read_photos(images, shape, net.preparation))
                for index, photo in enumerate(photos):
                    for unit in _top_units(net, photo, units) if channels is None else units:
                        record = _explain_one(net, run, photo, unit, options, share)
                        touched.add(unit.layer)
                        failed += record["status"] == "failed"
                        if channels is None and index < _MOST_NAMED:
                            named = f" ({unit.label})" if unit.label else ""
                            log.info(
                                f"{photo.name}: the top of {unit.layer} is {unit.channel}{named}"
                            )
                    bar.update(min(1, files - bar.n))
                bar.update(files - bar.n)
        finally:
            if touched:
                gallery.update(share.out, run, touched)
    return run.path, failed


@torch.no_grad()
def _means(net: Network, photo: Photo, layer: str) -> torch.Tensor:
    return net.activations(net.normalize(photo.picture[None]), [net.layer(layer)], channel_means)[
        layer
    ][0]


def _top_units(net: Network, photo: Photo, units: list[Unit]) -> list[Unit]:
    tops = [(unit.layer, int(_means(net, photo, unit.layer).argmax())) for unit in units]
    return [next(channel(layer, index).units(net)) for layer, index in tops]


def _explain_one(
    net: Network, run: Run, photo: Photo, unit: Unit, options: dict[str, Any], share: Share
) -> dict[str, Any]:
    key = f"gradient-{digest(photo, unit.channel)}"
    if not share.redo and (done := run.done(unit.layer, key)):
        return done
    inputs = net.normalize(photo.picture[None])
    raw = gradient(net, inputs, unit.channel, layer=unit.layer, **options)[0]
    activation = float(_means(net, photo, unit.layer)[unit.channel])
    status, reason = "ok", None
    if not (raw.isfinite().all() and math.isfinite(activation)):
        status, reason = "failed", "the activation or its gradient is NaN or infinite"
    elif not raw.any():
        status, reason = "dead", "its gradient is zero on this photo"
    record = {
        "layer": unit.layer,
        "channel": unit.channel,
        "title": f"{photo.name}, {unit.title}",
        "label": unit.label,
        "photo": photo.name,
        "activation": activation if math.isfinite(activation) else None,
        "baseline": None,
        "status": status,
        "reason": reason,
        "command": share.command(unit.layer, unit.channel),
    }
    beside = torch.cat(
        [photo.picture.expand(3, -1, -1), pictures.heat_map(raw.nan_to_num(0, 0, 0))], 2
    )
    run.create()
    run.write(
        key,
        record,
        {".png": pictures.encode(pictures.to_image(beside)), ".npy": pictures.encode_array(raw)},
    )
    return record
