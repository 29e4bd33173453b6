"""Folders, tables, datasets and loaders give the same photos, with the same labels."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms

import featviz as fv
from tests.nets import Made, wrap

LEVELS = {"bär/a 1.png": 10, "bär/b.png": 90, "cat/c.png": 170, "cat/d.png": 250}
WANTED = {level: name.split("/")[0] for name, level in LEVELS.items()}


@pytest.fixture
def root(tmp_path):
    for name, level in LEVELS.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (level,) * 3).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def meter(**options):
    run = lambda m, x: m.head(m.mean(x).flatten(1))  # noqa: E731
    model = Made(run, mean=nn.AdaptiveAvgPool2d(1), head=nn.Linear(3, 2))
    return wrap(model, (3, 8, 8), mean=0, **options)


def scanned(images, **options):
    return fv.exemplars(meter(**options), fv.channel("mean"), images, top=20)[0].strongest


def labelled(images, **options):
    return {round(photo.activation * 255): photo.label for photo in scanned(images, **options)}


def rows(form, heading=""):
    parts = ((name, *name.split("/")) for name in LEVELS)
    lines = (
        form.format(
            n=n,
            path=path,
            label=label,
            name=name,
            stem=name[:-4],
            cat=int(label == "cat"),
            other=int(label != "cat"),
        )
        for n, (path, label, name) in enumerate(parts)
    )
    return heading + "\r\n".join(lines)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (rows("photos/{path},{label}"), "utf-8"),
        (rows("{label};{path};", "sep=;\r\nOur photos;;\r\nClass;File;\r\n"), "utf-8-sig"),
        (rows("{name}\t{label}", "image\tlabel\r\n"), "utf-16"),
        (rows('{n},"{stem}", {label} ,"dusk, late"', ",id,species,note\r\n"), "cp1252"),
        (rows("{name},{other}.0,{cat}.0", "image,bär,cat\n"), "utf-8"),
        (rows("photos\\{label}\\{name},{cat}", "file,target\n"), "utf-8"),
    ],
)
def test_a_table_as_spreadsheets_save_it(root, text, encoding):
    (table := root.with_name("labels.csv")).write_bytes(text.encode(encoding))
    assert labelled(table, labels=["bär", "cat"]) == WANTED
    assert scanned(table)[0].name == "photos/cat/d.png"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("file,label\nx.png,cat", "no column"),
        ("file,site,rater\nb.png,north,Ann", "It has: site, rater"),
        ("b.png,cat\nb.png,dog", "both 'cat' and 'dog'"),
        ("b.png,cat\nc.png,Dog", r"(?s)photos have: Dog.*model has: bär; cat"),
    ],
)
def test_a_table_in_doubt_is_refused(root, text, words):
    root.with_name("a.csv").write_text(text)
    with pytest.raises(fv.FeatvizError, match=words):
        scanned(root.with_name("a.csv"), labels=["bär", "cat"])


def test_a_missing_photo_is_reported_and_a_new_label_is_scanned_again(root, tmp_path):
    for label in ("cat", "dog"):
        (root / "a.csv").write_text(f"gone.png,cat\ncat/c.png,{label}")
        with pytest.warns(fv.FeatvizWarning, match="gone.png: not there"):
            (found,) = fv.exemplars(
                meter(), fv.channel("mean"), root / "a.csv", out=tmp_path / "out"
            )
        assert [photo.label for photo in found.strongest] == [label]


def pairs(root, convert):
    return [(convert(image), label) for image, label in datasets.ImageFolder(root)]


def collate(items):
    return torch.stack([transforms.ToTensor()(x) for x, _ in items]), [y for _, y in items]


HOLDERS = {
    "folder": lambda root: root,
    "ImageFolder": datasets.ImageFolder,
    "loader": lambda root: data.DataLoader(
        datasets.ImageFolder(root, transforms.ToTensor()), 3, True
    ),
    "collating loader": lambda root: data.DataLoader(
        datasets.ImageFolder(root), 3, collate_fn=collate
    ),
    "arrays": lambda root: pairs(root, np.array),
    "deep arrays": lambda root: pairs(root, lambda x: np.array(x, "u2") * 257),
    "floats": lambda root: pairs(root, lambda x: np.array(x) / 255),
    "dicts": lambda root: [
        {"image": x, "label": ["bär", "cat"][y]} for x, y in pairs(root, np.array)
    ],
    "tensors": lambda root: data.TensorDataset(
        *data.default_collate(pairs(root, transforms.PILToTensor()))
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_people_hold_keeps_its_labels(root, holder):
    assert labelled(HOLDERS[holder](root), labels=["bär", "cat"]) == WANTED


def test_a_loaders_part_of_an_image_folder_keeps_its_names(root):
    loader = data.DataLoader(datasets.ImageFolder(root), sampler=data.SubsetRandomSampler([3, 1]))
    assert [(x.name, x.label) for x in scanned(loader)] == [
        ("cat/d.png", "cat"),
        ("bär/b.png", "bär"),
    ]


def test_a_single_image(root):
    image = Image.open(root / "cat/c.png")
    for one in (image, np.array(image), transforms.ToTensor()(image)):
        assert labelled(one) == {170: None}
    (result,) = fv.render(meter(), fv.layer("mean"), "dream", steps=0, size=8, images=image)
    assert result.image.mean().item() == pytest.approx(170 / 255, abs=1e-3)


def test_labels_are_matched_by_name_or_both_sides_are_listed(root):
    assert labelled(root, labels=["Cat, kitty", "BÄR"]) == WANTED
    with pytest.raises(fv.FeatvizError, match=r"(?s)photos have: bär.*model has: cat; dog"):
        scanned(root, labels=["cat", "dog"])
    with pytest.raises(fv.FeatvizError, match=r"(?s)photos have: 2.*model has: 0 \(cat\)"):
        scanned([(torch.zeros(3, 8, 8), 2)], labels=["cat", "dog"])


def test_hidden_folders_and_links_give_no_photos_and_no_classes(root):
    for hidden in (".Trash-1000", "cat/.ipynb_checkpoints", "cat/@eaDir"):
        (root / hidden).mkdir()
        Image.new("RGB", (8, 8)).save(root / hidden / "x.png")
    (root / "best").symlink_to("cat")
    (root / "bär/more").symlink_to("../cat")
    (root / "bär/same.png").symlink_to("../cat/c.png")
    with pytest.warns(fv.FeatvizWarning, match=r"(?s)3 files.*same.png: a link to 'cat/c.png'"):
        assert [x.name for x in scanned(root)] == list(LEVELS)[::-1]
    (root / "self").symlink_to("self")
    with pytest.raises(fv.FeatvizError, match="no file or folder"):
        scanned(root / "self")


class Shuffled(data.IterableDataset):
    shuffler = random.Random(0)

    def __iter__(self):
        return (torch.full((3, 8, 8), x / 20) for x in self.shuffler.sample(range(20), 20))


def test_the_photos_that_were_ranked_are_the_ones_that_are_shown(root):
    jitter = transforms.Compose([transforms.ColorJitter(0.9), transforms.ToTensor()])
    for images in (Shuffled(), datasets.ImageFolder(root, jitter)):
        (found,) = fv.exemplars(meter(), fv.channel("mean"), images, top=3)
        shown = found.load([photo.index for photo in found.strongest])[:, 0].mean((1, 2))
        assert shown.tolist() == pytest.approx([x.activation for x in found.strongest], abs=1e-5)
    own = random.Random(0)
    restless = datasets.ImageFolder(root, lambda _: torch.full((3, 8, 8), own.random()))
    with pytest.raises(fv.FeatvizError, match="random transforms"):
        fv.exemplars(meter(), fv.channel("mean"), restless)[0].load([0])


def test_a_tables_numbers_are_those_of_the_file_of_labels(root):
    (root / "a.csv").write_text("b.png,2\nc.png,1")
    net = meter(labels=["cat", "bär"])
    net.label_numbers = [1, 2]
    (found,) = fv.exemplars(net, fv.channel("mean"), root / "a.csv")
    assert [photo.label for photo in found.strongest] == ["cat", "bär"]
