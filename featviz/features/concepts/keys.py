"""The keys of `task=concepts`."""

from featviz.cli.keys import DRAWING, MODEL, PHOTOS, STORING, UNITS, TaskKeys

_SHARED = MODEL | STORING | DRAWING | UNITS | PHOTOS | {"source", "count"}
TASKS = [TaskKeys("concepts", _SHARED, needs_photos=True, built_in="command")]
