"""Rebuild a model with the head that its checkpoint has, as a fine-tune needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from featviz.errors import FeatvizError
from featviz.models.built import Built
from featviz.models.checkpoints import Checkpoint
from featviz.network.borrow import unwrap

Arguments = dict[str, Any]


def fitted(
    built: Built, arguments: Arguments, checkpoint: Checkpoint, build: Callable[[Arguments], Built]
) -> tuple[Built, Arguments]:
    """The first rebuilt model that the weights fit, with its arguments, or else the one given."""
    for change in _changes(built, checkpoint):
        if not change.keys() & arguments.keys():  # the user's own word stands
            with contextlib.suppress(FeatvizError):
                other = build(arguments | change)
                wanted = unwrap(other.module).state_dict()
                if not checkpoint.best_parts(unwrap(other.module))[0].misshapen(wanted):
                    return other, arguments | change
    return built, arguments


def _changes(built: Built, checkpoint: Checkpoint) -> Iterator[Arguments]:
    """Constructor arguments that might mend the differences."""
    module = unwrap(built.module)
    wanted, part = module.state_dict(), checkpoint.best_parts(module)[0]
    auxiliary = [key for key in wanted if key.lower().startswith("aux")]
    without = hasattr(module, "aux_logits") and auxiliary and not part.state.keys() & auxiliary
    change: Arguments = {"aux_logits": False} if without else {}
    widths = [(len(x), len(wanted[key])) for key, x in part.misshapen(wanted).items() if x.ndim]
    if change and not widths:
        yield change
    # A detector's head has some outputs for each class, so there the ratio counts.
    usual = len(built.labels or ())
    counts = [new * usual // old for new, old in widths if usual and new * usual % old == 0]
    counts += [new - extra for new, old in widths[::-1] if new != old for extra in (0, 1)]
    for count in list(dict.fromkeys(filter(None, counts)))[:3]:
        yield from (change | {name: count} for name in built.class_arguments)
