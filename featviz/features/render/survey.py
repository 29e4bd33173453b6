"""The Python functions that store their results in a gallery."""

from __future__ import annotations

import os
from pathlib import Path

from featviz import limits, methods
from featviz.features.exemplars.analysis import Exemplars, ExemplarScan
from featviz.features.exemplars.task import ExemplarsTask
from featviz.features.render.task import RenderTask
from featviz.images.figures import Shown
from featviz.images.photo_set import Photos
from featviz.methods.budget import Mask
from featviz.network import Network
from featviz.objectives import Objective
from featviz.objectives.objective import Selection
from featviz.optimize.request import Request
from featviz.runner.destination import Destination, Shard
from featviz.runner.running import Summary, run_task


def survey(
    net: Network,
    objective: Objective,
    out: str | os.PathLike[str] = "outputs",
    method: methods.MethodSource = "pyramid",
    size: limits.Size | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    shard: int = 0,
    shards: int = 1,
    redo: bool = False,
    name: str | None = None,
    images: Photos | None = None,
    normalized: bool = False,
    batch_size: int | str = "auto",
    animate: bool = False,
    mask: Mask | None = None,
    **settings: object,
) -> Summary:
    """Like `render`, but into a gallery on disk. To resume, call it again.

    It returns the run's `folder`, and how many units were `drawn` and `skipped`, and are `ok`,
    `dead` and `failed`.

    Args:
        net: The model, from `load` or `Network`.
        objective: What to draw, such as `channel("all", "all")`.
        out: The gallery's folder.
        method: How to draw it: a method's name, a YAML file, or a mapping of settings.
        size: The picture's side in pixels, or `(height, width)`. By default, the model's input.
        steps: How many steps to take in all. By default, as many as the method says.
        seed: Chooses the starting noise and the random warps.
        shard: Which of the `shards` this call draws, counted from 0.
        shards: How many calls, in any processes, deal the units out among themselves.
        redo: Draw finished units again.
        name: What the gallery calls this run's model. It changes no folder.
        images: Photos as `exemplars` takes them, for the methods that work from photos.
        normalized: For `lifelike`: the dataset's tensors are already what the model receives.
        batch_size: How many pictures to optimize at once, or `"auto"`.
        animate: Also save each optimization as a GIF.
        mask: For `mei`: how much each pixel may change, `(height, width)` in 0..1, or a file.
        settings: Any of the method's settings, such as `tv=0.1`.
    """
    destination = Destination(Path(out).expanduser(), Shard(shard, shards), redo, name=name)
    loaded = methods.load(method, **settings)
    options = images, batch_size, animate, normalized, mask
    request = Request.of(net, loaded, size, steps, seed, *options)
    return run_task(RenderTask(request, Selection(objective, net)), destination)


def exemplars(
    net: Network,
    objective: Objective,
    images: Photos,
    *,
    top: int = 8,
    out: str | os.PathLike[str] | None = None,
    size: limits.Size | None = None,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> list[Exemplars]:
    """Find the real photos that each unit responds to most and least, in one pass.

    Each result has the unit's `layer` and `channel`, its `strongest` and `weakest` photos, and
    the `count`, `mean` and `std` of its activation. It also has its `firing_rate`, `histogram`,
    photos from all `bands` of that, `similar` channels and favourite `classes`. A photo has
    a `name`, an `index`, a `label`, an `activation`, the place `at` which the unit fires most, and
    the `box` that drives it, with its `top`, `left`, `bottom` and `right` as shares of the model's
    input. Its `to_pil()` gives that crop as an image.

    Args:
        net: The model, from `load` or `Network`.
        objective: The units, such as `channel("conv4", "all")`.
        images: A folder, a CSV file of names and labels, one image, or a list, `Dataset` or
            `DataLoader` of PIL images, arrays or tensors. Floats are in 0..1.
        top: How many photos to keep at each end.
        out: A gallery's folder. With it, the results are stored, and a scan resumes.
        size: The size at which the model sees the photos. By default, its own.
        batch_size: How many photos pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    search = ExemplarScan.of(net, objective, images, top, size, batch_size, workers, normalized)
    if out is None:
        with net.borrow():
            found = search.find_with_samples(search.units)
    else:
        run_task(task := ExemplarsTask(search), Destination(Path(out).expanduser()))
        found = [task.stored(unit) for unit in search.units]
    return Shown(search.with_unit(unit, *x) for unit, x in zip(search.units, found, strict=True))
