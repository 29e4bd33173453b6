"""Concepts of models whose parts are known: each band of the picture is the amount of one."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from scipy.optimize import nnls
from torch import nn

import featviz as fv
from featviz.features.concepts import splitting
from featviz.features.concepts.analysis import concepts_of, targets_of
from featviz.features.concepts.explanation import Explanation
from featviz.features.concepts.record import Breakdown, MeasuredConcept, without_it
from featviz.features.concepts.responses import evidence_in
from featviz.features.concepts.splitting import FittedPhotos, Split, split_sample
from featviz.features.concepts.targets import TargetPhotos
from featviz.network.provenance import Provenance
from featviz.objectives.mixture import Mixture
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.source_layer import default_source
from tests.nets import Made, Small, output_of, save_describer, wrap

WORTH = torch.tensor([4.0, 2.0, 1.0, -0.5])  # of each part, to the first class
FIRST = fv.channel(None, 0)


def mixer(signed=False, offset=0.0, score=lambda self, x: self.fc(self.mix(x).mean((2, 3)))):
    parts = torch.randn(4, 24)
    parts = F.normalize(parts if signed else parts.relu() * (torch.rand(4, 24) < 0.7))
    mix, fc = nn.Conv2d(4, 24, 1), nn.Linear(24, 2, bias=False)
    mix.weight.data, mix.bias.data = parts.T[..., None, None].clone(), offset * torch.randn(24)
    fc.weight.data = torch.stack([torch.linalg.pinv(parts) @ WORTH, torch.zeros(24)])
    return wrap(Made(score, mix=mix, fc=fc), (4, 8, 8), mean=0), parts


def amounts(kind="overlapping", count=40):
    if kind == "apart":
        chosen = F.one_hot(torch.randint(4, (count, 8, 8))).movedim(-1, 1)
        return chosen * (0.4 + 0.6 * torch.rand(count, 1, 8, 8))
    return torch.rand(count, 4, 8, 8) * (torch.rand(count, 4, 8, 8) < 0.3)


def labelled(photos, label=0):
    return [(photo, label) for photo in photos]


def vectors(found):
    return torch.stack([x.vector for x in found])


def presence(concept):
    return torch.tensor([concept.presence[f"item {x}"] for x in range(len(concept.presence))])


@pytest.mark.parametrize("kind", ["apart", "overlapping"])
@pytest.mark.parametrize("layer", [(False, 0), (True, 0), (True, 0.3)], ids=str)
def test_planted_parts_are_found(kind, layer):
    net, parts = mixer(*layer)
    for target in (FIRST, None):
        found = fv.concepts(net, labelled(amounts(kind)), target, "mix", 4)
        assert (parts @ vectors(found).T).amax(1).min() > 0.95
        assert sum(x.share for x in found) + sum(found.unexplained.values()) == pytest.approx(
            np.sign(float(found[0].explanation.split.score))
        )


@pytest.mark.parametrize("signed", [False, True])
def test_shares_presence_and_removal_are_those_on_paper(signed):
    (net, parts), photos = mixer(signed), amounts()
    found = fv.concepts(net, labelled(photos), FIRST, count=4)
    assert (vectors(found) * parts).sum(1).min() > 0.99  # in the order of their worth
    adds = photos.mean((0, 2, 3)) * WORTH
    assert [x.share for x in found] == pytest.approx(adds / adds.sum(), abs=0.03)
    assert found.unexplained == {"fc, channel 0": pytest.approx(0, abs=0.03)}
    for number, concept in enumerate(found):
        assert presence(concept) == pytest.approx(photos[:, number].amax((1, 2)), abs=0.06)
        assert concept.ablated == pytest.approx(concept.expected, abs=0.03)
        edited = fv.remove(net, concept)
        left = photos * (torch.arange(4) != number).view(4, 1, 1)
        assert (edited.module(photos) - net.module(left)).abs().max() < 0.03


def test_too_few_concepts_leave_the_rest_unexplained():
    (net, _), photos = mixer(signed=False), amounts("apart")
    found = fv.concepts(net, labelled(photos), None, "mix", 2)
    rows = output_of(net.module, "mix", photos).movedim(1, -1).flatten(0, 2)
    left = sum(nnls(vectors(found).T.numpy(), row.numpy())[1] ** 2 for row in rows)
    assert found.unexplained["mix"] == pytest.approx(left / float(rows.square().sum()), abs=1e-3)
    assert found.unexplained["mix"] > 0.2


def test_codes_equal_an_exact_solvers_also_for_similar_vectors():
    ways = F.normalize(torch.rand(8, 30) + 0.2)
    rows = torch.rand(1, 50, 8).pow(4) @ ways + torch.randn(1, 50, 30) / 20
    wanted = np.stack([nnls(ways.T.numpy(), row.numpy())[0] for row in rows[0]])
    assert (ways @ ways.T).min() > 0.75
    assert (
        np.abs(Mixture.of_parts(ways, torch.zeros(30)).codes(rows)[0].numpy() - wanted).max() < 1e-3
    )


@pytest.mark.parametrize("layer", ["conv1", "block"])
def test_batch_size_and_order_change_nothing(small, layer):
    photos = labelled(F.interpolate(torch.rand(120, 3, 4, 4), 16))
    shuffled = [photos[x] for x in torch.randperm(120)]
    first = fv.concepts(small, photos, FIRST, layer, 3)
    second = fv.concepts(small, shuffled, FIRST, layer, 3, batch_size=7)
    assert torch.allclose(vectors(first), vectors(second), atol=1e-3)
    assert [x.share for x in first] == pytest.approx([x.share for x in second], abs=1e-3)
    assert len(first[0].presence) == 120


def test_a_mixed_unit_splits_into_its_facets():
    net, parts = mixer()
    photos, kinds = amounts("overlapping", 120) / 4, torch.arange(120) % 4
    photos[torch.arange(120), kinds, 2:5, 2:5] = 1
    net.module.fc = nn.Linear(24, 4, bias=False)
    net.module.fc.weight.data = torch.linalg.pinv(parts).T
    found = fv.concepts(net, photos, fv.custom("fc", lambda x: x[:, :2].amax(1)), count=2)
    assert (parts[:2] @ vectors(found).T).amax(1).min() > 0.95
    assert {int(kinds[int(name.split()[1])]) for name in found[0].presence} == {0, 1}


def test_a_look_without_any_parts_is_measured_shown_and_removed():
    (net, parts), photos, has_it = mixer(), amounts(), torch.arange(40) % 2 == 0
    photos[:, 0] = 0.5 * has_it.view(-1, 1, 1)
    detector, zero = torch.linalg.pinv(parts).T[:1], torch.zeros(24)
    mixture = Mixture(parts[:1], zero, zero, detector, torch.full((1,), 1e-4))
    with net.borrow():
        (target,) = targets_of(net, FIRST, "mix")
        scan = PhotoScan.of(net, labelled(photos), None, "auto", 0, False)
        every, _ = TargetPhotos(scan, [target], 1).of(target)
        found = split_sample(scan, target, FittedPhotos.of(scan, target, every), mixture)
        explanation = Explanation(scan, target, Split.from_tensors(found.tensors()), "made", None)
        (look,) = concepts_of(explanation, Provenance.of(net))
        assert {x for photo in explanation.typical_maps() for x in photo.where} == {"." * 8}
    assert look.is_look and look.having == 20 and look.strongest[0].box is None
    adds = photos.mean((0, 2, 3)) * WORTH
    assert look.share == pytest.approx(float(adds[0] / adds.sum()), abs=0.01)
    left = photos * (torch.arange(4) != 0).view(4, 1, 1)
    assert (fv.remove(net, look).module(photos) - net.module(left)).abs().max() < 0.01


def test_concepts_of_several_classes_are_removed_together(small):
    photos = [(x, n % 2) for n, x in enumerate(F.interpolate(torch.rand(60, 3, 4, 4), 16))]
    found = fv.concepts(small, photos, fv.channel(None, [0, 1]), "conv2", 3)
    assert [x.share for x in found] == sorted((x.share for x in found), reverse=True)
    one, other = (next(x for x in found if x.target.endswith(n)) for n in "01")
    assert one.presence.keys() == {f"item {x}" for x in range(0, 60, 2)}
    edited = fv.remove(small, one + other)
    for concept in (one, other):
        before, after = (fv.exemplars(x, concept, photos)[0].strongest[0] for x in (small, edited))
        assert after.activation < 0.02 * before.activation


def test_a_concept_is_a_unit_like_any_other(small, tmp_path):
    photos = labelled(F.interpolate(torch.rand(30, 3, 4, 4), 16))
    found = fv.concepts(small, photos, FIRST, "conv2", 3)
    (evidence,) = fv.exemplars(small, found[0], photos, top=6)
    assert [x.name for x in evidence.strongest] == [x.name for x in found[0].strongest]
    assert [x.box for x in evidence.strongest] == [x.box for x in found[0].strongest]
    assert evidence.strongest[0].activation == pytest.approx(max(found[0].presence.values()), 1e-4)
    assert fv.render(small, found[0], steps=12)[0].status == "ok"
    assert fv.circuit(small, found[0], images=photos)[0].effects.any()
    save_describer(tmp_path)
    own, wanted = (
        fv.describe(x, ["cat", "sky"], describer=str(tmp_path))[0] for x in (found[0], [evidence])
    )
    assert dict(own) == pytest.approx(dict(wanted), abs=1e-3)
    assert "<img" in found._repr_html_()
    with pytest.raises(fv.FeatvizError, match="other weights"):
        fv.render(wrap(Small()), found[0])


def test_tokens_are_split_and_removed_without_the_class_token():
    model = timm.create_model("test_vit", img_size=16, patch_size=4, depth=4, num_classes=3)
    net, photos = wrap(model), F.interpolate(torch.rand(12, 3, 4, 4), 16)
    concept = fv.concepts(net, labelled(photos), FIRST, count=3)[0]
    edited = fv.remove(net, concept)
    before, after = (
        output_of(x.module, concept.layer, net.normalize(photos)) for x in (net, edited)
    )
    assert torch.equal(before[:, 0], after[:, 0]) and not torch.equal(before, after)
    assert fv.exemplars(edited, concept, photos)[0].strongest[0].activation < 1e-3


def test_a_map_has_each_part_in_its_place_and_its_evidence_with_its_sign():
    net, _ = mixer()
    found = fv.concepts(net, labelled(amounts("apart")), FIRST, count=4)
    photo = torch.zeros(4, 8, 8)
    photo[0, :2, :3], photo[3, 6:, 4:] = 1, 1
    explanation = found[0].explanation
    with net.borrow():
        shown = explanation.map(photo, "made", 0, explanation.target)
    assert shown.where == ("000.....",) * 2 + ("........",) * 4 + ("....3333",) * 2
    wanted = (photo * WORTH.view(4, 1, 1)).sum(0) / WORTH[0]
    assert torch.allclose(torch.tensor(shown.evidence), wanted, atol=0.01)
    assert shown.against == "class 1"


def small_vgg():
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"], True)
    return nn.Sequential(features, nn.Flatten(), nn.Linear(2048, 2))


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (torchvision.models.resnet18, "layer3"),
        (small_vgg, "0.20"),
        (lambda: timm.create_model("test_vit", img_size=64, depth=12), "blocks.8"),
    ],
)
@pytest.mark.lengthy
def test_the_layer_is_the_last_stage_but_one(build, wanted):
    net = wrap(build(), (3, 64, 64))
    with net.borrow():
        assert default_source(net).name == wanted


def test_a_single_logit_has_two_classes():
    net, parts = mixer()
    net.module.fc = nn.Linear(24, 1, bias=False)
    net.module.fc.weight.data = (torch.linalg.pinv(parts) @ WORTH)[None]
    photos = amounts(count=20)
    photos[:10, :3], photos[10:, 3] = 0, 0
    both = labelled(photos[:10], 0) + labelled(photos[10:], 1)
    (low,), (high, *_) = (
        fv.concepts(net, both, -FIRST, count=1),
        fv.concepts(net, both, FIRST, count=3),
    )
    assert low.vector @ parts[3] > 0.99 and high.vector @ parts[0] > 0.99
    assert low.share == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 12}, "has 10 photos, too few for 12 concepts"),
        ({"count": 0}, "count"),
        ({"target": fv.channel(None, "fox")}, "no photos of the class 'fox'.\n.*cat; dog"),
        ({"layer": "fc"}, "'fc' has no positions"),
        ({"layer": "fc", "target": None}, "'fc' has no positions"),
        ({"target": fv.channel("conv1", 0)}, "no layer before 'conv1'"),
        ({"target": fv.channel("conv1", 0), "layer": "conv2"}, "doesn't come before"),
        ({"target": fv.channel("conv2", 0) * 0}, "its score on these photos is zero"),
        ({"target": "cat"}, "expected an objective"),
    ],
)
def test_mistakes_are_explained(options, message):
    net = wrap(Small(), labels=["cat", "dog", "hen", "fox", "owl"], mean=0)
    photos = [(x, n % 2) for n, x in enumerate(torch.rand(20, 3, 16, 16))]
    with pytest.raises(fv.FeatvizError, match=message):
        fv.concepts(net, photos, **{"target": fv.channel(None, "cat")} | options)


def test_a_region_finds_the_photos_and_the_channels_with_its_part():
    net, parts = mixer()
    photos = amounts("apart", 30) * (torch.arange(4) != 2).view(4, 1, 1)
    for index in range(6):
        photos[index, :, index : index + 2, 4:6] = torch.eye(4)[2].view(4, 1, 1)
    found = fv.region(net, photos[0], (0, 0.5, 0.25, 0.75), "mix")
    assert {x.index for x in fv.exemplars(net, found, photos, top=6)[0].strongest} == set(range(6))
    maps = output_of(net.module, "mix", photos[:1])[0]
    inside = maps[:, :2, 4:6].sum((1, 2))
    wanted = F.normalize(inside / 4 - (maps.sum((1, 2)) - inside) / 60, dim=0)
    assert torch.allclose(found.vector, wanted, atol=1e-4)
    assert found.channels[0][0] == int(wanted.argmax()) and parts[2, found.channels[0][0]] > 0


@pytest.mark.parametrize(
    ("box", "layer", "message"),
    [
        ((0, 0, 8, 8), "conv2", "shares from 0 to 1"),
        ((0.5, 0, 0.2, 1), "conv2", "shares from 0 to 1"),
        ("left", "conv2", "shares from 0 to 1"),
        ((0, 0, 1, 1), "fc", "has no positions"),
    ],
)
def test_a_bad_region_is_explained(small, box, layer, message):
    with pytest.raises(fv.FeatvizError, match=message):
        fv.region(small, torch.rand(3, 16, 16), box, layer)


def test_the_evidence_adds_up_to_the_score_through_a_curved_head():
    net, _ = mixer(score=lambda self, x: self.fc(self.mix(x).mean((2, 3))).tanh())
    photo = amounts("apart")[0]
    with net.borrow():
        (unit,), layer = fv.channel("output", 0).units(net), net.catalog.layer("mix")
        evidence = evidence_in(net, layer, unit, photo, torch.zeros(24))
    assert float(evidence.sum()) == pytest.approx(net.module(photo[None])[0, 0].item(), abs=0.01)


def lost_without(net, concept, photos, score):
    before, after = (score(x.module(photos)).detach() for x in (net, fv.remove(net, concept)))
    return float((before - after).sum() / before.abs().sum())


def test_a_saturated_score_is_measured_where_gradients_see_nothing():
    net, _ = mixer(score=lambda self, x: (4 * self.fc(self.mix(x).mean((2, 3)))).tanh())
    photos = amounts(count=16)
    found = fv.concepts(net, labelled(photos), fv.channel("output", 0), "mix", 4)
    used = photos[[int(name.split()[1]) for name in found[0].presence]]
    for concept in found:
        wanted = lost_without(net, concept, used, lambda scores: scores[:, 0])
        assert concept.share == concept.ablated == pytest.approx(wanted, abs=1e-4)
        assert concept.checked == len(used)
    assert found[0].share > 5 * found[0].expected


def test_concepts_are_ranked_by_their_removal_and_not_by_gradients():
    def score(self, x):
        first, second = (self.mix(x).mean((2, 3)) @ reading).T[:2]
        return self.fc(torch.stack([(100 * first).tanh() + second, 0 * first], 1))

    (net, parts), photos = mixer(), amounts("apart", 16)
    reading, fc = torch.linalg.pinv(parts), nn.Linear(2, 2, bias=False)
    fc.weight.data = torch.eye(2)
    net = wrap(Made(score, mix=net.module.mix, fc=fc), (4, 8, 8), mean=0)
    first, second, *_ = fv.concepts(net, labelled(photos), FIRST, "mix", 4)
    assert first.vector @ parts[0] > 0.99 and second.vector @ parts[1] > 0.99
    assert first.expected < second.expected and (first.number, second.number) == (0, 1)
    assert first.share == pytest.approx(1 / (1 + float(photos[:, 1].mean())), abs=0.03)


def test_a_few_photos_stand_for_all_and_are_all_that_removal_costs(monkeypatch):
    (net, _), photos, passed = mixer(), amounts(count=96), []
    photos[:, 0] *= torch.rand(96, 1, 1) ** 2
    plain = splitting.scores_on
    monkeypatch.setattr(splitting, "scores_on", lambda *x: passed.append(len(x[2])) or plain(*x))
    found = fv.concepts(net, labelled(photos), FIRST, count=4)
    assert sum(passed) == sum(x.checked for x in found) == 4 * 16
    wanted = [lost_without(net, x, photos, lambda scores: scores[:, 0]) for x in found]
    assert [x.share for x in found] == pytest.approx(wanted, abs=0.04)


def test_a_layers_share_is_by_how_much_its_response_shrinks_without_the_concept():
    (net, parts), photos = mixer(), amounts("apart")
    for concept in fv.concepts(net, photos, None, "mix", 4):
        others = (torch.arange(4) != (parts @ concept.vector).argmax()).view(4, 1, 1)
        whole, left = (output_of(net.module, "mix", x) for x in (photos, photos * others))
        wanted = 1 - (left * whole).sum() / whole.square().sum()
        assert (concept.share, concept.checked) == (pytest.approx(float(wanted), abs=0.01), 40)
        assert "Without it, the response of mix falls by" in concept._repr_html_()


@pytest.mark.parametrize(
    ("share", "photos", "words"),
    [
        (0.171, 16, "Without it, the score falls by 17% on 16 photos."),
        (-0.03, 1, "Without it, the score rises by 3% on 1 photo."),
        (-0.004, None, "Without it, the score stays the same."),
        (None, 0, "Its removal could not be measured."),
    ],
)
def test_the_figure_is_one_plain_sentence(share, photos, words):
    assert without_it(share, photos) == words


def test_an_old_result_is_shown_and_ranked_by_what_was_measured():
    same = {"key": "", "text": "", "is_look": False, "checked": 4, "having": 0}
    same |= {"photos": [], "strongest": []}
    old = [
        MeasuredConcept(number=0, share=0.2, expected=0.2, ablated=0.05, **same),
        MeasuredConcept(number=1, share=-0.01, expected=0, ablated=0.12, **same),
    ]
    found = Breakdown(source="mix", concepts=old)
    assert (found.ranked, found.largest_share, found.measured_on) == (old[::-1], 0.12, 4)
    assert found.in_words(old[1]) == "Without it, the score falls by 12% on 4 photos."


def test_a_list_is_removed_like_a_sum():
    (net, _), photos = mixer(), amounts()
    found = fv.concepts(net, labelled(photos), FIRST, count=4)
    wanted = fv.remove(net, found[0] + found[1]).module(photos)
    for both in (found[:2], (found[1], found[0])):
        assert torch.equal(fv.remove(net, both).module(photos), wanted)
    assert not torch.allclose(fv.remove(net, found[:1]).module(photos), wanted, atol=0.01)
    unequal = [fv.channel("mix", [0, 1]), fv.channel("mix", [2, 3, 4])]
    assert not output_of(fv.remove(net, unequal).module, "mix", photos)[:, :5].any()
    for bad, message in [([], "is empty"), ([found[0], 3], "not 3"), ("mix", "not 'mix'")]:
        with pytest.raises(fv.FeatvizError, match=message):
            fv.remove(net, bad)
