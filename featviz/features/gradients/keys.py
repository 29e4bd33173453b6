"""The keys of `task=gradients`."""

from typing import Annotated

from featviz import limits
from featviz.cli.keys import MODEL, STORING, After, TaskKeys, key
from featviz.schema import Flag, Schema


class GradientsKeys(Schema):
    guided: Annotated[Flag, After("export")] = key(False, "Guided backprop")
    smooth: limits.Samples = key(0, "SmoothGrad samples")


_SHARED = MODEL | STORING | {"channel", "size", "seed", "images"}
TASKS = [TaskKeys("gradients", _SHARED, GradientsKeys, {"seed": "smooth="}, needs_photos=True)]
