"""The evaluation against plain loops."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn

import featviz as fv
from tests.nets import Made, Small, wrap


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
