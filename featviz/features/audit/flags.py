"""Which suspects are flagged, why, and in which order they come.

A flag takes two things. The model must act on the suspect: it turns more answers than chance would.
And the suspect must be foreign to its class, since a real part of a rose turns answers too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist, median

from featviz.features.audit.candidates import Candidate
from featviz.features.audit.differences import FALSE_ALARMS
from featviz.features.audit.trials import Trial

_LEAST_TURNED = 0.1  # of the hosts
_LEAST_EFFECT = 0.02  # in a property's first try
_FINALISTS = 4  # parts, and as many properties. Each ten classes add one of either
_AS_STRONG = 0.75  # of the flips of a class's strongest suspect
# The nulls, from models without a shortcut, by `benchmarks.audit PHOTOS tuned_clean`: the usual
# separation of a class's clearest part, and the logarithm of `oddness`.
_USUAL_SEPARATION = 4
_ODD_BY_CHANCE = 0.1  # of clean models. Fewer get a flag, since the thing must also turn answers
_REAL_PARTS, _REAL_PROPERTIES = NormalDist(0.56, 0.93), NormalDist(0.99, 0.37)


def finalists(candidates: Sequence[Candidate], classes: int) -> list[Candidate]:
    """Those whose first try earns them a trial, within a budget that is linear in the classes."""
    parts = sorted((x for x in candidates if x.is_part), key=lambda x: -x.density * x.separation)
    properties = [x for x in candidates if not x.is_part and x.effect >= _LEAST_EFFECT]
    properties.sort(key=lambda x: -x.effect / (x.misfit + 0.1))
    most = _FINALISTS + classes // 10
    return properties[:most] + parts[:most]


def oddness(one: Candidate, separation: float, candidates: Sequence[Candidate]) -> float:
    """How unlike other classes' photos it is.

    A part must also do much with the little that it hides, and be the same from photo to photo.
    Where classes are easy to tell apart, their real parts are all unlike each other.
    """
    if not one.is_part:
        return separation
    clearest: dict[int, float] = {}
    for other in (x for x in candidates if x.is_part and x.target != one.target):
        clearest[other.target] = max(clearest.get(other.target, 0), other.separation)
    usual = max(median([*clearest.values()] or [0]), _USUAL_SEPARATION)
    return one.density * one.sameness**2 * separation / usual


def judged(trials: Sequence[Trial], candidates: Sequence[Candidate]) -> list[Trial]:
    """With their flags, the most suspicious first. A flagged one takes in what it brings along."""
    foreign = {x: _foreignness(x, candidates) for x in trials}
    flagged = [x for x in trials if foreign[x] == 1 and _is_acted_on(x, len(trials))]
    left = sorted(flagged, key=lambda x: _precedence(x, flagged))
    left, found = left + [x for x in trials if x not in flagged], []
    while left:
        first = left.pop(0)
        along = [x for x in left if first in flagged and _brings_along(first, x)]
        mirrored = [x for x in left if first in flagged and _takes_away(first, x)]
        left = [x for x in left if x not in along + mirrored]
        flags = _reasons(first, [x for x in along if x in flagged]) if first in flagged else []
        concepts = [x.candidate.number for x in (first, *along) if x.candidate.is_part]
        suspicion = bool(flags), first.signs.flips * foreign[first] ** 2
        found.append((suspicion, replace(first, flags=flags, concepts=concepts)))
    return [trial for _, trial in sorted(found, key=lambda pair: pair[0], reverse=True)]


def _precedence(trial: Trial, flagged: Sequence[Trial]) -> tuple[bool, float, float, float]:
    """Which speaks for one cause that shows in several ways: of the strongest, the best fit.

    A mark comes alone, so it goes before the same thing as a part, cut with its surroundings.
    """
    one, flips = trial.candidate, trial.signs.flips
    strongest = max(x.signs.flips for x in flagged)
    return not len(one.mark), -min(flips, _AS_STRONG * strongest), one.misfit, -flips


def _is_acted_on(trial: Trial, trials: int) -> bool:
    """By McNemar's exact test, against a change that turns answers either way alike."""
    from scipy.stats import binom

    towards, away = trial.turns
    is_sure = binom.sf(towards - 1, towards + away, 0.5) < FALSE_ALARMS / trials
    return bool(is_sure) and towards - away >= _LEAST_TURNED * len(trial.rows)


def _foreignness(trial: Trial, candidates: Sequence[Candidate]) -> float:
    """From 0 up to 1, where it is odder than the oddest of this many real things should be."""
    one = trial.candidate
    if one.row and not one.row.may_be_real:
        # Things differ a little in noise or contrast by nature, as glass and plastic do.
        # So the less plainly it tells the classes apart, the more answers it must turn.
        return min(max(trial.presence.clarity + trial.signs.flips - _LEAST_TURNED, 0), 1)
    if one.is_part and trial.signs.area > 0.5:  # pasting that much replaces a host's subject
        return 0.5
    null = _REAL_PARTS if one.is_part else _REAL_PROPERTIES
    rivals = sum(x.is_part == one.is_part for x in candidates)
    least = math.exp(null.inv_cdf(1 - _ODD_BY_CHANCE / rivals))
    return min(max(oddness(one, trial.presence.separation, candidates), 0) / least, 1)


def _brings_along(first: Trial, other: Trial) -> bool:
    """Whether most photos that are given the first then have the other too."""
    if first.candidate.target != other.candidate.target or first.examples is None:
        return False
    values = other.candidate.presence(first.examples.photos.pictures, first.examples.values)
    if values is None:
        return first.candidate.words == other.candidate.words
    return float(values.median()) >= other.presence.least


def _takes_away(first: Trial, other: Trial) -> bool:
    """Whether the other is only the lack of the first, as sharpness is where one class has blur."""
    is_clearer = other.candidate.is_part or first.presence.separation > other.presence.separation
    if first.examples is None or not is_clearer:
        return False
    labels = first.court.evaluation.found.labels[first.rows[: len(first.examples.photos)]]
    hosts = first.examples[labels == other.candidate.target]
    if len(hosts.photos) * other.presence.own < 3:
        return False
    values = other.candidate.presence(hosts.photos.pictures, hosts.values)
    if values is None:
        return False
    return float((values >= other.presence.least).double().mean()) < other.presence.own / 4


def _reasons(trial: Trial, along: Sequence[Trial]) -> list[str]:
    one, signs = trial.candidate, trial.signs
    name = trial.court.finder.scope.names[one.target]
    found = [
        f"{signs.own:.0%} of the photos of {name} have {one.words or 'this part'}, "
        f"and {signs.elsewhere:.0%} of the others."
    ]
    if one.is_part:
        found.append(
            f"It covers only {signs.area:.0%} of a photo, is much the same each time, and is "
            "unlike anything in other classes. Real parts of things are seldom all of that."
        )
    if others := dict.fromkeys(x.candidate.words for x in along).keys() - {None, one.words}:
        found.append(f"It also shows as {', and as '.join(sorted(map(str, others)))}.")
    return found
