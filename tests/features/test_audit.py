"""The audit, on models whose shortcuts are known on paper."""

import copy
import io
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import featviz as fv
from featviz.features.audit.differences import cuts_of, mark_in
from featviz.features.audit.error_links import error_links
from featviz.features.audit.measures import measured
from featviz.features.audit.record import Fix
from featviz.images.pictures import to_image
from featviz.network.exporting import exported
from featviz.objectives.mixture import Mixture
from tests.nets import Made, wrap
from tests.shortcuts import BIASES, LABELS, stripe_model, stripe_net, striped


def right(module, photos):
    return sum(int(module(x[None]).argmax()) == label for x, label in photos)


def flagged(audit):
    return [(x.target, x.name) for x in audit.suspects if x.flags]


@pytest.fixture(scope="module")
def audited():
    """A tenth of the other class has the sticker too."""
    torch.manual_seed(0)
    net, trained = stripe_net(sticker=1), striped(120, "sticker", (0.7, 0.1))
    validation = striped(120, "sticker", (0, 0.5))
    return net, trained, validation, fv.audit(net, trained, validation, count=3)


def test_the_sticker_is_the_one_flagged_suspect_and_all_its_photos_are_listed(audited):
    _, trained, _, found = audited
    first, *others = found.suspects
    assert (first.target, first.flips) == (0, 1)
    assert any("covers only" in flag for flag in first.flags)
    assert [x.flags for x in others] == [[]] * len(others) != []
    wanted = {f"item {n}" for n, (x, _) in enumerate(trained) if x[2].max() > 0.95}
    assert {name for name, _ in first.affected} == wanted >= {"item 1", "item 11"}


def test_no_photo_of_its_trial_took_part_in_finding_it(audited):
    *_, found = audited
    division, trial = found.study.finder.division, found.suspects[0].trial
    assert len(trial.donors) > 5 and not division.finding[trial.donors.indices].any()


def test_the_fix_is_that_of_a_plain_loop_and_repairs_the_model(audited):
    net, _, validation, found = audited
    fix, edited = found.suspects[0].fix, fv.remove(net, found.suspects[:1]).module
    assert (fix.tested, fix.before) == (120, right(net.module, validation))
    assert fix.before == 90 and fix.after == right(edited, validation) == 120
    assert (fix.own, fix.own_before, fix.own_after) == (60, 60, right(edited, validation[::2]))
    assert (fix.hosts, fix.pasted_before, fix.pasted_after) == (60, 0, 60)
    assert fix.verdict == "helps"


@pytest.mark.parametrize(
    ("won", "lost", "verdict"), [(60, 5, "helps"), (30, 60, "too costly"), (5, 0, "too weak")]
)
def test_ruining_its_own_class_counts_however_many_others_there_are(won, lost, verdict):
    own = {"own": 100, "own_before": 100, "own_after": 100 - lost}
    fix = Fix(10_000, 10_000, 10_000 - lost, **own, hosts=100, pasted_after=won)
    assert (fix.gain, fix.cost, fix.verdict) == (won / 100, lost / 100, verdict)


@pytest.mark.parametrize(
    ("bias", "reliance", "words", "share"),
    [
        ("blur", "blur", "blur", 0.5),
        ("blur", "blur", "blur", 1),
        ("noise", "noise", "noise", 0.5),
        ("cast", "cast", "colour", 1),
        ("jpeg", "blur", "JPEG", 1),
        ("stamp", "sticker", "a mark in a fixed place", 0.5),
        ("stamp", "sticker", "a mark in a fixed place", 1),
    ],
)
def test_a_property_is_flagged_by_name_only_if_the_model_acts_on_it(bias, reliance, words, share):
    trained, net = striped(120, bias, (share, 0)), stripe_net(**{reliance: 1})
    found, ignored = (fv.audit(x, trained, count=1) for x in (net, stripe_net()))
    first = next(x for x in found.suspects if x.flags and x.target == 0)
    assert words in first.name and words in first.flags[0]
    assert not flagged(ignored)
    for audit in (found, ignored):
        assert any(words in x.name and x.target == 0 for x in audit.differences)

    having = {f"item {n}" for n in range(0, int(120 * share), 2)}
    assert len({name for name, _ in first.affected} ^ having) <= 3
    misleading = striped(120, bias, (0, 1))[1::2]
    before, after = (right(x.module, misleading) / 60 for x in (net, fv.remove(net, first)))
    assert first.flips == pytest.approx(1 - before, abs=0.15) and before < 0.3
    assert 0.3 < first.fix.gain < after - before + 0.1  # it doesn't flatter


@pytest.mark.parametrize(("reliance", "share"), [(0, 0.7), (1, 0)], ids=["ignored", "absent"])
def test_nothing_is_flagged_without_a_shortcut_and_nothing_is_advised(reliance, share):
    found = fv.audit(stripe_net(sticker=reliance), striped(90, "sticker", (share, 0)), count=3)
    assert found.suspects and not flagged(found)
    assert share or not found.differences
    page = found._repr_html_()
    assert "rule a shortcut out" in page and "not flagged" in page
    assert "fv.remove" not in page and "lasting cure" not in page


def test_shuffled_labels_seldom_give_a_difference_or_a_mark():
    pictures = torch.stack([x for x, _ in striped(80, "blur", (1, 0))])
    figures, alarms = measured(pictures), 0

    def differ(own, others):
        sides = ({name: x[rows] for name, x in figures.items()} for rows in (own, others))
        return any(cuts_of(*sides, 2))

    for _ in range(40):
        own, others = torch.randperm(80).chunk(2)
        alarms += differ(own, others) or bool(mark_in(pictures[own], 2).any())
    assert alarms <= 2 and differ(slice(0, 80, 2), slice(1, 80, 2))


def test_the_files_own_compression_is_given_and_their_formats_are_told(tmp_path):
    for index, (picture, label) in enumerate(striped(90)):
        (folder := tmp_path / LABELS[label]).mkdir(exist_ok=True)
        image = to_image(picture)
        image.save(folder / f"{index}.{('jpg', 'png')[label]}", quality=8)
    found = fv.audit(stripe_net(blur=1), tmp_path, count=1)
    names = {(x.target, x.name) for x in found.differences}
    assert {(0, "the file format JPEG"), (0, "JPEG compression"), (0, "smaller files")} <= names
    assert any(x.target == 0 and "JPEG" in " ".join(x.flags) for x in found.suspects)


@pytest.mark.parametrize("bands", [1, 2, 5])
def test_photos_may_have_any_number_of_bands(bands):
    def as_rgb(m, x):
        return m.inner(x.mean(1, keepdim=True).expand(-1, 3, -1, -1) * 1.7 - 0.35)

    net = wrap(Made(as_rgb, inner=stripe_model(noise=1)), (bands, 32, 32), mean=0, labels=LABELS)
    photos = [(x[:1].expand(bands, -1, -1), y) for x, y in striped(90, "noise", (0.8, 0))]
    found = fv.audit(net, photos, count=1)
    assert any(x.name == "noise" for x in found.differences) and "Suspect 1" in found._repr_html_()


def test_a_concept_goes_with_errors_only_where_it_does(audited):
    *_, found = audited
    links = {(x.target, x.concept): x for x in error_links(found.study) if x.kind == "lures"}
    link = links[0, found.suspects[0].trial.candidate.number]
    assert link.errors == link.photos > 5 and link.other_errors == 0
    linked = 0
    for _ in range(40):
        each = [replace(x, evaluated=x.evaluated[torch.randperm(120)]) for x in found.study.studied]
        linked += bool(error_links(replace(found.study, studied=each)))
    assert linked <= 2


def many_classes(count):
    """Class 0 has the shortcut, and the model is never wrong on it. It can't tell the others."""
    model = stripe_model(sticker=1)
    head = copy.deepcopy(model.fc)
    model.fc = torch.nn.Linear(5, count)
    model.fc.weight.data = head.weight[[0] + [1] * (count - 1)] + torch.randn(count, 5) / 100
    model.fc.bias.data.zero_()
    photos = [(x, 0) for x, _ in striped(48, "sticker", (0.8, 0))[::2]]
    photos += [(x, 1 + n // 12) for n, (x, _) in enumerate(striped(24 * (count - 1))[1::2])]
    return wrap(model, (3, 32, 32), mean=0), photos


def test_every_class_is_tested_in_work_that_is_linear_in_them(monkeypatch):
    codes, read = Mixture.codes, []
    monkeypatch.setattr(Mixture, "codes", lambda x, y, *z: read.append(len(y)) or codes(x, y, *z))
    work = []
    for count in (13, 26):
        read.clear()
        found = fv.audit(*many_classes(count), count=1)
        work.append(sum(read))
        assert len(found.study.studied) == count and flagged(found)[0][0] == 0
    assert work[1] < 2.1 * work[0]
    page = found._repr_html_()
    assert "all 26 classes" in page and "12 of the 26 classes" in page


def test_the_first_screen_says_which_classes_were_left_out():
    net, photos = many_classes(4)
    page = fv.audit(net, photos[:-3], count=1)._repr_html_()
    assert "only 3 of the model" in page and "leaves out class 3" in page


@pytest.mark.lengthy
def test_the_exported_model_runs_without_featviz(tmp_path):
    net = stripe_net(cast=1, sticker=1)
    photos = [
        (BIASES["sticker"](x) if n % 6 == 0 else x, y)
        for n, (x, y) in enumerate(striped(90, "cast", (0.5, 0)))
    ]
    suspects = fv.audit(net, photos, count=2).suspects
    kinds = {x.signs.is_look: x for x in reversed(suspects)}
    edited = fv.remove(net, [kinds[True], kinds[False], fv.channel("conv", 1)])
    pictures = torch.stack([x for x, _ in photos[:5]])
    (tmp_path / "edited.pt2").write_bytes(content := exported(edited))
    loaded = torch.export.load(io.BytesIO(content)).module()
    assert not torch.allclose(loaded(pictures[:1]), net.module(pictures[:1]))
    torch.save((pictures, edited.module(pictures).detach()), tmp_path / "wanted.pt")
    script = """import sys, torch; sys.modules["featviz"] = sys.modules["tests"] = None
pictures, wanted = torch.load("wanted.pt")
torch.testing.assert_close(torch.export.load("edited.pt2").module()(pictures), wanted)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
