"""The keys of `task=describe`."""

from typing import Annotated

from featviz.cli.keys import STORING, TEXT, TaskKeys, key
from featviz.schema import Schema, Text


class DescribeKeys(Schema):
    words: Annotated[Text | None, TEXT] = key(
        None, "A file of words, one a line, in place of featviz's own"
    )
    describer: Annotated[Text | None, TEXT] = key(
        None, "A CLIP-like model of transformers, in place of `google/siglip-base-patch16-224`"
    )


TASKS = [TaskKeys("describe", STORING | {"remove", "channel", "images", "device"}, DescribeKeys)]
