"""One scale for all the deep images of a collection, so that they keep their order."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable

import numpy as np

from featviz.errors import log, warn
from featviz.images.arrays import Array

Ends = tuple[float, float]  # the values of black and of white


class DeepScale:
    """`arrays` gives the collection's deep images, and is read when the first one is met."""

    def __init__(self, arrays: Callable[[], Iterable[Array]], given: Ends | None) -> None:
        self._arrays, self._lock = arrays, threading.Lock()
        self._given = given if given and given[0] < given[1] else None
        self._ends: dict[bool, Ends] = {}  # for floats in 0..1, and for all others

    def ends_of(self, array: Array) -> Ends:
        if not array.is_deep:
            return 0, 1 if array.values.dtype == bool else 255
        with self._lock:
            self._ends = self._ends or self._measured()
        return self._ends[array.values.dtype.kind == "f"]

    @property
    def summary(self) -> str:
        """Empty until a deep image has been read."""
        ends = dict.fromkeys(self._ends.values())
        return ", or for floats ".join(f"{x:g} as black and {y:g} as white" for x, y in ends)

    def _measured(self) -> dict[bool, Ends]:
        seen: dict[bool, Ends] = {}
        for array in self._arrays():
            values, is_float = array.floats(array.values), array.values.dtype.kind == "f"
            low, high = seen.get(is_float, (0.0, -math.inf))
            seen[is_float] = (
                float(np.fmin.reduce(values, None, initial=low)),
                float(np.fmax.reduce(values, None, initial=high)),
            )
        # Floats in 0..1 are pictures already, whatever else there is.
        pictures = (
            {True: (0.0, 1.0)} if True in seen and seen[True][0] >= 0 and seen[True][1] <= 1 else {}
        )
        others = [ends for is_float, ends in seen.items() if is_float not in pictures]
        ends, is_guess = (0.0, 1.0), False
        if others:
            low, high = min(x for x, _ in others), max(x for _, x in others)
            ends, is_guess = self._chosen(low, high, True in seen.keys() - pictures.keys())
        self._ends = dict.fromkeys((False, True), ends) | (pictures if others else {})
        said = f"the deep images are all read with {self.summary}"
        if is_guess:
            warn(
                f"{said}. If the model was trained on other ends, give them: input.range=[LOW,HIGH]"
            )
        else:
            log.info(said)
        return self._ends

    def _chosen(self, low: float, high: float, has_floats: bool) -> tuple[Ends, bool]:
        """The ends, and whether they are taken from the values alone."""
        if given := self._given:
            holds_them = given[0] <= low and high <= given[1]
            if holds_them or given[1] - given[0] > 255:  # as a CT's window, it may clip them
                return given, False
        if has_floats or low < 0 or high > 65535:
            return (low, max(high, low + 1e-6)), True
        if 0 < high < 2**12:  # they would all come out black
            return (0, next(2**bits - 1 for bits in (8, 10, 12) if high < 2**bits)), True
        return (0, 65535), False
