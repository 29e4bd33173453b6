"""What each axis of a layer's output means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from featviz.errors import FeatvizError
from featviz.network.places import Places

_POSITION_LETTERS = {1: "T", 2: "HW", 3: "DHW"}


@dataclass(frozen=True)
class Layout:
    ndim: int
    batch: int | None
    channel: int | None
    skip: tuple[int, int] = (0, 0)  # class and register tokens, at the start and at the end
    rows: tuple[int, int] | None = None  # where the picture's lie, if the model adds fixed ones
    token: int | None = None  # the one token that is read, in place of the others
    amid: int = 0  # how many more special tokens lie between the picture's own

    @classmethod
    def parse(cls, text: str, shape: tuple[int, ...]) -> Layout:
        """A letter for each axis, then optionally the tokens to skip: `BTC`, `BTC:1`, `BTC:0:1`."""
        match = re.fullmatch(r"([A-Z]+)(?::(\d+)(?::(\d+))?)?", str(text).upper())
        letters = match[1] if match else ""
        if not match or len(letters) != len(shape) or max(map(letters.count, "BC")) > 1:
            raise FeatvizError(
                f"the layout {text!r} doesn't describe an output of the shape {list(shape)}.",
                "Give each axis a letter: B for the batch, C for channels, others for positions.",
                "For example BCHW, BHWC, TBC, or BTC:1 to leave out one leading token.",
            )
        batch, channel = (letters.index(x) if x in letters else None for x in "BC")
        skip = int(match[2] or 0), int(match[3] or 0)
        layout = cls(len(shape), batch, channel, skip)
        if any(skip) and (len(layout.positions) != 1 or sum(skip) >= shape[layout.positions[0]]):
            raise FeatvizError(f"the layout {text!r} leaves no tokens of the shape {list(shape)}.")
        return layout

    @property
    def positions(self) -> list[int]:
        return [axis for axis in range(self.ndim) if axis not in (self.batch, self.channel)]

    def __str__(self) -> str:
        letters = iter(_POSITION_LETTERS.get(len(self.positions), "P" * self.ndim))
        named = {self.batch: "B", self.channel: "C"}
        text = "".join(named.get(axis) or next(letters) for axis in range(self.ndim))
        return f"{text}:{self.skip[0]}:{self.skip[1]}".removesuffix(":0").removesuffix(":0")

    def arrange(self, output: Tensor, count: int, places: Places | None = None) -> Tensor:
        """`(count, channels, *positions)`. With their `places`, tokens are back on their grid."""
        if self.rows:
            output = output[self.rows[0] : self.rows[1]]
        for missing in (self.batch, self.channel):
            output = output[..., None] if missing is None else output
        batch = self.ndim if self.batch is None else self.batch
        output = output.movedim((batch, -1 if self.channel is None else self.channel), (0, 1))
        # Windows may be folded into the batch. `len` would fix its size in an exported model.
        if output.shape[0] != count:
            output = output.unflatten(0, (count, output.shape[0] // count)).movedim(1, 2)
        is_measured = places and not places.is_map and places.count == output.shape[2:].numel()
        if self.token is not None:
            return output[..., places.special[0] if places and self.amid else self.token]
        if places and is_measured:
            return places.laid(output)
        if self.amid:
            raise FeatvizError(
                "this layer has a class token amid its patches, and its place can't be measured.",
                "Choose another layer, or count that token among the patches with layout=BTC:0.",
            )
        if any(self.skip):
            return output[..., self.skip[0] : output.shape[-1] - self.skip[1]]
        return output

    @property
    def special(self) -> int:
        """How many of its tokens don't come from the picture."""
        return sum(self.skip) + self.amid


def at_position(activations: Tensor, at: Sequence[int] | None = None) -> Tensor:
    """`(batch, channels)` at one position of arranged activations, the centre by default."""
    for index in [length // 2 for length in activations.shape[2:]] if at is None else at:
        activations = activations.select(2, index)
    return activations
