"""An edited module in threads, replicas and other processes, and the check of a removal."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import featviz as fv
from featviz.network.edits import suspended
from featviz.objectives import Objective, Unit, switches
from featviz.objectives.concepts import ConceptCode
from featviz.objectives.mixture import Detector
from tests.nets import Small, output_of, three_heads, wrap

PHOTOS = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Twice(nn.Module):
    """It calls its one ReLU twice, and `between` in between."""

    def __init__(self):
        super().__init__()
        self.relu, self.between = nn.ReLU(), nn.Identity()

    def forward(self, x):
        return self.relu(self.between(self.relu(x)) + 1)


def twice_edited():
    """Only if the first call is the one edited does channel 0 come out as 1."""
    model = nn.Sequential(nn.Conv2d(3, 2, 1), Twice())
    nn.init.constant_(model[0].bias, 3)
    return fv.remove(wrap(model), fv.channel("1.relu@0", 0)).module


def test_a_thread_that_is_half_way_through_its_pass_disturbs_no_other():
    module, both = twice_edited(), threading.Barrier(2, timeout=30)
    module[1].between.register_forward_hook(lambda *_: [both.wait(), None][1])
    with ThreadPoolExecutor(2) as pool:
        assert all((x[:, 0] == 1).all() for x in pool.map(module, [PHOTOS] * 2))


def test_a_measurement_suspends_edits_in_its_own_thread_alone():
    module = twice_edited()
    with suspended(), ThreadPoolExecutor(1) as pool:
        assert (module(PHOTOS)[:, 0] > 1).all()
        assert (pool.submit(module, PHOTOS).result()[:, 0] == 1).all()


@pytest.mark.parametrize("stop", [ValueError, KeyboardInterrupt])
def test_a_pass_that_was_stopped_leaves_nothing_even_for_a_block_that_runs_alone(stop):
    def fail(*_):
        raise stop

    module = twice_edited()
    for run in (module, lambda x: module[1](module[0](x))):
        with module[1].between.register_forward_hook(fail), pytest.raises(stop):
            module(PHOTOS)
        assert (run(PHOTOS)[:, 0] == 1).all()


@pytest.mark.lengthy
def test_a_strict_export_counts_the_calls_too():
    program = torch.export.export(twice_edited(), (PHOTOS,), strict=True)
    assert (program.module()(PHOTOS)[:, 0] == 1).all()


def replica_of(module):
    """As `DataParallel` makes one, but with weights of 1.5 times the original's."""
    replica = module._replicate_for_data_parallel()
    for name, part in module.named_children():
        setattr(replica, name, replica_of(part))
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else 1.5 * weight)
    return replica


def test_a_replica_runs_its_own_weights_without_the_head():
    model = three_heads()
    edited = fv.remove(fv.remove(wrap(model), fv.head("attention", 1)), fv.head("attention", 2))
    model.attention.out_proj.weight.data[:, 4:] = 0
    assert torch.allclose(replica_of(edited.module)(PHOTOS), replica_of(model)(PHOTOS), atol=1e-5)


def test_a_loaded_edit_outlasts_new_hooks_and_new_removals(small, monkeypatch):
    first = RemovableHandle.next_id
    loaded = pickle.loads(pickle.dumps(fv.remove(small, fv.channel("conv2", 1)).module))
    count = RemovableHandle.next_id - first
    monkeypatch.setattr(RemovableHandle, "next_id", first)  # a new process counts anew
    for _ in range(count):
        loaded.conv2.register_forward_hook(lambda *_: None).remove()
    again = fv.remove(wrap(loaded), fv.channel("conv2", 2)).module
    assert output_of(again, "conv2", PHOTOS).any((0, 2, 3))[:4].tolist() == [1, 0, 0, 1]
    assert len(list(loaded.conv2.buffers())) == 1 and not small.module.conv2._buffers
    assert not small.module.conv2._non_persistent_buffers_set


def rare_concept():
    """It fires where channel 0 of `conv2` is over 5, which no picture brings about."""
    way, zero = torch.eye(8)[:1], torch.zeros(8)
    detector = Detector(way, zero, zero, way, torch.tensor([5.0]), torch.ones(1))
    return Objective(lambda _: iter([Unit.of(ConceptCode("conv2", "rare", 0, detector))]))


@pytest.mark.parametrize(
    ("objective", "function"),
    [(rare_concept(), "_replace_concepts"), (fv.channel("1", 0), "_zero_channels")],
    ids=["concept", "dead channel"],
)
def test_a_removal_that_does_nothing_is_refused_though_the_unit_is_silent(
    objective, function, monkeypatch
):
    dead = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU())
    dead[0].bias.data = torch.tensor([-9.0, 9.0])
    net = wrap(Small() if "concept" in function else dead)
    fv.remove(net, objective)
    monkeypatch.setattr(switches, function, lambda *_, **__: None)
    with pytest.raises(fv.FeatvizError, match="still reads"):
        fv.remove(net, objective)
