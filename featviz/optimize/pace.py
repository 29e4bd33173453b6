"""Take a stage's steps, on a GPU without waiting for it at each one.

Whether a unit needs the rescue is known only on the device, and the rescue costs several steps'
worth of memory traffic. So a GPU takes a run of steps without it, and is then asked once whether
any unit fell silent. If one did, those steps are taken back and taken again with the rescue.
The numbers are those of a CPU, which looks at every step.
"""

from __future__ import annotations

from collections.abc import Iterator

from featviz.accelerate.graphs import Graphs, Repeat, plainly
from featviz.optimize.step import Step

_LONGEST_RUN = 16
_RESCUED_RUN = 2
_WARM_UP = 3  # the optimizer's state and cuDNN's plans are made in the first steps
_FEWEST_REPLAYS = 8


def take_steps(step: Step, count: int, graphs: Graphs | None, *, singly: bool) -> Iterator[int]:
    """Yield how many more steps are final. With `singly`, that is always 1."""
    rescue, repeat = step.rescue, plainly(step)
    captured: Repeat | None = None
    taken, length = 0, 1
    while taken < count:
        length = 1 if singly or rescue.looks else min(length, _LONGEST_RUN, count - taken)
        if rescue.helping:
            repeat(length)
            rescue.helping = rescue.looks or bool(rescue.in_need.any())
            done, length = length, _RESCUED_RUN
        else:
            if graphs and not captured and _WARM_UP <= taken <= count - _FEWEST_REPLAYS:
                captured = graphs.repeater(step)
            rescue.needed.zero_()
            restore = step.snapshot()
            (captured or repeat)(length)
            if rescue.needed.any():
                restore()
                rescue.helping = True
                continue
            done, length = length, 2 * length
        taken += done
        yield done
