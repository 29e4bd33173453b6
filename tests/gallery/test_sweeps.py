"""A sweep's table: its heads, its order, its row in a unit's view, and its figure."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import featviz as fv
from tests.conftest import SMALL
from tests.gallery.test_answers import MODEL, address
from tests.nets import Small, wrap

HEADS = [f"method={x}seed={seed}" for x in ("pyramid", "fourier") for seed in (0, 1)]


@pytest.fixture
def swept(cli, tmp_path, tmp_path_factory):
    kept = tmp_path_factory.getbasetemp() / "swept"
    if not kept.exists():
        sweep = "layer=conv2", "channel=0-7", "method=pyramid,fourier", "seed=0,1", "steps=2"
        torch.save(Small().state_dict(), "own.pt")
        cli("-m", *MODEL, "weights=own.pt", *sweep)
        shutil.copytree(".", kept)
    shutil.copytree(kept, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("width", [1280, 360])
def test_one_click_shows_a_sweep_under_the_settings_that_differ(page, swept, width):
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(address("index.html"))
    page.get_by_text("See its runs side by side").click()
    expect(page.locator("th[scope=col]")).to_have_text(HEADS)
    expect(page.locator("#table img")).to_have_count(32)
    page.locator("#unit-0007 img").last.scroll_into_view_if_needed()
    for shown in (page.locator("th[scope=col]").last, page.locator("#unit-0007 th")):
        expect(shown).to_be_in_viewport(ratio=0.9)
    page.wait_for_function("document.querySelector('#unit-0007 img').naturalWidth > 0")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("$('frame').scrollWidth - $('frame').clientWidth") <= 1


def test_a_units_view_has_its_row_and_a_models_page_names_each_run(page, swept):
    page.goto(address("*/_pages/table.html"))
    page.locator("#unit-0003 a").nth(2).click()
    expect(page.locator("#others .tile")).to_have_text(HEADS)
    expect(page.locator("#others [aria-current]")).to_have_text(HEADS[2])
    expect(page.locator("#others img").first).to_be_in_viewport()
    page.get_by_text("See all units side by side").click()
    expect(page.locator("#unit-0003 img")).to_have_count(4)
    page.goto(address("*/index.html"))
    assert len(set(page.locator(".layer > div > p").all_text_contents())) == 4


def test_the_table_is_saved_as_one_figure(swept, cli):
    cli("task=gallery", "sheet=true", "layer=conv2", "channel=2-4")
    figure = Image.open(next(Path().glob("outputs/*/_pages/table-conv2.png"))).convert("RGB")
    assert figure.width // 224 == 4 and figure.height // 270 == 3
    first = Image.open(next(Path().glob("outputs/*/fourier-*/conv2/0004.png")))
    colours = {x for _, x in figure.crop((448, 550, *figure.size)).getcolors(1 << 24)}
    assert {x for _, x in first.getcolors()} <= colours


def test_a_swept_setting_shows_its_default_and_models_meet_too(page, cli):
    ran = cli("-m", *SMALL, "layer=conv2", "channel=0", "steps=2,10", "+method.views=1,2")
    assert f"side by side: {next(Path.cwd().glob('outputs/*/_pages/table.html'))}" in ran.text
    page.goto(address("*/_pages/table.html"))
    heads = page.locator("th[scope=col]")
    expect(heads).to_have_count(4)
    assert all("steps=" in x and "views=" in x for x in heads.all_text_contents())
    cli("model=glyphs", "layer=conv2", "channel=0", "steps=2")
    page.goto(address("index.html"))
    page.get_by_text("See the models side by side").click()
    expect(page.locator("#table img")).to_have_count(5)


@pytest.mark.parametrize("how", ["loop", "sweep"])
def test_checkpoints_keep_their_order_in_a_copy_with_other_times(page, cli, how):
    net, given = wrap(model := Small()), ("epoch2", "epoch10", "epoch1", "best")
    for name in given:
        model.conv2.weight.data += torch.randn_like(model.conv2.weight) / 9
        torch.save(model.state_dict(), f"{name}.pt")
        if how == "loop":
            fv.survey(net, fv.channel("conv2", [4, 6]), steps=2, name=name)
    if how == "sweep":
        weights = ",".join(f"{x}.pt" for x in given)
        cli("-m", *MODEL, f"weights={weights}", "layer=conv2", "channel=4,6", "steps=2")
    for file in Path("outputs").rglob("*"):
        os.utime(file, ns=(0, 3 * 10**18 - file.stat().st_mtime_ns))
    cli("task=gallery")
    page.goto(address("index.html"))
    expect(page.locator("main")).to_contain_text("Not shown here: 3 more sets of weights")
    page.get_by_text("See its runs side by side").click()
    names = [x if how == "loop" else f"Small ({x}.pt)" for x in ("epoch1", *given[:2], "best")]
    expect(page.locator("th[scope=col]")).to_have_text(names)
    expect(page.locator("th[scope=row]")).to_have_text(["channel 4", "channel 6"])
    page.locator("#unit-0006 a").last.click()
    expect(page.locator("#whose")).to_contain_text(names[-1])
    expect(page.locator("#others .tile")).to_have_text(names)
