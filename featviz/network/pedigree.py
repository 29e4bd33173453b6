"""What a model is called, and where its code and weights are from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Pedigree:
    """A module that the user has wrapped has only its class's name. `load` knows the rest."""

    name: str
    spec: str = ""  # its model string
    source: str = ""  # a digest of the code and arguments that built the module
    code: Sequence[Path] = ()  # the user's files that built it
    weights_name: str = ""  # of the checkpoint, if it is not the model's own
    labels: Sequence[str] | None = None  # a hub's, used if they fit the logits
