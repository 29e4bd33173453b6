"""A unit's gradient on one photo."""

from __future__ import annotations

from featviz.records.record import Record


class GradientRecord(Record):
    task, is_paired, is_searched = "gradients", True, False
    heading, question = "Gradients", "Which pixels decide the answer on a photo?"
    example = "images=PHOTOS"
    note = "Each photo's heat map is bright where pixels matter most to the answer named below it."

    kind: str = "gradient"
    photo: str
