"""Take a stage's steps, on a GPU without waiting for it at each one.

Whether a unit needs the rescue is known only on the device, and the rescue costs several steps'
worth of memory traffic. So a GPU takes a run of steps without it, and is then asked once whether
any unit fell silent. If one did, those steps are taken back and taken again with the rescue.
The numbers are those of a CPU, which looks at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from featviz.accelerate.graphs import Graphs, Repeat, plainly
from featviz.optimize.rescue import RescuedStep

_LONGEST_RUN = 16
_RESCUED_RUN = 2
_WARM_UP = 3  # the optimizer's state and cuDNN's plans are made in the first steps
_FEWEST_REPLAYS = 8


def take_steps(step: RescuedStep, count: int, graphs: Graphs | None) -> Iterator[int]:
    """Yield how many more steps are final. For an animation, that is always 1."""
    _send_constants(step)
    repeat, singly = plainly(step), step.plan.request.animate or step.looks
    captured: Repeat | None = None
    taken, length = 0, 1
    while taken < count:
        length = 1 if singly else min(length, _LONGEST_RUN, count - taken)
        if step.helping:
            repeat(length)
            step.helping = step.looks or bool(step.in_need.any())
            done, length = length, _RESCUED_RUN
        else:
            step.needed.zero_()
            restore = _snapshot(step)
            if graphs and not captured and _WARM_UP <= taken <= count - _FEWEST_REPLAYS:
                captured = graphs.repeater(step, restore)
            (captured or repeat)(length)
            if step.needed.any():
                restore()
                step.helping = True
                continue
            done, length = length, 2 * length
        taken += done
        yield done


def _send_constants(step: RescuedStep) -> None:
    """These copy their constants to the device at the first call, which must not be in a step."""
    net, leaf, space = step.plan.net, step.leaf, step.views.space
    step.canvas.picture(step.canvas.field(leaf[:1]))
    net.normalize(leaf.new_empty(0, net.shape[0], *space))
    for places in net.reader.places(step.plan.layers, space).values():
        if places:
            places.laid(leaf.new_empty(1, 1, places.count))


def _snapshot(step: RescuedStep) -> Callable[[], None]:
    """A function that takes back every step from now on."""
    saved = [(tensor, tensor.clone()) for tensor in step.state()]
    is_first = not step.optimizer.state[step.leaf]

    def restore() -> None:
        for tensor, value in saved:
            tensor.copy_(value)
        if is_first:
            step.optimizer.state.clear()

    return restore
