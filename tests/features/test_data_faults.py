"""What an audit finds in the photos themselves: near-copies and wrong labels."""

import io

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

import featviz as fv
from featviz.features.audit.doubtful import doubtful_labels, held_out_scores
from featviz.features.audit.likeness import standardized
from featviz.images.pictures import from_image, to_image
from tests.shortcuts import stripe_net, striped


def saved_again(image):
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return Image.open(file)


CHANGES = [
    lambda x: x,
    ImageOps.mirror,
    saved_again,
    lambda x: x.resize(x.size, Image.Resampling.BICUBIC, box=(1, 3, 29, 31)),
]


def spotted(count):
    """Stripes alone would all be alike, so each photo gets spots of its own."""
    spots = F.interpolate(torch.rand(count, 1, 10, 10) - 0.5, 32, mode="bicubic")
    return [((x + 0.5 * y).clamp(0, 1), n) for (x, n), y in zip(striped(count), spots, strict=True)]


@pytest.mark.parametrize("copied", [8, 0])
def test_near_copies_are_paired_with_their_originals_and_nothing_else_is(copied):
    trained, validation = spotted(24), spotted(40)
    for row in range(copied):
        picture, label = trained[row + 5]
        validation[row] = from_image(CHANGES[row % 4](to_image(picture))), label
    net = stripe_net()
    found = fv.audit(net, trained, validation, count=1)
    assert sorted(found.copies) == [(f"item {x}", f"item {x + 5}") for x in range(copied)]
    right = sum(int(net.module(x[None]).argmax()) == n for x, n in validation[copied:])
    assert (f"{right}/{40 - copied}&lt;/span&gt; right" in found._repr_html_()) == bool(copied)


@pytest.mark.parametrize("wrong", [[3, 10, 17, 40, 41, 66], []])
def test_wrong_labels_are_listed_and_clean_ones_are_not(wrong):
    trained = [(x, n ^ (row in wrong)) for row, (x, n) in enumerate(striped(80))]
    found = fv.audit(stripe_net(), trained, count=1)
    assert sorted(found.doubtful) == sorted(f"item {x}" for x in wrong)


def test_a_photos_scores_are_those_of_a_head_that_was_fitted_without_it():
    features, labels = torch.randn(20, 6), torch.arange(20) % 3
    points = F.pad(F.normalize(standardized(features, features)), (0, 1), value=1).double()
    ridge, expected = torch.diag(torch.tensor([1.0] * 6 + [0])), []
    for row in range(20):
        rest = torch.arange(20) != row
        known, answers = points[rest], F.one_hot(labels[rest]).double()
        expected.append(points[row] @ (known.T @ known + ridge).inverse() @ known.T @ answers)
    found = held_out_scores(features, labels).double()
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


def test_photos_without_a_label_or_alone_in_their_class_are_not_doubted():
    labels = torch.arange(60) % 2
    features = torch.randn(60, 8) / 4 + labels[:, None]
    labels[[0, 1, 2, 3, 4]] = torch.tensor([-1, 7, 1, 0, 1])
    assert sorted(doubtful_labels([features], labels)) == [(2, 0), (3, 1), (4, 0)]
