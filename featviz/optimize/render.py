"""`render`: pictures in memory."""

from __future__ import annotations

from dataclasses import replace

from featviz import limits, methods
from featviz.accelerate.machine import keeping_memory
from featviz.images.photo_set import Photos
from featviz.methods.mask import Mask
from featviz.network import Network
from featviz.objectives import Objective
from featviz.objectives.objective import Selection
from featviz.optimize.batches import draw
from featviz.optimize.request import Request
from featviz.progress import progress_bar
from featviz.result import Result, Results
from featviz.schema import Flag, checked


def render(
    net: Network,
    objective: Objective,
    method: methods.MethodSource = "pyramid",
    size: limits.Size | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    images: Photos | None = None,
    normalized: bool = False,
    batch_size: int | str = "auto",
    animate: bool = False,
    mask: Mask | None = None,
    progress: bool = True,
    **settings: object,
) -> list[Result]:
    """Draw a picture for each unit of the objective, and return them in the order asked.

    For example: `fv.render(fv.load("resnet18"), fv.channel("conv4", "0-7"), seed=1)`.

    Args:
        net: The model, from `load` or `Network`.
        objective: What to draw, such as `channel("conv4", 0)`.
        method: How to draw it: a method's name, a YAML file, or a mapping of settings.
        size: The picture's side in pixels, or `(height, width)`. By default, the model's input.
        steps: How many steps to take in all. By default, as many as the method says.
        seed: Chooses the starting noise and the random warps. Another seed gives another picture.
        images: Photos as `exemplars` takes them, for the methods that work from photos.
        normalized: For `lifelike`: the dataset's tensors are already what the model receives.
        batch_size: How many pictures to optimize at once, or `"auto"`.
        animate: Also keep frames from along the way.
        mask: For `mei`: how much each pixel may change, `(height, width)` in 0..1, or a file.
        progress: Show a bar with the time left.
        settings: Any of the method's settings, such as `tv=0.1`, `minimize=True` or `norm=10`.
    """
    loaded = methods.load(method, **settings)
    options = images, batch_size, animate, normalized, mask
    request = Request.of(net, loaded, size, steps, seed, *options)
    with net.borrow(), keeping_memory():
        groups = list(request.groups(Selection(objective, net)))
        total = sum(map(len, groups)) if checked("progress", progress, Flag) else 0
        with progress_bar(total, "units") as advance:
            origin = request.origin
            results = Results(replace(x, origin=origin) for x in draw(request, groups, advance))
    results.facts = net.all_facts()
    return results
