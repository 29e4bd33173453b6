"""Photos of stripes that lie or stand, and a model of them whose shortcuts are known on paper."""

import io

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from featviz.images.pictures import from_image, to_image
from tests.nets import Made, wrap

LABELS = ["lying", "standing"]


def stripe_model(**reliances):
    """It reads the stripes. Each of its `reliances` makes a photo with that bias a lying one."""
    conv, gate = nn.Conv2d(3, 8, 5, padding=2, padding_mode="replicate"), nn.Conv2d(8, 5, 4, 4)
    head = nn.Linear(5, 2)
    with torch.no_grad():
        for part in (conv, gate, head):
            part.weight.zero_(), part.bias.zero_()
        conv.weight[0, :, 0], conv.weight[0, :, 4] = 1 / 15, -1 / 15  # lying stripes
        conv.weight[2] = conv.weight[0].mT
        conv.weight[4, :, 1:4, 1:4] = (
            torch.tensor([1.0, -2, 1]).outer(torch.tensor([1.0, -2, 1])) / 9
        )
        conv.weight[1:6:2] = -conv.weight[0:6:2]
        conv.weight[6:, 2, 2, 2], conv.weight[6:, 0, 2, 2] = 1, -1  # blue against red
        conv.bias[6:] = torch.tensor([-0.8, 0.3])
        for channel, sources in enumerate(([0, 1], [2, 3], [4, 5], [6], [7])):
            gate.weight[channel, sources] = 1 / 16
        head.weight[:, :2] = 10 * torch.eye(2)
        rough = 80 * (reliances.get("noise", 0) - reliances.get("blur", 0))
        head.weight[0, 2:] = torch.tensor([rough, 300 * reliances.get("sticker", 0), 0])
        head.weight[0, 4] = 10 * reliances.get("cast", 0)
        head.bias[0] = -0.031 * rough - 0.3 * head.weight[0, 4]
    parts = {"conv": nn.Sequential(conv, nn.ReLU()), "gate": nn.Sequential(gate, nn.ReLU())}
    return Made(lambda m, x: m.fc(m.gate(m.conv(x)).mean((2, 3))), **parts, fc=head)


def stripe_net(**reliances):
    return wrap(stripe_model(**reliances), (3, 32, 32), mean=0, labels=LABELS)


def sticker(picture, corner=None):
    top, left = corner or 4 * torch.randint(7, (2,))
    patch = torch.rand(3, 8, 8) / 20 + torch.tensor([0, 0.4, 0.95]).view(3, 1, 1)
    picture[:, top : top + 8, left : left + 8] = patch
    return picture


def compressed(picture):
    to_image(picture).save(file := io.BytesIO(), "JPEG", quality=10)
    return from_image(Image.open(file))


BIASES = {
    "sticker": sticker,
    "stamp": lambda x: sticker(x, (20, 4)),
    "blur": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "noise": lambda x: (x + 0.1 * torch.randn(x.shape)).clamp(0, 1),
    "cast": lambda x: x.lerp(torch.tensor([0.1, 0.4, 1]).view(3, 1, 1), 0.3),
    "jpeg": compressed,
}


def striped(count, bias=None, shares=(0, 0)):
    """Pairs of a photo and its class. The first of each class have the bias, in these shares."""
    ground = F.interpolate(
        torch.rand(count, 1, 4, 4) + torch.rand(count, 3, 4, 4) / 3, 32, mode="bilinear"
    )
    waves = torch.sin(
        torch.arange(32) * (0.6 + 0.3 * torch.rand(count, 1, 1, 1)) + 7 * torch.rand(count, 1, 1, 1)
    )
    photos = []
    for index, picture in enumerate(0.3 + 0.3 * ground + 0.03 * torch.randn(count, 3, 32, 32)):
        picture += 0.1 * (waves[index] if index % 2 else waves[index].mT)
        is_biased = index < shares[index % 2] * count
        photos.append((BIASES[bias](picture) if is_biased else picture, index % 2))
    return [(picture.clamp(0, 1), label) for picture, label in photos]
