"""A unit's gradient on one photo."""

from __future__ import annotations

from featviz.kinds.record import Record


class GradientRecord(Record):
    task = "gradients"
    heading, question = "Gradients", "Which pixels decide the answer on a photo?"
    example = "images=PHOTOS"
    note = "Each photo stands beside a heat map of how much each pixel moves the unit."

    kind: str = "gradient"
    photo: str
