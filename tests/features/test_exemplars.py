import os
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import featviz as fv
from featviz.store import files, is_own
from tests.conftest import SMALL, records
from tests.nets import Small, colours, output_of, wrap

EVERY = fv.channel(["block.conv", "conv2", "fc"], "all")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_ranking_equals_brute_force(small, photos, workers):
    found = list(small.photos(photos, is_own).readable())
    inputs = torch.stack([photo.picture for photo in found])
    results = fv.exemplars(small, EVERY, photos, top=3, batch_size=3, workers=workers)
    assert len(results) == 19
    for result in results:
        values = (
            output_of(small.module, result.layer, inputs)[:, result.channel].reshape(8, -1).mean(1)
        )
        order = [found[index].name for index in values.argsort(descending=True)]
        assert [photo.name for photo in result.strongest] == order[:3]
        assert [photo.name for photo in result.weakest] == order[:-4:-1]
        wanted = 8, values.mean().item(), values.std(correction=0).item()
        assert (result.count, result.mean, result.std) == pytest.approx(wanted, abs=1e-6)


def test_the_mark_is_where_the_unit_fires():
    pictures = torch.zeros(2, 3, 8, 16)
    pictures[1, 0, 2, 12] = 1
    (result,) = fv.exemplars(
        wrap(nn.Sequential(colours()), (3, 8, 16)), fv.channel("0", 0), pictures
    )
    assert (result.strongest[0].index, result.strongest[0].at) == (1, (2.5 / 8, 12.5 / 16))


def test_any_dataset(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"image": picture} for picture in pictures)

    net, pictures = wrap(Small(), mean=0.5, std=0.2), torch.rand(20, 3, 16, 16)
    prepared = TensorDataset((pictures - 0.5) / 0.2, torch.zeros(20))

    def best(images, **options):
        return [photo.index for photo in fv.exemplars(net, EVERY, images, **options)[0].strongest]

    assert (
        best(TensorDataset(pictures))
        == best(Stream(), out=tmp_path)
        == best(prepared, normalized=True)
    )
    with pytest.raises(fv.FeatvizError, match="normalized=True"):
        best(prepared)


def test_an_interrupted_scan_resumes(small, photos, tmp_path):
    def count(module, args):
        if len(args[0]) > 1:  # single pictures are the check that the model is unchanged
            seen.append(len(args[0]))
        if len(seen) == stop:
            raise KeyboardInterrupt

    wanted = fv.exemplars(small, EVERY, photos, batch_size=2)
    seen, stop = [], 3
    small.module.conv1.register_forward_pre_hook(count)
    with pytest.raises(KeyboardInterrupt):
        fv.exemplars(small, EVERY, photos, batch_size=2, out=tmp_path)
    seen, stop = [], None
    assert fv.exemplars(small, EVERY, photos, batch_size=2, out=tmp_path) == wanted
    assert fv.exemplars(small, EVERY, photos, batch_size=2, out=tmp_path) == wanted
    assert seen == [2, 2]


def test_a_changed_folder_is_noticed_and_no_path_reaches_a_page(cli, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "my photos")
    (folder / "notes.txt").write_text("not a photo")
    arguments = [*SMALL, "task=exemplars", f"images={folder}"]
    assert "notes.txt: not an image" in cli(*arguments).text
    assert "8 done" in cli(*arguments).text
    Image.new("RGB", (20, 20), "red").save(folder / "red.png")
    assert "0 done" in cli(*arguments).text
    assert [r["count"] for r in records("outputs")] == [9] * 8
    stored = [path for path in (tmp_path / "outputs").rglob("*") if path.is_file()]
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in stored)
    assert not any(b"notes.txt" in path.read_bytes() for path in stored)


def test_what_a_killed_job_left_goes_with_the_finished_rerun(small, photos, tmp_path, monkeypatch):
    def scan(channels):
        return fv.exemplars(small, fv.channel("conv2", channels), photos, out=tmp_path)

    with monkeypatch.context() as killed:
        killed.setattr("featviz.runner.writer.Writer._tidy", lambda _: None)
        scan(0), scan(1)
    (run,) = tmp_path.glob("*/exemplars-*")
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    for writer in (ended.pid, os.getpid()):
        (run / ".scratch" / f"{files._HOST}-{writer}-{'a' * 32}").touch()
    half, users = run / f"{files._HOST}-{ended.pid}-{'a' * 32}", run / "20240101-12-notes"
    for file in (half, users):
        file.touch()
        os.utime(file, (1, 1))
    assert len(list(run.glob(".scan-*"))) == 2
    scan(0)
    assert len(list(run.glob(".scan-*"))) == 1  # the other command's, which it may resume from
    assert [x.name.split("-")[1] for x in run.glob(".scratch/*")] == [str(os.getpid())]
    assert users.exists() and not half.exists()
