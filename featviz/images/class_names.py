"""Match the labels that come with photos to a model's classes, by their names."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from featviz.errors import FeatvizError, some_of

_MOST_LISTED = 12


class NameIndex:
    """Finds a class by name. Case, `_` and `-` don't count, and one synonym is enough."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._exact = {label: number for number, label in enumerate(labels)}
        loose = defaultdict(set)
        for number, label in enumerate(labels):
            for form in (label, *label.split(",")):
                loose[_plain(form)].add(number)
        self._loose = {form: min(numbers) for form, numbers in loose.items() if len(numbers) == 1}

    def number(self, name: str) -> int | None:
        return self._exact.get(name, self._loose.get(_plain(name)))


def numbers_of(names: Iterable[str], labels: Sequence[str]) -> list[int | None]:
    """Each name's class, or None. To ask often, keep a `NameIndex`."""
    return list(map(NameIndex(labels).number, names))


def check_classes(
    names: Collection[str], labels: Sequence[str], numbers: Sequence[int] | None, are_stated: bool
) -> None:
    """Refuse photos whose labels aren't the model's.

    Folders of which none has a class's name only group the photos, unless they `are_stated` to be
    classes. A number is a class's own, or the one that it has in the file of labels.
    """
    known = set(map(str, numbers or range(len(labels))))
    found = zip(names, numbers_of(names, labels), strict=True)
    strangers = [name for name, number in found if number is None and name not in known]
    if strangers and (are_stated or any(x is not None for x in numbers_of(names, labels))):
        raise mismatch(strangers, labels)


def mismatch(strangers: Sequence[str], labels: Sequence[str]) -> FeatvizError:
    return FeatvizError(
        "some of the photos' labels are no class of the model.",
        f"The photos have: {some_of(strangers, _MOST_LISTED, '; ')}",
        f"The model has: {some_of(labels, _MOST_LISTED, '; ')}",
        "Rename those, take their photos out, or give the model its own names with labels=.",
    )


def _plain(name: str) -> str:
    composed = unicodedata.normalize("NFC", name)  # macOS writes an accent as a letter of its own
    return re.sub(r"[\s_-]+", " ", composed.casefold()).strip()
