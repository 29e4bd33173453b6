"""Walking a circuit, the browser's history, and the commands on the pages."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import featviz as fv
from featviz.images.fonts import legible
from featviz.store import runs_in
from tests.conftest import NETS, SMALL, records
from tests.nets import Small, wrap

MODEL = ["model=nets.py:Small", *SMALL[1:], "out=mine"]

pytestmark = pytest.mark.lengthy


@pytest.fixture
def make(cli, photos):
    shutil.copy(NETS, "nets.py")
    shutil.copytree(photos, "photos/some")
    return lambda *arguments: cli(*MODEL, *arguments)


def url(run, layer, rest=""):
    return next(Path("mine").glob(f"*/{run}-*/_pages/{layer}.html")).absolute().as_uri() + rest


def stored():
    return {record["path"]: record["files"] for record in records("mine")}


def test_from_a_class_to_an_early_unit_and_back_with_a_reload_at_each(page, make):
    make("task=circuits", "layer=fc", "channel=1", "images=photos", "steps=4")
    page.goto(url("circuits", "fc"))
    page.click("#grid .tile")
    title, walked = page.locator("#unit-title"), []
    expect(page.locator("#graph .level")).to_have_count(4)
    for layer, panel in (("fc", "#graph"), ("conv2", "#inputs"), ("block", "#inputs")):
        expect(title).to_contain_text(f"{layer}, channel")
        page.reload()
        expect(page.locator("#inputs")).to_contain_text("strongest photos")
        walked.append(title.text_content())
        nodes = page.locator(f"{panel} a").filter(has=page.locator("> img"))
        nodes.first.click()
    expect(title).to_contain_text("conv1, channel")
    expect(page.locator("#inputs")).to_contain_text("reads the picture itself")
    expect(page.locator("#spread")).to_contain_text("Similar units")
    page.locator("#photos a").first.click()
    page.reload()
    expect(page.locator("#photo canvas")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#photo")).to_be_hidden()
    page.wait_for_url(lambda address: "," not in address)
    for earlier in walked[::-1]:
        page.go_back()
        expect(title).to_have_text(earlier)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.getElementById('unit').scrollWidth") <= 360


def test_the_commands_of_empty_panels_fill_them(page, make, cli):
    make("layer=conv2", "channel=1", "steps=2")
    page.goto(url("pyramid", "conv2", "#0001"))
    for panel, filled in (("#photos", "the strongest of 8"), ("#inputs", "Fed by")):
        command = page.locator(f"{panel} code").text_content()
        assert ("/PATH/TO" in command) == bool(page.locator(f"{panel} mark").count())
        cli(*shlex.split(command.replace("/PATH/TO/", ""))[3:], *["steps=2"] * (panel == "#inputs"))
        page.reload()
        expect(page.locator(panel)).to_contain_text(filled)
    page.goto(url("pyramid", "conv2", "#fc/0003"))
    cli(*shlex.split(page.locator("#undrawn code").text_content())[3:])
    page.reload()
    expect(page.locator("#picture")).to_be_visible()
    page.goto(url("pyramid", "conv2"))
    cli(*shlex.split(page.locator("#sheet code").text_content())[3:])
    assert list(Path("mine").rglob("conv2.sheet.png"))


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("layer=conv2 channel=0-2 steps=2", 1),
        ("layer=conv* layout=BCHW channel=0-1 steps=2", 1),
        ("layer=conv2 channel=0-1 towards=channel(conv2,4-5) frames=2 steps=2", 2),
        ("layer=conv2 channel=0-1 method=dream images=photos steps=1", 1),
        ("task=gradients images=photos", 1),
        ("task=gradients images=photos layer=conv2 channel=0-1", 1),
        ("task=exemplars images=photos layer=conv2", 1),
        ("task=circuits layer=[block,conv2] channel=all steps=1", 1),
    ],
)
def test_make_it_again_makes_that_unit_in_that_folder(make, cli, arguments, count):
    make(*arguments.split())
    before = stored()
    run = arguments.partition("task=")[2].partition(" ")[0]
    own = records("mine", f"{run}*")
    for record in own:
        record["path"].unlink()
    kept = stored()
    cli(*shlex.split(own[-1]["command"])[3:])
    again = stored().keys() - kept.keys()
    assert own[-1]["path"] in again and len(again) == count
    assert again <= before.keys()


def test_a_path_from_elsewhere_is_marked(page, cli):
    cli(*SMALL, "layer=conv2", "steps=1", "out=mine")
    page.goto(url("pyramid", "conv2", "#0000"))
    expect(page.locator("#again code")).to_contain_text("model=/PATH/TO/model.py:Small")
    expect(page.locator("#again mark")).to_have_count(1)


def test_the_view_is_in_the_url_and_closing_is_as_in_a_photo_viewer(page, tmp_path, photos):
    net = wrap(Small(classes=200))
    folder = fv.survey(net, fv.channel("fc", "all"), tmp_path, steps=0).folder
    fv.exemplars(net, fv.channel("fc", "all"), photos, top=4, out=tmp_path)
    grid, dialog = (folder / "_pages/fc.html").as_uri(), page.locator("#unit")
    page.goto((folder / "index.html").as_uri())
    page.goto(grid)
    page.select_option("#sort", "mean")
    page.check("#crops")
    order = page.locator("#grid .sorted").all_text_contents()
    means = [float(text.removeprefix("mean ")) for text in order]
    assert means == sorted(means, reverse=True)
    expect(page.locator("#grid .tile").first.locator(".crop")).to_have_count(4)
    first = page.locator("#grid .caption").first.text_content()
    page.click(".trail a")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.locator("#sort")).to_have_value("mean")
        expect(page.locator("#grid .caption").first).to_have_text(first)

    closings = (
        lambda: page.click("#close"),
        lambda: page.keyboard.press("Escape"),
        lambda: page.mouse.click(2, 2),
    )
    for index, close in enumerate(closings):
        page.locator("#grid .tile").nth(index).click()
        expect(dialog).to_be_visible()
        close()
        expect(dialog).to_be_hidden()
        page.wait_for_url(lambda address: "#" not in address)
    page.go_back()
    page.wait_for_url("**/index.html")
    page.goto(f"{grid}#0190")
    page.click("#close")
    expect(page.locator("#grid a[href='#0190']")).to_be_in_viewport()


def test_search_puts_exact_matches_first(page, make):
    np.save("d.npy", np.ones((12, 8)) + np.eye(12, 8) + np.arange(12)[:, None])
    make("layer=fc", "channel=all", "labels=[cat,a,hat,b,c]", "steps=0")
    make("layer=conv2", "directions=d.npy", "channel=all", "steps=0")
    for layer, query, wanted in (
        ("fc", "A", ["1 a", "0 cat", "2 hat"]),
        ("conv2", "1", ["direction(conv2, d.npy, 1)"]),
    ):
        page.goto(url("pyramid", layer))
        page.fill("#search", query)
        expect(page.locator("#grid .caption")).to_have_text(wanted)


def test_every_page_and_table_says_which_run_it_shows(page, make):
    torch.save(Small().state_dict(), "best.pt")
    make("-m", "layer=conv2", "method=fourier", "steps=2,3", "seed=1", "name=My <net>")
    make("layer=conv2", "weights=best.pt", "steps=2")
    titles = [f"fourier (weights=none, steps={x}, seed=1, precision=fp32)" for x in (2, 3)]
    titles.append("pyramid (weights=best.pt, steps=2, precision=fp32)")
    runs = sorted(runs_in(Path("mine")), key=lambda run: run.info.title)
    assert [run.info.title for run in runs] == titles
    for run in runs:
        for file in (
            run.path.parent / "index.html",
            run.path / "index.html",
            run.pages / "conv2.html",
        ):
            page.goto(file.absolute().as_uri())
            expect(page.locator("body")).to_contain_text(run.info.title)
        (row,) = csv.DictReader((run.pages / "conv2.csv").open(encoding="utf-8"))
        assert (row["model"], row["run"]) == (
            "My <net>" if run.info.method == "fourier" else "Small (best.pt)",
            run.info.title,
        )
    assert Path("mine/.nojekyll").exists()


def test_photos_are_compared_with_the_maximized_picture(page, make):
    make("-m", "layer=conv2", "minimize=true,false", "steps=8")
    make("task=exemplars", "layer=conv2", "images=photos")
    best = max(x["activation"] for x in records("mine", "pyramid-*"))
    page.goto(url("exemplars", "conv2", "#0000"))
    expect(page.locator("#spread")).to_contain_text(f"The drawn picture reaches {best:.3g}")
    expect(page.locator("#spread .muted").first).not_to_contain_text("minimize")


def test_the_models_page_has_a_diagram_and_the_stage_names(page, tmp_path):
    fv.survey(fv.load("resnet18", weights="none"), fv.channel("layer1.0.conv1"), tmp_path, steps=0)
    page.goto((tmp_path / "resnet18/index.html").as_uri())
    stages = page.locator(".diagram .stage")
    expect(stages.filter(has_text="layer2")).to_have_text(
        re.compile(r"layer2\s+also conv3\s+128×28×28")
    )
    expect(page.locator("a.stage")).to_contain_text(["layer1"])


def test_a_sheet_stays_current_in_order_and_legible(make, cli):
    make("layer=conv2", "channel=0-1", "towards=channel(conv2,5)", "frames=3", "steps=0")
    cli("task=gallery", "sheet=true", "out=mine")
    (sheet,) = Path("mine").rglob("*.sheet.png")
    width = Image.open(sheet).width
    make("layer=conv2", "channel=7", "steps=0")
    assert Image.open(sheet).width > width
    (run,) = runs_in(Path("mine"))
    titles = [record.title for record in sorted(run.records("conv2"), key=lambda x: x.order)][1:]
    assert [(re.search(r"conv2, (\d)", x)[1], x[-6]) for x in titles] == [
        (c, f) for c in "01" for f in "123"
    ]
    for word in ("café", "кошка", "猫"):
        text, font = legible(word, 14)
        box = bytes(font.getmask("\U0010ffff"))
        assert text and all(bytes(font.getmask(letter)) != box for letter in text.strip())


def test_a_guided_picture_says_so_beside_the_unguided_one(page, make):
    make("layer=conv2", "steps=2")
    make("layer=conv2", "steps=2", "method=lifelike", "images=photos")
    page.goto(url("lifelike", "conv2", "#0000"))
    expect(page.locator("#origin")).to_contain_text("Photos guided this picture")
    expect(page.locator("#scores")).to_contain_text("of 8 photos")
    assert "pyramid-" in page.locator("#unguided img").get_attribute("src")
    page.goto(url("pyramid", "conv2", "#0000"))
    expect(page.locator("#origin")).to_contain_text("pyramid")
    expect(page.locator("#unguided")).to_be_empty()
