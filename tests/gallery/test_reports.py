"""A report is of what was last asked for, and replaces nothing of the user's."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.conftest import SMALL
from tests.runner.test_every_task import CLASSIFIER, inputs, pytestmark  # noqa: F401

EVALUATE = f"{CLASSIFIER} task=evaluate images=photos".split()


@pytest.fixture
def evaluated(inputs, cli, tmp_path):  # noqa: F811
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    cli(*EVALUATE)
    return next(Path("outputs").glob("*/evaluate-*"))


def report(cli, out="outputs"):
    cli("task=report", f"out={out}")
    return Path(out, "report.html").read_text()


def test_it_is_of_the_last_one_asked_for_whatever_the_times_of_files(cli, evaluated):
    cli(*EVALUATE, "validation=more")
    assert "validation=more" in report(cli)
    cli(*EVALUATE)
    for file in evaluated.rglob("*"):
        os.utime(file, (1, 1))
    assert "validation=more" not in report(cli) + report(cli, evaluated.parent)
    shutil.rmtree("outputs/_pages")
    assert f"out={evaluated}" in cli("task=report", ok=False).text


@pytest.mark.parametrize("change", ["retrained", "tweaked"])
def test_an_earlier_model_is_never_reported_under_the_name_of_this_one(cli, evaluated, change):
    assert "earlier version" not in report(cli, evaluated)
    if change == "retrained":
        torch.save(torch.load("other.pt"), "own.pt")
    else:
        Path("tweak.json").write_text(str([-1.5] * 8))
        cli(*CLASSIFIER.split(), "layer=out", "steps=1")
    assert "has changed since" in cli("task=report", ok=False).text
    assert "earlier version" in report(cli, evaluated)
    cli(*EVALUATE)
    assert "earlier version" not in report(cli)


@pytest.mark.parametrize("file", ["sweep.csv", "units.html", "outputs/report.html"])
def test_an_export_is_replaced_until_it_is_edited(cli, file):
    for channel in range(2):
        cli(*SMALL, "layer=conv2", f"channel={channel}", "steps=1")
        cli("task=report", f"export={file}")
    written = Path(file).read_bytes()
    for edited in (written + b"my notes", written.replace(b"conv2", b"edges")):
        Path(file).write_bytes(edited)
        assert "has been edited" in cli("task=report", f"export={file}", ok=False).text
        assert Path(file).read_bytes() == edited


def test_no_page_or_table_of_the_gallery_is_replaced(cli):
    for seed in range(2):
        cli(*SMALL, "layer=conv2", f"seed={seed}", "steps=1")
    for file in [*Path("outputs").rglob("*.html"), *Path("outputs").rglob("*.csv")]:
        assert "didn't write" in cli("task=report", f"export={file}", ok=False).text
