"""What the JSON files of a run hold. docs/results.md defines each field.

A field that is added later needs a default, so that stored records stay valid.
"""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat

Status = Literal["ok", "dead", "failed"]


class _Stored(BaseModel):
    # Fields from a later release survive when a record is written again.
    model_config = ConfigDict(extra="allow", defer_build=True)


class StoredLayer(_Stored):
    name: str
    type: str
    channels: int | None
    folder: str


class RunInfo(_Stored):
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


class Record(_Stored):
    """One stored result. The runner fills in which unit it is, and the store its files."""

    sortable: ClassVar[tuple[str, ...]] = ("activation",)

    kind: str = "unknown"
    layer: str = ""
    layout: str | None = None
    channel: int | None = None
    key: str = ""
    title: str = ""
    label: str | None = None
    status: Status
    reason: str | None = None
    activation: FiniteFloat | None
    baseline: FiniteFloat | None = None
    command: str | None = None
    image: str | None = None
    files: dict[str, int] = {}  # CRC-32 by suffix

    @property
    def silent(self) -> bool:
        """Whether it rose, but stayed under the gate that follows it."""
        return self.status == "ok" and getattr(self, "fires", None) is False

    @property
    def flag(self) -> str | None:
        """The one word that a badge shows, if anything is amiss."""
        if self.status != "ok":
            return self.status
        return "silent" if self.silent else "fragile" if getattr(self, "fragile", None) else None


class PictureRecord(Record):
    sortable = ("activation", "baseline", "robustness", "selectivity")

    kind: str = "picture"
    robustness: FiniteFloat | None
    selectivity: int | None
    fragile: bool
    fires: bool | None = None
    precision: str
    fast_paths: list[str] = []
    curve: list[FiniteFloat | None]
    steps: int
    input_shape: list[int]
    input_dtype: str


class StoredPhoto(_Stored):
    name: str
    index: int
    activation: FiniteFloat
    at: tuple[float, ...] | None
    thumbnail: str


class ExemplarsRecord(Record):
    kind: str = "exemplars"
    strongest: list[StoredPhoto]
    weakest: list[StoredPhoto]
    count: int
    mean: FiniteFloat | None
    std: FiniteFloat | None
    minimum: FiniteFloat | None
    source: str
    scan: str  # a digest of the photos that were scanned


class GradientRecord(Record):
    kind: str = "gradient"
    photo: str


RECORD_OF_TASK: dict[str, type[Record]] = {
    "render": PictureRecord,
    "exemplars": ExemplarsRecord,
    "gradients": GradientRecord,
}
