"""What every kind of stored result has."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, FiniteFloat

from featviz.records.photos import Exemplar

R = TypeVar("R", bound="Record")
_OUTDATED = "outdated"  # a basis that no photos have
KINDS: dict[str, type[Record]] = {}  # by the task that stores them


class SearchText(NamedTuple):
    """A text by which a search finds a unit."""

    text: str
    weight: float  # a label's is 2
    why: str  # what it is to the unit: a "label", "word", "guess", "photo" or "title"
    thumbnail: str = ""


class Gone(Protocol):
    """Whether a photo has been deleted, or is no longer the one that its thumbnail shows."""

    def __call__(self, name: str, thumbnail: str = "") -> bool: ...


class Stored(BaseModel):
    # Fields from another release survive when a record is written again.
    model_config = ConfigDict(extra="allow", defer_build=True)


class Record(Stored):
    """One stored result. The runner fills in which unit it is, and the store its files.

    A kind may add a field `value`, for its analysis's own dataclass. In the JSON file, the fields
    of that stand beside the others. Its panels are in `panel.js`, beside its record.py.
    """

    task: ClassVar[str]
    sortable: ClassVar[tuple[str, ...]] = ("activation",)
    columns: ClassVar[tuple[str, ...]] = ()  # what its CSV has beyond that of every kind
    ranked_by: ClassVar[str | None] = None  # the figure that pages order it by, in place of its key
    needs_picture: ClassVar[bool] = True
    has_cover: ClassVar[bool] = False  # its picture is the crop of its best photo
    copies_covers: ClassVar[bool] = False  # its picture may be a copy of such a crop
    has_own_page: ClassVar[bool] = False  # its one record is shown in place of the run's page
    heading: ClassVar[str] = "Results"  # what pages call a run of this kind
    question: ClassVar[str] = ""  # that it answers
    example: ClassVar[str] = ""  # the keys that a command for it needs, beside its task
    note: ClassVar[str] = ""  # what its tiles show. It stands wherever they do
    grid: ClassVar[str] = "grid.html"  # the template of that grid
    page_template: ClassVar[str] = ""  # of its own page, if it has one
    role: ClassVar[str] = ""  # "picture", "photos" or "words", if all pages show a unit by it
    has_own_picture: ClassVar[bool] = True  # its picture is no photo, and no other run's
    is_paired: ClassVar[bool] = False  # its picture is two, side by side
    starts_at_the_end: ClassVar[bool] = False  # its last layers have the units that were asked for
    without_photos: ClassVar[str] = ""  # what pages say of a run that was given none
    is_searched: ClassVar[bool] = True  # from the model's page
    needs_model: ClassVar[bool] = True  # its command names one

    kind: str = "unknown"
    layer: str = ""
    layout: str | None = None
    channel: int | None = None
    key: str = ""
    title: str = ""
    label: str | None = None
    status: Literal["ok", "dead", "failed"] = "ok"
    reason: str | None = None
    activation: FiniteFloat | None
    baseline: FiniteFloat | None = None
    command: str | None = None
    basis: str | None = None  # a digest of the photos, or whatever else may change under one run
    image: str | None = None
    files: dict[str, int] = {}  # CRC-32 by suffix

    def __init_subclass__(cls) -> None:
        KINDS[cls.task] = cls

    @classmethod
    def from_json(cls: type[R], flat: dict[str, Any]) -> R:
        if names := _value_fields(cls):
            value = {name: flat[name] for name in names if name in flat}
            flat = {key: x for key, x in flat.items() if key not in value} | {"value": value}
        return cls.model_validate(flat)

    def to_json(self, **options: Any) -> dict[str, Any]:
        flat = self.model_dump(**options)
        value = flat.pop("value", {})
        return flat | {name: value[name] for name in _value_fields(type(self)) if name in value}

    def for_scripts(self) -> dict[str, Any]:
        """The `unit` that its panels are given."""
        shown = self.to_json(exclude={"layer", "layout", "image", "basis"}, exclude_none=True)
        shown |= {"files": list(self.files), "flag": self.flag}
        return shown | {name: self.figure(name) for name in self.sortable}

    def figure(self, name: str) -> Any:
        """A field or a property of the record or its value, or None."""
        owner = self.__dict__.get("value")
        return getattr(owner if owner is not None and hasattr(owner, name) else self, name, None)

    @property
    def order(self) -> tuple[int, Any]:
        """Channels by number or rank, the others by title without a frame's weights."""
        if self.key.isdigit():
            return 0, (-((self.ranked_by and self.figure(self.ranked_by)) or 0), int(self.key))
        title = self.title
        if self.key.startswith("frame-"):
            title = re.sub(r"-?[\d.]+(e[-+]\d+)?\*", "", title).replace(" - ", " + ")
        return 1, [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", title)]

    @property
    def may_lack_picture(self) -> bool:
        return self.status == "failed" or not self.needs_picture

    @property
    def flag(self) -> str | None:
        """The one word that a badge shows, if anything is amiss."""
        return self.doubt if self.status == "ok" else self.status

    @property
    def doubt(self) -> str | None:
        """The word for what is amiss with a result that is `ok`."""
        return None

    @property
    def photo_lists(self) -> list[list[Exemplar]]:
        """The photos of which the run keeps a thumbnail for this record."""
        return []

    @property
    def shown_photos(self) -> list[Exemplar]:
        return [photo for photos in self.photo_lists for photo in photos]

    def captioned_photos(self) -> list[tuple[str, list[Exemplar]]]:
        """The crops that a report shows of it."""
        return []

    def forget_photos(self, files: dict[str, bytes], gone: Gone, gone_evaluated: Gone) -> None:
        """Take photos out of the record, and out of its `files`, which come by suffix.

        `gone` speaks for its run's `images`, and `gone_evaluated` for its `validation` if it has
        any, or else for the same photos.
        """
        for listed in self.photo_lists:
            listed[:] = [photo for photo in listed if not gone(photo.name, photo.thumbnail)]

    def mark_outdated(self) -> None:
        """It has lost photos, so it is made again even if they come back."""
        self.basis = _OUTDATED

    @property
    def is_outdated(self) -> bool:
        return self.basis == _OUTDATED

    @property
    def has_lost_its_photos(self) -> bool:
        """Whether it says nothing any more, once deleted photos are taken out of it."""
        return False

    @property
    def remark(self) -> str:
        """What stands under its tile, below its name."""
        return ""

    def linked_units(self) -> list[tuple[str, str]]:
        """The layer and key of each unit whose drawn picture its own page shows."""
        return []

    def is_related(self, other: Record) -> bool:
        """Whether its own page tells of the record that another run of the model has."""
        return False

    @classmethod
    def run_heading(cls, model: str, about: str) -> str:
        return f"{cls.heading} of {model}"

    def search_texts(self) -> list[SearchText]:
        return []

    @classmethod
    def headline(cls, records: Sequence[Any]) -> str:
        """A figure for a whole layer."""
        return ""

    @classmethod
    def layer_files(
        cls, settings: Mapping[str, Any], pictures: Iterable[tuple[Any, Path]]
    ) -> dict[str, bytes]:
        """More files for a layer's page, by suffix, from its records and their whole pictures."""
        return {}


@functools.cache
def _value_fields(kind: type[Record]) -> list[str]:
    declared: Any = kind.model_fields["value"].annotation if "value" in kind.model_fields else None
    return [field.name for field in dataclasses.fields(declared)] if declared else []
