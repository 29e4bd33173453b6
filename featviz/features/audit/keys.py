"""The keys of `task=evaluate` and `task=audit`."""

from typing import Annotated

from featviz.cli.keys import DRAWING, MODEL, PHOTOS, STORING, TEXT, After, TaskKeys, key
from featviz.schema import Schema, Text


class AuditKeys(Schema):
    validation: Annotated[Text | None, TEXT, After("images")] = key(
        None, "Photos to evaluate and to test fixes on, which take no part in finding anything"
    )


_SHARED = MODEL | STORING | PHOTOS | {"channel", "source", "count"}
TASKS = [
    TaskKeys("evaluate", _SHARED | {"export"}, AuditKeys, needs_photos=True, built_in="command"),
    TaskKeys("audit", _SHARED | DRAWING, AuditKeys, needs_photos=True, built_in="command"),
]
