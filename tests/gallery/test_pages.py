"""The pages, in a real browser."""

import csv
import json
import shutil
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import featviz as fv
from featviz import gallery
from featviz.store import Run
from tests.conftest import records
from tests.nets import HOSTILE_NAMES, Small, brittle, half_dead, hostile, wrap

LABELS = ["tabby cat", "<script>alert(1)</script>", "=1+1", "../x", '"><img src=x>']


@pytest.fixture(scope="module")
def site(tmp_path_factory, photos):
    """A gallery of every kind of run, moved after it was made."""
    out = tmp_path_factory.mktemp("made") / "out"
    torch.manual_seed(0)
    net = wrap(Small(), labels=LABELS)
    fv.exemplars(net, fv.channel("fc", "all"), photos, top=3, out=out)
    fv.survey(net, fv.channel(["conv2", "fc"], "all"), out, steps=8)
    fv.survey(net, fv.channel("fc", [0, 1]), out, "fourier", steps=8)
    fv.survey(wrap(hostile()), fv.channel("all", 0), out, steps=1)
    fv.survey(wrap(brittle()), fv.channel("out", "all"), out, steps=30)
    fv.survey(wrap(half_dead()), fv.channel("1", "all"), out, steps=8)
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    return Path(shutil.move(out, out.parent / "moved #1 é"))


def layer_page(site, name, run="Small/pyramid-*"):
    return next(site.glob(f"{run}/_pages/{name}.html")).as_uri()


def captions(page):
    return page.locator("#grid .caption").all_text_contents()


def test_every_link_and_picture_is_there(page, site):
    for file in site.rglob("*.html"):
        page.goto(file.as_uri())
        urls = page.eval_on_selector_all("[href],[src]", "all => all.map(x => x.href || x.src)")
        paths = [Path(unquote(urlparse(url).path)) for url in urls if url != "data:,"]
        assert paths and all(path.is_file() and path.is_relative_to(site) for path in paths), file
        assert page.locator("img:not([alt]), img[alt=''][src]").count() == 0


def test_search_sort_and_filter(page, site):
    page.goto(layer_page(site, "fc"))
    assert captions(page) == [f"{index} {label}" for index, label in enumerate(LABELS)]
    page.fill("#search", "TABBY")
    assert captions(page) == ["0 tabby cat"]
    page.fill("#search", "3")
    assert captions(page) == ["3 ../x"]
    page.fill("#search", "")
    stored = [r for r in records(site, "pyramid-*") if r["layer"] == "fc"]
    for score, sign in (("activation", -1), ("robustness", -1), ("selectivity", 1)):
        page.select_option("#sort", score)
        order = [int(x[0]) for x in page.locator(".caption:not(.figure)").all_text_contents()]
        assert order == [r["channel"] for r in sorted(stored, key=lambda r: sign * r[score])]
    page.goto(layer_page(site, "1", "Sequential/*"))
    page.select_option("#status", "dead")
    expect(page.locator("#grid .tile")).to_have_text(["dead1"])


def test_a_unit_has_its_own_link_and_the_keys_move_on(page, site):
    page.goto(layer_page(site, "fc"))
    page.locator("#grid .tile").first.focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.locator("#unit-title")).to_have_text(f"fc, channel 1: {LABELS[1]}")
    page.keyboard.press("ArrowLeft")
    assert page.url.endswith("#0000")
    page.reload()
    expect(page.locator("#scores")).to_contain_text("Robustness")
    expect(page.locator("#curve")).to_be_visible()
    expect(page.locator("#photos img")).to_have_count(3)
    expect(page.locator("#spread")).to_contain_text("The drawn picture reaches")
    page.click("#others .tile:not([aria-current])")
    page.wait_for_url("**/fourier-*/**")
    expect(page.locator("#unit")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#unit")).to_be_hidden()
    expect(page.locator("#grid .tile").first).to_be_focused()


def test_users_text_stays_text(page, site):
    (run,) = [
        path.parent for path in site.glob("Sequential/*/run.json") if "script" in path.read_text()
    ]
    page.goto((run / "index.html").as_uri())
    assert page.locator("h2").all_text_contents() == [*HOSTILE_NAMES, "../x.fc"]
    folders = [path.name.casefold() for path in run.iterdir()]
    assert len(folders) == len(set(folders))
    for file in site.rglob("*.csv"):
        for row in csv.DictReader(file.open(encoding="utf-8")):
            assert not any(row[column].startswith(("=", "+", "@")) for column in ("layer", "label"))
    rows = list(csv.DictReader(next(site.glob("Small/pyramid-*/_pages/fc.csv")).open()))
    assert [row["label"] for row in rows][1:3] == [LABELS[1], "'=1+1"]


def test_a_phone_needs_no_sideways_scrolling(page, site):
    page.set_viewport_size({"width": 360, "height": 700})
    for url in (
        (site / "index.html").as_uri(),
        (site / "Small/index.html").as_uri(),
        layer_page(site, "fc"),
    ):
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_wide_layer_loads_only_the_pictures_in_view(page, small, tmp_path):
    folder = fv.survey(small, fv.channel("fc"), tmp_path, steps=1).folder / "fc"
    record = json.loads((folder / "0000.json").read_text())
    for channel in range(1, 4096):
        shutil.copy(folder / "0000.png", folder / f"{channel:04d}.png")
        (folder / f"{channel:04d}.json").write_text(json.dumps(record | {"channel": channel}))
    gallery.rebuild(tmp_path)
    loaded = []
    page.on("request", lambda request: request.url.endswith(".png") and loaded.append(request))
    page.goto(layer_page(tmp_path, "fc"), wait_until="networkidle")
    expect(page.locator("#count")).to_have_text("4096 of 4096")
    assert 0 < len(loaded) < 200
    page.mouse.wheel(0, 10**5)
    page.wait_for_function("document.querySelectorAll('#grid .tile').length > 100")


def test_pages_are_rebuilt_without_the_model_and_sheets_exported(cli, site, tmp_path):
    shutil.copytree(site, "outputs", ignore=shutil.ignore_patterns("*.html", "_pages", "_assets"))
    cli("task=gallery")
    for file in [*site.rglob("*.html"), *site.rglob("*.js"), *site.rglob("*.csv")]:
        assert (tmp_path / "outputs" / file.relative_to(site)).read_bytes() == file.read_bytes()
    cli("task=gallery", "sheet=true", "layer=conv2")
    (sheet,) = tmp_path.rglob("*.sheet.png")
    assert Image.open(sheet).width > 8 * 224
    assert sheet.name in sheet.with_name("conv2.html").read_text()


def test_an_update_rereads_only_the_layers_that_changed(small, tmp_path, monkeypatch):
    fv.survey(small, fv.channel("conv1", "all"), tmp_path, steps=1)
    read, plain = [], Run.records
    monkeypatch.setattr(Run, "records", lambda run, layer: read.append(layer) or plain(run, layer))
    fv.survey(small, fv.channel("fc"), tmp_path, steps=1)
    assert read == ["fc"]


def test_transparency_is_switched_on_and_off(page, tmp_path):
    net = wrap(Small())
    plain, faded = (
        fv.survey(net, fv.channel("fc", 0), tmp_path, steps=4, transparency=x).folder
        for x in (False, True)
    )
    page.goto((plain / "_pages/fc.html").as_uri())
    expect(page.locator("#grid img")).to_have_count(1)
    expect(page.locator("#fade")).to_be_hidden()
    page.goto((faded / "_pages/fc.html").as_uri())
    expect(page.locator("#grid img")).to_have_attribute("src", "../fc/0000.alpha.png")
    page.locator("#fade").uncheck()
    expect(page.locator("#grid img")).to_have_attribute("src", "../fc/0000.png")
    page.locator("#grid a").click()
    page.locator("#fade-unit").check()
    expect(page.locator("#picture")).to_have_attribute("src", "../fc/0000.alpha.png")
