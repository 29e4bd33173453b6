"""A layer: one tensor that a forward pass makes."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from featviz.network.layout import Layout

Place = tuple[str, int, str]  # a module's name, which call of it, and the path into its output
# After a layer's name, these ask for another view of it than its positions' channels.
CLASS_TOKEN, HEADS = "#cls", "#heads"

ASSUMED = sys.maxsize  # the age of the input's axis, which any layer's evidence overrules


@dataclass(frozen=True)
class Mark:
    """What is known of a tensor that depends on the input."""

    axis: int | None
    age: int = ASSUMED  # when the axis was made; in a sum, the skip connection is the older
    whole: bool = True  # false while the features are split into heads or groups
    width: int | None = None  # how many features there were, while they are split or merged
    inner: int = 1  # how many entries each feature has in an axis that was merged with others
    moved: bool = False  # permuted or multiplied while split, as heads are; merging mends it
    across: bool = False  # made by a linear layer that ran across positions (MLP-Mixer)
    source: int = 0  # shared by tensors that hold the same units: a conv, its norm, its ReLU
    values: int = 0  # shared by tensors that hold the same numbers
    ranking: int = 0  # shared by tensors whose units rise and fall together, as after a pool
    squashed: tuple[str, Mark] | None = None  # "softmax" or "sigmoid", and what was put into it


def base_name(name: str) -> str:
    """The layer that a name is a view of."""
    return name.removesuffix(CLASS_TOKEN).removesuffix(HEADS)


@dataclass(frozen=True)
class Layer:
    """`shape` is for a single image."""

    name: str
    type: str
    shape: tuple[int, ...]
    layout: Layout | None
    place: Place = field(repr=False)
    main: bool = field(repr=False)  # the first tensor of its call
    batch_axis: int | None = field(repr=False)  # None if images must pass one at a time
    mark: Mark | None = field(repr=False)  # None if it doesn't depend on the input
    weighted: bool = field(repr=False)
    width: int | None = field(default=None, repr=False)  # the features that its module declares
    inputs: tuple[int, ...] = field(default=(), repr=False)  # the sources of its module's inputs
    heads: int = field(default=0, repr=False)  # how many lie in its channels, in a view of heads
    interleaved: bool = field(default=False, repr=False)  # the heads take turns, channel by channel

    @property
    def fed(self) -> int | None:
        return self.inputs[0] if self.inputs else None

    @property
    def base(self) -> str:
        return base_name(self.name)

    @property
    def channels(self) -> int | None:
        if self.layout is None:
            return None
        return 1 if self.layout.channel is None else self.shape[self.layout.channel]

    @property
    def batched(self) -> bool:
        if self.layout is None or self.batch_axis is None:
            return False
        return self.layout.batch == self.batch_axis

    @property
    def spatial(self) -> bool:
        return any(self.shape[axis] > 1 for axis in self.layout.positions) if self.layout else False

    @property
    def windows(self) -> int:
        """How many rows of the batch axis one image takes."""
        batch = self.layout.batch if self.layout else None
        if self.layout and self.layout.rows:
            return len(range(*self.layout.rows))
        return 1 if batch is None else self.shape[batch]
