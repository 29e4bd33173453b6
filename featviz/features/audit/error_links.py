"""Concepts that go with errors: sought in half of the photos, and confirmed on the other half."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from featviz.features.audit.record import ErrorLink
from featviz.features.audit.study import Study
from featviz.features.concepts.explanation import least_code

_LEVEL, _MOST_TESTED = 0.05, 8


def error_links(study: Study) -> list[ErrorLink]:
    """The surest first. By Fisher's exact test, chance gives any at all in one study of 20."""
    confirming = study.unseen & (study.evaluation.found.prints % 2 == 0)
    seeking = study.evaluation.labelled & ~confirming
    sought = []
    for place, among, marked, erring in _questions(study):
        if (chance := _chance(*_counts(among & seeking, marked, erring))) < _LEVEL:
            sought.append((chance, place, _counts(among & confirming, marked, erring)))
    tested = sorted(sought)[:_MOST_TESTED]
    confirmed = sorted((_chance(*counts), place, counts) for _, place, counts in tested)
    return [
        ErrorLink(*place, *counts)
        for chance, place, counts in confirmed
        if chance < _LEVEL / len(tested)
    ]


def _questions(study: Study) -> Iterator[tuple[tuple[int, int, str], Tensor, Tensor, Tensor]]:
    """Each has a concept and a kind of link, the photos in question, a part, and the errors."""
    evaluation, found = study.evaluation, study.evaluation.found
    division = study.finder.division
    for own in study.studied:
        if own.evaluated is None:
            continue
        is_own = found.labels == own.number
        finding = division.finding[division.labels == own.number]
        for number, codes in enumerate(own.evaluated.T):
            least = least_code(own.explanation.split.presence[finding, number])
            having = (codes >= least) & (codes > 0)
            yield (own.number, number, "lures"), ~is_own, having, found.predicted == own.number
            yield (own.number, number, "lacking"), is_own, ~having, evaluation.wrong
            yield (own.number, number, "having"), is_own, having, evaluation.wrong


def _counts(among: Tensor, marked: Tensor, erring: Tensor) -> tuple[int, int, int, int]:
    """The errors and the photos of those that are marked, and of the rest."""
    some, rest = among & marked, among & ~marked
    return int((some & erring).sum()), int(some.sum()), int((rest & erring).sum()), int(rest.sum())


def _chance(errors: int, photos: int, other_errors: int, others: int) -> float:
    from scipy.stats import hypergeom

    if not (errors and others):
        return 1.0
    return float(hypergeom.sf(errors - 1, photos + others, errors + other_errors, photos))
