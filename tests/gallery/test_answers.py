"""Each page opens on its answer, says what it shows, and acts as a person would expect."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

import featviz as fv
from featviz import gallery
from featviz.features.describe.record import Suggestion, WordsRecord
from featviz.store import runs_in
from featviz.store.model_folder import StoredModel
from tests.conftest import NETS
from tests.features.test_atlas import ATLAS, make_photos
from tests.nets import Small, half_dead, wrap

MODEL = [f"model={NETS}:Small", "input.shape=[3,16,16]", "labels=[cat,dog,hen,fox,owl]"]
BEST = [*MODEL, "weights=best.pt"]


@pytest.fixture
def site(cli, photos, tmp_path, tmp_path_factory):
    """A gallery of one model, which is made once. It gives the address of a page."""
    kept = tmp_path_factory.getbasetemp() / "answers"
    if not kept.exists():
        shutil.copytree(photos, "photos")
        Path("photos/coins.png").rename("photos/a004.png")
        torch.save(Small().state_dict(), "best.pt")
        cli(*BEST, "task=exemplars", "images=photos", "layer=all")
        cli(*BEST, "task=circuits", "images=photos", "channel=dog", "steps=4")
        cli(*BEST, "task=gradients", "images=photos/a004.png")
        run = StoredModel(runs_in(Path("outputs"))[0]).run("describe", "describe", {}, 0)
        run.create()
        cover = next(Path("outputs").glob("*/exemplars-*/conv2/0003.png")).read_bytes()
        for layer, channel, words in (
            ("conv2", 3, ["dog face", "striped pattern"]),
            ("fc", 1, ["puppy"]),
        ):
            value = Suggestion(
                [(x, 0.5) for x in words], 0.5, 0.7, False, "photos", tested=33, correlation=0.6
            )
            unit = {
                "layer": layer,
                "channel": channel,
                "key": f"{channel:04d}",
                "title": f"channel {channel}",
            }
            run.write(WordsRecord(**unit, value=value, activation=None), {".png": cover})
        gallery.rebuild(Path("outputs"))
        shutil.copytree(".", kept)
    shutil.copytree(kept, tmp_path, dirs_exist_ok=True)
    return address


def address(pattern, rest=""):
    return next(Path("outputs").glob(pattern)).absolute().as_uri() + rest


def test_a_units_first_screen_has_its_picture_crops_and_words(page, site):
    page.goto(site("*/circuits-*/_pages/fc.html", "#0001"))
    for part in ("#picture", "#words .chips", "#photos .crop >> nth=7"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator("#words")).to_contain_text("0.60, where 1 is perfect, on 33 photos")
    node = page.locator("#graph a.tile").first
    assert node.locator("> img").count() == node.locator("> .crop").count() == 1
    # Each command makes what it stands beside.
    expect(page.locator("#again summary")).to_have_text("Make this picture again")
    assert "task=" not in page.locator("#again code").text_content()
    expect(page.locator("#inputs .command")).to_contain_text(
        re.compile("this circuit.*task=circuits")
    )
    expect(page.locator("#maps code")).to_contain_text("task=concepts images=photos ")


def test_every_picture_says_what_it_is(page, site):
    page.goto(site("index.html"))
    for heading, said in (("Real photos", "real photo"), ("Drawn pictures", "drawn from noise")):
        card = page.locator(".card").filter(has=page.get_by_role("heading", name=heading))
        expect(card).to_contain_text(said)
        expect(card.locator(".caption").first).to_be_visible()
    page.click(".questions summary")
    expect(page.locator(".questions")).to_contain_text("task=audit images=photos")
    page.click(".glossary summary")
    expect(page.locator(".glossary")).to_contain_text(
        re.compile("exemplars.*pyramid.*circuit", re.S)
    )
    page.goto(site("*/gradients-*/_pages/fc.html"))
    page.click("#grid .tile")
    expect(page.locator("#origin")).to_contain_text("On the left is a real photo")
    page.goto(site("*/pyramid-*/_pages/fc.html", "#0001"))
    expect(page.locator("#origin")).to_contain_text("A drawn picture")
    expect(page.locator("#curve")).to_contain_text("may end below")
    expect(page.locator("#scores")).to_contain_text("How strongly the unit responds")
    expect(page.locator(".histogram")).to_contain_text("its height is logarithmic")


def test_what_a_person_types_finds_the_unit_and_the_tile_shows_why(page, site):
    page.goto(site("index.html"))
    page.fill("[name=q]", "dogs")
    page.keyboard.press("Enter")
    tiles = page.locator("#found .tile")
    expect(tiles).to_contain_text(["class: dog", "word: dog face"])
    expect(page.locator("#found-count")).to_contain_text(
        re.compile(r"2 of the \d+ units have words")
    )
    assert tiles.first.locator("img").count() == 2
    for query, count, first in (
        ("Puppies", 1, "fc, dog"),
        ("stripes", 1, "word: striped pattern"),
        ("7", 1, "conv2, channel 7"),
        ("conv2", 8, "conv2, channel 0"),
        ("conv2 channel 3", 1, "conv2, channel 3"),
        ("conv2 dogs", 1, "conv2, channel 3"),
        ("fc a004.png", 5, "photo: a004.png"),
    ):
        page.fill("#query", query)
        expect(tiles.first).to_contain_text(first)
        expect(tiles).to_have_count(count)
    assert "_photos/" in tiles.first.locator("img").last.get_attribute("src")
    pairs = "cat cats,box boxes,bus buses,glass glasses,horse horses,leaf leaves,fly flies,"
    pairs += "spotted spots,tomato tomatoes,bee bees,wave waves,wolf wolves"
    stems = page.evaluate("(pairs) => pairs.map(stemsOf)", pairs.split(","))
    assert [x for x in stems if x[0] != x[1]] == []


def test_typing_before_the_index_has_loaded_finds_the_unit(page, site):
    waiting = []
    page.route("**/runs.js", lambda route: waiting.append(route))
    page.goto(site("Small/index.html"), wait_until="commit")
    page.fill("#query", "puppy")
    while not waiting:
        page.wait_for_timeout(20)
    waiting[0].continue_()
    expect(page.locator("#found .tile")).to_have_count(1)


def test_addresses_names_and_the_way_back(page, site):
    page.goto(site("*/exemplars-*/_pages/conv2.html", "#7"))
    expect(page.locator("#unit-title")).to_have_text("conv2, channel 7")
    expect(page.locator("#photos .crop")).to_have_count(8)
    link = page.locator("#spread a").last
    link.scroll_into_view_if_needed()
    place = page.evaluate("$('unit').scrollTop")
    page.evaluate("$('spread').append(element('a', {href: '#fc/3', id: 'on'})); $('on').click()")
    expect(page.locator("#unit-title")).to_have_text("fc, channel 3: fox")
    page.go_back()
    expect(page.locator("#unit-title")).to_have_text("conv2, channel 7")
    assert page.evaluate("$('unit').scrollTop") == place > 100
    page.goto(site("*/exemplars-*/_pages/conv2.html", "#9999"))
    expect(page.locator("#trouble")).to_contain_text("Its channels are 0 to 7")
    expect(page.locator("#unit")).to_be_hidden()
    shutil.rmtree(next(Path("outputs").glob("*/exemplars-*")))
    gallery.rebuild(Path("outputs"))
    page.goto(site("*/pyramid-*/_pages/conv2.html", "#fc/4"))
    expect(page.locator("#unit-title")).to_have_text("fc, channel 4: owl")


def test_a_script_that_is_missing_is_said_to_be(browser, site):
    next(Path("outputs").glob("*/exemplars-*/_pages/fc.js")).unlink()
    with browser.new_page() as page:
        page.goto(site("*/pyramid-*/_pages/fc.html", "#0001"))
        expect(page.locator("#verdict")).to_contain_text("missing or damaged")
        page.goto(site("*/exemplars-*/_pages/fc.html"))
        expect(page.locator("#trouble")).to_contain_text("task=gallery")


def test_the_filter_ok_keeps_no_flagged_unit(page, tmp_path):
    folder = fv.survey(wrap(half_dead()), fv.channel("0", "all"), tmp_path, steps=8).folder
    page.goto((folder / "_pages/0.html").as_uri() + "?status=silent")
    expect(page.locator("#grid .caption")).to_have_text(["1"])
    page.select_option("#status", "ok")
    expect(page.locator("#grid .caption")).to_have_text(["0", "2"])


def test_two_models_that_were_trained_apart(page, site, cli):
    model = Small()
    state = torch.load("best.pt")
    order = torch.arange(8).roll(3)
    state["conv2.weight"] = state["conv2.weight"][order] + model.conv2.weight.data / 9
    state["conv2.bias"] = state["conv2.bias"][order]
    torch.save(state, "other.pt")
    cli(
        *BEST,
        "task=compare",
        "against=other.pt",
        "images=photos",
        "layer=conv1,conv2",
        "steps=2",
        "top=2",
    )
    page.goto(site("*/compare-*/index.html"))
    expect(page.locator("h1")).to_have_text("Changes from other.pt to Small (best.pt)")
    expect(page.locator(".layer header")).to_contain_text(["trained apart", "nothing changed"])
    expect(page.locator(".tile")).to_have_count(2)
    page.locator(".tile").first.click()
    channel = int(page.url[-4:])
    expect(page.locator("#change figcaption span")).to_have_text(
        [f"Before: Small (other.pt), channel {(channel + 3) % 8}", "After: Small (best.pt)"]
    )
    expect(page.locator("#change .crop")).to_have_count(12)
    # Each set of weights has a name and a diagram of its own.
    page.goto(site("Small/index.html"))
    expect(page.locator("h2.model")).to_have_text(["Small (best.pt)", "Small (other.pt)"])
    expect(page.locator(".diagram")).to_have_count(2)


@pytest.mark.downloads
def test_the_pretrained_weights_are_called_so(page, cli):
    torch.save(fv.load("resnet18").module.state_dict(), "best.pt")
    keys = "input.shape=[3,32,32]", "layer=conv1", "images=photos"
    make_photos()
    cli(
        "weights=best.pt",
        "input.mean=0.45",
        "input.std=0.23",
        "task=compare",
        "against=pretrained",
        *keys,
    )
    page.goto(address("*/compare-*/index.html"))
    expect(page.locator("h1")).to_have_text("Changes from pretrained to resnet18 (best.pt)")


def test_a_phone_gets_whole_numbers_and_an_atlas_that_pinches(browser, cli):
    make_photos()
    cli(*ATLAS)
    options = {"viewport": {"width": 360, "height": 500}, "has_touch": True}
    with browser.new_page(**options) as page:
        page.goto(address("*/index.html"))
        assert all(x.bounding_box()["height"] < 25 for x in page.locator(".stage .shape").all())
        page.goto(address("*/atlas-*/_pages/0.html"))

        def zoom():
            return page.evaluate("$('grid').offsetWidth / $('map').clientWidth")

        page.locator("#map").hover()
        top = page.evaluate("scrollY")
        page.mouse.wheel(0, -60)
        page.wait_for_function(f"scrollY < {top}")
        assert zoom() == 1
        frame, session = page.locator("#map").bounding_box(), page.context.new_cdp_session(page)
        for kind, apart in (("touchStart", 30), ("touchMove", 60), ("touchMove", 90)):
            points = [{"x": 180 + side * apart, "y": frame["y"] + 60} for side in (-1, 1)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("$('grid').offsetWidth > 2.9 * $('map').clientWidth")
        page.keyboard.press("-")
        page.reload()
        assert zoom() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    ("query", "found"),
    [("striped dog", 1), ("face stripes", 1), ("striped puppy", 0), ("conv2 face dog", 1)],
)
def test_a_search_finds_words_that_lie_in_several_texts(page, site, query, found):
    page.goto(site("*/index.html", f"?q={query}"))
    expect(page.locator("#found-count")).to_contain_text(f"{found} found")
    page.goto(site("*/exemplars-*/_pages/conv2.html", f"?search={query}"))
    expect(page.locator("#count")).to_contain_text(f"{found} of 8")


def test_both_search_boxes_take_the_same_forms(page, site, cli):
    for query in ("channel 3", "#3", "0003", "conv2 3", "conv2, unit 3"):
        page.goto(site("*/exemplars-*/_pages/conv2.html"))
        page.fill("#search", query)
        expect(page.locator("#grid .tile")).to_have_attribute("href", "#0003")
    Path("photos/a004.png").rename("photos/daisy 0007.png")
    cli(*BEST, "task=exemplars", "images=photos", "layer=conv2")
    page.goto(site("*/index.html"))
    page.evaluate("featviz.runs[0].aliases.conv5 = 'conv2'")
    page.fill("#query", "conv5 daisy 0007")
    expect(page.locator("#found .tile").first).to_contain_text("daisy 0007")


def test_words_are_not_advised_once_they_have_been_sought(page, site):
    page.goto(site("*/index.html", "?q=dog"))
    expect(page.locator("#found-count")).to_contain_text("task=describe")
    (run,) = (x for x in runs_in(Path("outputs")) if x.info.task == "describe")
    none = Suggestion([], 0.5, 0.7, False, "photos", tested=33, correlation=0.0)
    for other in runs_in(Path("outputs")):
        for x in (x for layer in other.filled_layers() for x in other.records(layer)):
            unit = {"layer": x.layer, "channel": x.channel, "key": x.key, "title": x.title}
            if other.info.task != "describe" and not run.record(x.layer, x.key):
                cover = other.file(x, ".png").read_bytes()
                run.write(WordsRecord(**unit, value=none, activation=None), {".png": cover})
    gallery.rebuild(Path("outputs"))
    page.reload()
    expect(page.locator("#found-count")).to_contain_text("words to search by")
    expect(page.locator("#found-count")).not_to_contain_text("task=describe")


def test_a_circuits_card_shows_its_class_and_its_lines_reach_their_units(page, site):
    page.goto(site("index.html"))
    card = page.locator(".card", has_text="Circuits")
    expect(card.locator(".tile").first).to_contain_text("dog")
    page.set_viewport_size({"width": 360, "height": 700})
    card.locator(".tile").first.click()
    expect(page.locator("#graph .wires").first).to_be_visible()
    gaps = page.evaluate("""[...document.querySelectorAll('.wires')].flatMap((wires) =>
        [...wires.querySelectorAll('path')].flatMap((line) => [0, 1].map((end) => {
            const at = line.getPointAtLength(end * line.getTotalLength())
                .matrixTransform(line.getScreenCTM());
            const row = end ? wires.nextSibling : wires.previousSibling;
            return Math.min(...[...row.querySelectorAll('.node > *')].map((tile) => {
                const box = tile.getBoundingClientRect();
                return Math.max(box.left - at.x, at.x - box.right,
                    box.top - at.y, at.y - box.bottom);
            }));
        })))""")
    assert gaps and max(gaps) <= 4
    assert all(x.bounding_box()["height"] < 120 for x in page.locator(".node .both").all())


def test_an_atlas_opens_on_its_map_and_calls_a_cosine_so(page, cli):
    make_photos()
    cli(*ATLAS)
    page.goto(address("index.html"))
    page.get_by_role("link", name="Atlas →").click()
    page.locator("#map .tile").first.click()
    page.locator("#cell a").first.click()
    expect(page.locator("#photo-title")).to_contain_text("cosine")


def test_a_comparison_says_that_its_pictures_are_synthetic(page, site, cli):
    torch.manual_seed(1)
    torch.save(Small().state_dict(), "other.pt")
    cli(*BEST, "task=compare", "against=other.pt", "top=1", "steps=2")
    page.goto(site("*/compare-*/index.html"))
    expect(page.locator("main")).to_contain_text("measured on synthetic pictures")
    expect(page.locator(".layer .grid:not(:has(.tile))")).to_have_count(0)
    page.locator(".layer .tile").first.click()
    expect(page.locator("#change")).to_contain_text("256 synthetic pictures")


def test_no_offer_of_a_command_stands_above_a_classs_concepts(page, site, cli):
    cli(
        *BEST, "input.mean=0", "task=concepts", "channel=cat", "images=photos", "count=2", "steps=2"
    )
    page.goto(site("*/concepts-*/_pages/fc.html", "#0000"))
    expect(page.locator(".concept-row")).to_have_count(2)
    last = page.locator(".concept-row").last.bounding_box()["y"]
    assert all(x.bounding_box()["y"] > last for x in page.locator(".missing:visible").all())


def test_tuning_and_triggers_are_panels_of_their_unit(page, site, cli):
    cli(*BEST, "task=tuning", "layer=conv2", "channel=0-3", "steps=2")
    page.goto(site("*/tuning-*/_pages/conv2.html", "?sort=orientation"))
    angles = [
        x.removeprefix("orientation ") for x in page.locator("#grid .sorted").all_text_contents()
    ]
    known = [float(x) for x in angles if x != "–"]
    assert known[1:] and known == sorted(known)
    page.goto(site("*/exemplars-*/_pages/conv2.html", "#0002"))
    expect(page.locator("#tuning .chart")).to_have_count(9)
    expect(page.locator("#tuning")).to_contain_text("sees 7×7 pixels")
    assert "/tuning-" in page.locator("#tuning img").get_attribute("src")
    tops = page.eval_on_selector_all("#tuning polyline", "x => x.map((y) => y.getBBox().y)")
    assert sum(top < 12 for top in tops) >= 7
    cli(
        *BEST,
        "input.mean=0",
        "task=triggers",
        "images=photos",
        "channel=cat,owl",
        "steps=2",
        ok=None,
    )
    page.goto(site("*/triggers-*/_pages/fc.html"))
    page.locator("#grid .tile").first.click()
    expect(page.locator("#triggers")).to_contain_text("A clean model can be flipped too")
    expect(page.locator("#triggers .patch-row").first.locator(".pasted")).to_have_count(4)
