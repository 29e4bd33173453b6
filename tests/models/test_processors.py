"""A transformers model gets the input that its own processor gives."""

import json

import pytest
import torch
from PIL import Image

import featviz as fv
from benchmarks import families
from benchmarks.architectures import has_processors_input


@pytest.mark.parametrize(
    "family", ["mobilevit", "efficientnet", "levit", "sam", "detr", "videomae"]
)
def test_the_input_equals_the_processors(tmp_path, family):
    assert has_processors_input(*families.load(f"family:{family}", tmp_path))


def test_a_processor_config_and_bgr_hold_for_stored_pictures_too(tmp_path, photos):
    from transformers import MobileViTImageProcessor

    families.save_family("vit", tmp_path / "model")
    processor = MobileViTImageProcessor(size={"shortest_edge": 256}, crop_size=224)
    (tmp_path / "model" / "preprocessor_config.json").unlink()
    nested = {"image_processor": json.loads(processor.to_json_string())}
    (tmp_path / "model" / "processor_config.json").write_text(json.dumps(nested))
    net, photo = fv.load(f"hf:{tmp_path / 'model'}", device="cpu"), photos / "coffee.png"
    fv.survey(net, fv.channel(None, 0), tmp_path / "out", "dream", steps=0, images=photo)
    (result,) = fv.read_results(tmp_path / "out")
    wanted = processor(Image.open(photo), return_tensors="pt")["pixel_values"][0]
    assert torch.allclose(result.input, wanted, atol=0.02)
    assert result.image[0].mean() > result.image[2].mean()  # the picture itself stays RGB
