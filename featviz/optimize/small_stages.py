"""Let the early stages run small, even in a model whose head takes only one size."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from featviz.images.resampling import resize
from featviz.network import Layer
from featviz.optimize.plan import Plan


def with_small_stages(plan: Plan) -> Plan:
    """The plan on a network that enlarges its last map to the size that the head expects.

    The last stage and the verdict have the model's own size, so they see it unchanged.
    """
    net, last = plan.net, plan.last_map
    small = [x.space for x in plan.stages[:-1] if x.steps]
    if not small or net.members or plan.request.space != net.shape[1:]:
        return plan
    if not (last and last.layout and (last.layout.batch, last.layout.channel) == (0, 1)):
        return plan
    if all(plan.view_space(x) != net.shape[1:] for x in small):
        return plan

    def enlarged(layer: Layer, output: Tensor) -> Tensor:
        return resize(output, layer.shape[-(output.ndim - 2) :]).contiguous()

    lenient = replace(plan, net=net.tapped(last, enlarged))
    return lenient if any(lenient.view_space(x) != net.shape[1:] for x in small) else plan
