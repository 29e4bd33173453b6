"""The channel axis after random chains of reshapes, judged by where each channel's values went."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.nets import Made, wrap

WIDTH = 4  # as long as each axis of space, so that no shape gives the channels away


def apply(move, x):
    """One move on the axes after the batch. Where it doesn't fit, it changes nothing."""
    kind, first, second = move
    a, b = 1 + first % (x.ndim - 1), 1 + second % (x.ndim - 1)
    if kind == "swap":
        return x.transpose(a, b)
    if kind == "move":
        return x.movedim(a, b)
    if kind == "merge" and a < x.ndim - 1:
        return x.flatten(a, a + 1)
    if kind == "split" and x.shape[a] > WIDTH:
        return x.unflatten(a, (WIDTH, -1))
    if kind == "widen" and x.ndim < 6:
        return x.unsqueeze(a)
    return x.contiguous() if kind == "copy" else x


KINDS = st.sampled_from(["swap", "move", "merge", "split", "widen", "copy"])


@settings(max_examples=200)
@given(st.lists(st.tuples(KINDS, st.integers(0, 5), st.integers(0, 5)), max_size=6))
def test_the_channels_are_found_wherever_they_have_an_axis_of_their_own(moves):
    def moved(x):
        for move in moves:
            x = apply(move, x)
        return x

    model = Made(
        lambda m, x: m.out(moved(m.conv(x))), conv=nn.Conv2d(3, WIDTH, 1), out=nn.Identity()
    )
    (layer,) = wrap(model, (3, WIDTH, WIDTH)).layers("out")
    channels = moved(torch.arange(WIDTH).view(1, -1, 1, 1).repeat(1, 1, WIDTH, WIDTH))
    # The axes along which each slice holds values of one channel only.
    pure = [
        axis
        for axis in range(1, channels.ndim)
        if all(len(part.unique()) == 1 for part in channels.unbind(axis))
    ]
    if pure:
        assert layer.layout is not None and [layer.layout.channel] == pure
