"""Batches that halve. tests/runner/test_every_task.py holds each task to them."""

import pytest
import torch

import featviz as fv
from featviz.network.batching import Batching
from tests.nets import Small, wrap
from tests.pretend_gpu import a_gpu, slack

INPUTS = torch.rand(7, 3, 16, 16, generator=torch.Generator().manual_seed(0))
CLASSES = [0, 1, 2, 3, 4, 0, 1]


def test_a_batch_is_halved_until_it_fits_and_stays_so():
    batching, tried = Batching(8), []

    def read(batch):
        tried.append(len(batch))
        if len(batch) > 3:
            raise MemoryError
        return list(batch)

    assert batching.map(read, range(9)) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
    assert batching.map(read, range(4)) == [[0, 1], [2, 3]]
    assert tried == [8, 4, 2, 2, 2, 2, 1, 2, 2]


def test_patches_that_do_not_fit_together_are_drawn_alike_one_by_one(either_gpu):
    model, photos = Small().eval(), torch.rand(12, 3, 16, 16)
    rare = fv.channel(None, int(model(photos[:1]).argmin()))
    wanted = fv.triggers(wrap(model, mean=0.0), rare, photos, steps=2)
    with a_gpu(backward_room=2):  # the two views of one patch
        found = fv.triggers(wrap(model, mean=0.0, device="cuda"), rare, photos, steps=2)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.curve == pytest.approx(theirs.curve, abs=slack(1e-5))
        assert (ours.image - theirs.image).abs().max() <= slack(1.01 / 255)


def test_any_other_error_halves_nothing():
    batching = Batching(8)
    with pytest.raises(RuntimeError, match="is invalid"):
        batching.map(lambda x: x.view(3), torch.zeros(8))
    assert batching.size == 8


CALLS = {
    "score": lambda net: fv.score(net, fv.channel("conv2", "all"), INPUTS),
    "top class": lambda net: fv.gradient(net, INPUTS, smooth=2),
    "a class each": lambda net: fv.gradient(net, INPUTS, CLASSES, wrt="conv1"),
    "a unit each": lambda net: fv.gradient(net, INPUTS, fv.channel("conv2", "0-6")),
    "jacobian": lambda net: fv.jacobian(net, INPUTS),
}


@pytest.mark.parametrize("call", CALLS)
def test_little_memory_gives_the_same_numbers_and_none_an_error(call, either_gpu):
    model = Small()
    wanted = CALLS[call](wrap(model))
    with a_gpu(room=3, backward_room=2) as gpu:
        net = wrap(model, device="cuda")
        torch.testing.assert_close(CALLS[call](net).cpu(), wanted)
        assert gpu.overflows
        gpu.rooms["convolution"] = 0
        with pytest.raises(fv.FeatvizError, match="out of memory"):
            CALLS[call](net)
