"""The words that an image-text model finds for a unit."""

from __future__ import annotations

from dataclasses import dataclass

from featviz.records.record import Record, SearchText


@dataclass(frozen=True)
class Suggestion:
    """If they were `tested`, the words' scores are correlations, and otherwise probabilities."""

    words: list[tuple[str, float]]
    confidence: float  # the best word's score
    clarity: float | None  # the mean cosine between the unit's best photos
    mixed: bool  # they fall into two groups that have little in common
    described_from: str  # "photos" or "picture"
    crops: int | None = None  # in a record whose words are guesses from so many crops
    tested: int | None = None  # how many photos were held out
    correlation: float | None = None  # of all its words together with the unit, on those

    @property
    def suggested(self) -> str:
        return "; ".join(word for word, _ in self.words)


class WordsRecord(Record):
    task, copies_covers = "describe", True
    role, has_own_picture, needs_model = "words", False, False
    sortable = ("correlation", "clarity")
    columns = ("suggested", "correlation", "tested", "confidence", "clarity", "described_from")
    heading, question = "Words", "Which words fit each unit?"
    note = "Each tile is a unit's best crop or its drawn picture, with the words that fit it."

    kind: str = "words"
    value: Suggestion
    describer: str | None = None  # a digest of its weights and its words' vectors

    @property
    def doubt(self) -> str | None:
        return "mixed" if self.value.mixed else None

    @property
    def remark(self) -> str:
        return self.value.suggested

    def search_texts(self) -> list[SearchText]:
        why, trust = ("word", 1) if self.value.tested else ("guess", 0.3)
        return [SearchText(word, 0.2 + trust * score, why) for word, score in self.value.words]
