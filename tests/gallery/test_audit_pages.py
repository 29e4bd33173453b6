"""The audit on the command line, its page, and the report."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from featviz.features.audit.study import Study
from featviz.features.render.task import RenderTask
from featviz.images.pictures import to_image
from tests.conftest import SMALL
from tests.nets import sticker_model, stickered

MODEL = ["model=tests.nets:sticker_model", "weights=own.pt", "input.shape=[3,32,32]"]
MODEL += ["input.mean=0", "labels=[red,green]"]
AUDIT = [*MODEL, "task=audit", "images=train", "validation=val", "count=3", "steps=2"]

pytestmark = pytest.mark.lengthy


@pytest.fixture(autouse=True)
def inputs(cli):
    torch.save(sticker_model().state_dict(), "own.pt")
    for name, photos in (("train", stickered(40, (0.7, 0))), ("val", stickered(20, (0, 0.5)))):
        for index, (picture, label) in enumerate(photos):
            (folder := Path(name, ("red", "green")[label])).mkdir(parents=True, exist_ok=True)
            to_image(picture).save(folder / f"{index}.png")


def all_pictures_show(page):
    page.evaluate("for (const image of document.images) image.loading = 'eager'")
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth > 0)")


def test_from_a_mistake_to_its_concept_to_its_fix_and_a_report(cli, page, tmp_path_factory):
    assert "75.0% of 20 photos right" in cli(*AUDIT).text
    page.goto(next(Path().glob("outputs/*/audit-*/index.html")).absolute().as_uri())
    all_pictures_show(page)
    page.locator(".matrix a:not(.right)").click()
    expect(page.locator(".cell:visible")).to_contain_text("5 photos of green, taken for red")
    page.locator(".mistake a").first.click()
    page.locator(".concept:target a.badge").click()
    expect(page.locator(".suspect:target .drawn")).to_be_visible()
    page.locator(".suspect:target").get_by_text("What removing it does").click()
    fix = page.locator(".suspect:target")
    expect(fix.locator("tr").nth(1)).to_have_text(re.compile(r"75% 15/20\s*100% 20/20"))
    listed = next(Path().glob("outputs/*/audit-*")) / fix.locator("a[download]").get_attribute(
        "href"
    )
    with listed.open(newline="") as file:
        names = {row["photo"] for row in csv.DictReader(file)}
    assert names == {f"red/{x}.png" for x in range(0, 28, 2)}

    command = shlex.split(fix.locator("code").text_content())[3:]
    assert "100.0% of 20 photos right" in cli(*command).text
    assert len(list(Path().glob("*.pt2"))) == 1

    cli("task=report")
    alone = shutil.move("outputs/report.html", tmp_path_factory.mktemp("sent"))
    shutil.rmtree("outputs")
    page.goto(Path(alone).as_uri())
    all_pictures_show(page)
    expect(page.locator("#suspect-1 .drawn")).to_be_visible()
    assert page.locator("a:not([href^='#'], [href^='data:'])").count() == 0


def test_the_page_comes_before_the_pictures_and_no_class_is_split_twice(cli, monkeypatch):
    found_in, split = Study._found_in, []

    def stopping(study, number):
        split.append(number)
        if split == [0, 1]:
            raise KeyboardInterrupt
        return found_in(study, number)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Study, "_found_in", stopping)
    monkeypatch.setattr(RenderTask, "compute", stop)
    for _ in range(2):
        cli(*AUDIT, ok=False)
    assert split == [0, 1, 1]
    page = next(Path().glob("outputs/*/audit-*/index.html")).read_text(encoding="utf-8")
    assert "Suspect 1" in page and "not drawn yet" in page


def test_a_report_of_chosen_units(cli, page):
    cli(*SMALL, "layer=conv2", "channel=0-3", "steps=1")
    cli(*SMALL, "layer=conv2", "task=exemplars", "images=val")
    cli("task=report", "layer=conv2", "channel=1,3", "export=two.html")
    shutil.rmtree("outputs")
    page.goto(Path("two.html").absolute().as_uri())
    all_pictures_show(page)
    expect(page.locator("h2").first).to_have_text("conv2, channel 1")
    assert page.locator("img").count() == 2 * 9
    Path("mine.html").write_text("<p>mine")
    cli(*SMALL, "layer=conv2", "steps=1")
    assert "didn't write" in cli("task=report", "export=mine.html", ok=False).text
