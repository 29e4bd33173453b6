"""Words for units whose meaning is known: detectors of red, green and blue, and planted sums."""

import csv
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn

import featviz as fv
from featviz.features.describe import describer as describers
from featviz.features.describe.describer import DESCRIBER, Describer
from featviz.features.describe.fitting import fit_words, presence
from featviz.images.pictures import to_image
from tests.conftest import records
from tests.nets import Small, colours, save_describer, wrap

WORDS = ["red colour", "green colour", "blue colour", "=cat<b>"]
TINY = "task=describe", "describer=describer", "words=words.txt"


def detectors():
    return wrap(nn.Sequential(colours()), (3, 32, 32))


def embeddings(count, width=64):
    return F.normalize(torch.randn(count, width))


def test_planted_words_are_found_and_their_correlation_is_a_plain_loops():
    photos, words = embeddings(600), embeddings(50)
    features = presence(photos, words)
    values = 7 + 2 * features[:, 3] + features[:, 20] + torch.randn(600)
    (fit,) = fit_words(photos, words, values[:, None])
    assert fit.words == [3, 20] and fit.weights[0] == pytest.approx(2 * fit.weights[1], rel=0.2)
    predicted, roots = torch.zeros(600), (values - values.min()).sqrt()
    for fold in range(5):
        own, seen = features[:, [3, 20]], torch.arange(600) % 5 != fold
        weights = Ridge(0.05 * 480).fit(own[seen], roots[seen]).coef_
        predicted[~seen] = own[~seen] @ torch.tensor(weights).float()
    for own, figure in ((predicted, fit.correlation), (features[:, 3], fit.correlations[0])):
        assert float(torch.stack([own, values]).corrcoef()[0, 1]) == pytest.approx(figure, abs=1e-4)
    assert fit.tested == 600


def test_a_word_that_is_in_no_photo_is_not_given_even_if_it_predicts():
    photos, words = embeddings(300), embeddings(20)
    photos[:, 0], words[:, 0] = 1, 0
    values = presence(photos, words)[:, 7:8]
    assert next(fit_words(photos, words, values)).words[0] == 7
    words[7, 0] = -1  # far from every photo, and as much nearer to some as it was
    assert 7 not in next(fit_words(photos, words, values)).words


@pytest.mark.parametrize("copies", [1, 2])
def test_chance_gets_no_words_even_from_rare_peaks_and_copied_photos(copies):
    photos, values = embeddings(300), torch.randn(300, 400).exp() ** 2
    values[:, 0], values[5, 1] = 3, torch.nan
    fits = list(
        fit_words(
            photos.repeat_interleave(copies, 0),
            embeddings(100),
            values.repeat_interleave(copies, 0),
        )
    )
    assert sum(bool(x.words) for x in fits) <= 20 and not fits[0].words


def test_a_mixed_unit_is_less_clear_than_its_parts():
    kinds = torch.arange(90) % 30
    photos = F.normalize(embeddings(30)[kinds // 3] + embeddings(90) / 9)
    values = torch.stack([kinds < 3, kinds % 3 == 0], 1) + torch.rand(90, 2) / 9
    clear, mixed = fit_words(photos, embeddings(9), values)
    assert clear.clarity > 0.9 > 0.4 > mixed.clarity and not clear.mixed


@pytest.fixture(scope="module")
def siglip():
    return Describer(DESCRIBER, WORDS).net


@pytest.fixture
def shared(siglip, monkeypatch):
    """Load the model once for all these tests."""
    monkeypatch.setattr(describers, "load", lambda *_, **__: siglip)


@pytest.mark.downloads
def test_the_task_needs_no_model_resumes_and_prefers_photos(shared, cli, tmp_path):
    assert "no pictures or photos" in cli("task=describe", ok=False).text
    net = detectors()
    fv.survey(net, fv.channel("0", [0, 1]), "outputs")
    Path("words.txt").write_text("\r\n".join(WORDS), encoding="utf-16")
    assert "stored 2 and" in cli("task=describe", "words=words.txt").text
    Path("photos").mkdir()
    for index in range(36):
        colour = torch.eye(3)[index // 12] * (0.6 + index % 12 / 30)
        to_image(colour.view(3, 1, 1).expand(3, 32, 32)).save(f"photos/{index:02d}.png")
    scanned = fv.exemplars(net, fv.channel("0", 1), "photos", out="outputs")
    assert "stored 1 and skipped 1" in cli("task=describe", "words=words.txt").text
    found = records("outputs", "describe-*")
    assert [(x["words"][0][0], x["described_from"], x["tested"]) for x in found] == [
        ("red colour", "picture", None),
        ("green colour", "photos", 36),
    ]
    rows = csv.DictReader(next(tmp_path.rglob("describe-*/_pages/0.csv")).open(encoding="utf-8"))
    assert [row["suggested"].split(";")[0] for row in rows] == WORDS[:2]
    fitted, guessed = fv.describe([*scanned, fv.read_results("outputs")[0]], WORDS)
    assert 0.7 < fitted.correlation == pytest.approx(found[1]["correlation"])
    assert (guessed[0][0], guessed.tested, guessed.clarity) == ("red colour", 0, None)


@pytest.fixture
def embedded(cli, tmp_path_factory, monkeypatch):
    """A tiny describer, 40 photos outside the working folder, and a count of what it embeds."""
    save_describer("describer")
    Path("words.txt").write_text("cat\nbrick\nsky")
    folder, counts, plain = tmp_path_factory.mktemp("elsewhere"), [], Describer._passed
    for index, picture in enumerate(F.interpolate(torch.rand(40, 3, 2, 2), 20)):
        to_image(picture).save(folder / f"{index}.png")
    monkeypatch.setenv("FEATVIZ_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(Describer, "_passed", lambda x, y: counts.append(len(y)) or plain(x, y))
    return folder, counts


def test_each_photo_is_embedded_once_for_all_layers_and_models(cli, embedded):
    folder, counts = embedded
    for side in (16, 12):
        fv.exemplars(
            wrap(Small(), (3, side, side)), fv.channel("all", "all"), folder, out="outputs"
        )
        cli(*TINY)
        assert sum(counts) == 40
    assert {x["tested"] for x in records("outputs", "describe-*")} == {40}


def test_photos_that_have_gone_are_asked_for_unless_the_gallery_has_enough(cli, embedded):
    for out, channels in (("many", "all"), ("one", 0)):
        fv.exemplars(wrap(Small()), fv.channel("conv2", channels), embedded[0], out=out)
    shutil.move(embedded[0], "moved")
    assert "thumbnails stand in" in cli(*TINY, "out=many").text
    assert "Name them with images=" in cli(*TINY, "out=one", ok=False).text
    cli(*TINY, "out=one", "images=moved")


def test_too_few_photos_give_no_words(cli, embedded):
    scanned = fv.exemplars(
        wrap(Small()), fv.channel("conv2"), torch.rand(9, 3, 16, 16), out="outputs"
    )
    with pytest.warns(fv.FeatvizWarning, match="it takes 30 photos"):
        assert fv.describe(scanned, "words.txt", describer="describer") == [[]]
    assert "need a scan of 30 photos" in cli(*TINY).text


def test_word_vectors_are_computed_once_and_a_cut_off_cache_is_made_again(embedded, monkeypatch):
    def both():
        describer = Describer("describer", WORDS[:2])
        return torch.cat([describer.vectors, describer.of_pictures([torch.ones(3, 8, 8)])])

    first = both()
    for cache in Path("cache").rglob("*.safetensors"):
        cache.write_bytes(cache.read_bytes()[:-9])
    assert torch.equal(both(), first)
    monkeypatch.setattr(describers, "embed_texts", lambda *_: None)
    assert torch.equal(both(), first) and embedded[1] == [1, 1]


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


def test_words_do_not_depend_on_the_order_of_commands(cli, embedded):
    net, found = wrap(Small()), []
    for out, selections in (("once", ["all"]), ("twice", ["0-2", "all"])):
        for channels in selections:
            fv.survey(net, fv.channel("conv2", channels), out, steps=2, batch_size=1)
            cli(*TINY, f"out={out}")
        found.append([x["confidence"] for x in records(out, "describe-*")])
    assert found[0] == pytest.approx(found[1], abs=1e-5)
