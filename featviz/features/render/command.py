"""Builds `task=render` from its keys. It lies apart so that `fv.survey` needs no Hydra."""

from __future__ import annotations

from featviz import methods
from featviz.cli.job import Job
from featviz.cli.objective import parsed
from featviz.features.render.keys import RenderKeys
from featviz.features.render.task import RenderTask
from featviz.objectives import diverse, interpolate
from featviz.objectives.objective import Selection
from featviz.optimize.request import Request

_METHOD_KEYS = ("minimize", "gray", "transparency", "norm")


def build(job: Job) -> list[RenderTask]:
    keys, own = job.settings, job.settings.own(RenderKeys)
    methods.load(keys.method)  # its mistakes show before the model is loaded
    net = job.network()
    switches = {name: x for name, x in keys.changed().items() if name in _METHOD_KEYS}
    options = keys.size, keys.steps, keys.seed, keys.images, keys.batch_size, own.animate
    request = Request.of(net, methods.load(keys.method, **switches), *options, mask=own.mask)
    objective = job.objective(net)
    if own.towards is not None:
        objective = interpolate(objective, parsed(own.towards, keys), own.frames)
    if own.variants > 1:
        objective = diverse(objective, own.variants, weight=own.diversity)
    return [RenderTask(request, Selection(objective, net))]
