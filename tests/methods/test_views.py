"""The geometry of the random views, measured on a ramp whose values are its own coordinates."""

import pytest
import torch

from featviz.methods.recipe import Distortions
from featviz.methods.views import Views


def warps(height=48, width=48, **distortions):
    """For 200 views, the matrix and shift in pixels from a view's centre to its picture's."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    ramp = torch.stack([rows - (height - 1) / 2, columns - (width - 1) / 2])[None]
    generators, shape = [torch.Generator().manual_seed(0)], (2, height, width)
    views = Views(Distortions(views=200, **distortions), generators, torch.zeros(1), shape, "cpu")
    seen = views(ramp, torch.zeros(1, dtype=torch.long))
    centre = seen[..., height // 2 - 1 : height // 2 + 1, width // 2 - 1 : width // 2 + 1]
    matrices = torch.stack([centre.diff(dim=axis).mean((2, 3)) for axis in (2, 3)], 2)
    return matrices, centre.mean((2, 3))


@pytest.mark.parametrize("width", [48, 96])
def test_rotate_turns_rigidly_by_up_to_its_degrees(width):
    matrices, shifts = warps(width=width, rotate=20)
    assert torch.allclose(matrices @ matrices.mT, torch.eye(2), atol=1e-3)
    angles = torch.atan2(matrices[:, 1, 0], matrices[:, 0, 0]).rad2deg()
    assert [angles.min(), angles.max()] == pytest.approx([-19.5, 19.5], abs=0.51)
    assert shifts.abs().max() < 1e-3


def test_scale_zooms_both_axes_alike_by_up_to_its_share():
    matrices, shifts = warps(width=96, scale=0.3)
    assert torch.allclose(matrices, matrices[:, :1, :1] * torch.eye(2), atol=1e-3)
    zooms = 1 / matrices[:, 0, 0]
    assert [zooms.min(), zooms.max()] == pytest.approx([0.71, 1.29], abs=0.011)
    assert shifts.abs().max() < 1e-3


def test_jitter_shifts_within_its_range_at_224_px_and_does_nothing_else():
    matrices, shifts = warps(112, 112, jitter=40)
    assert torch.allclose(matrices, torch.eye(2), atol=1e-3)
    assert [shifts.min(), shifts.max()] == pytest.approx([-9.8, 9.8], abs=0.21)
