"""Axes, rows and class scores where no rule tells them, against plain readings of the model."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import FasterRCNN, faster_rcnn, rpn

import featviz as fv
from tests.nets import Made, Small, draw, output_of, wrap

MIX = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
REFERENCE = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def copied(x):
    batch = x.new_zeros(len(x), 3, 20, 20)
    for row, image in enumerate(x):
        batch[row, :, :16, :16].copy_(image)
    return batch


def shuffled(y):
    return y.view(len(y), 2, 8, 16, 16).transpose(1, 2).contiguous().view(y.shape)


def anchors(y):
    """Four anchors of four scores at each position, on a fine map and a coarse one."""
    maps = (x.view(len(y), 4, 4, -1).permute(0, 3, 1, 2) for x in (y, F.adaptive_avg_pool2d(y, 1)))
    return torch.cat([x.reshape(len(y), -1, 4) for x in maps], 1)


# The convolution has 16 channels on 16×16 positions, so that no length gives the axis away.
@pytest.mark.parametrize(
    ("run", "axis"),
    [
        (lambda m, x: F.relu(m.conv(copied(x))), 1),
        (lambda m, x: shuffled(m.conv(x)), 1),
        (lambda m, x: MIX @ m.conv(x) @ MIX.T, 1),
        (lambda m, x: torch.einsum("bchw,hk->bkwc", m.conv(x), MIX), 3),
        (lambda m, x: torch.tensordot(m.conv(x), MIX, ([2], [0])), 1),
        (lambda m, x: m.conv(x)[torch.arange(len(x))[:, None], :, torch.arange(16)[None], 3], 2),
        (lambda m, x: torch.stack([m.conv(x), -m.conv(x) / 2], 1), 2),
        (lambda m, x: torch.cat([m.conv(x).flatten(2), x.new_zeros(len(x), 16, 9)], 2), 1),
        (lambda m, x: anchors(m.conv(x)), 2),
        (lambda m, x: torch.rot90(m.conv(x), 1, (1, 2)), 2),
        (lambda m, x: torch.permute_copy(m.conv(x), (0, 2, 3, 1)), 3),
    ],
    ids=[
        "copy",
        "shuffle",
        "matrix",
        "einsum",
        "tensordot",
        "points",
        "stack",
        "padding",
        "anchors",
        "turn",
        "permuted copy",
    ],
)
def test_the_channel_is_found_and_no_position_is_dropped(run, axis):
    model = Made(run, conv=nn.Conv2d(3, 16, 1))
    result = draw(wrap(model), "output", 1, steps=4)
    wanted = model(result.input[None]).select(axis, 1).mean().item()
    assert result.activation == pytest.approx(wanted, abs=1e-5)


def test_a_convolution_after_untraceable_code_is_known():
    model = Made(lambda m, x: m.conv(torch.from_numpy(x.numpy() * 2)), conv=nn.Conv2d(3, 16, 1))
    assert str(wrap(model).layers("conv")[0].layout) == "BCHW"


@pytest.mark.parametrize(
    ("join", "own"),
    [
        (lambda x: torch.cat([x, REFERENCE]), 0),
        (lambda x: torch.cat([REFERENCE[:1].expand_as(x), x]), 1),
    ],
)
def test_fixed_rows_of_the_batch_do_not_count(join, own):
    model = Made(lambda m, x: m.conv(join(x)), conv=nn.Conv2d(3, 4, 3))
    for result in fv.render(wrap(model), fv.channel("conv", [1, 2]), steps=6):
        wanted = model(result.input[None])[own, result.channel].mean().item()
        assert result.activation == pytest.approx(wanted, abs=1e-5)


def test_the_hint_lists_each_reading_and_a_contradicting_layout_warns():
    def heads(self, x):
        return self.conv(x).flatten(2).view(len(x), 2, 3, 256)

    with pytest.raises(fv.FeatvizError, match=r"(?s)BCHW  \(2 .*BHWC  \(256 .*BHCW  \(3 "):
        draw(wrap(Made(heads, conv=nn.Conv2d(3, 6, 1))), "output")
    with pytest.warns(fv.FeatvizWarning, match="16 channels, but its module makes 6"):
        draw(wrap(Small(), layouts={"conv1": "BHWC"}), "conv1", steps=1)


def test_a_shape_with_its_channels_last_is_refused_with_keys_that_work():
    model, image = (
        Made(lambda m, x: m.body(x.permute(0, 3, 1, 2)), body=Small()),
        torch.rand(1, 16, 12, 3),
    )
    with pytest.raises(fv.FeatvizError, match=r"input.shape=\[3,16,12\] forward=channels_last"):
        draw(wrap(model, (16, 12, 3)), "body.conv2")
    result = draw(wrap(model, (3, 16, 12), forward="channels_last"), "body.fc")
    assert result.activation == pytest.approx(
        model.eval()(result.image.permute(1, 2, 0)[None])[0, 0].item()
    )
    assert fv.gradient(model, image, 0).shape == image.shape


def heads_of(run, **widths):
    parts = {name: nn.Linear(5, width) for name, width in widths.items()}
    return Made(lambda m, x: run(m, m.body(x)), body=Small(), **parts)


@pytest.mark.parametrize(
    ("model", "layer"),
    [
        (heads_of(lambda m, h: m.fc(h).sigmoid(), fc=3), "fc"),
        (heads_of(lambda m, h: (h, m.fc(h)), fc=3), "fc"),
        (heads_of(lambda m, h: {"boxes": m.box(h), "pred_logits": m.fc(h)}, box=4, fc=3), "fc"),
    ],
    ids=["sigmoid", "features", "named"],
)
def test_the_class_scores_are_found(model, layer):
    assert draw(wrap(model), None, steps=1).layer == layer


def test_several_heads_are_asked_about_unless_the_labels_decide():
    model = heads_of(lambda m, h: (m.colour(h), m.shape(h)), colour=3, shape=4)
    with pytest.raises(fv.FeatvizError, match=r"(?s)layer=colour  \(3.*layer=shape  \(4"):
        draw(wrap(model), None)
    assert draw(wrap(model, labels=list("abcd")), None, "c", steps=1).layer == "shape"


def test_a_detector_draws_its_backbone_and_its_classes():
    body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    body.out_channels = 8
    model = FasterRCNN(
        body,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=rpn.AnchorGenerator(((8,),), ((1.0,),)),
        box_head=faster_rcnn.TwoMLPHead(8 * 49, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
    )
    net = wrap(model, (3, 32, 32), labels=["none", "cat", "dog"])
    results = [
        draw(net, "backbone.2", 1, steps=6),
        *fv.render(net, fv.channel(None, "cat,dog"), steps=6),
    ]
    assert results[-1].layer == "roi_heads.box_predictor.cls_score"
    for result in results:
        wanted = output_of(model, result.layer, result.input[None])[:, result.channel].mean().item()
        assert result.activation == pytest.approx(wanted, abs=1e-5)
        assert result.status == "ok"


def test_one_logit_has_two_labels_and_explains_the_class_that_won():
    model, image = Small(classes=1), torch.rand(1, 3, 16, 16)
    model.fc.bias.data.fill_(-5)
    net = wrap(model, labels=["cat", "dog"])
    assert draw(net, None, "dog", steps=2).label == "dog"
    with pytest.raises(fv.FeatvizError, match="minimize=true"):
        draw(net, None, "cat")
    rising = fv.gradient(net, image, 0)
    assert torch.equal(fv.gradient(net, image), -rising)
    with pytest.raises(fv.FeatvizError, match="target=0"):
        fv.gradient(model, image)


def test_the_other_outputs_are_named(caplog):
    caplog.set_level(logging.INFO, "featviz")
    model = heads_of(lambda m, h: {"last_hidden_state": h, "pooled": m.fc(h)}, fc=3)
    draw(wrap(model), "output", steps=1)
    assert "output is 'last_hidden_state'; there is also output:pooled" in caplog.text


def test_the_mean_of_the_tokens_is_a_class_token_and_a_copy_of_one_is_not():
    def with_first(first):
        def run(self, x):
            tokens = self.patches(x).flatten(2).mT
            return self.mix(torch.cat([first(tokens), tokens], 1))

        net = wrap(Made(run, patches=nn.Conv2d(3, 6, 4, 4), mix=nn.Linear(6, 5)))
        return str(net.layers("mix")[0].layout)

    assert with_first(lambda tokens: tokens.mean(1, keepdim=True)) == "BTC:1"
    assert with_first(lambda tokens: tokens[:, :1]) == "BTC"
