"""A hub's model has the weights that were asked for, and its failures get true advice."""

import shutil
import socket

import pytest
import torch
import transformers
from huggingface_hub import constants, errors

import featviz as fv
from featviz.objectives.text_tower import embed_texts

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}


def save(folder, kind=transformers.ViTForImageClassification, dtype=torch.float32, **options):
    model = kind(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES), **options).to(dtype)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return model


def test_a_revision_and_a_subfolder_choose_the_weights(tmp_path, monkeypatch):
    repo, models = tmp_path / "models--some--vit", {}
    (repo / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("v2", "b" * 40)):
        (repo / "refs" / revision).write_text(commit)
        for subfolder in ("", "best"):
            models[revision, subfolder] = save(repo / "snapshots" / commit / subfolder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for (revision, subfolder), model in models.items():
        place = {"revision": revision, "subfolder": subfolder, "cache_dir": str(tmp_path)}
        net = fv.load("hf:some/vit", model_args=place, device="cpu")
        assert torch.equal(net.module.classifier.weight, model.classifier.weight)


def test_a_16_bit_checkpoint_runs_in_the_precision_that_is_asked_for(tmp_path):
    save(tmp_path, dtype=torch.bfloat16)
    (result,) = fv.render(fv.load(f"hf:{tmp_path}", precision="fp32"), fv.channel(None), steps=1)
    assert (result.precision, result.input.dtype) == ("fp32", torch.float32)


def test_without_a_processor_the_normalization_is_asked_for(tmp_path):
    save(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(fv.FeatvizError, match=r"input\.mean=0\.5 input\.std=0\.5"):
        fv.load(f"hf:{tmp_path}")
    assert fv.load(f"hf:{tmp_path}", mean=0.5, std=0.5).shape == (3, 16, 16)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"num_labels": 5}, "random weights in classifier"),
        ({"num_hidden_layers": 2}, r"random weights in \S*\.1\."),
        ({"num_hiden_layers": 2}, "Closest: num_hidden_layers"),
    ],
)
def test_arguments_that_the_weights_do_not_cover_are_refused(tmp_path, arguments, words):
    save(tmp_path)
    with pytest.raises(fv.FeatvizError, match=words):
        fv.load(f"hf:{tmp_path}", model_args=arguments)


def test_a_backbone_that_was_saved_without_its_pooler_needs_no_answer(tmp_path):
    save(tmp_path, transformers.ViTModel, add_pooling_layer=False)
    assert not [x.name for x in fv.load(f"hf:{tmp_path}").layers() if "pooler" in x.name]


@pytest.mark.downloads
def test_a_cached_model_and_its_tokenizer_need_no_network(monkeypatch):
    name = "hf:google/siglip-base-patch16-224"
    wanted = embed_texts(fv.load(name, device="cpu").module, ["a dog"])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it asked the hub"))
    monkeypatch.setattr(socket.socket, "send", lambda *_: pytest.fail("it asked the hub"))
    monkeypatch.setattr("ssl.SSLSocket.send", lambda *_: pytest.fail("it asked the hub"))
    assert torch.equal(embed_texts(fv.load(name, device="cpu").module, ["a dog"]), wanted)


@pytest.mark.downloads
def test_a_cut_off_file_is_named_as_such(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    save(tmp_path / "vit")
    shutil.copy(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), tmp_path)
    monkeypatch.setattr("featviz.models.hubs._cached", lambda _, file: str(tmp_path / file))
    for spec, folder in ((f"hf:{tmp_path / 'vit'}", tmp_path / "vit"), ("resnet18", tmp_path)):
        file = folder / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-99])
        with pytest.raises(fv.FeatvizError, match="cut off"):
            fv.load(spec)


def test_a_gated_repository_is_named_as_such(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no access") from errors.GatedRepoError.__new__(errors.GatedRepoError)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(fv.FeatvizError, match=r"(?s)gated.*log in"):
        fv.load("hf:some/model")
