"""The keys of `task=compare`."""

from typing import Annotated

from featviz.cli.keys import DRAWING, MODEL, STORING, TEXT, TaskKeys, key
from featviz.schema import Schema, Text


class CompareKeys(Schema):
    against: Annotated[Text | None, TEXT] = key(
        None, "A checkpoint of the same model, `pretrained`, or another model string"
    )
    against_weights: Annotated[Text | None, TEXT] = key(None, "The checkpoint of that other model")


_SHARED = MODEL | STORING | DRAWING | {"channel", "images", "top"}
_NEEDS = {"against_weights": "against="}
TASKS = [TaskKeys("compare", _SHARED, CompareKeys, _NEEDS, built_in="command")]
