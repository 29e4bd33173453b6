"""The keys of `task=exemplars`."""

from featviz.cli.keys import MODEL, PHOTOS, STORING, UNITS, TaskKeys

_SHARED = MODEL | STORING | UNITS | PHOTOS | {"size", "top"}
TASKS = [TaskKeys("exemplars", _SHARED, needs_photos=True, built_in="command")]
