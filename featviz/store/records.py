"""What the JSON files of a run hold. docs/results.md defines each field.

A field that is added later needs a default, so that stored records stay valid.
"""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat

from featviz.facts import Fact

Status = Literal["ok", "dead", "failed"]


class _Stored(BaseModel):
    # Fields from a later release survive when a record is written again.
    model_config = ConfigDict(extra="allow", defer_build=True)


class StoredLayer(_Stored):
    name: str
    type: str
    channels: int | None
    folder: str
    shape: list[int] = []  # its positions
    reads_input: bool = False  # its units are made from the picture itself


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
    name: str | None = None  # what the user calls the model
    about: str | None = None  # what sets the run apart from one with the default settings
    command: str | None = None  # the start of a command for the same model and folder
    facts: dict[str, Fact] = {}
    photos: str | None = None  # what pages call the photos that it was made from

    @property
    def model_title(self) -> str:
        return self.name or self.model

    @property
    def title(self) -> str:
        return f"{self.method} ({self.about})" if self.about else self.method


class StoredPhoto(_Stored):
    name: str
    index: int
    activation: FiniteFloat
    at: tuple[float, ...] | None
    box: tuple[float, ...] | None = None
    heat: tuple[str, ...] | None = None
    thumbnail: str


class Record(_Stored):
    """One stored result. The runner fills in which unit it is, and the store its files."""

    sortable: ClassVar[tuple[str, ...]] = ("activation",)
    columns: ClassVar[tuple[str, ...]] = ()  # what its CSV has beyond that of every kind
    ranked_by: ClassVar[str | None] = None  # the score that pages order it by, in place of its key
    needs_picture: ClassVar[bool] = True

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
    def may_lack_picture(self) -> bool:
        return self.status == "failed" or not self.needs_picture

    @property
    def photo_lists(self) -> list[list[StoredPhoto]]:
        return []

    @property
    def shown_photos(self) -> list[StoredPhoto]:
        """Each photo of which the run keeps a thumbnail for this record."""
        return [photo for photos in self.photo_lists for photo in photos]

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


class StoredBand(_Stored):
    low: float
    high: float
    count: int
    photos: list[StoredPhoto]


class StoredHistogram(_Stored):
    start: float
    width: float
    counts: list[int]


class ExemplarsRecord(Record):
    sortable = ("activation", "mean", "firing_rate", "similarity")
    columns = ("count", "mean", "std", "firing_rate", "most_similar", "similarity", "top_class")

    kind: str = "exemplars"
    strongest: list[StoredPhoto]
    weakest: list[StoredPhoto]
    count: int
    mean: FiniteFloat | None
    std: FiniteFloat | None
    minimum: FiniteFloat | None
    source: str
    scan: str  # a digest of the photos that were scanned
    firing_rate: float | None = None
    similar: list[tuple[int, float]] = []
    duplicate: bool = False
    classes: list[tuple[str, float]] = []
    histogram: StoredHistogram | None = None
    bands: list[StoredBand] = []

    @property
    def photo_lists(self) -> list[list[StoredPhoto]]:
        return [self.strongest, self.weakest, *(band.photos for band in self.bands)]

    @property
    def most_similar(self) -> int | None:
        return self.similar[0][0] if self.similar else None

    @property
    def similarity(self) -> float | None:
        return self.similar[0][1] if self.similar else None

    @property
    def top_class(self) -> str | None:
        return self.classes[0][0] if self.classes else None

    @property
    def flag(self) -> str | None:
        own = "silent" if self.firing_rate == 0 else "duplicate" if self.duplicate else None
        return super().flag or own


class Link(_Stored):
    """A channel of another layer, with its effect."""

    channel: int
    effect: FiniteFloat
    label: str | None = None
    box: tuple[float, ...] | None = None  # in the graph of one photo
    heat: tuple[str, ...] | None = None
    inputs: list[tuple[int, float]] = []  # in a graph: the effects that pass through it from below


class Links(_Stored):
    """The channels of one layer with the largest effects of each sign."""

    layer: str
    raising: list[Link]
    lowering: list[Link] = []


class CircuitRecord(Record):
    sortable = ("activation", "ablated")
    columns = ("source_layer", "measured_on", "ablated", "released", "top_inputs")

    kind: str = "circuit"
    measured_on: str
    photos: list[tuple[int, str]]  # the index and name of each
    scan: str | None  # a digest of the photos that they were chosen from
    inputs: Links
    ablated: FiniteFloat | None
    released: FiniteFloat | None
    outputs: Links | None = None
    classes: Links | None = None
    graph: list[Links] | None = None  # from the layer before the unit, downwards

    @property
    def source_layer(self) -> str:
        return self.inputs.layer

    @property
    def top_inputs(self) -> str:
        return " ".join(str(link.channel) for link in self.inputs.raising[:5])


class WordsRecord(Record):
    sortable = ("confidence", "clarity")
    columns = ("suggested", "confidence", "clarity", "described_from")

    kind: str = "words"
    words: list[tuple[str, float]]  # those that the describer is sure enough of
    confidence: float  # its probability for the best word
    clarity: FiniteFloat | None
    mixed: bool
    described_from: str  # "photos" or "picture"
    basis: str  # a digest of what the describer was shown

    @property
    def suggested(self) -> str:
        return "; ".join(word for word, _ in self.words)

    @property
    def flag(self) -> str | None:
        return "mixed" if self.mixed else None


class ChangeRecord(Record):
    sortable = ("change", "similarity")
    columns = ("change", "match", "similarity", "paired")
    ranked_by, needs_picture = "change", False

    kind: str = "change"
    change: float | None
    match: int
    similarity: float
    paired: int  # the other model's channel whose picture stands before this one's
    scan: str | None


class CellRecord(PictureRecord):
    """A cell of an atlas. Its picture is drawn from the mean of its samples."""

    columns = ("row", "column", "count", "top_class")

    kind: str = "cell"
    row: int
    column: int
    count: int
    strongest: list[StoredPhoto]  # the samples nearest to that mean, with their cosines
    classes: list[tuple[str, float]]  # subfolders, with their shares of the samples
    units: list[tuple[int, float]]  # channels, with how far above their usual they are
    faithful: bool  # whether the picture responds most like this cell or a neighbour
    scan: str

    @property
    def photo_lists(self) -> list[list[StoredPhoto]]:
        return [self.strongest]

    @property
    def top_class(self) -> str | None:
        return self.classes[0][0] if self.classes else None


class GradientRecord(Record):
    kind: str = "gradient"
    photo: str


RECORD_OF_TASK: dict[str, type[Record]] = {
    "render": PictureRecord,
    "exemplars": ExemplarsRecord,
    "circuits": CircuitRecord,
    "describe": WordsRecord,
    "compare": ChangeRecord,
    "atlas": CellRecord,
    "gradients": GradientRecord,
}
