"""A stored result is reused only while the live model and objective still give it."""

import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import featviz as fv
from featviz.features.render.task import RenderTask
from featviz.store import runs_in
from tests.conftest import SMALL, records
from tests.nets import Made, Small, wrap

EVERY = fv.channel("out", "all")


def adjustable():
    def run(self, x):
        x = self.gate(self.conv(x)) * self.gain + self.shift
        return self.out(x + self.adapter(x) if self.adapted else x)

    parts = {"conv": nn.Conv2d(3, 12, 3), "gate": nn.Softplus(), "adapter": nn.Conv2d(12, 12, 1)}
    model = Made(run, **parts, out=nn.Identity(), gain=1.0, adapted=True)
    model.register_buffer("shift", torch.zeros(()), persistent=False)
    return model


def silence_one_channel(module, args, output):
    return output * (torch.arange(12) != 5).view(-1, 1, 1)


CHANGES = {
    "attribute": lambda m: setattr(m, "gain", 1.2),
    "flag": lambda m: setattr(m, "adapted", False),
    "buffer": lambda m: m.shift.add_(0.3),
    "forward": lambda m: setattr(m, "run", lambda m, x: m.out(-m.gate(m.conv(x)))),
    "hook on one channel": lambda m: m.out.register_forward_hook(silence_one_channel),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("out/*")}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_fills_a_new_folder_and_the_old_pictures_stay(change, tmp_path):
    net = wrap(adjustable())
    first = fv.survey(net, EVERY, tmp_path, steps=2)
    before = contents(first.folder)
    CHANGES[change](net.module)
    with pytest.warns(fv.FeatvizWarning, match="another version of this model"):
        second = fv.survey(net, EVERY, tmp_path, steps=2, shard=0, shards=2)
    third = fv.survey(net, EVERY, tmp_path, steps=2)
    assert first.folder != second.folder == third.folder
    assert (second.drawn, third.drawn, third.skipped) == (6, 6, 6)
    assert contents(first.folder) == before


def test_a_model_that_is_changed_back_finds_its_folder_again(tmp_path):
    net = wrap(adjustable())
    first = fv.survey(net, fv.channel("out", 0), tmp_path, steps=2)
    net.module.gain = 2
    with pytest.warns(fv.FeatvizWarning):  # although none of its units is stored yet
        assert fv.survey(net, fv.channel("out", 1), tmp_path, steps=2).folder != first.folder
    net.module.gain = 1
    assert fv.survey(net, fv.channel("out", 0), tmp_path, steps=2).skipped == 1


@pytest.mark.parametrize("redo", [False, True])
def test_a_folder_without_readings_is_judged_by_its_pictures(tmp_path, redo):
    net = wrap(adjustable())
    first = fv.survey(net, EVERY, tmp_path, steps=2)
    shutil.rmtree(first.folder.parent / "_readings")
    net.module.gain = 1.2
    with pytest.warns(fv.FeatvizWarning):
        assert fv.survey(net, EVERY, tmp_path, steps=2, redo=redo).folder != first.folder


def test_objectives_that_share_a_key_do_not_share_a_picture(small, tmp_path):
    class Chosen:
        channel = 0

    objective = fv.custom("conv2", lambda x: x[:, Chosen.channel].mean((1, 2)))
    first = fv.survey(small, objective, tmp_path, steps=4)
    Chosen.channel = 2
    with pytest.warns(fv.FeatvizWarning):
        second = fv.survey(small, objective, tmp_path, steps=4)
    assert second.drawn == 1 and second.folder != first.folder
    assert fv.survey(small, objective, tmp_path, steps=4).skipped == 1


def test_rounding_and_sampling_are_no_change(tmp_path):
    net = wrap(adjustable())
    fv.survey(net, EVERY, tmp_path, steps=2)
    net.module.gain = 1.002
    assert fv.survey(net, EVERY, tmp_path, steps=2).skipped == 12

    own = torch.Generator().manual_seed(1)
    model = Made(
        lambda m, x: m.out(m.conv(x) + torch.randn(len(x), 12, 1, 1, generator=own)),
        conv=nn.Conv2d(3, 12, 3),
        out=nn.Identity(),
    )
    with pytest.warns(fv.FeatvizWarning, match="samples"):
        summaries = [fv.survey(wrap(model), EVERY, tmp_path, "fourier", steps=2) for _ in range(4)]
    assert [summary.skipped for summary in summaries] == [0, 12, 12, 12]


def test_the_check_costs_the_same_for_any_number_of_units(tmp_path, monkeypatch):
    scored, plain = [], RenderTask.score_again
    monkeypatch.setattr(RenderTask, "score_again", lambda *x: scored.append(1) or plain(*x))
    net = wrap(nn.Sequential(*[nn.Conv2d(3, 3, 1) for _ in range(30)]), (3, 8, 8))
    for _ in range(2):
        fv.survey(net, fv.channel("all", "all"), tmp_path, steps=0)
    assert 1 <= len(scored) <= 6


@pytest.mark.parametrize("task", ["exemplars", "gradients"])
def test_the_other_tasks_notice_a_change_in_a_file_that_the_model_reads(
    cli, tmp_path, photos, task
):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self): super().__init__(nn.Conv2d(3, 2, 1))\n"
        "    def forward(self, x): return self[0](x * float(open('gain.txt').read()))\n"
    )
    arguments = ["model=net.py:Net", *SMALL[1:], f"task={task}", f"images={photos}", "layer=0"]
    for gain, skips in (("1", False), ("1", True), ("3", False)):
        (tmp_path / "gain.txt").write_text(gain)
        assert ("skipped 0" not in cli(*arguments, "channel=0").text) == skips
        for readings in tmp_path.glob("outputs/*/_readings"):
            shutil.rmtree(readings)
    assert len(list(tmp_path.glob("outputs/*/*/run.json"))) == 2


def test_two_datasets_of_one_length_keep_their_own_results(small, tmp_path):
    def scan(dataset):
        return fv.exemplars(small, fv.channel("fc"), dataset, out=tmp_path)

    one, other = (TensorDataset(torch.rand(20, 3, 16, 16)) for _ in range(2))
    first = scan(one)
    second = scan(other)
    assert (scan(one), scan(other)) == (first, second) and first != second
    assert len(records(tmp_path)) == 2


def test_every_item_of_a_dataset_counts(small, tmp_path):
    pictures, unit = 0.45 + 0.1 * torch.rand(100, 3, 16, 16), fv.channel("conv1", 0)
    fv.exemplars(small, unit, TensorDataset(pictures), out=tmp_path)
    pictures[37] = fv.render(small, unit)[0].image
    assert (
        fv.exemplars(small, unit, TensorDataset(pictures), out=tmp_path)[0].strongest[0].index == 37
    )


def test_labels_and_titles_follow_the_latest_run_without_redrawing(tmp_path):
    model, vectors = Small(classes=3), torch.eye(3)[:2] + 1
    fv.survey(wrap(model), fv.channel("fc", "all"), tmp_path, steps=1)
    for labels in (["cat", "dog", "fox"], ["dog", "cat", "fox"]):
        assert not fv.survey(
            wrap(model, labels=labels), fv.channel("fc", "dog"), tmp_path, steps=1
        ).drawn
        assert [record["label"] for record in records(tmp_path)] == labels
    fv.survey(wrap(model), fv.direction("fc", vectors, rows=0), tmp_path, steps=1)
    summary = fv.survey(wrap(model), fv.direction("fc", vectors.flip(0), rows=1), tmp_path, steps=1)
    assert (summary.drawn, records(tmp_path)[-1]["title"]) == (0, "direction(fc, 1)")
    assert "direction(fc, 1)" in (summary.folder / "_pages/fc.js").read_text()


def test_a_direction_is_titled_with_its_file(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("a.pt", [0, 1]), ("b.pt", [2, 3])):
        torch.save(torch.eye(8)[rows], tmp_path / name)
        fv.survey(small, fv.direction("conv2", tmp_path / name, rows=1), tmp_path / "out", steps=1)
    assert sorted((x["title"], x["label"]) for x in records(tmp_path / "out")) == [
        ("direction(conv2, a.pt, 1)", None),
        ("direction(conv2, b.pt, 1)", None),
    ]


def test_a_name_changes_no_folder(small, tmp_path):
    first = fv.survey(small, fv.channel("conv2"), tmp_path, steps=1)
    named = fv.survey(small, fv.channel("conv2"), tmp_path, steps=1, name="epoch 3")
    assert (named.folder, named.drawn) == (first.folder, 0)
    assert "epoch 3" in (named.folder / "index.html").read_text()


def test_without_its_fingerprint_a_model_shares_no_page_with_another(tmp_path):
    net = wrap(adjustable())
    first = fv.survey(net, EVERY, tmp_path, steps=2)
    shutil.rmtree(first.folder.parent / "_readings")
    net.module.gain = -1
    with pytest.warns(fv.FeatvizWarning, match="another version"):
        fv.survey(net, EVERY, tmp_path, steps=1)
    assert len({run.info.subject for run in runs_in(tmp_path)}) == 2
