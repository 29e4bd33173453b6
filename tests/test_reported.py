"""Cases that people have reported to other projects. Each docstring names the report."""

import functools
import random

import numpy as np
import pydicom
import pytest
import tifffile
import timm
import torch
import torchvision
from PIL import Image, ImageCms
from torch.utils.data import ConcatDataset
from torchvision.datasets import ImageFolder

import featviz as fv
from tests.images.test_collections import LEVELS, WANTED, labelled, root  # noqa: F401
from tests.images.test_photos import BANDS, read, save_dicom
from tests.models.test_loading import load, same
from tests.nets import Small, wrap

OPAQUE = np.full((6, 8), 65535, "u2")


def picture(path, channels):
    return read(path, (channels, 6, 8))[0].picture.numpy()


def test_deep_gray_with_alpha(tmp_path):
    """Pillow 1602."""
    tifffile.imwrite(
        tmp_path / "a.tif", np.dstack([BANDS[0], OPAQUE]), photometric=1, extrasamples=[2]
    )
    assert np.allclose(picture(tmp_path, 1) * 65535, BANDS[:1], atol=0.1)


def test_three_deep_bands_that_are_called_gray(tmp_path):
    """Pillow 5114."""
    tifffile.imwrite(tmp_path / "a.tif", np.dstack(BANDS[:3]), photometric=1, planarconfig="contig")
    assert np.allclose(picture(tmp_path, 3) * 65535, BANDS[:3], atol=0.1)


def test_deep_colour_with_a_profile_and_a_filler_band(tmp_path):
    """Pillow 5248."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    values = np.dstack([*BANDS[:3], OPAQUE])
    tifffile.imwrite(
        tmp_path / "a.tif", values, photometric=2, extrasamples=[0], iccprofile=profile
    )
    assert np.allclose(picture(tmp_path, 3) * 65535, BANDS[:3], atol=0.1)


def test_a_palette_that_stops_at_255(tmp_path):
    """Pillow 2157."""
    levels = (BANDS[0] >> 8).astype("u1")
    palette = np.stack([np.arange(256), np.zeros(256), 255 - np.arange(256)]).astype("u2")
    tifffile.imwrite(tmp_path / "a.tif", levels, colormap=palette)
    assert np.allclose(picture(tmp_path, 3) * 255, palette[:, levels], atol=0.1)


def test_signed_pages(tmp_path):
    """thunder 110."""
    values = (BANDS // 32).astype("i2") - 1000
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=1, metadata=None)
    with pytest.warns(fv.FeatvizWarning, match="as black"):
        (volume,) = read(tmp_path, (1, 5, 6, 8))
    assert np.allclose(volume.picture[0], (values - values.min()) / np.ptp(values), atol=1e-5)


def test_dicom_colours_that_are_not_rgb(tmp_path):
    """pydicom 826."""
    colours = Image.fromarray(np.dstack(BANDS[:3] >> 8).astype("u1"))
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.UltrasoundImageStorage
    scan.set_pixel_data(np.array(colours.convert("YCbCr")), "YBR_FULL", 8)
    scan.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.allclose(picture(tmp_path, 3) * 255, BANDS[:3] >> 8, atol=3)


def test_a_dicom_compression_without_a_decoder_is_not_called_damage(tmp_path):
    """pylibjpeg 41."""
    save_dicom(tmp_path / "a.dcm", BANDS[0])
    scan = pydicom.dcmread(tmp_path / "a.dcm")
    scan.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    scan.PixelData = pydicom.encaps.encapsulate([b"\xff\xd8\xff\xd9"])
    scan.save_as(tmp_path / "a.dcm")
    with pytest.raises(fv.FeatvizError, match="pip install pylibjpeg"):
        picture(tmp_path, 1)


@pytest.mark.parametrize(
    "extra",
    [
        (random.getstate(), np.random.get_state(), torch.get_rng_state(), np.random.default_rng()),
        functools.partial(torch.optim.Adam, lr=0.1),
    ],
    ids=["transformers 40500", "gluonts 3269"],
)
def test_training_state_beside_the_weights(tmp_path, extra):
    state = Small().state_dict()
    torch.save({"model": state, "extra": extra}, tmp_path / "a.pt")
    assert same(load(tmp_path / "a.pt"), state)


def test_classes_that_a_dataset_numbers_its_own_way(root):  # noqa: F811
    """ImageNetV2 10."""

    class Renumbered(ImageFolder):
        def find_classes(self, _directory):
            return ["bär", "cat"], {"bär": 1, "cat": 0}

    assert labelled(Renumbered(root)) == WANTED


def test_labels_that_a_target_transform_changes(root):  # noqa: F811
    """torchvision 8199."""
    assert (
        labelled(ImageFolder(root, target_transform=lambda x: 1 - x), labels=["cat", "bär"])
        == WANTED
    )


def test_joined_datasets_keep_their_classes(root, tmp_path):  # noqa: F811
    """torchvision 475."""
    (tmp_path / "more/dog").mkdir(parents=True)
    Image.new("L", (8, 8), 33).save(tmp_path / "more/dog/e.png")
    both = ConcatDataset([ImageFolder(root), ImageFolder(tmp_path / "more")])
    assert labelled(both) == WANTED | {33: "dog"}


@pytest.mark.parametrize("report", ["pytorch-grad-cam 426", "pytorch-grad-cam 511"])
def test_tokens_of_an_input_that_is_not_square(report):
    if report.endswith("426"):
        model, layer = (
            torchvision.models.SwinTransformer([4, 4], 12, [2], [2], [2, 2]),
            "features.1.1.norm2",
        )
    else:
        options = {"embed_dim": 12, "depth": 2, "num_heads": 2, "dynamic_img_size": True}
        model, layer = (
            timm.create_model(
                "vit_small_patch14_reg4_dinov2", patch_size=4, img_size=16, **options
            ),
            "blocks.1.norm1",
        )
    photos = torch.full((2, 3, 16, 64), 0.5)
    photos[0, :, 8:12, 52:56] = torch.rand(3, 4, 4) * 0.5
    net = wrap(model, (3, 16, 64))
    maps = []
    fv.exemplars(net, fv.custom(layer, lambda x: maps.append(x) or x.mean()), photos)
    assert maps[0].shape[2:] == (4, 16)
    assert divmod((maps[0] - maps[1]).norm(dim=1).argmax().item(), 16) == (2, 13)
