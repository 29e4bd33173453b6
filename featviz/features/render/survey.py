"""`survey`: `task=render` as a Python function."""

from __future__ import annotations

import os
from pathlib import Path

from featviz import limits, methods
from featviz.features.render.task import RenderTask
from featviz.images.photo_set import Photos
from featviz.methods.mask import Mask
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
