"""What a feature's `keys.py` is written with: its tasks, and the keys that each one reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from featviz.schema import Schema

# The keys that make the units something else than plain channels.
UNIT_KEYS: tuple[str, ...] = ("objective", "at", "directions", "token", "pool", "head", "text")
UNIT_KEYS += ("sae", "k", "box", "photo")

# The groups of shared keys, which cli/settings.py declares.
MODEL = {"model", "weights", "weights_key", "weights_skip", "model_args", "trust_pickle"}
MODEL |= {"labels", "label_order", "forward", "layout", "remove", "input", "device"}
STORING = {"out", "name", "only", "shard", "shards", "redo", "dry_run"}
DRAWING = {"method", "size", "steps", "seed", "precision", "batch_size"}
UNITS = {"channel", "power", *UNIT_KEYS}
PHOTOS = {"images", "batch_size", "workers"}

# Marks for a key's annotation.
TEXT = "text"  # its value reaches featviz as it was typed
SUM = "sum"  # its value may be a sum of units


@dataclass(frozen=True)
class After:
    """Marks where a feature's key, and its next ones, stand in the help and in commands."""

    key: str


@dataclass(frozen=True)
class TaskKeys:
    """The keys that one `task=` reads. Any other is an error."""

    name: str
    shared: set[str]
    own: type[Schema] = Schema
    # Keys that have no effect without another, each with what to type for that.
    needs: Mapping[str, str] = field(default_factory=dict)
    needs_photos: bool = False
    draws_from_images: bool = False  # its `images` are for its method, and aren't scanned
    built_in: str = "task"  # the module of the feature that has its `build(job)`

    def reads(self, key: str) -> bool:
        return key in ("task", "layer", "verbose", *self.shared, *self.own.model_fields)


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)
