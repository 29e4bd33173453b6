"""Which layer holds a model's class scores."""

from __future__ import annotations

from collections.abc import Sequence

from featviz.network.layer import Layer
from featviz.network.probing.probe import Probe

_NAMED = ("logits", "pred_logits", "out")
_OF_A_DISTRIBUTION = (".logits", ".probs")  # as an actor returns it, beside its critic's value


def before_squashing(probe: Probe, layer: Layer) -> Layer:
    """The innermost layer that holds this one's values, before any softmax or sigmoid."""
    mark = layer.mark
    if mark is None:
        return layer
    scores = mark.squashed[1] if mark.squashed else mark
    alike = [x for x in probe.layers.values() if x.mark and x.channels == layer.channels]
    same = [x for x in alike if x.mark and x.mark.values == scores.values]
    if not same and mark.squashed:  # pooled or scaled on the way, by a function
        same = [x for x in alike if x.mark and x.mark.ranking == scores.ranking != 0]
    return same[0] if same else layer


def score_candidates(probe: Probe, labels: int | None) -> list[Layer]:
    """The layers that may hold the class scores: one if the model leaves no doubt.

    `labels` is how many classes there are said to be.
    """
    outputs = [x for x in probe.layers.values() if not x.place[0] and x.mark and x.shape]
    if named := [x for x in outputs if x.place[2] in _NAMED]:
        return [before_squashing(probe, named[0])]
    if probe.selects and (hidden := _before_selection(probe, labels)):
        return hidden
    outputs = [x for x in outputs if x.place[2].endswith(_OF_A_DISTRIBUTION)] or outputs
    found = list({(x := before_squashing(probe, out)).name: x for out in outputs}.values())
    tests = (
        lambda x: labels is not None and fits(x, labels),
        lambda x: x.mark.source not in probe.consumed,  # features, from which the scores are made
    )
    for test in tests:
        found = [x for x in found if test(x)] or found
    return found


def fits(layer: Layer, labels: int) -> bool:
    """Whether this many labels can name the layer's channels."""
    return labels_for(layer, [""] * labels) is not None


def labels_for(layer: Layer, labels: Sequence[str]) -> list[str] | None:
    """One label for each channel of the class scores, or None if their numbers don't fit."""
    if layer.channels == len(labels):
        return list(labels)
    if (layer.channels, len(labels)) == (1, 2):  # one logit, which rises for the second class
        return [labels[1]]
    queries = layer.layout is not None and len(layer.layout.positions) == 1
    if layer.channels == len(labels) + 1 and queries and layer.place[0] and layer.type == "Linear":
        return [*labels, "no object"]  # as in DETR
    return None


def _before_selection(probe: Probe, labels: int | None) -> list[Layer]:
    """A detector returns only the boxes that it keeps, so its scores for all classes lie inside."""
    inner = [x for x in probe.layers.values() if x.place[0] and x.mark and x.layout]
    inner = [x for x in inner if labels is None or x.channels == labels] or inner
    softmaxed = [x for x in inner if x.mark and x.mark.values in probe.softmaxed]
    found = softmaxed or [x for x in inner if x.channels == labels]
    return [before_squashing(probe, found[-1])] if found else []
