"""Matching photos' classes to a model's, and what that costs when they are many."""

import sys

import pytest
import torch
from torch import nn

from featviz.features.concepts.targets import Target
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from tests.nets import wrap


def classifier(count, labels=None):
    layers = nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, count)
    return wrap(nn.Sequential(*layers), (3, 8, 8), labels=labels)


def photos_of(net, names):
    items = [(torch.rand(3, 8, 8), name) for name in names]
    return PhotoScan.of(net, items, None, "auto", 0, False).photos


def calls_of(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("kind", ["named", "numerals", "unnamed"])
def test_four_times_the_classes_take_four_times_the_calls(kind):
    def calls(count):
        labels = [f"Kind_{x:03}" for x in range(count)]
        net = classifier(count, None if kind == "unnamed" else labels)
        names = [str(x) if kind == "numerals" else f"kind {x:03}" for x in range(count)]

        def match():
            photos, classes = photos_of(net, names[::-1]), Classes.of(net)
            photos.pictures(range(count))
            for own in torch.arange(count).split(2):
                assert classes.labels_of(photos, own).tolist() == (count - 1 - own).tolist()
            assert classes.names_in(photos) == (names if kind == "unnamed" else labels)

        def aim():
            classes = Classes.of(net)
            for number in range(count):
                assert Target.of(net, classes.unit(number), "0").number == number

        with net.borrow():
            return calls_of(match), calls_of(aim)

    for few, many in zip(calls(50), calls(200), strict=True):
        assert many < 4.2 * few


def test_classes_that_turn_up_later_are_matched_too():
    net = classifier(3)
    with net.borrow():
        photos, classes = photos_of(net, ["hen", "cat", "dog"]), Classes.of(net)
        photos.pictures([0, 1])
        assert classes.labels_of(photos, torch.tensor([0, 1])).tolist() == [-1, -1]
        photos.pictures([2])
        assert classes.labels_of(photos, torch.arange(3)).tolist() == [2, 0, 1]
