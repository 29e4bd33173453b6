"""`exemplars` and `task=exemplars`: choose the units, scan, and store what was found."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from featviz import gallery, limits
from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.exemplars.scan import Progress, scan
from featviz.exemplars.sources import Source
from featviz.exemplars.tally import Exemplar, Exemplars, Tally
from featviz.images.pictures import encode, to_image
from featviz.network import Network
from featviz.network.devices import is_host
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.objectives.terms import Channel
from featviz.store import Run
from featviz.store.files import write_all
from featviz.store.results import run_for
from featviz.store.share import Share

_MOST_KEPT = 100
_THUMBNAIL, _COVER = 224, 112


def exemplars(
    net: Network,
    objective: Objective,
    images: Any,
    *,
    top: int = 8,
    out: str | os.PathLike[str] | None = None,
    size: int | Sequence[int] | None = None,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> list[Exemplars]:
    """Each channel's `top` strongest and weakest photos in a folder or a `Dataset`.

    A dataset gives PIL images or tensors in 0..1, alone or first in a tuple; with `normalized`,
    tensors as the model receives them. With `out`, the scan resumes and fills the gallery.
    """
    share = None if out is None else Share(Path(out).expanduser())
    return collect(net, objective, images, top, size, batch_size, workers, share, normalized)[0]


def collect(
    net: Network,
    objective: Objective,
    images: Any,
    top: int,
    size: Any,
    batch_size: int | str,
    workers: int | str,
    share: Share | None,
    normalized: bool = False,
) -> tuple[list[Exemplars], Path | None]:
    """The results, and the run's folder."""
    if not isinstance(net, Network):
        raise FeatvizError(
            "expected a Network.", "Wrap a module with fv.Network(module, shape=...)."
        )
    top = limits.whole("top", top, 1, _MOST_KEPT)
    if batch_size == "auto":
        batch_size = 8 if is_host(net.weight.device) else 64
    if workers == "auto":
        workers = min(8, (os.cpu_count() or 1) // 4)
    loading = (
        limits.whole("batch_size", batch_size, 1, limits.MAX_BATCH),
        limits.whole("workers", workers, 0, 256),
    )
    with net.borrow():
        units = list(check_objective(objective).units(net))
        limits.selection(len(units))
        if any(type(unit.only) is not Channel or unit.series for unit in units):
            raise FeatvizError(
                "exemplars are found for channels.", "Use fv.channel(layer, channels)."
            )
        layers = [net.layer(name) for name in dict.fromkeys(unit.layer for unit in units)]
        source = Source(images, net, net.shape_for(layers, size), normalized)
        if share is None:
            return _find(net, units, source, top, loading, None)[0], None

        settings = {"top": top, "size": source.shape[1:], "images": source.title}
        settings |= {
            "source": {"identity": source.identity()},
            "photos": dataclasses.asdict(net.preparation),
        }
        run = run_for(share.out, net, "exemplars", "exemplars", settings)
        units, contents = list(share.of(units)), source.contents()
        stored = [None if share.redo else _stored(run, unit, contents) for unit in units]
        waiting = [unit for unit, found in zip(units, stored, strict=True) if found is None]
        share.announce(run, len(units), len(layers), len(units) - len(waiting))
        if share.dry_run:
            return [], run.path
        fresh: list[Exemplars] = []
        if waiting:
            checkpoint = run.path / f".scan-{digest(contents, [(u.layer, u.key) for u in waiting])}"
            if share.redo:
                checkpoint.unlink(missing_ok=True)
            fresh, progress = _find(net, waiting, source, top, loading, checkpoint)
            _store(run, source, contents, waiting, fresh, progress, share)
            checkpoint.unlink(missing_ok=True)
        run.create()
        gallery.update(share.out, run, {unit.layer for unit in waiting})
        rest = iter(fresh)
        return [found or next(rest) for found in stored], run.path


def _find(
    net: Network,
    units: list[Unit],
    source: Source,
    top: int,
    loading: tuple[int, int],
    checkpoint: Path | None,
) -> tuple[list[Exemplars], Progress]:
    channels: dict[str, list[int]] = {}
    for unit in units:
        channels.setdefault(unit.layer, []).append(unit.channel or 0)
    tallies = {layer: Tally(chosen, top) for layer, chosen in channels.items()}
    progress = scan(net, tallies, source, *loading, checkpoint)
    found = {
        (layer, result.channel): result
        for layer, tally in tallies.items()
        for result in tally.results(layer, source.name, placed=net.layer(layer).windows == 1)
    }
    return [found[unit.layer, unit.channel or 0] for unit in units], progress


def _stored(run: Run, unit: Unit, contents: str) -> Exemplars | None:
    """What an earlier scan found, unless the photos have changed since."""
    record = run.done(unit.layer, unit.key)
    if record is None or record["scan"] != contents:
        return None
    lists = record["strongest"], record["weakest"]
    if not all((run.thumbnails / photo["thumbnail"]).is_file() for x in lists for photo in x):
        return None
    strongest, weakest = (
        [
            Exemplar(p["name"], p["index"], p["activation"], p["at"] and tuple(p["at"]))
            for p in photos
        ]
        for photos in lists
    )
    summary = record["count"], record["mean"], record["std"]
    return Exemplars(unit.layer, record["channel"], strongest, weakest, *summary)


def _store(
    run: Run,
    source: Source,
    contents: str,
    units: list[Unit],
    results: list[Exemplars],
    progress: Progress,
    share: Share,
) -> None:
    listing = "".join(f"{name}: {reason}\n" for name, reason in progress.listed)
    run.create({"skipped.txt": f"{progress.skipped} files were skipped.\n{listing}".encode()})
    thumbnails = {}
    shown = sorted({photo.index for x in results for photo in x.strongest + x.weakest})
    for index, picture in source.pick(shown):
        if isinstance(picture, str):
            raise FeatvizError(f"'{source.name(index)}' changed during the scan.", "Run it again.")
        image = to_image(picture)
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        content = encode(image, "JPEG")
        thumbnails[index] = f"{digest(content, length=16)}.jpg"
        write_all({run.thumbnails / thumbnails[index]: content}, run.scratch)

    def listed(photos: list[Exemplar]) -> list[dict[str, Any]]:
        return [{**vars(photo), "thumbnail": thumbnails[photo.index]} for photo in photos]

    for unit, found in zip(units, results, strict=True):
        reason: str | None
        cover, status, reason = Image.new("RGB", (_COVER, _COVER)), "failed", "it is never finite"
        if found.count:
            with Image.open(run.thumbnails / thumbnails[found.strongest[0].index]) as best:
                cover = best.copy()
            cover.thumbnail((_COVER, _COVER))
            constant = (
                found.count > 1 and found.strongest[0].activation == found.weakest[0].activation
            )
            status, reason = ("dead", "no photo changes it") if constant else ("ok", None)
        record = {
            **vars(found),
            "title": unit.title,
            "label": unit.label,
            "status": status,
            "reason": reason,
            "activation": found.strongest[0].activation if found.count else None,
            "minimum": found.weakest[0].activation if found.count else None,
            "baseline": None,
            "strongest": listed(found.strongest),
            "weakest": listed(found.weakest),
            "source": source.title,
            "scan": contents,
            "command": share.command(unit.layer, unit.channel),
        }
        run.write(unit.key, record, {".png": encode(cover)})
