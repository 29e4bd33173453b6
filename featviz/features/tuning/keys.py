"""The keys of `task=tuning`."""

from featviz.cli.keys import DRAWING, MODEL, STORING, UNITS, TaskKeys

TASKS = [TaskKeys("tuning", MODEL | STORING | DRAWING | UNITS)]
