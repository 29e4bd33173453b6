"""The flag `mixed`, on photos of known kinds and units whose kinds are planted."""

import pytest
import torch
import torch.nn.functional as F

from featviz.features.describe.fitting import fit_words

COUNT = 300


def photos_of(kinds):
    """Each photo's kind and its embedding, sorted as folders are. All have much in common."""
    own = torch.arange(COUNT) * kinds // COUNT
    return own, F.normalize(torch.randn(kinds, 64)[own] + torch.randn(COUNT, 64) * 0.7 + 1)


def share_mixed(photos, values):
    fits = list(fit_words(photos, F.normalize(torch.randn(2, 64)), values))
    return sum(fit.mixed for fit in fits) / len(fits)


@pytest.mark.parametrize("kinds", [2, 5, 20, COUNT])
def test_one_in_a_hundred_units_of_noise_is_mixed_at_most(kinds):
    values = torch.randn(COUNT, 1000)
    values[:, 500:] = (values[:, 500:] - 2.2).relu()  # these are tied at 0 on nearly all photos
    assert share_mixed(photos_of(kinds)[1], values) <= 0.02  # three standard errors above 1%


@pytest.mark.parametrize(("kinds", "liked"), [(5, 2), (20, 2), (100, 2), (20, 3)])
def test_units_of_unrelated_kinds_are_mixed_and_units_of_one_are_not(kinds, liked):
    own, photos = photos_of(kinds)
    ranks, noise = torch.rand(kinds, 100).argsort(0)[own], torch.randn(COUNT, 100) / 5
    assert share_mixed(photos, (ranks < liked) + noise) >= 0.8
    assert share_mixed(photos, (ranks < 1) + noise) <= 0.03
