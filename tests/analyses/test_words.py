"""Words for units whose meaning is known: the detectors of red, green and blue."""

import csv
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import featviz as fv
from featviz.analyses import words
from tests.conftest import records
from tests.nets import Small, colours, save_describer, wrap

WORDS = ["red colour", "green colour", "blue colour", "=cat<b>"]


def detectors():
    return wrap(nn.Sequential(colours()), (3, 32, 32))


@pytest.fixture(scope="module")
def describer():
    return words.Describer(words.DESCRIBER, WORDS)


@pytest.fixture
def shared(describer, monkeypatch):
    """Load the model once for all these tests."""
    net = describer.net
    monkeypatch.setattr(words, "load", lambda *_, **__: net)


@pytest.mark.downloads
def test_a_picture_gets_its_word(shared):
    found = fv.describe(fv.render(detectors(), fv.channel("0", "all")), WORDS)
    assert [x[0][0] for x in found] == WORDS[:3]
    assert all(x[0][1] > x[1][1] and x.clarity is None for x in found)


@pytest.mark.downloads
def test_a_mixed_unit_is_less_clear_than_its_parts(shared):
    photos = torch.tensor([[x, 0, 0] for x in (1, 0.8)] + [[0, 0, x] for x in (0.9, 0.7)])
    photos = photos[..., None, None].expand(-1, -1, 32, 32)
    either = fv.custom("0", lambda x: x[:, [0, 2]].mean((2, 3)).amax(1))
    scans = [
        fv.exemplars(detectors(), x, photos, top=2)[0]
        for x in (fv.channel("0", 0), fv.channel("0", 2), either)
    ]
    red, blue, mixed = fv.describe(scans, WORDS)
    assert (red[0][0], blue[0][0]) == ("red colour", "blue colour")
    assert mixed.clarity < min(red.clarity, blue.clarity)


@pytest.mark.downloads
def test_the_task_needs_no_model_resumes_and_prefers_photos(shared, cli, tmp_path):
    assert "no pictures or photos" in cli("task=describe", ok=False).text
    net = detectors()
    fv.survey(net, fv.channel("0", [0, 1]), "outputs")
    Path("words.txt").write_text("\r\n".join(WORDS), encoding="utf-16")
    assert "stored 2 and" in cli("task=describe", "words=words.txt").text
    Path("photos").mkdir()
    for name in ("lime", "green", "white"):
        Image.new("RGB", (32, 32), name).save(f"photos/{name}.png")
    fv.exemplars(net, fv.channel("0", 1), "photos", top=2, out="outputs")
    assert "stored 1 and skipped 1" in cli("task=describe", "words=words.txt").text
    found = records("outputs", "describe-*")
    assert [(x["words"][0][0], x["described_from"]) for x in found] == [
        ("red colour", "picture"),
        ("green colour", "photos"),
    ]
    rows = csv.DictReader(next(tmp_path.rglob("describe-*/_pages/0.csv")).open(encoding="utf-8"))
    assert [row["suggested"].split(";")[0] for row in rows] == WORDS[:2]


@pytest.mark.downloads
def test_word_vectors_are_computed_once(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "cached_assets_path", lambda _: tmp_path)
    first = words.Describer(words.DESCRIBER, WORDS[:2]).vectors
    again = words.Describer(words.DESCRIBER, WORDS[:2])
    again.net  # noqa: B018 (loading checks the text tower)
    monkeypatch.setattr(words, "embed_texts", None)
    assert torch.equal(again.vectors, first)


@pytest.mark.downloads
def test_what_is_missing_is_named(monkeypatch):
    results = fv.render(detectors(), fv.channel("0"), steps=1)
    with pytest.raises(fv.FeatvizError, match="no text tower"):
        fv.describe(results, WORDS, describer="facebook/dinov2-small")
    with pytest.raises(fv.FeatvizError, match="need 2 to"):
        fv.describe(results, ["one"])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(fv.FeatvizError, match=r"pip install '\.\[hf\]'"):
        fv.describe(results, WORDS)


def test_words_do_not_depend_on_the_order_of_commands(cli):
    save_describer("describer")
    Path("words.txt").write_text("cat\nbrick\nsky")
    net, found = wrap(Small()), []
    for out, selections in (("once", ["all"]), ("twice", ["0-2", "all"])):
        for channels in selections:
            fv.survey(net, fv.channel("conv2", channels), out, steps=2, batch_size=1)
            cli("task=describe", "describer=describer", "words=words.txt", f"out={out}")
        found.append([x["confidence"] for x in records(out, "describe-*")])
    assert found[0] == pytest.approx(found[1], abs=1e-5)


def test_a_cut_off_cache_of_words_is_made_again(tmp_path, monkeypatch):
    save_describer(tmp_path / "describer")
    monkeypatch.setattr(words, "cached_assets_path", lambda _: tmp_path)
    first = words.Describer(str(tmp_path / "describer"), WORDS[:2]).vectors
    (cache,) = tmp_path.glob("words-*")
    cache.write_bytes(cache.read_bytes()[:-9])
    assert torch.equal(words.Describer(str(tmp_path / "describer"), WORDS[:2]).vectors, first)
