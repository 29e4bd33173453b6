"""Photos as people save them."""

import struct
import threading
import zlib

import cv2
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps
from torch import nn

import featviz as fv
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import to_image
from featviz.images.preparation import Preparation, prepare
from featviz.store import is_own
from tests.nets import wrap

# Red and green over blue and white.
UPRIGHT = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], "uint8")
UPRIGHT = Image.fromarray(UPRIGHT.repeat(16, 0).repeat(24, 1))


def read(images, shape, **options):
    return list(PhotoSet(images, shape, Preparation(**options), is_own).readable())


def open_photo(path, size=(32, 48)):
    return to_image(read(path, (3, *size))[0].picture)


def mistyped(path):
    """Its maker is stored as a fraction, which Pillow fails to write again."""
    tags = struct.pack("<HHII", 0x010F, 5, 1, 38) + struct.pack("<HHII", 0x0112, 3, 1, 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + struct.pack("<III", 0, 1, 3)
    UPRIGHT.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98, subsampling=0)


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
    "mistyped.jpg": mistyped,
    "alpha.tif": see_through,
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
    assert np.array(open_photo(tmp_path / name, (1, 3)))[0, :, 0].tolist() == [0, 128, 255]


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
        found = [photo.name for photo in read(tmp_path, (3, 8, 8))]
    assert found == ["a/b/good.jpg"]
    assert all(
        x in str(caught[0].message) for x in ("cut.jpg: damaged", "empty.png: empty", "a/loop")
    )
    with pytest.raises(fv.FeatvizError, match="no photo"):
        read(tmp_path / "notes.txt", (3, 8, 8))


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_before_decoding(tmp_path, side):
    UPRIGHT.save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(fv.FeatvizError, match="limit of 120,000,000 pixels"):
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
        row = np.asarray(open_photo(tmp_path / name, (16, 16)))[0, :, 0]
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
    stored = np.tile(np.linspace(np.iinfo(kind).max, 0, 16), (16, 1)).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
    assert np.allclose(
        np.asarray(open_photo(tmp_path / "a.tif", (16, 16)))[0, :, 0],
        np.linspace(0, 255, 16),
        atol=1,
    )


@pytest.mark.parametrize(
    ("name", "words"), [("a.HEIC", "HEIC.*convert"), ("a.npz", "each as a .npy")]
)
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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "deep.tif"])
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    UPRIGHT.save(tmp_path / "a.png", exif=exif)
    tag = [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "deep.tif", np.array(UPRIGHT, "u2") * 257, extratags=tag)
    wanted = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    assert np.array_equal(open_photo(tmp_path / name, wanted.size[::-1]), wanted)


BANDS = np.random.default_rng(0).integers(5000, 65535, (5, 6, 8), "u2")


def save_dicom(path, values, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(values, tags.pop("kind", "MONOCHROME2"), 16)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)


DEEP = {
    "planes.tif": (
        5,
        lambda path, x: tifffile.imwrite(path, x, planarconfig="separate", photometric=1),
    ),
    "lzw.tif": (
        5,
        lambda path, x: tifffile.imwrite(
            path, x.transpose(1, 2, 0), planarconfig="contig", photometric=1, compression="lzw"
        ),
    ),
    "pages.tif": (5, lambda path, x: tifffile.imwrite(path, x, photometric=1, metadata=None)),
    "infrared.tif": (4, lambda path, x: tifffile.imwrite(path, x.transpose(1, 2, 0))),
    "colour.png": (3, lambda path, x: cv2.imwrite(str(path), x[::-1].transpose(1, 2, 0))),
    "first.npy": (5, np.save),
    "last.npy": (2, lambda path, x: np.save(path, x.transpose(1, 2, 0))),
    "scan.nii.gz": (1, lambda path, x: nibabel.save(nibabel.Nifti1Image(x[0], np.eye(4)), path)),
    "IM0001": (1, lambda path, x: save_dicom(path, x[0])),
    "negative.dcm": (1, lambda path, x: save_dicom(path, 65535 - x[0], kind="MONOCHROME1")),
}


@pytest.mark.parametrize("name", DEEP)
def test_all_bands_arrive_at_full_depth(tmp_path, name):
    count, save = DEEP[name]
    save(tmp_path / name, BANDS[:count])
    (photo,) = read(tmp_path, (count, 6, 8))
    assert np.allclose(photo.picture * 65535, BANDS[:count], rtol=0, atol=0.05)


def test_a_given_range_hands_the_model_the_files_own_values(tmp_path):
    stored = np.arange(48, dtype="u2").reshape(6, 8) * 40
    save_dicom(tmp_path / "ct.dcm", stored, RescaleSlope=1, RescaleIntercept=-1024)
    net = wrap(nn.Sequential(nn.AvgPool2d(1)), (1, 6, 8), range=(-1000, 400))
    (found,) = fv.exemplars(net, fv.channel("0"), tmp_path, out=tmp_path / "out")
    assert found.mean == pytest.approx((stored - 1024.0).clip(-1000, 400).mean(), abs=1e-2)
    assert (
        "-1000 as black and 400 as white" in next(tmp_path.glob("out/*/*/index.html")).read_text()
    )


def test_a_volume_a_stack_and_missing_data(tmp_path):
    nibabel.save(nibabel.Nifti1Image(BANDS, np.eye(4)), tmp_path / "a.nii")
    assert np.allclose(
        read(tmp_path / "a.nii", (1, 5, 6, 8))[0].picture[0] * 65535, BANDS, atol=0.05
    )
    np.save(tmp_path / "all.npy", BANDS[:, None])
    assert len(read(tmp_path / "all.npy", (1, 6, 8))) == 5
    values = np.array([[-9999, 0.5], [np.nan, 1]], "f4")
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    assert read(tmp_path / "a.tif", (1, 2, 2))[0].picture.flatten().tolist() == [0, 0.5, 0, 1]


@pytest.mark.parametrize("name", ["infrared.tif", "planes.tif"])
def test_no_band_is_dropped_or_taken_for_alpha(tmp_path, name):
    count, save = DEEP[name]
    save(tmp_path / name, BANDS[:count])
    with pytest.raises(fv.FeatvizError, match="bands"):
        read(tmp_path, (3, 6, 8))


def test_a_model_of_five_bands_runs_every_task_that_takes_photos(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nNet = lambda: nn.Sequential(nn.Conv2d(5, 2, 3))"
    )
    (tmp_path / "tiles").mkdir()
    for number in range(3):
        np.save(tmp_path / f"tiles/{number}.npy", np.roll(BANDS, number))
    model = "model=net.py:Net", "weights=none", "input.shape=[5,6,8]", "layer=0", "images=tiles"
    for words in (["task=exemplars"], ["task=gradients"], ["method=dream", "steps=2"]):
        assert "65535 as white" in cli(*model, *words).text
    assert {Image.open(x).size for x in tmp_path.rglob("_photos/*")} == {(8, 6)}


def test_large_images_are_decoded_by_one_thread(small, photos, monkeypatch):
    threads = set()

    def watched(*arguments):
        threads.add(threading.current_thread())
        return prepare(*arguments)

    monkeypatch.setattr("featviz.images.photos.prepare", watched)
    monkeypatch.setattr("featviz.images.photos._LARGE", 1000)
    assert fv.exemplars(small, fv.channel("conv2"), photos, workers=4)[0].count == 8
    assert threads == {threading.current_thread()}
