"""How files become numbers and classes is decided once, and holds for all that reads them."""

import unicodedata
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

import featviz as fv
from featviz.features.describe.describer import Describer
from tests.images.test_photos import read
from tests.nets import save_describer, wrap

pytestmark = pytest.mark.filterwarnings("ignore:.*(as white|skipped|left out)")
TINTS = ([0, 0, 150], [150, 0, 0])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Colours(nn.Sequential):
    """Class 0 is blue and class 1 is red. A dark photo gives neither a lead, so it is class 0."""

    def __init__(self):
        head = nn.Linear(3, 2, bias=False)
        head.weight.data = torch.tensor([[-9.0, 0, 9], [9, 0, -9]])
        super().__init__(nn.Threshold(0.3, 0), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def colours(**options):
    return wrap(Colours(), (3, 8, 8), range=(0, 1), **options)


def save(root, names=("blue", "red"), gain=None, count=4, tints=TINTS):
    """With a `gain`, as TIFFs of 16 bits."""
    random = np.random.default_rng(len(root))
    for name, tint in zip(names, tints, strict=False):
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            values = (random.integers(0, 70, (8, 8, 3)) + tint).astype("u1")
            if gain:
                tifffile.imwrite(f"{root}/{name}/{number}.tif", values.astype("u2") * gain)
            else:
                Image.fromarray(values).save(f"{root}/{name}/{number}.png")
    return root


def validated(cli, *keys, ok=True):
    model = f"model={__name__}:Colours", "weights=none", "input.shape=[3,8,8]", "input.range=[0,1]"
    return cli(*model, "task=evaluate", "images=train", "validation=val", *keys, ok=ok).text


def page():
    return next(Path("outputs").glob("*/evaluate-*/index.html")).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("names", "tints", "said"),
    [
        (("blue", "Red"), TINTS, "100.0% of 8"),
        (("red",), TINTS[1:], "100.0% of 4"),
        (("red", "blue"), TINTS, "gets 0.0% of 8"),  # labelled wrongly
        (("yellow", "red"), TINTS, "The photos have: yellow"),
    ],
)
def test_validation_classes_are_matched_by_name(cli, names, tints, said):
    save("train"), save("val", names, tints=tints)
    assert said in validated(cli, ok="%" in said)


@pytest.mark.parametrize("name", ["rosé", unicodedata.normalize("NFD", "rosé"), "1"])
def test_a_folder_of_one_class_is_evaluated(name):
    net = colours(labels=["blue", "rosé"])
    assert fv.evaluate(net, save("one", [name], tints=TINTS[1:])).accuracy == 1
    assert fv.evaluate(net, save("wrong", [name])).accuracy == 0


def test_a_lone_folder_that_is_no_class_is_named():
    with pytest.raises(fv.FeatvizError, match="The photos have: green"):
        fv.evaluate(colours(labels=["blue", "red"]), save("one", ["green"]))


def test_a_hot_pixel_in_either_set_decides_nothing(cli):
    for root in (save("train", gain=16), save("val", gain=16)):
        values = tifffile.imread(f"{root}/red/0.tif")
        values[3, 3] = 65535
        tifffile.imwrite(f"{root}/red/0.tif", values)
    assert "100.0% of 8" in validated(cli)
    assert "0 as black and 4095 as white" in page()


def test_sets_of_different_depths_are_refused(cli):
    save("train", gain=16), save("val", gain=257)
    assert "aren't on one scale" in validated(cli, ok=False)


def test_the_page_counts_the_photos_that_were_left_out(cli):
    save("train"), save("val")
    Path("val/notes.txt").write_text("not a photo")
    whole = Path("val/red/0.png").read_bytes()
    Path("val/red/0.png").write_bytes(whole[:100])
    said = "leaves out 1 of 8 photos in “val” (damaged)"
    assert said in validated(cli) and said in page()
    fv.evaluate(colours(), "val").save("alone.html")
    assert said in Path("alone.html").read_text(encoding="utf-8")
    Path("val/red/0.png").write_bytes(whole)
    assert "leaves out" not in validated(cli) + page()


@pytest.mark.parametrize(
    "above", ["Details,,Values\nfile,label,width", "Photo,Facts,Size\nfile,class,width"]
)
def test_names_of_groups_above_a_table_are_not_its_headings(above):
    rows = [f"{x},{x.parent.name},8" for x in Path(save("train")).glob("*/*")]
    Path("table.csv").write_text("\n".join([above, *rows]))
    assert fv.evaluate(colours(labels=["blue", "red"]), "table.csv").accuracy == 1


@pytest.mark.parametrize(("white", "share"), [(2000, 0.5), (4000, 0.25)])
def test_the_describer_sees_what_the_model_saw(cli, monkeypatch, white, share):
    """Each photo has a bright left end, which a central square would cut off."""
    save_describer("describer")
    Path("words.txt").write_text("cat\nbrick\nsky")
    Path("deep").mkdir()
    for number in range(30):
        values = np.full((8, 32), number, "u2")
        values[:, :8] = 1000
        tifffile.imwrite(f"deep/{number}.tif", values)
    seen, passed = [], Describer._passed
    monkeypatch.setattr(Describer, "_passed", lambda x, y: seen.extend(y) or passed(x, y))
    net = wrap(nn.Sequential(nn.AvgPool2d(2)), (1, 8, 8), range=(0, white), crop="squash")
    found = fv.exemplars(net, fv.channel("0"), "deep", out="outputs")
    cli("task=describe", "describer=describer", "words=words.txt")
    assert [float(x[0, 0, 0]) for x in seen] == pytest.approx([share] * 30, abs=0.01)
    fv.describe(found, "words.txt", describer="describer")
    assert len(seen) == 30  # the same pixels, from the cache


def test_words_are_found_where_no_cache_can_be_written(monkeypatch):
    save_describer("describer")
    Path("file").touch()
    monkeypatch.setenv("FEATVIZ_CACHE", "file/cache")
    describer = Describer("describer", ["cat", "sky"])
    assert (describer.of_pictures([torch.ones(3, 8, 8)]) @ describer.vectors.T).shape == (1, 2)


def item(**tags):
    part = pydicom.Dataset()
    part.update(tags)
    return part


def rescaling(intercept):
    transformation = item(RescaleSlope=1, RescaleIntercept=intercept)
    return item(PixelValueTransformationSequence=[transformation])


def dicom(values, bits=16, kind="MONOCHROME2", **tags):
    scan = item(SOPClassUID=pydicom.uid.CTImageStorage)
    scan.set_pixel_data(values, kind, bits)
    scan.update(tags)
    scan.save_as("a.dcm", enforce_file_format=True)
    return "a.dcm"


def test_dicom_values_are_those_that_the_file_defines():
    table = item(LUTDescriptor=[2, 1024, 16])
    table.add_new("LUTData", "US", [7, 9])
    for tags, wanted in [
        ({}, [1024, 1024]),
        ({"RescaleSlope": 2, "RescaleIntercept": -1024.5}, [1023.5, 1023.5]),
        ({"SharedFunctionalGroupsSequence": [rescaling(-1024)]}, [0, 0]),
        ({"PerFrameFunctionalGroupsSequence": [rescaling(-1024), rescaling(-24)]}, [0, 1000]),
        ({"ModalityLUTSequence": [table]}, [7, 7]),
    ]:
        file = dicom(np.full((2, 4, 4), 1024, "u2"), 12, **tags)
        (photo,) = read(file, (1, 2, 4, 4), ends=(-1000, 3000))
        assert (photo.picture[0, :, 0, 0] * 4000 - 1000).tolist() == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize(
    ("value", "bits", "kind", "share"),
    [
        (16383, 14, "MONOCHROME2", 1),
        (16383, 16, "MONOCHROME2", 0.25),
        (16383, 14, "MONOCHROME1", 0),
        (819, 12, "MONOCHROME2", 0.2),
    ],
)
def test_white_in_a_dicom_file_is_the_top_of_its_stored_bits(value, bits, kind, share):
    (photo,) = read(dicom(np.full((4, 4), value, "u2"), bits, kind), (1, 4, 4))
    assert float(photo.picture.mean()) == pytest.approx(share, abs=1e-3)


def test_a_12_bit_jpeg_without_its_decoder_is_not_called_damaged():
    with pytest.raises(fv.FeatvizError, match="pip install pylibjpeg"):
        read(Path(pydicom.__file__).parent / "data/test_files/JPGExtended.dcm", (1, 8, 8))
