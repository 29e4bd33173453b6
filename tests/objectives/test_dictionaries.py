"""The files of SAELens and saev, and autoencoders as modules, against their codes written out."""

import json

import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import featviz as fv
from tests.nets import output_of, wrap

pytestmark = pytest.mark.filterwarnings("ignore:the dictionary's error")
RANDOM = torch.Generator().manual_seed(0)
PHOTOS = torch.rand(3, 3, 16, 16, generator=RANDOM)
W, DECODER, B, CENTRE = (torch.randn(*x, generator=RANDOM) for x in ((8, 20), (20, 8), (20,), (8,)))
STATE = {"W_enc": W, "W_dec": DECODER, "b_enc": B - 1, "b_dec": CENTRE}


def assert_codes(net, sae, codes):
    found = fv.exemplars(net, fv.feature("conv2", sae, "all"), PHOTOS)
    wanted = codes(output_of(net.module, "conv2", PHOTOS).movedim(1, -1)).mean((0, 1, 2))
    assert [x.mean for x in found] == pytest.approx(wanted.tolist(), abs=1e-5)


def before(x, centred=False):
    return (x - CENTRE * centred) @ W + B - 1


def top(values, k):
    return values * (values >= values.topk(k).values[..., -1:])


def save_lens(folder, config, more=None, name="cfg.json"):
    safetensors.torch.save_file(STATE | (more or {}), folder / "sae_weights.safetensors")
    (folder / name).write_text(json.dumps({"architecture": "standard"} | config))


@pytest.mark.parametrize("name", ["cfg.json", "config.json"])
@pytest.mark.parametrize(
    ("config", "more", "codes"),
    [
        ({}, {}, lambda x: before(x, True).relu()),
        ({"apply_b_dec_to_input": False}, {}, lambda x: before(x).relu()),
        (
            {"architecture": "jumprelu"},
            {"threshold": B.abs()},
            lambda x: (y := before(x, True)) * (y > B.abs()),
        ),
        (
            {"architecture": "topk", "k": 3, "rescale_acts_by_decoder_norm": True},
            {},
            lambda x: top(before(x, True) * DECODER.norm(dim=1), 3).relu(),
        ),
    ],
)
def test_saelens(small, tmp_path, name, config, more, codes):
    save_lens(tmp_path, config, more, name)
    assert_codes(small, tmp_path, codes)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"normalize_activations": "expected_average_only_in"}, "expected_average_only_in"),
        ({"architecture": "matching_pursuit"}, "matching_pursuit"),
        ({"d_sae": 64}, "another dictionary's"),
        ({"architecture": "gated"}, "another dictionary's"),
        ({"metadata": {"hook_head_index": 2}}, "single head"),
    ],
)
def test_what_a_config_says_is_obeyed_or_refused(tmp_path, config, words):
    save_lens(tmp_path, config)
    with pytest.raises(fv.FeatvizError, match=words):
        fv.feature("conv2", tmp_path)


@pytest.mark.parametrize("hook", ["blocks.1.hook_resid_post", "blocks.2.hook_resid_pre"])
def test_the_block_that_a_config_names_is_checked(tmp_path, hook):
    net = wrap(timm.create_model("test_vit", img_size=16, patch_size=4, embed_dim=8))
    save_lens(tmp_path, {"metadata": {"hook_name": hook}})
    assert fv.exemplars(net, fv.feature("blocks.1", tmp_path), PHOTOS)[0].count == 3
    with pytest.raises(fv.FeatvizError, match=r"layer=blocks\.1"):
        fv.exemplars(net, fv.feature("blocks.3", tmp_path), PHOTOS)


def newer(kind, **params):
    return {"schema": 5, "cfg": {"d_model": 8, "activation": {"cls": kind, "params": params}}}


@pytest.mark.parametrize(
    ("header", "more", "codes"),
    [
        ({"d_vit": 8}, {}, lambda x: before(x, True).relu()),
        (newer("Relu"), {}, lambda x: before(x).relu()),
        (newer("TopK", top_k=15), {}, lambda x: top(before(x), 15)),
        (
            newer("BatchTopK"),
            {"activation.threshold": torch.tensor(0.4)},
            lambda x: (y := before(x)) * (y > 0.4),
        ),
    ],
)
def test_saev(small, tmp_path, header, more, codes):
    with (tmp_path / "sae.pt").open("wb") as file:
        file.write(json.dumps(header).encode() + b"\n")
        torch.save(STATE | more, file)
    assert_codes(small, tmp_path, codes)


def test_an_autoencoder_gives_its_codes_and_never_its_reconstruction(small):
    sae = nn.Sequential(nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 8))
    with pytest.raises(fv.FeatvizError, match="its reconstruction"):
        assert_codes(small, sae, sae[:2])
    for encode in (lambda x: sae[1](sae[0](x)), lambda x: (x, sae[1](sae[0](x)))):
        sae.encode = encode
        assert_codes(small, sae, lambda x: sae[0](x).relu())
    assert sae.training


def test_a_text_tower_without_a_known_tokenizer_is_named(small):
    small.module.encode_text = lambda tokens: tokens
    with pytest.raises(fv.FeatvizError, match="doesn't have its tokenizer"):
        fv.render(small, fv.text("a pear"))
