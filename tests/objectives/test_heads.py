"""A head is what the attention hands to its projection, however the model wrote that."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv
from benchmarks import architectures
from tests.nets import Made, wrap

PHOTOS = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Attention(nn.Module):
    """It states no number of heads: there are three, of four channels each."""

    def __init__(self, mixing, projecting):
        super().__init__()
        self.mixing, self.projecting = mixing, projecting
        self.qkv, self.proj, self.adapter = nn.Linear(12, 36), nn.Linear(12, 12), nn.Linear(12, 12)
        self.mlp = nn.Linear(12, 12)

    def heads(self, tokens):
        """`(batch, heads, tokens, 4)`."""
        query, key, value = self.qkv(tokens).unflatten(2, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        if self.mixing == "fused":
            return F.scaled_dot_product_attention(query, key, value)
        if self.mixing == "einsum":
            scores = torch.einsum("bhid,bhjd->bhij", query, key).softmax(-1)
            return torch.einsum("...ij,...jd->...id", scores, value)
        if self.mixing == "linear":
            return query.relu() @ (key.relu().mT @ value)
        scores = torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT).softmax(-1)
        return torch.bmm(scores, value.flatten(0, 1)).unflatten(0, (-1, 3))

    def forward(self, tokens, kept=1):
        heads = self.heads(tokens) * kept
        order = (0, 2, 3, 1) if self.projecting == "interleaved" else (0, 2, 1, 3)
        joined = heads.permute(order).flatten(2)
        if self.projecting == "none":
            return joined
        if self.projecting == "function":
            return F.linear(joined, self.proj.weight)
        if self.projecting == "matmul":
            return joined @ self.proj.weight.T
        projected = self.proj(joined)
        return projected + self.mlp(projected)


class Transformer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.patches, self.attention, self.head = (
            nn.Conv2d(3, 12, 4, 4),
            attention,
            nn.Linear(12, 2),
        )

    def tokens(self, x):
        return self.patches(x).flatten(2).mT

    def forward(self, x, kept=1):
        return self.head(self.tokens(x) + self.attention(self.tokens(x), kept)).mean(1)


@pytest.mark.parametrize(
    "kind",
    [(x, "module") for x in ("fused", "einsum", "linear", "folded")]
    + [("fused", x) for x in ("interleaved", "none", "function", "matmul")],
    ids=" ".join,
)
def test_a_head_is_read_and_removed(kind):
    model = Transformer(Attention(*kind))
    net, head = wrap(model), fv.head("attention", 1)
    wanted = model.attention.heads(model.tokens(PHOTOS))[:, 1].norm(dim=2).mean().item()
    assert fv.exemplars(net, head, PHOTOS)[0].mean == pytest.approx(wanted, rel=1e-4)
    assert len(fv.render(net, fv.head("attention", "all"), steps=1)) == 3
    edited, without = fv.remove(net, head), model(PHOTOS, torch.tensor([1, 0, 1])[:, None, None])
    for module in (
        edited.module,
        copy.deepcopy(edited.module),
        pickle.loads(pickle.dumps(edited.module)),
    ):
        torch.testing.assert_close(module(PHOTOS), without)
    assert fv.exemplars(edited, head, PHOTOS)[0].mean == 0
    twice = fv.remove(edited, fv.head("attention", 0)).module(PHOTOS)
    torch.testing.assert_close(twice, model(PHOTOS, torch.tensor([0, 0, 1])[:, None, None]))


def test_a_head_of_pytorchs_fused_layer_stays_removed_without_gradients():
    layer = nn.TransformerEncoderLayer(12, 2, 8, batch_first=True)
    model = Made(
        lambda m, x: m.layer(m.patches(x).flatten(2).mT),
        patches=nn.Conv2d(3, 12, 4, 4),
        layer=layer,
    )
    edited = fv.remove(wrap(model.eval()), fv.head("layer.self_attn", 1))
    with torch.no_grad():
        layer.self_attn.out_proj.weight[:, 6:] = 0
        torch.testing.assert_close(edited.module(PHOTOS), model(PHOTOS))


def test_heads_that_cannot_be_followed_are_asked_about():
    class Scrambled(Attention):
        def forward(self, tokens, kept=1):
            return self.proj(self.heads(tokens).transpose(1, 2).flatten(2).cumsum(2))

    class Inline(Attention):  # the first layer after its heads is no projection
        def forward(self, tokens, kept=1):
            return self.mlp(tokens + self.heads(tokens).transpose(1, 2).flatten(2))

    class Both(Attention):
        def forward(self, tokens, kept=1):
            return super().forward(super().forward(tokens))

    for kind, words in ((Scrambled, "can't follow"), (Inline, "can't follow"), (Both, "holds 2")):
        with pytest.raises(fv.FeatvizError, match=words):
            fv.exemplars(wrap(Transformer(kind("fused", "module"))), fv.head("attention"), PHOTOS)


def test_a_reading_of_the_wrong_tensor_fails_its_check(monkeypatch):
    from featviz.network.probing import attention

    fed = attention._channels_fed
    monkeypatch.setattr(attention, "_channels_fed", lambda *given: (fed(*given) + 4) % 12)
    with pytest.raises(fv.FeatvizError, match="can't follow"):
        fv.exemplars(wrap(Transformer(Attention("fused", "module"))), fv.head("attention"), PHOTOS)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("beit_base_patch16_224", "blocks.0.attn"), ("vit_base_patch16_siglip_224", "attn_pool")],
)
def test_timms_heads_do_not_depend_on_their_projection(name, layer):
    model = timm.create_model(name, img_size=16, patch_size=4, embed_dim=24, depth=1, num_heads=3)
    net, seen = wrap(model), []
    model.get_submodule(layer).proj.register_forward_pre_hook(
        lambda _, x: seen.append(x[0][:, -16:])
    )
    model(PHOTOS)
    wanted = seen[0][..., 8:16].norm(dim=2).mean().item()
    assert fv.exemplars(net, fv.head(layer, 1), PHOTOS)[0].mean == pytest.approx(wanted, rel=1e-4)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "spec", ["family:swinv2", "timm:xcit_nano_12_p16_224", "convolutions:dilated"]
)
def test_the_independent_judge_agrees(spec):
    verdicts = architectures.examine(spec, only_readings=True)
    assert verdicts.total() >= 6
    assert all(verdict.endswith("right") for verdict in verdicts)
