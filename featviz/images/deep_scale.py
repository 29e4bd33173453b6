"""One scale for all the deep images that a command reads, so that they keep their order.

Floats in 0..1 are pictures already. A given `input.range` sets the ends if the values lie in it, or
if it is wider than 255. A DICOM file that states its bits, and isn't rescaled, gets their full
range. Whole numbers up to 65,535 get the first of 8, 10, 12 and 16 bits that holds all but lone hot
pixels. Anything else runs from its least value, or 0, to its greatest.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from featviz.errors import FeatvizError, log, warn
from featviz.images.arrays import Array

Ends = tuple[float, float]  # the values of black and of white
_PICTURE: Ends = (0.0, 1.0)
_MOST_CLIPPED = 0.05  # of a second collection's values, by the scale of the first


class _Extent(NamedTuple):
    """Of one image's values."""

    low: float
    high: float
    steady_high: float  # without lone hot pixels
    bits: int | None  # that its file states
    is_picture: bool  # its values may be shares of white
    clipped: float  # the share that lies outside the first collection's scale


class DeepScale:
    """`arrays` gives a collection's deep images, and is read when the first one is met.

    A command's second collection takes the scale of the `first`, and has no say in it.
    """

    def __init__(
        self, arrays: Callable[[], Iterable[Array]], given: Ends | None, first: DeepScale | None
    ) -> None:
        self._arrays, self._first, self._lock = arrays, first, threading.Lock()
        self._given = given if given and given[0] < given[1] else None
        self._ends: dict[str, Ends] | None = None  # for each kind of values

    def ends_of(self, array: Array) -> Ends:
        if not array.is_deep:
            return 0, 1 if array.values.dtype == bool else 255
        return self._decided()[_kind_of(array)]

    @property
    def summary(self) -> str:
        """Empty until a deep image has been read."""
        ends = sorted((self._ends or {}).items())
        said = {kind: f"{black:g} as black and {white:g} as white" for kind, (black, white) in ends}
        if len(set(said.values())) == 1:
            return said.popitem()[1]
        return "; ".join(f"{text} for {kind}" for kind, text in said.items())

    def _decided(self) -> dict[str, Ends]:
        with self._lock:
            if self._ends is None:
                first = self._first._decided() if self._first else {}
                self._ends, is_guess = self._measured(first)
                said = f"the deep images are all read with {self.summary}"
                if is_guess:
                    warn(
                        f"{said}. If the model was trained on other ends, give them: "
                        "input.range=[LOW,HIGH]"
                    )
                elif self._ends != first:
                    log.info(said)
            return self._ends

    def _measured(self, first: dict[str, Ends]) -> tuple[dict[str, Ends], bool]:
        """The ends for each kind, and whether any are taken from the values alone."""
        shared = max((x for x in first.values() if x != _PICTURE), default=None)
        seen: dict[str, list[_Extent]] = defaultdict(list)
        for array in self._arrays():
            kind = _kind_of(array)
            seen[kind].append(_extent_of(array, first.get(kind, None if array.bits else shared)))
        ends, is_guess = dict(first), False
        # Floats in 0..1 are pictures already, whatever else there is.
        if "floats" in seen and all(x.is_picture for x in seen["floats"]):
            ends.setdefault("floats", _PICTURE)
        unknown = {kind: extents for kind, extents in seen.items() if kind not in ends}
        extents = [x for own in unknown.values() for x in own]
        if self._given and extents and (self._given in first.values() or self._fits(extents)):
            shared = self._given
        elif not shared and (unstated := [x for x in extents if not x.bits]):
            shared, is_guess = _guessed(unstated, "floats" in unknown)
        for kind, (extent, *_) in unknown.items():
            if shared and (shared == self._given or not extent.bits):
                ends[kind] = shared
            elif extent.bits:
                ends[kind] = 0, 2**extent.bits - 1
        for kind, own in seen.items():
            if not self._is_window(ends[kind]):
                _check_fit(own, ends[kind])
        return ends, is_guess

    def _fits(self, extents: list[_Extent]) -> bool:
        """Whether the given range is meant for these values, and not for pictures in 0..1."""
        assert self._given is not None
        black, white = self._given
        holds_them = all(black <= x.low and x.steady_high <= white for x in extents)
        return holds_them or self._is_window(self._given)

    def _is_window(self, ends: Ends) -> bool:
        """A wide range that the user has given may clip the values, as a CT's window does."""
        return ends == self._given and ends[1] - ends[0] > 255


def _kind_of(array: Array) -> str:
    if array.bits:
        return f"{array.bits}-bit files"
    return "floats" if array.values.dtype.kind == "f" else "integers"


def _extent_of(array: Array, ends: Ends | None) -> _Extent:
    """`array` holds `(bands, *space)`."""
    values = array.floats(array.values)
    low, high = (float(x.reduce(values, None, initial=0)) for x in (np.fmin, np.fmax))
    # A hot pixel is brighter than its neighbours, so it is never the lesser of a pair.
    pairs = np.minimum(values[..., 1:], values[..., :-1]) if values.shape[-1] > 1 else values
    steady_high = float(np.fmax.reduce(pairs, None, initial=0))
    clipped = float(((values < ends[0]) | (values > ends[1])).mean()) if ends else 0
    is_picture = low >= 0 and high <= 1 and not array.is_rescaled
    return _Extent(low, high, steady_high, array.bits, is_picture, clipped)


def _guessed(extents: list[_Extent], has_floats: bool) -> tuple[Ends, bool]:
    """The ends, and whether they are other than the full range of 16 bits."""
    low, high = min(x.low for x in extents), max(x.high for x in extents)
    if has_floats or low < 0 or high > 65535:
        return (low, max(high, low + 1e-6)), True
    high = max(x.steady_high for x in extents) or high
    if 0 < high < 2**12:  # they would all come out black
        return (0, next(2**bits - 1 for bits in (8, 10, 12) if high < 2**bits)), True
    return (0, 65535), False


def _check_fit(extents: list[_Extent], ends: Ends) -> None:
    if (share := sum(x.clipped for x in extents) / len(extents)) > _MOST_CLIPPED:
        low, high = min(x.low for x in extents), max(x.high for x in extents)
        raise FeatvizError(
            f"the two sets of photos aren't on one scale. The first is read from {ends[0]:g} to "
            f"{ends[1]:g}, but {share:.0%} of the second's values lie outside that.",
            f"The second runs from {low:g} to {high:g}.",
            "Save both at one depth, or give the ends for both: input.range=[LOW,HIGH]",
        )
