"""The steps of "Add a task" in the architecture page give a task that works, with a panel."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.conftest import ROOT, SMALL, finish, records, spawn


@pytest.fixture
def extended(tmp_path):
    """A copy of featviz, with each block of that section applied to the file that it names."""
    shutil.copytree(ROOT / "featviz", tmp_path / "featviz")
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = text.partition("## Add a task")[2].partition("\n## ")[0]
    for form, name, code in re.findall(r"```(\w+)\n\S+ (\S+)\n(.*?)```", section, re.DOTALL):
        if form == "diff":
            lines = code.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
            assert (tmp_path / name).read_text().count(old) == 1
            code = (tmp_path / name).read_text().replace(old, new)
            assert name == "featviz/feature_list.py"
        else:
            assert name.startswith("featviz/features/spans/")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    return tmp_path


def test_the_steps_give_a_task_with_a_panel(extended, photos, page, cli):
    keys = *SMALL, f"images={photos}", "layer=conv2"
    twice = "from featviz.cli import main; main(); main()"
    said = finish(spawn(extended, "task=spans", *keys, python=("-c", twice)))
    assert "stored 8 and skipped 0" in said and "stored 0 and skipped 8" in said
    page.goto(next(extended.glob("outputs/*/spans-*/_pages/conv2.html")).as_uri())
    page.locator("#grid .tile").nth(3).click()

    cli("task=exemplars", *keys, "out=plain")
    span, wanted = records("outputs")[3], records("plain")[3]
    assert (span["low"], span["high"]) == pytest.approx((wanted["minimum"], wanted["activation"]))
    expect(page.locator("#span")).to_contain_text(f"to {span['high']:.3f}")
