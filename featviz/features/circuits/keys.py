"""The keys of `task=circuits`."""

from featviz.cli.keys import DRAWING, MODEL, PHOTOS, STORING, UNITS, TaskKeys

TASKS = [TaskKeys("circuits", MODEL | STORING | DRAWING | UNITS | PHOTOS | {"top", "source"})]
