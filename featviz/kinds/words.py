"""The words that an image-text model suggests for a unit."""

from __future__ import annotations

from dataclasses import dataclass

from featviz.kinds.record import Record


@dataclass(frozen=True)
class Suggestion:
    words: list[tuple[str, float]]  # those that the describer is sure enough of
    confidence: float  # its probability for the best word
    clarity: float | None  # the mean cosine between the unit's crops
    mixed: bool  # that is no more than between the crops of different units
    described_from: str  # "photos" or "picture"
    crops: int | None = None  # how many it was shown

    @property
    def suggested(self) -> str:
        return "; ".join(word for word, _ in self.words)


class WordsRecord(Record):
    task = "describe"
    sortable = ("confidence", "clarity")
    columns = ("suggested", "confidence", "clarity", "described_from")
    note = "The words are an image-text model's suggestions."

    kind: str = "words"
    value: Suggestion
    describer: str | None = None  # a digest of its weights and its words' vectors

    @property
    def doubt(self) -> str | None:
        return "mixed" if self.value.mixed else None

    def search_texts(self) -> dict[str, float]:
        return {word: 0.1 + score for word, score in self.value.words}
