"""Concepts on the command line and on the pages."""

import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from featviz.features.concepts.record import without_it
from tests.conftest import NETS, SMALL, records
from tests.nets import Small

MODEL = [f"model={NETS}:Small", "weights=own.pt", "input.shape=[3,16,16]", "input.mean=0"]
MODEL += ["labels=[cat,dog,hen,fox,owl]"]
FIND = ["task=concepts", "images=photos", "count=2", "steps=2"]

pytestmark = pytest.mark.lengthy


@pytest.fixture
def run(cli):
    torch.save(Small().state_dict(), "own.pt")
    for index, cells in enumerate(
        np.random.default_rng(0).integers(0, 255, (12, 4, 4, 3), "uint8")
    ):
        folder = Path("photos", ("cat", "dog")[index % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(cells).resize((16, 16)).save(folder / f"{index}.png")
    return lambda *keys, ok=True: cli(*MODEL, *keys, ok=ok)


@pytest.fixture
def again(cli):
    """Runs a command from a page."""
    return lambda text: cli(*shlex.split(text.replace("/PATH/TO/model.py", NETS.as_posix()))[3:])


def found():
    return records("outputs", "concepts-*")


def test_each_class_with_photos_is_split_and_its_concepts_can_be_named(run):
    said = run(*FIND).text
    cat, dog = found()
    assert (cat["label"], dog["label"], cat["count"], cat["chosen"]) == ("cat", "dog", 6, "class")
    first = cat["concepts"][0]
    assert f"{first['text']}  {without_it(first['share'], 6)}" in said and "unexplained" not in said
    with cat["path"].with_suffix(f".{first['number']}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [x["photo"] for x in rows] == [name for name, _ in first["photos"]] != []

    assert "1 done" in run(f"objective={first['text']}", "steps=2").text
    run("task=circuits", "images=photos", f"objective={first['text']}", "steps=1")
    elsewhere = first["text"].replace(")", f",{Path('outputs').absolute()})")
    run("task=exemplars", "images=photos", f"objective={elsewhere}", f"remove={elsewhere}", "out=b")
    (after,) = records("b")
    assert after["activation"] < 0.02 * first["strongest"][0]["activation"]
    assert f"remove={first['text'][:-1]},outputs)" in shlex.split(after["command"])

    assert "no concepts named" in run(f"objective={first['text']}", "out=c", ok=False).text
    torch.save(Small().state_dict(), "own.pt")
    assert "other weights" in run(f"objective={first['text']}", ok=False).text


def test_one_photo_is_split_by_itself_or_mapped_with_stored_concepts(run):
    run(*FIND, "channel=dog")
    ((stored, *_),) = [x["concepts"] for x in found()]
    run("task=concepts", "images=photos/cat/0.png", f"objective={stored['text']}", "steps=2")
    run("task=concepts", "images=photos/cat/2.png", "count=2", "steps=2")
    maps = {x["maps"][0]["name"]: x for x in found() if x["count"] == 1}
    keys = {name: {x["key"] for x in one["concepts"]} for name, one in maps.items()}
    assert stored["key"] in keys["0.png"] - keys["2.png"]
    assert all(
        x["maps"][0]["against"] != x["maps"][0]["towards"] == x["label"] for x in maps.values()
    )


def test_a_box_searches_the_photos(run, again):
    keys = "layer=conv2", "box=[0,0,0.5,0.5]"
    said = run("task=exemplars", *keys, "photo=photos/cat/4.png", "images=photos").text
    (record,) = records("outputs")
    assert record["count"] == 12 and record["title"].startswith("region(conv2, 4.png")
    assert f"most: {record['channels'][0][0]}" in said
    assert "1 done" in again(record["command"]).text
    assert "photo=FILE" in run("task=exemplars", *keys, "images=photos", ok=False).text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("channel=owl", "no photos of the class 'owl'"),
        ("count=7", "cat has 6 photos, too few for 7"),
        ("layer=fc", "'fc' has no positions"),
        ("layer=conv2 source=conv1", "no channel= names one"),
    ],
)
def test_mistakes_show_before_anything_is_written(run, keys, message):
    assert message in run(*FIND, *keys.split(), ok=False).text
    assert not list(Path().glob("outputs/*/*"))


def test_a_class_shows_its_concepts_and_each_has_a_page(run, again, page):
    run(*FIND)
    run("channel=cat", "steps=2")
    page.goto(next(Path().glob("outputs/*/pyramid-*/_pages/fc.html")).absolute().as_uri() + "#0000")
    rows, first = page.locator("#concepts .concept-row"), found()[0]["concepts"][0]
    expect(rows).to_have_count(2)
    assert rows.first.bounding_box()["y"] < page.locator("#figures").bounding_box()["y"]
    words = without_it(first["share"], 6)
    expect(rows.first).to_contain_text(words)
    expect(page.locator("#unit")).not_to_contain_text("nexplained")
    notices = [x.bounding_box()["y"] for x in page.locator("#unit .missing").all()]
    assert min(notices) > rows.last.bounding_box()["y"]
    expect(page.locator("#maps .photo-map")).to_have_count(4)
    rows.first.locator(".concept img").click()
    page.reload()
    expect(page.locator("#found-in")).to_contain_text("of cat")
    expect(page.locator("#found-in")).to_contain_text(words)
    expect(page.locator("#first-screen #photos img").first).to_be_visible()
    expect(page.locator("#spread .histogram")).to_be_visible()
    expect(page.locator("#switch-off code")).to_have_text(f'"remove={first["text"]}"')
    again(page.locator("#inputs code").text_content() + " steps=1")
    page.reload()
    expect(page.locator("#inputs")).to_contain_text("Fed by")


def test_a_bare_number_is_a_class_and_folders_count_in_order(run, cli):
    cli(*SMALL, "model_args.classes=2", *FIND, "channel=1")
    (record,) = found()
    assert (record["layer"], record["chosen"]) == ("fc", "class")
    assert {name[:3] for x in record["concepts"] for name, _ in x["photos"]} == {"dog"}
