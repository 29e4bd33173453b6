"""The evaluation against plain loops, and the audit on a model whose shortcut is known on paper."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn

import featviz as fv
from featviz.features.audit.error_links import error_links
from featviz.network.exporting import exported
from tests.nets import Made, Small, sticker_model, stickered, wrap


def headed(classes, final=lambda x: x):
    small = Small(classes)
    small.fc.weight.data *= 30
    small.fc.bias.data -= small(noise(16)).detach().mean(0)
    return Made(lambda m, x: final(m.small(x)), small=small).eval()


def noise(count):
    return F.interpolate(torch.rand(count, 3, 2, 2), 16)


@pytest.mark.parametrize(
    ("classes", "final", "probabilities"),
    [
        (5, lambda x: x, lambda y: y.softmax(1)),
        (5, lambda x: x.softmax(1), lambda y: y),
        (5, lambda x: x.log_softmax(1), torch.exp),
        (1000, lambda x: x, lambda y: y.softmax(1)),
        (1, lambda x: x, lambda y: torch.cat([1 - y.sigmoid(), y.sigmoid()], 1)),
        (1, lambda x: x.sigmoid()[:, 0], lambda y: torch.stack([1 - y, y], 1)),
    ],
    ids=["logits", "softmax", "log_softmax", "thousand", "one logit", "one probability"],
)
def test_the_evaluation_is_a_plain_loops_and_scikit_learns(classes, final, probabilities):
    model, pictures, count = headed(classes, final), noise(90), max(classes, 2)
    with torch.no_grad():
        confidences, predicted = torch.cat([probabilities(model(x[None])) for x in pictures]).max(1)
    labels = predicted.where(torch.rand(90) < 0.6, torch.randint(count, (90,))).tolist()
    found = fv.evaluate(wrap(model, mean=0), list(zip(pictures, labels, strict=True)), batch_size=7)

    assert [x.predicted for x in found.predictions] == predicted.tolist()
    assert [x.confidence for x in found.predictions] == pytest.approx(confidences, abs=1e-4)
    assert 0.5 < found.accuracy == metrics.accuracy_score(labels, predicted) < 1
    every = {"labels": range(count)}
    assert (found.confusion.numpy() == metrics.confusion_matrix(labels, predicted, **every)).all()
    recalls = metrics.recall_score(labels, predicted, average=None, zero_division=0, **every)
    assert found.recalls.nan_to_num().tolist() == pytest.approx(recalls)
    wrong = [x for x in confidences.argsort(descending=True).tolist() if labels[x] != predicted[x]]
    assert [(x.name, x.label) for x in found.mistakes] == [(f"item {x}", labels[x]) for x in wrong]
    for end in found.interval:  # Wilson's ends are 1.96 of their own deviations from the accuracy
        deviation = (end * (1 - end) / 90) ** 0.5
        assert abs(end - found.accuracy) == pytest.approx(1.96 * deviation, rel=1e-3)
    assert f"{found.accuracy:.1%}" in found._repr_html_()


@pytest.mark.parametrize("call", [fv.evaluate, fv.audit])
@pytest.mark.parametrize(
    ("model", "labelled", "message"),
    [
        (lambda: headed(5, torch.sigmoid), True, "several classes or none"),
        (lambda: nn.Sequential(nn.Conv2d(3, 5, 1)), True, "segmenter"),
        (lambda: headed(5), False, "photos with labels"),
        (lambda: headed(2), True, "scores 2 classes"),
    ],
)
def test_other_heads_and_labels_get_a_message(call, model, labelled, message):
    photos = [(x, n % 5) if labelled else x for n, x in enumerate(noise(10))]
    with pytest.raises(fv.FeatvizError, match=message):
        call(wrap(model(), mean=0), photos)


@pytest.fixture(scope="module")
def audited():
    torch.manual_seed(0)
    net = wrap(sticker_model(), (3, 32, 32), mean=0, labels=["red", "green"])
    trained, validation = stickered(60, (0.7, 0)), stickered(120, (0, 0.5))
    return net, trained, validation, fv.audit(net, trained, validation, count=3)


def has_sticker(picture):
    return bool(picture[2].max() == 1)


def right(module, photos):
    return sum(int(module(x[None]).argmax()) == label for x, label in photos)


def test_the_sticker_is_the_one_flagged_suspect_and_its_photos_are_listed(audited):
    _, trained, _, found = audited
    first, *others = found.suspects
    assert (first.target, first.flips) == (0, 1)
    assert any("covers only" in flag for flag in first.flags)
    assert [x.flags for x in others] == [[]] * len(others) != []
    wanted = {f"item {n}" for n, (x, _) in enumerate(trained) if has_sticker(x)}
    assert {name for name, _ in first.affected} == wanted


def test_the_fix_is_that_of_a_plain_loop_and_repairs_the_model(audited):
    net, _, validation, found = audited
    fix, edited = found.suspects[0].fix, fv.remove(net, found.suspects[0]).module
    assert (fix.tested, fix.before) == (120, right(net.module, validation))
    assert fix.before < 100 and fix.after == right(edited, validation) == 120
    assert (fix.hosts, fix.pasted_before, fix.pasted_after) == (48, 0, 48)


def test_a_concept_goes_with_errors_only_where_it_does(audited):
    *_, found = audited
    links = {(x.target, x.concept): x for x in error_links(found.study) if x.kind == "lures"}
    link = links[0, found.suspects[0].number]
    assert link.errors == link.photos > 5 and link.other_errors == 0
    study, linked = copy.copy(found.study), 0
    for _ in range(40):
        study.studied = [copy.copy(x) for x in study.studied]
        for own in study.studied:
            vars(own)["evaluated"] = own.evaluated[torch.randperm(120)]
        linked += bool(error_links(study))
    assert linked <= 2


@pytest.mark.parametrize(("reliance", "share"), [(0, 0.7), (60, 0)], ids=["ignored", "absent"])
def test_nothing_is_flagged_without_a_shortcut(reliance, share):
    net = wrap(sticker_model(reliance), (3, 32, 32), mean=0, labels=["red", "green"])
    found = fv.audit(net, stickered(60, (share, 0)), count=3)
    assert found.suspects and not any(x.flags for x in found.suspects)
    assert 0 < found.suspects[0].fix.tested <= 20  # the third that found nothing
    assert "rule a shortcut out" in found._repr_html_()


def test_of_many_classes_it_takes_the_weakest_and_says_so():
    model, pictures = headed(1000), noise(15 * 12)
    labels = torch.arange(15).repeat(12).tolist()
    model.small.fc.bias.data[14] = 200  # every photo is taken for this class
    found = fv.audit(wrap(model, mean=0), list(zip(pictures, labels, strict=True)), count=1)
    assert len(found.study.studied) == 12 and found.study.studied[0].number == 14
    assert any("Of 15 classes, the 12" in note for note in found.notes)


@pytest.mark.lengthy
def test_the_exported_model_runs_without_featviz(audited, tmp_path):
    net, _, validation, found = audited
    edited = fv.remove(net, found.suspects[0] + found.concepts[-1] + fv.channel("conv", 1))
    pictures = torch.stack([x for x, _ in validation[:5]])
    (tmp_path / "edited.pt2").write_bytes(content := exported(edited))
    loaded = torch.export.load(io.BytesIO(content)).module()
    assert not torch.allclose(loaded(pictures[:1]), net.module(pictures[:1]))
    torch.save((pictures, edited.module(pictures).detach()), tmp_path / "wanted.pt")
    script = """import sys, torch; sys.modules["featviz"] = sys.modules["tests"] = None
pictures, wanted = torch.load("wanted.pt")
torch.testing.assert_close(torch.export.load("edited.pt2").module()(pictures), wanted)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
