"""Tokens, heads, prompts and features, each against a plain hook."""

import json
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from benchmarks import families
from tests.conftest import SMALL, records
from tests.nets import Made, output_of, wrap


def hooked(model, name, inputs, before=False):
    kept = []
    with model.get_submodule(name).register_forward_hook(
        lambda _, x, y: kept.append(x[0] if before else y)
    ):
        model.eval()(inputs[None])
    return (kept[0][0] if isinstance(kept[0], tuple) else kept[0])[0].detach()


def transformer(kind, folder):
    """The network, a block, its attention, that one's projection, its heads and special tokens."""
    if kind.startswith("timm"):
        registers = 3 * kind.endswith("registers")
        model = timm.create_model("test_vit", img_size=64, reg_tokens=registers)
        return (
            wrap(model, (3, 64, 64)),
            "blocks.1",
            "blocks.1.attn",
            "blocks.1.attn.proj",
            2,
            1 + registers,
        )
    net = families.load(f"family:{kind}", folder)[0]
    named = (x.name for x in net.layers("*.1.attention"))
    attention = next(name for name in named if name.count("attention") == 1)
    projection = [x.name for x in net.layers(f"{attention}.*") if x.type == "Linear"][-1]
    return (
        net,
        attention.removesuffix(".attention"),
        attention,
        projection,
        2,
        1 + 4 * ("registers" in kind),
    )


@pytest.mark.parametrize("kind", ["timm", "timm registers", "vit", "dinov2-registers"])
@pytest.mark.lengthy
def test_tokens_peaks_and_heads_equal_a_plain_reading(kind, tmp_path):
    net, block, attention, projection, heads, special = transformer(kind, tmp_path)
    objectives = (
        fv.channel(block, 3, token="cls"),
        fv.channel(block, 3, pool="max"),
        fv.head(attention, 1),
    )
    token, peak, head, total = (
        fv.render(net, x, steps=6)[0] for x in (*objectives, sum(objectives))
    )

    def readings(result):
        tokens = hooked(net.module, block, result.input)[:, 3]
        lengths = (
            hooked(net.module, projection, result.input, True).unflatten(1, (heads, -1)).norm(dim=2)
        )
        return [tokens[0].item(), tokens[special:].max().item(), lengths[special:, 1].mean().item()]

    for index, result in enumerate((token, peak, head)):
        assert result.activation == pytest.approx(readings(result)[index], abs=1e-5)
        assert (result.status, result.layer) == ("ok", attention if result is head else block)
    assert total.activation == pytest.approx(sum(readings(total)), abs=1e-5)

    photos = torch.rand(3, *net.shape)
    for index, objective in enumerate(objectives):
        (found,) = fv.exemplars(net, objective, photos)
        (circuit,) = fv.circuit(net, objective, images=photos)
        assert circuit.score == pytest.approx(found.mean, abs=1e-5)
        assert fv.survey(net, objective, tmp_path / str(index), steps=1).drawn == 1
        assert fv.survey(net, objective, tmp_path / str(index), steps=1).skipped == 1


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_head_of_multihead_attention(batch_first):
    def run(self, x):
        tokens = self.patches(x).flatten(2).permute((0, 2, 1) if batch_first else (2, 0, 1))
        return self.attention(tokens, tokens, tokens, need_weights=False)[0]

    attention = nn.MultiheadAttention(12, 3, batch_first=batch_first)
    model = Made(run, patches=nn.Conv2d(3, 12, 4, 4), attention=attention)
    (result,) = fv.render(wrap(model), fv.head("attention", 2), steps=8)
    tokens = model.patches(result.input[None]).flatten(2)[0].T
    parts = F.linear(tokens, attention.in_proj_weight, attention.in_proj_bias).view(16, 3, 3, 4)
    query, key, value = parts[:, :, 2].unbind(1)
    wanted = ((query @ key.T / 2).softmax(1) @ value).norm(dim=1).mean().item()
    assert (result.activation, result.status) == (pytest.approx(wanted, abs=1e-5), "ok")


def test_what_a_layer_lacks_is_refused(small):
    pooled = timm.create_model(
        "test_vit", img_size=64, reg_tokens=1, class_token=False, global_pool="avg"
    )
    net = wrap(pooled, (3, 64, 64))
    for model, objective, words in (
        (small, fv.channel("conv2", token="cls"), "no class token"),
        (net, fv.channel("blocks.1", token="cls"), "only registers"),
        (net, fv.head("blocks.1"), r"These are: blocks\.0\.attn"),
        (small, fv.text("a cat"), "no text tower"),
    ):
        with pytest.raises(fv.FeatvizError, match=words):
            fv.render(model, objective)


@pytest.mark.downloads
def test_a_prompts_score_is_the_models_own_cosine():
    from transformers import AutoTokenizer

    repo = "google/siglip-base-patch16-224"
    net = fv.load(f"hf:{repo}", device="cpu", precision="fp32")
    (result,) = fv.render(net, fv.text("a banana"), steps=1)
    tokens = AutoTokenizer.from_pretrained(repo)(
        "a banana", padding="max_length", max_length=64, return_tensors="pt"
    )
    with torch.no_grad():
        both = net.module(input_ids=tokens["input_ids"], pixel_values=result.input[None])
    assert result.activation == pytest.approx(
        (both.text_embeds * both.image_embeds).sum().item(), abs=1e-4
    )
    with pytest.raises(fv.FeatvizError, match="reads only 64"):
        fv.render(net, fv.text("a ripe yellow " * 30 + "banana"))


def top_k(values, k):
    best = values.topk(k)
    return torch.zeros_like(values).scatter(-1, best.indices, best.values.relu())


def dictionary(kind, folder):
    """Save a random dictionary of 8 channels, and return its k and its codes written out."""
    weights, bias, centre, other = (
        torch.randn(8, 20),
        torch.randn(20) / 9,
        torch.randn(8) / 9,
        torch.randn(20) / 9,
    )
    if kind.startswith("overcomplete"):
        state = {"encoder.final_block.0.weight": weights.T, "encoder.final_block.0.bias": bias}
        state |= {"dictionary._weights": weights.T} | (
            {"thresholds": other - 1} if "jump" in kind else {}
        )
        torch.save(state, folder / "sae.pt")
        if "jump" in kind:
            return None, lambda x: (y := x @ weights + bias) * (y > (other - 1).exp())
        return 3, lambda x: top_k(x @ weights + bias, 3)
    state = {"W_enc": weights, "b_enc": bias, "W_dec": weights.T, "b_dec": centre}
    config = {"activation_fn_str": "relu", "normalize_activations": None}
    if kind == "topk":
        config = {
            "activation_fn_str": "topk",
            "activation_fn_kwargs": {"k": 3},
            "normalize_activations": "layer_norm",
        }
    if kind == "gated":
        state |= {"b_gate": -bias, "r_mag": other, "b_mag": bias}
    torch.save({"state_dict": state}, folder / "sae.pt")
    (folder / "config.json").write_text(json.dumps(config))

    def codes(x):
        if kind == "topk":
            x = (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5)
            return top_k((x - centre) @ weights + bias, 3)
        y = (x - centre) @ weights
        return (
            (y * other.exp() + bias).relu() * (y > bias) if kind == "gated" else (y + bias).relu()
        )

    return None, codes


@pytest.mark.filterwarnings("ignore:the dictionary's error")
@pytest.mark.parametrize("kind", ["relu", "topk", "gated", "overcomplete", "overcomplete jump"])
def test_a_features_score_is_its_mean_code(small, tmp_path, kind):
    k, codes = dictionary(kind, tmp_path)
    for sae in ((tmp_path, "0-3", k), (codes, "0-3")):
        results = fv.render(small, fv.feature("conv2", *sae), steps=30)
        for index, result in enumerate(results):
            values = output_of(small.module, "conv2", result.input[None]).movedim(1, -1)
            assert result.activation == pytest.approx(
                codes(values)[..., index].mean().item(), abs=1e-5
            )
        assert any(result.activation > result.baseline + 0.01 for result in results)


def test_a_feature_of_the_class_token():
    net, weights = wrap(timm.create_model("test_vit", img_size=64), (3, 64, 64)), torch.randn(64, 9)
    (result,) = fv.render(
        net, fv.feature("blocks.1", lambda x: x @ weights, 4, token="cls"), steps=4
    )
    token = hooked(net.module, "blocks.1", result.input)[0]
    assert result.activation == pytest.approx((token @ weights)[4].item(), abs=1e-4)


def test_a_dictionary_that_does_not_fit(small, tmp_path):
    dictionary("overcomplete", tmp_path)
    with pytest.raises(fv.FeatvizError, match="k=0 for a plain ReLU"):
        fv.feature("conv2", tmp_path)
    with pytest.raises(fv.FeatvizError, match="takes 8 channels, but 'conv1' has 6"):
        fv.render(small, fv.feature("conv1", tmp_path, k=3))
    with pytest.warns(fv.FeatvizWarning, match="fits no other layer"):
        fv.render(small, fv.feature("conv2", tmp_path, k=3), steps=1)
    torch.save(torch.load(tmp_path / "sae.pt") | {"Q": torch.ones(2)}, tmp_path / "sae.pt")
    with pytest.raises(fv.FeatvizError, match="doesn't read: one with Q"):
        fv.feature("conv2", tmp_path, k=3)


def test_features_and_peaks_on_the_command_line(cli, tmp_path, photos):
    dictionary("topk", tmp_path)
    cli(*SMALL, "layer=conv2", "sae=sae.pt", "channel=2-3", "steps=4")
    cli(*SMALL, "layer=conv2", "sae=sae.pt", "task=exemplars", f"images={photos}")
    cli(*SMALL, "objective=feature(conv2,sae.pt,2) + peak(conv1,0)", "steps=4")
    assert len(records("outputs", "exemplars-*")) == 20
    assert sorted(x["key"].partition("-")[0] for x in records("outputs", "pyramid-*")) == [
        "feature",
        "feature",
        "sum",
    ]
    assert "means nothing" in cli(*SMALL, "layer=conv2", "sae=sae.pt", "pool=max", ok=False).text


def test_a_dictionary_is_given_no_advice_that_it_cannot_follow(tmp_path):
    dictionary("topk", tmp_path)
    state = torch.load(tmp_path / "sae.pt")["state_dict"]
    torch.save({"state_dict": state | {"W_enc": NeedsCode()}}, tmp_path / "sae.pt")
    with pytest.raises(fv.FeatvizError) as said:
        fv.feature("conv2", tmp_path)
    assert "trust_pickle" not in str(said.value)


class NeedsCode:
    def __reduce__(self):
        return torch.eye, (8,)


def test_a_k_that_was_saved_as_a_float(small, tmp_path):
    _, codes = dictionary("topk", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"k": 3', '"k": 3.0'))
    photos = torch.rand(4, 3, 16, 16)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fv.FeatvizWarning)
        found = fv.exemplars(small, fv.feature("conv2", tmp_path, "all"), photos)
    wanted = codes(output_of(small.module, "conv2", photos).movedim(1, -1)).mean((0, 1, 2))
    assert [x.mean for x in found] == pytest.approx(wanted.tolist(), abs=1e-4)
