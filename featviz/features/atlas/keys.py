"""The keys of `task=atlas`."""

from featviz import limits
from featviz.cli.keys import DRAWING, MODEL, PHOTOS, STORING, TaskKeys, key
from featviz.schema import Schema


class AtlasKeys(Schema):
    grid: limits.Grid = key(10, "Cells along each side of an atlas")


TASKS = [TaskKeys("atlas", MODEL | STORING | DRAWING | PHOTOS, AtlasKeys, needs_photos=True)]
