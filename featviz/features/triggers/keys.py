"""The keys of `task=triggers`."""

from featviz.cli.keys import MODEL, PHOTOS, STORING, TaskKeys

_SHARED = MODEL | STORING | PHOTOS | {"channel", "size", "steps", "seed", "precision"}
TASKS = [TaskKeys("triggers", _SHARED, needs_photos=True)]
