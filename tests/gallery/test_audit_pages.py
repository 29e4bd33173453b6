"""The audit on the command line, its page, and the report."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from featviz.features.audit.finding import Finder
from featviz.features.render.task import RenderTask
from featviz.images.pictures import to_image
from tests.conftest import SMALL
from tests.shortcuts import LABELS, stripe_model, striped

MODEL = ["model=tests.shortcuts:stripe_model", "weights=own.pt", "input.shape=[3,32,32]"]
MODEL += ["input.mean=0", "labels=[lying,standing]"]
AUDIT = [*MODEL, "task=audit", "images=train", "validation=val", "count=2", "steps=2"]

pytestmark = pytest.mark.lengthy


@pytest.fixture(autouse=True)
def inputs(cli):
    torch.save(stripe_model(sticker=1).state_dict(), "own.pt")
    save("train", striped(60, "sticker", (0.7, 0)))
    save("val", striped(40, "sticker", (0, 0.5)))


def save(name, photos):
    for index, (picture, label) in enumerate(photos):
        (folder := Path(name, LABELS[label])).mkdir(parents=True, exist_ok=True)
        to_image(picture).save(folder / f"{index}.png")


def all_pictures_show(page):
    page.evaluate("for (const image of document.images) image.loading = 'eager'")
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth > 0)")


def test_from_a_mistake_to_its_concept_to_its_fix_and_a_report(cli, page, tmp_path_factory):
    assert "75.0% of 40 photos right" in cli(*AUDIT).text
    page.goto(next(Path().glob("outputs/*/audit-*/index.html")).absolute().as_uri())
    all_pictures_show(page)
    page.locator(".matrix a:not(.right)").click()
    expect(page.locator(".cell:visible")).to_contain_text("10 photos of standing, taken for lying")
    page.locator(".mistake a").first.click()
    page.locator(".concept:target a.badge").click()
    expect(page.locator(".suspect:target .drawn")).to_be_visible()
    fix = page.locator(".suspect:target")
    expect(fix.locator("tr").nth(1)).to_have_text(re.compile(r"gain.*0% 0/20\s*100% 20/20"))
    expect(fix.locator("tr").nth(2)).to_have_text(re.compile(r"cost.*75% 30/40\s*100% 40/40"))
    listed = next(Path().glob("outputs/*/audit-*")) / fix.locator("a[download]").get_attribute(
        "href"
    )
    with listed.open(newline="") as file:
        names = {row["photo"] for row in csv.DictReader(file)}
    assert names == {f"lying/{x}.png" for x in range(0, 42, 2)}

    command = shlex.split(fix.locator("code").text_content())[3:]
    assert "100.0% of 40 photos right, against 75.0% before" in cli(*command).text
    assert len(list(Path().glob("*.pt2"))) == 1
    page.goto(next(Path().glob("outputs/*/evaluate-*/index.html")).absolute().as_uri())
    expect(page.locator("tr", has_text="before the removal: 50% 10/20")).to_contain_text("20/20")
    expect(page.locator("main")).to_contain_text("not those of its audit")
    expect(page.locator("#removed img").first).to_be_visible()
    all_pictures_show(page)
    page.get_by_text("See it in the audit").click()
    expect(page.locator(":target")).to_contain_text("Suspect 1")
    page.get_by_text("Its page →").first.click()
    page.locator("#found-by a").click()
    expect(page.locator(":target")).to_contain_text("Concept")

    cli("task=report")
    alone = shutil.move("outputs/report.html", tmp_path_factory.mktemp("sent"))
    shutil.rmtree("outputs")
    page.goto(Path(alone).as_uri())
    all_pictures_show(page)
    expect(page.locator("#suspect-1 .drawn")).to_be_visible()
    expect(page.locator("#fixed")).to_contain_text("100% of 40 photos right, against 75%")
    assert page.locator("a:not([href^='#'], [href^='data:'])").count() == 0


def test_long_names_fit_a_phone_and_a_cells_photo_opens(cli, page):
    names = [f"Tomato___Tomato_Yellow_Leaf_Curl_Virus{x}" for x in (1, 2)]
    for old, new in zip(LABELS, names, strict=True):
        Path("val", old).rename(Path("val", new))
    cli(*MODEL[:-1], "labels=val", "task=evaluate", "images=val", "count=1")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(next(Path().glob("outputs/*/evaluate-*/index.html")).absolute().as_uri())
    boxes = [x.bounding_box() for x in page.locator(".figures td, .matrix th span").all()]
    assert max(x["x"] + x["width"] for x in boxes) <= 360
    first, second = (x.bounding_box() for x in page.locator(".matrix th span").all())
    assert first["x"] + first["width"] <= second["x"]
    page.locator(".matrix a").first.click()
    photo = page.locator(".cell:visible img").first
    before = photo.bounding_box()["width"]
    photo.click()
    assert photo.bounding_box()["width"] > 2.5 * before


def test_the_first_screen_shows_a_property_and_what_its_removal_costs(cli, page):
    """The model knows one class by its noise alone."""
    model = stripe_model(noise=1)
    model.fc.weight.data[:, :2], model.fc.bias.data[1] = 0, 1
    torch.save(model.state_dict(), "own.pt")
    save("train", striped(60, "noise", (1, 0)))
    save("val", striped(40, "noise", (1, 0)))
    cli(*AUDIT)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(next(Path().glob("outputs/*/audit-*/index.html")).absolute().as_uri())
    all_pictures_show(page)
    card = page.locator(".answers .flagged", has_text="lying: noise")
    for shown in (card.locator("img").first, page.get_by_text("Not tested:")):
        expect(shown).to_be_in_viewport()
    expect(card).to_contain_text("can't help")
    card.click()
    suspect = page.locator(".suspect:target")
    expect(suspect).to_contain_text(re.compile(r"without: standing\s*with: lying"))
    expect(suspect.locator("code")).to_have_count(0)
    expect(suspect.locator("a[download]")).to_contain_text("30 photos")


def test_the_page_comes_before_the_pictures_and_no_class_is_split_twice(cli, monkeypatch):
    search, split = Finder.search, []

    def stopping(finder, number):
        split.append(number)
        if split == [0, 1]:
            raise KeyboardInterrupt
        return search(finder, number)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Finder, "search", stopping)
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
