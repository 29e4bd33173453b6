"""Config files and Hydra's habits work, or get a message that names the cause."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import featviz as fv
from featviz.images import photos as photo_files
from featviz.optimize import step
from tests.conftest import NETS, SMALL, records

HEADER = "# @package _global_\n"
QUICK = [*SMALL, "steps=1"]


@pytest.fixture
def experiment(cli):
    def run(content, *arguments, ok=True):
        Path("mine/experiment").mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else content.encode()
        Path("mine/experiment/a.yaml").write_bytes(data)
        return cli("--config-dir", "mine", "+experiment=a", *arguments, ok=ok).text

    return run


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}channel: 3\nmodel_args:\ninput:\n",
        f"{HEADER}channel: 3".encode("utf-16"),
        f"\ufeff{HEADER}channel: 3",
        f"# mine\r\n{HEADER}channel: 3".replace("_\n", "_\r\n"),
        f"---\n{HEADER}channel: 0003",
    ],
)
def test_an_experiment_reads_however_it_was_saved(experiment, content):
    experiment(content, *QUICK)
    assert [record["channel"] for record in records("outputs")] == [3]


def test_yaml_values_arrive_as_typed(experiment):
    labels = "labels: [no, yes, 1.10, 007, 猫, f, g, h, i, j, k]"
    experiment(
        f"{HEADER}model_args.classes: 011\n{labels}\nchannel: [0010, no]", *QUICK, "layer=fc"
    )
    assert [(r["channel"], r["label"]) for r in records("outputs")] == [(0, "no"), (10, "k")]
    experiment(f"{HEADER}model_args.classes: 11\n{labels}\nchannel: 1-4", *QUICK, "layer=fc")
    assert [r["label"] for r in records("outputs")][1:5] == ["yes", "1.10", "007", "猫"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"{HEADER}method: fourier", "defaults: [override /method: fourier]"),
        ("seed: 1", "# @package _global_"),
        (f"{HEADER}# café".encode("cp1252"), "UTF-8"),
        (f"{HEADER}input: 5", "input must be a mapping"),
        (f"{HEADER}seed: [1", "a.yaml"),
        (f"{HEADER}seed: 1\nseed: 2", "'seed' twice"),
        (f"{HEADER}model: {{_target_: no.such.Net}}", "_target_"),
    ],
)
def test_a_file_that_cannot_work_says_why(experiment, content, words):
    assert words in experiment(content, ok=False)


def test_a_model_can_be_a_target(experiment):
    model = (
        "model: {_target_: tests.nets.Made, run: {_target_: tests.nets.only_part, _partial_: true}"
    )
    part = "part: {_target_: torch.nn.Conv2d, in_channels: 3, out_channels: 2, kernel_size: 1}}"
    for words in ("0 done", "2 done"):
        text = experiment(f"{HEADER}{model}, {part}", *QUICK[1:], "layer=part", "channel=all")
        assert words in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("task=layers steps=500", "steps= is a key of task=render"),
        ("task=layers method=fourier", "without task=render"),
        ("frames=3", "without towards="),
        ("diversity=3", "without variants="),
        ("power=2", "without directions="),
        ("hydra.run.dir=runs", "Use out="),
    ],
)
def test_a_key_without_effect_is_refused(cli, arguments, words):
    assert words in cli(*SMALL, *arguments.split(), ok=False).text
    assert not records("outputs")


def test_the_layers_of_an_experiment_can_be_listed(experiment):
    assert "conv2" in experiment(f"{HEADER}channel: all\nsteps: 4", *SMALL, "task=layers")
    arguments = "task=gradients", "images=."
    assert "out of the config file" in experiment(f"{HEADER}steps: 4", *arguments, ok=False)


def test_arguments_reach_the_model_as_they_were_typed(experiment, cli):
    Path("net.py").write_text(
        "from torch import nn\ndef Net(**given):\n    print(given)\n"
        "    return nn.Sequential(nn.Conv2d(3, 2, 1))"
    )
    model = ["model=net.py:Net", *SMALL[1:], "task=layers"]
    typed = "model_args: {a: 1_0, b: off, c: 1:3, d: 010, e: 1e-3, f: true, g: 2024-01-02}"
    wanted = {"a": "1_0", "b": "off", "c": "1:3", "d": 10, "e": 0.001, "f": True, "g": "2024-01-02"}
    assert str(wanted) in experiment(HEADER + typed, *model)
    assert (
        "{'a': '1_0', 'b': ['2_0', 3]}"
        in cli(*model, "model_args.a=1_0", "model_args.b=[2_0,3]").text
    )


def test_a_methods_file_means_the_same_in_python_and_on_the_command_line(cli, small):
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/short.yaml").write_text("defaults: [fourier, _self_]\nsteps: 010\n")
    cli(*SMALL, "--config-dir", "mine", "method=short")
    summary = fv.survey(small, fv.channel("conv2"), "python", "mine/method/short.yaml")
    stored = [
        json.loads(next(x.rglob("run.json")).read_bytes()) for x in map(Path, ("outputs", "python"))
    ]
    assert stored[0]["settings"]["method"] == stored[1]["settings"]["method"]
    assert stored[0]["settings"]["method"]["pad"] == 12
    assert fv.read_results(summary.folder)[0].steps == records("outputs")[0]["steps"] == 10
    Path("loop.yaml").write_text("defaults: [other]")
    Path("other.yaml").write_text("defaults: [loop]")
    with pytest.raises(fv.FeatvizError, match="include itself"):
        fv.render(small, fv.channel("conv2"), "loop.yaml")


@pytest.mark.parametrize(
    ("arguments", "folders"),
    [
        ("out=runs/${precision}_${method}", ["runs/fp32_pyramid"]),
        ("-m seed=4,5 out=runs/${seed}", ["runs/4", "runs/5"]),
        ("-m seed=4,5 out=runs/${hydra:job.num}", ["runs/0", "runs/1"]),
        ("-m method=glob(maco*) size=16 out=runs/${method}", ["runs/maco", "runs/maco_light"]),
        ("input=null input.shape=[3,16,16] out=runs/a", ["runs/a"]),
    ],
)
def test_hydras_interpolations_and_sweeps(cli, arguments, folders):
    cli(*QUICK, *arguments.split())
    assert sorted(x.as_posix() for x in Path().glob("runs/[!.]*")) == folders
    assert all(len(records(folder)) == 1 for folder in folders)


@pytest.mark.parametrize("start", ["", "defaults: [_self_, method: fourier]\n"])
def test_a_primary_config_of_ones_own(cli, tmp_path, start):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/main.yaml").write_text(f"{start}layer: fc\n")
    cli("--config-path", "mine", "--config-name=main", *QUICK, "method.tv=0.5")
    (record,) = records("outputs", "fourier-*" if start else "pyramid-*")
    assert record["layer"] == "fc"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine", "outputs"]


def test_the_console_is_quiet_unless_verbose(cli):
    text = cli(*QUICK, "-m", "seed=0,1", "channel=99", ok=False).text
    assert [line.split()[0] for line in text.splitlines()][-2:] == ["error:", "Its"]
    assert "HYDRA" not in text and "Error executing" not in text
    chatty = [f"model={NETS}:chatty", *QUICK[1:], "layer=0"]
    assert "from a library" not in cli(*chatty).text
    assert "from a library" in cli(*chatty, "verbose=true").text


def test_a_fault_of_featvizs_own_is_not_blamed_on_the_model(small, monkeypatch):
    monkeypatch.setattr(step, "shaped", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fv.render(small, fv.channel("fc"), steps=1)


@pytest.mark.lengthy
def test_a_closed_pipe_does_not_stop_the_work(tmp_path):
    command = shlex.join([sys.executable, "-m", "featviz", *QUICK])
    subprocess.run(f"{command} 2>&1 | head -1", shell=True, cwd=tmp_path, check=True)
    assert len(records(tmp_path / "outputs")) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["objective=" + "+".join(["channel(conv2,1)"] * 600)],
        ["objective=" + "*".join(["channel(conv2,1)"] * 600)],
        ["input.shape=[1000,4096,4096]"],
        ["model_args.classes=16000", "layer=fc", "channel=all", "variants=64"],
        ["model_args.classes=16000", "layer=fc", "channel=all", "towards=layer(fc)", "frames=64"],
        ["method=dream", "images=many"],
    ],
    ids=lambda arguments: arguments[-1][:24],
)
def test_input_past_a_limit_is_refused_before_any_unit_or_photo_is_read(
    cli, tmp_path, monkeypatch, arguments
):
    (tmp_path / "many").mkdir()
    for index in range(1001 * ("images=many" in arguments)):
        Image.new("L", (1, 1)).save(tmp_path / f"many/{index}.png")
    monkeypatch.setattr(photo_files, "opened", pytest.fail)
    monkeypatch.setattr("featviz.store.Run.done", pytest.fail)
    assert "limit" in cli(*QUICK, *arguments, ok=False).text


def test_a_sum_at_the_limit_is_drawn(small):
    (result,) = fv.render(small, sum(0.5 * fv.channel("fc", 1) for _ in range(400)), steps=0)
    alone = small.module.eval()(result.input[None])[0, 1].item()
    assert result.activation == pytest.approx(200 * alone, rel=1e-4)
