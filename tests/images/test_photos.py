"""Photos as people save them."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn

import featviz as fv
from featviz.images.photos import (
    Preparation,
    UnreadablePhoto,
    open_photo,
    prepare,
    read_photos,
    walk,
)
from featviz.store import is_own
from tests.nets import wrap

# Red and green over blue and white.
UPRIGHT = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], "uint8")
UPRIGHT = Image.fromarray(UPRIGHT.repeat(16, 0).repeat(24, 1))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    UPRIGHT.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98, subsampling=0)


def see_through(path):
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[16:, 24:] = 0
    Image.fromarray(pixels).save(path)


def profiled(path):
    UPRIGHT.save(
        path, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )


SAVERS = {
    "turned.JPG": turned,
    "turned.tiff": turned,
    "cmyk.jpg": lambda path: UPRIGHT.convert("CMYK").save(path, quality=98),
    "palette.png": lambda path: UPRIGHT.quantize(4).save(path),
    "alpha.png": see_through,
    "profile.png": profiled,
    "bad profile.png": lambda path: UPRIGHT.save(path, icc_profile=b"junk"),
    "é t é.webp": lambda path: UPRIGHT.save(path, lossless=True),
    "no suffix": lambda path: UPRIGHT.save(path, "BMP"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_photos_read_as_a_viewer_shows_them(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert np.abs(np.array(open_photo(tmp_path / name), int) - np.array(UPRIGHT)).mean() < 2


@pytest.mark.parametrize("name", ["gray.png", "gray.tif"])
def test_sixteen_bit_gray_is_scaled_and_not_clipped(tmp_path, name):
    Image.fromarray(np.array([[0, 128 * 257, 65535]], "uint16")).save(tmp_path / name)
    assert np.array(open_photo(tmp_path / name))[0, :, 0].tolist() == [0, 128, 255]


def test_other_files_are_skipped_counted_and_listed(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    UPRIGHT.save(tmp_path / "a/b/good.jpg")
    whole = (tmp_path / "a/b/good.jpg").read_bytes()
    junk = {".DS_Store": b"\0\0\0\1Bud1", "._good.jpg": b"\0\5\26\7", "notes.txt": b"hello"}
    for name, content in {**junk, "empty.png": b"", "cut.jpg": whole[:-40]}.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to(tmp_path / "itself")
    with pytest.warns(fv.FeatvizWarning, match="skipped 7 files") as caught:
        found = [
            photo.name for photo in read_photos(walk(tmp_path, is_own), (3, 8, 8), Preparation())
        ]
    assert found == ["a/b/good.jpg"]
    assert all(
        x in str(caught[0].message) for x in ("cut.jpg: damaged", "empty.png: empty", "a/loop")
    )
    with pytest.raises(fv.FeatvizError, match="no photo"):
        list(read_photos(walk(tmp_path / "notes.txt", is_own), (3, 8, 8), Preparation()))


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_before_decoding(tmp_path, side):
    UPRIGHT.save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(UnreadablePhoto, match="limit of 120,000,000 pixels"):
        open_photo(tmp_path / "huge.png")


def test_a_sliver_is_cropped_before_it_grows():
    picture = prepare(Image.new("RGB", (2_000_000, 1), "white"), (1, 224, 224), Preparation(0.875))
    assert torch.equal(picture, torch.ones(1, 224, 224))


@pytest.mark.parametrize(
    ("name", "kind", "ends", "words"),
    [
        ("a.png", "u2", (0, 4095), "0 as black and 4095 as white"),
        ("a.tif", "i2", (-1000, 1000), "-1000 as black and 1000 as white"),
        ("b.tif", "i4", (0, 255), "0 as black and 255 as white"),
    ],
)
def test_deep_images_that_would_go_black_are_stretched(tmp_path, name, kind, ends, words):
    ramp = np.tile(np.linspace(*ends, 16), (16, 1)).astype(kind)
    Image.fromarray(ramp).save(tmp_path / name)
    with pytest.warns(fv.FeatvizWarning, match=words):
        row = np.asarray(open_photo(tmp_path / name))[0, :, 0]
    assert np.allclose(row, np.linspace(0, 255, 16), atol=1)


@pytest.mark.parametrize(("kind", "levels"), [("u2", [900, 200, 3000]), ("f4", [70, 3, 500])])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_deep_images_share_one_scale(tmp_path, kind, levels, as_dataset):
    for index, level in enumerate(levels):
        Image.fromarray(np.full((8, 8), level, kind)).save(tmp_path / f"{index}.tif")
    images = [Image.open(x) for x in sorted(tmp_path.iterdir())] if as_dataset else tmp_path
    net = wrap(nn.Sequential(nn.AvgPool2d(2)), (1, 8, 8))
    with pytest.warns(fv.FeatvizWarning, match="as white"):
        (found,) = fv.exemplars(net, fv.channel("0", 0), images)
    white = 4095 if kind == "u2" else 500
    assert [photo.index for photo in found.strongest] == [2, 0, 1]
    assert found.strongest[1].activation == pytest.approx(levels[0] / white, abs=1 / 255)


@pytest.mark.parametrize("kind", ["u1", "u2"])
def test_a_min_is_white_tiff_is_read_as_it_is_shown(tmp_path, kind):
    import tifffile

    stored = np.tile(np.linspace(np.iinfo(kind).max, 0, 16), (16, 1)).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
    assert np.allclose(
        np.asarray(open_photo(tmp_path / "a.tif"))[0, :, 0], np.linspace(0, 255, 16), atol=1
    )


@pytest.mark.parametrize(("name", "words"), [("a.HEIC", "HEIC.*convert"), ("a.npy", "NumPy array")])
def test_other_formats_are_named_with_a_remedy(tmp_path, small, name, words):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(fv.FeatvizError, match=words):
        fv.exemplars(small, fv.channel("conv2"), tmp_path)


def test_workers_are_threads_and_keep_the_order(small, photos, monkeypatch):
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", None)
    found = [
        fv.exemplars(small, fv.channel("conv2"), photos, workers=n, batch_size=3) for n in (0, 3)
    ]
    assert found[0][0].strongest == found[1][0].strongest
