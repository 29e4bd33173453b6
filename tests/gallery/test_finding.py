"""The search box of a model's page, an atlas, and the panels of words and changes."""

import re
import shutil
from pathlib import Path

import torch
from playwright.sync_api import expect

import featviz as fv
from featviz import gallery
from featviz.features.describe.record import Suggestion, WordsRecord
from featviz.store import runs_in
from featviz.store.model_folder import StoredModel
from tests.conftest import NETS, ROOT, SMALL
from tests.features.test_atlas import ATLAS, make_photos
from tests.nets import Small, wrap

HOSTILE = '<img src=x onerror="alert(1)">'


def address(pattern, rest=""):
    return next(Path("outputs").glob(pattern)).absolute().as_uri() + rest


def test_one_box_searches_labels_photos_and_words_of_all_layers(
    page, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "photos/fruit")
    Path("photos/fruit/coffee.png").rename("photos/fruit/ripe_banana.png")
    net = wrap(Small(), labels=["banana", "b", "c", "d", "e"])
    fv.survey(net, fv.channel("fc", 0), "outputs", steps=1)
    scanned = fv.exemplars(net, fv.channel("conv2", "all"), "photos", out="outputs")
    having = [x.channel for x in scanned if any("banana" in p.name for p in x.strongest)]
    page.goto(address("Small/index.html"))
    page.fill("#query", "Banana")
    tiles = page.locator("#found .tile")
    expect(tiles).to_have_count(1 + len(having))
    expect(tiles.first).to_contain_text("fc, banana")
    page.fill("#query", "fruit")
    expect(tiles).to_have_count(8)

    run = StoredModel(runs_in(Path("outputs"))[0]).run("describe", "describe", {}, 0)
    run.create()
    unit = {"layer": "conv2", "channel": 3, "key": "0003", "title": "channel 3", "activation": None}
    words = Suggestion([("wheel", 0.5), (HOSTILE, 0.2)], 0.5, 0.7, False, "photos")
    cover = next(Path("outputs").glob("*/exemplars-*/conv2/0003.png")).read_bytes()
    run.write(WordsRecord(**unit, value=words), {".png": cover})
    gallery.rebuild(Path("outputs"))
    page.goto(address("Small/index.html", "?q=onerror"))
    expect(tiles).to_have_text([f"photoconv2, channel 3guessed word: {HOSTILE}"])
    tiles.click()
    expect(page.locator("#words")).to_contain_text("Untested guesses")
    expect(page.locator("#words")).to_contain_text(HOSTILE)
    page.go_back()
    expect(page.locator("#query")).to_have_value("onerror")


def test_an_atlas_zooms_pans_and_opens_its_cells(page, cli):
    make_photos()
    cli(*ATLAS)
    page.goto(address("*/atlas-*/_pages/0.html"))
    tile = page.locator("#grid .tile").first
    width = tile.bounding_box()["width"]
    page.click("#zoom-in")
    assert tile.bounding_box()["width"] > 1.4 * width
    frame, before = page.locator("#map").bounding_box(), tile.bounding_box()["x"]
    page.mouse.move(frame["x"] + 100, frame["y"] + 100)
    page.mouse.down()
    page.mouse.move(frame["x"] + 160, frame["y"] + 100, steps=4)
    page.mouse.up()
    assert tile.bounding_box()["x"] > before + 50
    expect(page.locator("#unit")).to_be_hidden()
    tile.click()
    expect(page.locator("#cell")).to_contain_text("Its main units")
    page.locator("#cell a").first.click()
    expect(page.locator("#photo .box")).to_be_visible()


def test_the_most_changed_unit_comes_first_before_and_after(page, cli):
    state = Small().state_dict()
    torch.save(state, "old.pt")
    state["conv2.weight"][3] *= -1
    state["conv2.weight"][5, 0] *= -1
    torch.save(state, "new.pt")
    model = f"model={NETS}:Small", "weights=new.pt", "input.shape=[3,16,16]"
    cli(*model, "task=compare", "against=old.pt", "layer=conv2", "steps=2", "top=1")
    page.goto(address("*/compare-*/_pages/conv2.html"))
    expect(page.locator("#grid .caption").first).to_have_text("3  · differs by 2")
    page.locator("#grid .tile").first.click()
    expect(page.locator("#change img")).to_be_visible()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#change code")).to_contain_text("task=compare")


def test_a_start_that_took_no_step_is_not_shown_as_the_units_picture(page, cli, photos):
    cli(*SMALL, "steps=0")
    cli(*SMALL, "task=exemplars", f"images={photos}")
    page.goto(address("*/exemplars-*/_pages/conv2.html"))
    page.locator("#grid .tile").first.click()
    expect(page.locator("#picture")).to_have_attribute("src", re.compile("exemplars|_photos"))
    expect(page.locator("#undrawn")).to_contain_text("To add this")
    expect(page.locator("#switch-off")).to_contain_text("remove=channel(conv2,0)")


def test_pages_of_a_release_show_every_kind_and_promise_no_picture(page, cli):
    shutil.copytree(ROOT / "tests/stored/c05070c", "outputs")
    cli("task=gallery")
    for layer in Path("outputs").glob("*/*/_pages/*.html"):
        page.goto(layer.absolute().as_uri())
        page.locator("#grid .tile").first.click()
        expect(page.locator("#unit")).to_contain_text(
            re.compile("The command that made|task=compare")
        )
        expect(page.locator("#unit")).not_to_contain_text(re.compile("Make th.* again"))
        assert not re.search(r"undefined|NaN|null", page.locator("#unit").inner_text())
