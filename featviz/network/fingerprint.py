"""Whether a live model still computes what it once did, told by running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from featviz.network.layer import Layer
from featviz.network.network import Network

# Another device, or TF32, moves a float32 reading by about a thousandth of its size.
_ROUNDING, _REDUCED_ROUNDING = 0.01, 0.05
_REREADINGS = 7
_SPREADS_ALLOWED = 3


@torch.no_grad()
def take_fingerprint(net: Network) -> dict[str, Tensor]:
    """For each layer, its output on a fixed picture, averaged onto each of its axes in turn.

    That has a value for every channel, whichever axis holds them. The last number is the
    output's root mean square.
    """

    def profile(_: Layer, output: Tensor) -> Tensor:
        values = torch.atleast_1d(output).float().nan_to_num(0, 0, 0)
        means = [
            values.movedim(axis, 0)[..., None].flatten(1).mean(1) for axis in range(values.ndim)
        ]
        return torch.cat([*means, values.square().mean().sqrt()[None]]).nan_to_num(0, 0, 0).cpu()

    layers = [layer for layer in net.probe.layers.values() if layer.mark]
    return net.reader.outputs(net.reader.probe_inputs(), layers, profile, required=False)


def has_fingerprint(net: Network, live: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> bool:
    """Whether the `live` readings are the `stored` ones, for the layers that both have."""
    names = [name for name in live if name in stored]
    if any(live[name].shape != stored[name].shape for name in names):
        return False
    if not names:
        return True

    def joined(readings: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([readings[name] for name in names])

    sizes = joined({name: stored[name].abs() + stored[name][-1] for name in names})
    return agrees(net, joined(live), joined(stored), sizes, lambda: joined(take_fingerprint(net)))


def agrees(
    net: Network, live: Tensor, stored: Tensor, sizes: Tensor, read_again: Callable[[], Tensor]
) -> bool:
    """Whether values of these `sizes` differ by no more than rounding, or the model's own noise."""
    allowed = sizes * (_ROUNDING if net.weight.dtype.itemsize >= 4 else _REDUCED_ROUNDING)
    if ((live - stored).abs() <= allowed).all():
        return True
    # A model that samples never repeats itself, so the spread of its readings is measured.
    many = torch.stack([live, *(read_again() for _ in range(_REREADINGS))])
    spread = many.amax(0) - many.amin(0)
    noisy = spread > allowed / 10
    within = (many.mean(0) - stored).abs() <= allowed + _SPREADS_ALLOWED * spread
    # Among thousands of noisy values, a few fall outside any bound.
    return bool(within[~noisy].all() and (~within[noisy]).sum() <= noisy.sum() // 100)
