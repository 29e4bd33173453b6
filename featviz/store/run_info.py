"""What a run's `run.json` holds."""

from __future__ import annotations

from typing import Any

from featviz.records.facts import Fact
from featviz.records.record import Stored


class StoredLayer(Stored):
    name: str
    type: str
    channels: int | None
    folder: str
    shape: list[int] = []  # its positions
    reads_input: bool = False  # its units are made from the picture itself


class RunInfo(Stored):
    """The contents of `run.json`."""

    format: int
    task: str
    model: str
    method: str
    weights: str = ""
    subject: str  # the same for all runs on one model
    settings: dict[str, Any]
    versions: dict[str, str | None] = {}
    aliases: dict[str, str] = {}
    layers: list[StoredLayer]  # in call order
    name: str | None = None  # what the user calls the model
    variant: str | None = None  # whose weights it has, and what is removed from it
    about: str | None = None  # what sets the run apart from one with the default settings
    command: str | None = None  # the start of a command for the same model and folder
    recipe: str | None = None  # a digest of the methods of the version that last ran it
    labels: dict[str, list[str]] = {}  # the classes' names, by the layer that has their scores
    facts: dict[str, Fact] = {}
    photos: str | None = None  # what pages call the photos that it was made from
    started: int = 0  # 1 for its model's first run, and so on. It must stay the last field

    @property
    def model_title(self) -> str:
        return self.name or (f"{self.model} ({self.variant})" if self.variant else self.model)

    @property
    def title(self) -> str:
        return f"{self.method} ({self.about})" if self.about else self.method
