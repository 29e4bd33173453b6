"""What every task that stores results must do. A new task needs a row in `TABLE`."""

import itertools
import json
import math
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from featviz.cli.settings import TASKS, tasks_reading
from featviz.records.kinds import KINDS
from featviz.store import runs_in
from tests.conftest import finish, records
from tests.forks import Fork
from tests.nets import Tweaked, save_describer
from tests.pretend_gpu import a_gpu, slack

MODEL = "model=tests.nets:Tweaked weights=own.pt input.shape=[3,16,16] precision=fp32"
CLASSIFIER = f"{MODEL} input.mean=0 labels=[a,b,c,d,e]"
OTHER = "against=tests.nets:OtherTweaked against_weights=other.pt"
SCAN = f"{MODEL} task=exemplars layer=out images=photos"


def tweak(file, **gains):
    Path(file).write_text(json.dumps([gains.get(f"c{x}", gains["rest"]) for x in range(8)]))


CHANGES = {
    "model": lambda: tweak("tweak.json", rest=-1.5),
    "against": lambda: tweak("other-tweak.json", rest=-1.5),
    "describer": lambda: save_describer("describer"),
}


@dataclass(frozen=True)
class Row:
    keys: str
    models: tuple[str, ...] = ("model",)  # each that it reads
    before: str = ""  # a command that fills the gallery first
    alone: str = ""  # the words with which it refuses a single photo

    @property
    def task(self):
        return re.search(r"task=(\w+)", self.keys)[1]

    def reads(self, key):
        return self.task in tasks_reading(key)

    def run(self, cli, *more, ok=True, swap=("", "")):
        if self.before:
            cli(*self.before.replace(*swap).split())
        return cli(*self.keys.replace(*swap).split(), *more, ok=ok)


TABLE = {
    "render": Row(f"{MODEL} task=render layer=out channel=all steps=2 animate=true"),
    "gradients": Row(f"{MODEL} task=gradients layer=out channel=1 images=photos"),
    "exemplars": Row(SCAN),
    "circuits": Row(f"{MODEL} task=circuits layer=conv2,out channel=0-4 images=photos"),
    "graphs": Row(f"{MODEL} task=circuits layer=out channel=0-1 source=conv1 steps=2"),
    "compare": Row(
        f"{MODEL} task=compare {OTHER} layer=out images=photos steps=2 top=2", ("model", "against")
    ),
    "atlas": Row(f"{MODEL} task=atlas layer=out images=photos grid=2 steps=2"),
    "concepts": Row(f"{MODEL} task=concepts layer=out channel=0-2 images=photos count=2 steps=2"),
    "triggers": Row(
        f"{CLASSIFIER} task=triggers channel=c,d images=photos steps=2", alone="too few"
    ),
    "tuning": Row(f"{MODEL} task=tuning layer=out channel=0-2 steps=2", alone="not of task"),
    "evaluate": Row(f"{CLASSIFIER} task=evaluate images=photos", alone="with labels"),
    "audit": Row(f"{CLASSIFIER} task=audit images=more count=1 steps=2", alone="with labels"),
    "describe": Row(
        "task=describe describer=describer words=words.txt", ("model", "describer"), SCAN
    ),
}
# The runner meets a fault alike for all tasks. These draw, scan photos, and fill several runs.
SOME = ["render", "exemplars", "audit"]
pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.filterwarnings("ignore::featviz.errors.FeatvizWarning"),
]


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("inputs")
    for index, photo in enumerate(sorted(photos.iterdir())):
        (folder / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.open(photo).resize((16, 16)).save(folder / "photos" / "ab"[index % 2] / photo.name)
        for turns in range(4):
            (more := folder / "more" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.open(photo).resize((16, 16)).rotate(90 * turns).save(more / f"{index}{turns}.png")
    torch.manual_seed(0)
    state = Tweaked().state_dict()
    torch.save(state, folder / "own.pt")
    state["conv2.weight"][2:5] += torch.randn(3, 6, 3, 3) / 20
    torch.save(state, folder / "other.pt")
    save_describer(folder / "describer")
    (folder / "words.txt").write_text("cat\nbrick\nsky")
    return folder


@pytest.fixture(params=TABLE)
def row(request, inputs, cli, tmp_path, tmp_path_factory):
    """The working folder has the inputs, and as `wanted` the gallery of an undisturbed run."""
    row, kept = TABLE[request.param], tmp_path_factory.getbasetemp() / f"wanted-{request.param}"
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    if not kept.exists():
        row.run(cli)
        shutil.move("outputs", kept)
    shutil.copytree(kept, "wanted")
    torch.manual_seed(1)
    return row


@pytest.fixture
def done(row):
    shutil.copytree("wanted", "outputs")
    return row


def own(row, out="outputs"):
    folders = {run.path.name for run in runs_in(Path(out)) if run.info.task == row.task}
    return [x for x in records(out) if x["path"].parent.parent.name in folders]


def contents(out):
    files = (path for path in Path(out).rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(out): path.read_bytes() for path in files}


def stamps():
    return {x["path"]: x["path"].stat().st_mtime_ns for x in records("outputs")}


def figures(value, place=()):
    """Each number and text of a record, by its place in that."""
    if not isinstance(value, dict | list):
        return {place: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    unsteady = ("path", "files", "basis", "heat", "fast_paths")  # digests, or rounded to digits
    return {
        k: x
        for at, part in parts
        if at not in unsteady
        for k, x in figures(part, (*place, at)).items()
    }


def assert_as_wanted():
    got, wanted = records("outputs"), records("wanted")
    assert [x["path"].parts[1:] for x in got] == [x["path"].parts[1:] for x in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        assert figures(ours) == pytest.approx(figures(theirs), abs=slack(2e-3))
        assert ours["files"].keys() == theirs["files"].keys()
        if ours["files"]:
            pair = [
                np.array(Image.open(x["path"].with_suffix(".png")), int) for x in (ours, theirs)
            ]
            assert np.abs(pair[0] - pair[1]).max() <= slack(2)


def test_every_task_has_a_row():
    storing = set(TASKS) - {"layers", "gallery", "report"}
    assert {row.task for row in TABLE.values()} == storing == set(KINDS)


def test_it_resumes_in_a_moved_working_folder(done, cli, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "work"))
    own(done)[-1]["path"].unlink()
    before = stamps()
    assert " 1 to do" in done.run(cli).text
    assert stamps().items() > before.items()
    assert_as_wanted()


def test_shards_in_any_order(row, cli):
    for shard in (2, 0, 1):
        row.run(cli, f"shard={shard}", "shards=3")
    assert_as_wanted()


@pytest.mark.parametrize("row", SOME, indirect=True)
def test_shards_at_the_same_time(row):
    jobs = [Fork(Path.cwd(), *row.keys.split(), f"shard={x}", "shards=2") for x in (0, 1)]
    for job in jobs:
        finish(job)
    assert_as_wanted()


@pytest.mark.parametrize(
    ("row", "fingerprints"),
    [(x, "lost") for x in TABLE] + [(x, "kept") for x in (*SOME, "compare", "describe")],
    indirect=["row"],
)
def test_each_changed_model_gets_results_of_its_own(done, cli, fingerprints):
    if fingerprints == "lost":
        shutil.rmtree(next(Path("outputs").glob("*/_readings")))
    for model in done.models:
        before, count = stamps(), len(own(done))
        CHANGES[model]()
        done.run(cli)
        assert stamps().items() >= before.items()
        assert len(own(done)) >= count + len(own(done, "wanted"))


def kind_of(path):
    return (
        path.name == "run.json",
        path.parent.name == "_readings",
        path.name[0] == "_",
        path.suffix,
    )


@pytest.mark.parametrize("row", SOME, indirect=True)
def test_a_damaged_file_of_each_kind_is_repaired(done, cli):
    whole = contents("outputs")
    layers = {x["path"].parent.relative_to("outputs") for x in records("outputs")}
    kinds = {
        re.sub(r"(?<=/)(\d+|[-\w]*[0-9a-f]{10,}|image-\w+)(?=\.)", "*", str(x)): x
        for x in sorted(whole)
    }
    pages = [x for x in kinds.values() if x.suffix == ".html" or {"_pages", "_assets"} & {*x.parts}]
    # The same kind of file is damaged in all of the task's runs at once.
    groups = itertools.groupby(sorted(set(kinds.values()) - set(pages), key=kind_of), kind_of)
    for paths in [pages, *(list(group) for _, group in groups)]:
        for path in paths:
            Path("outputs", path).write_bytes(whole[path][: len(whole[path]) // 2])
        done.run(cli)
        now = contents("outputs")
        # Caches hold times, and a picture that is drawn in another batch may round otherwise.
        varying = [x for x in paths if x.suffix in (".summary", "") or x.parent in layers]
        assert [x for x in paths if x not in varying and now.get(x) != whole[x]] == []
        assert all(len(now[x]) > len(whole[x]) // 2 for x in varying)
    assert_as_wanted()


def test_batch_size_is_kept_and_changes_nothing(row, cli):
    if not row.reads("batch_size"):
        assert f"not of task={row.task}" in row.run(cli, "batch_size=3", ok=False).text
        return
    Tweaked.batches.clear()
    row.run(cli, "batch_size=3")
    assert max(Tweaked.batches) <= 4  # which the measuring of a model takes
    assert_as_wanted()


def test_a_nan_channel_is_never_given_a_figure(row, cli):
    tweak("tweak.json", c1=math.nan, rest=1)
    said = "".join(cli(*x.split(), ok=None).text for x in (row.before, row.keys) if x)
    assert re.search("NaN|finite", said) and "Traceback" not in said
    for record in records("outputs"):
        assert not re.search(r": (NaN|-?Infinity)", record["path"].read_text())
        if (record["layer"], record["channel"]) == ("out", 1):
            assert (record["status"], record["files"]) == ("failed", {})


def test_a_single_photo_gives_no_verdict(row, cli):
    if "images=" not in row.keys + row.before:
        more = " method=dream" * (row.task == "render")
        row = Row(f"{row.keys} images=photos{more}", alone=row.alone)
    swap = re.search(r"images=\w+", row.keys + row.before)[0], "images=photos/a/astronaut.png"
    ran = row.run(cli, *["steps=1"] * row.reads("steps"), swap=swap, ok=not row.alone)
    if row.alone:
        assert row.alone in ran.text and not records("outputs")
        return
    runs = [run for run in runs_in(Path("outputs")) if run.info.task == row.task]
    flags = {x.flag for run in runs for layer in run.filled_layers() for x in run.records(layer)}
    assert flags and flags <= {None, "fragile", *["silent"] * (row.task == "render")}


def test_a_gpu_with_little_memory_gives_the_same_and_resumes_the_same_runs(row, cli, either_gpu):
    with a_gpu(room=3, backward_room=2) as gpu:
        row.run(cli, "device=cuda")
    # These three never pass more than two pictures.
    assert gpu.overflows or row in (TABLE["gradients"], TABLE["graphs"], TABLE["describe"])
    assert_as_wanted()
    before = stamps()
    row.run(cli)
    assert stamps() == before


def test_a_describer_with_little_memory_finds_the_same_words(inputs, cli, monkeypatch, either_gpu):
    """Its row has too few photos to embed any."""
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    scan, keys = SCAN.replace("=photos", "=more").split(), TABLE["describe"].keys.split()
    cli(*scan)
    cli(*keys)
    shutil.move("outputs", "wanted")
    monkeypatch.setenv("FEATVIZ_CACHE", str(Path("cache").resolve()))  # without the embeddings
    cli(*scan)
    with a_gpu(room=3) as gpu:
        cli(*keys, "device=cuda")
    assert gpu.overflows
    assert_as_wanted()


def test_the_commands_on_its_pages_make_their_units_again(done, cli):
    last = {x["path"].parent.parent: x for x in records("outputs")}
    for record in last.values():
        os.remove(record["path"])
        cli(*shlex.split(record["command"])[3:])
        assert_as_wanted()
