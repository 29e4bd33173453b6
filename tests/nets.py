"""Tiny networks whose right answers are known on paper. The command line loads them from here."""

import collections
import json
import logging
import string
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

import featviz as fv

# The default method on the true gradient, with a shallow recipe that is gentle enough to settle.
TRUE_GRADIENT = {"defaults": ["pyramid"], "soft_gates": 0, "branches": 1, "centre": 0}
TRUE_GRADIENT["when"] = {"shallow": {"rate": 0.38, "decay": 0.8}}


class Made(nn.Module):
    """Named parts, and a forward function `(self, x)`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def colours(bias=0.0, gain=1.0):
    """A 1×1 convolution whose channels are red, green and blue, each less half of the others."""
    conv = nn.Conv2d(3, 3, 1)
    with torch.no_grad():
        conv.weight.copy_(gain * (1.5 * torch.eye(3) - 0.5)[..., None, None])
        conv.bias.fill_(bias)
    return conv


def palette():
    return nn.Sequential(colours())


def wrap(module, shape=(3, 16, 16), **options):
    return fv.Network(module, shape, **{"device": "cpu", "precision": "fp32"} | options)


def draw(net, layer, channel=0, steps=12, **options):
    return fv.render(net, fv.channel(layer, channel), steps=steps, **options)[0]


def output_of(module, name, inputs):
    """A layer's output, read the slow and obvious way."""
    kept = []
    hook = module.get_submodule(name).register_forward_hook(lambda *x: kept.append(x[2].clone()))
    with hook, torch.no_grad():
        module.eval()(inputs)
    return kept[0]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.norm.running_mean.normal_(0, 0.1)
        self.norm.running_var.uniform_(0.2, 0.6)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.relu(y)


class Small(nn.Module):
    def __init__(self, classes=5, width=6):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 3, padding=1)
        self.block = Block(width)
        self.conv2 = nn.Conv2d(width, 8, 3, stride=2, padding=1)
        self.fc = nn.Linear(8, classes)

    def forward(self, x):
        x = self.conv2(self.block(F.relu(self.conv1(x - 0.5))))
        return self.fc(F.relu(x).mean((2, 3)))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu1 = nn.Conv2d(3, 6, 5), nn.ReLU()
        self.conv2, self.relu2 = nn.Conv2d(6, 16, 5), nn.ReLU()
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = F.max_pool2d(self.relu1(self.conv1(x)), 2)
        x = F.max_pool2d(self.relu2(self.conv2(x)), 2).view(-1, 400)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


class M7(nn.Module):
    """A handwriting classifier with functional ReLUs and dropout that ignores eval mode."""

    def __init__(self):
        super().__init__()
        widths = [1, 64, 128, 256, 512, 512]
        for index in range(1, 6):
            setattr(self, f"conv{index}", nn.Conv2d(*widths[index - 1 : index + 1], 3, padding=1))
        self.fc1, self.fc2 = nn.Linear(8192, 1024), nn.Linear(1024, 200)

    def forward(self, x):
        for index in range(1, 6):
            x = F.relu(getattr(self, f"conv{index}")(x))
            x = x if index == 4 else F.max_pool2d(x, 2)
        x = F.relu(self.fc1(F.dropout(x.view(-1, 8192))))
        return F.log_softmax(self.fc2(F.dropout(x)), dim=1)


class Tokens(nn.Module):
    """4 patches, 2 special tokens and 6 features, so the token and feature axes look alike."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embed = nn.Conv2d(3, 6, 8, stride=8)
        self.special = nn.Parameter(torch.randn(1, 2, 6) * 5)
        self.entry = nn.Identity()
        self.attn = nn.MultiheadAttention(6, 2, batch_first=batch_first)
        self.mlp = nn.Sequential(nn.Linear(6, 6), nn.GELU())
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        x = torch.cat([self.special.expand(len(x), -1, -1), self.embed(x).flatten(2).mT], 1)
        x = self.entry(x if self.batch_first else x.transpose(0, 1))
        x = self.mlp(x + self.attn(x, x, x)[0])
        return self.head(x[:, 0] if self.batch_first else x[0])


def three_heads():
    """Patches under `nn.MultiheadAttention`, whose heads have four features each."""

    def run(self, x):
        tokens = self.patches(x).flatten(2).mT
        return self.attention(tokens, tokens, tokens)[0]

    attention = nn.MultiheadAttention(12, 3, batch_first=True)
    return Made(run, patches=nn.Conv2d(3, 12, 4, 4), attention=attention).eval()


def numbered():
    """Layers named 0.1, 0.10, 3, 7_1 and 71, each with another number of channels."""
    inner = nn.Sequential(*[nn.Conv2d(3 + i, 4 + i, 1) for i in range(11)])
    model = nn.Sequential(inner, nn.Identity(), nn.Identity(), nn.Conv2d(14, 2, 1))
    model.add_module("7_1", nn.Conv2d(2, 7, 1))
    model.add_module("71", nn.Conv2d(7, 9, 1))
    return model


def places(side, angle):
    """How far each pixel of a square lies along an angle, and to the left of it, as it is seen."""
    right = torch.arange(side) - (side - 1) / 2
    right, up, turn = right[None], -right[:, None], torch.tensor(float(angle)).deg2rad()
    return right * turn.cos() + up * turn.sin(), up * turn.cos() - right * turn.sin()


def gabor(side, angle, period, phase):
    along, across = places(side, angle)
    envelope = (-(along**2 + across**2) / (2 * (side / 5) ** 2)).exp()
    wave = envelope * (2 * torch.pi * across / period + phase).cos()
    return wave - envelope * wave.sum() / envelope.sum()


def stickered(count, shares):
    """Pairs of a photo and its class. These shares of the red and the green have a blue square."""
    pictures = F.interpolate(torch.rand(count, 3, 5, 5) / 4, 32, mode="bilinear")
    for index, picture in enumerate(pictures):
        picture[index % 2] += 0.5
        if index < shares[index % 2] * count:
            top, left = 4 * torch.randint(7, (2,))
            picture[:, top : top + 8, left : left + 8] = torch.tensor([0.0, 0, 1]).view(3, 1, 1)
    return [(picture, index % 2) for index, picture in enumerate(pictures)]


def brittle():
    """Channel 0 overflows once it is strong; the other two are sound."""
    limit = torch.tensor([0.35, 9, 9]).view(3, 1, 1)

    def run(self, x):
        x = self.conv(x)
        return self.out(x + 0 * (limit - x.mean((2, 3), keepdim=True).detach()).sqrt())

    return Made(run, conv=colours(), out=nn.Identity())


def half_dead():
    conv = colours()
    conv.bias.data[1] = -100
    return nn.Sequential(conv, nn.ReLU())


HOSTILE_NAMES = ["<script>", "a/b", "=1+1", "Conv", "conv", "index", "CON", "it's"]


def hostile():
    model = nn.Sequential()
    for name in HOSTILE_NAMES:
        model.add_module(name, nn.Conv2d(3, 3, 1))
    model._modules["../x"] = Made(lambda self, x: self.fc(x.mean((2, 3))), fc=nn.Linear(3, 3))
    return model


def spread(activations):
    return activations[:, 0].var((1, 2))


def only_part(model, x):
    return model.part(x)


def chatty():
    logging.getLogger("some.library").info("a line from a library")
    return nn.Sequential(colours())


def save_describer(folder):
    """A CLIP with random weights, which reads its prompts letter by letter."""
    import transformers

    letters = [*string.ascii_lowercase, *(f"{x}</w>" for x in string.ascii_lowercase + ".")]
    vocabulary = {x: i for i, x in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 1
    text = tower | {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 1}
    vision = tower | {"image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained(
        folder
    )


class Tweaked(Small):
    """A JSON file in the working folder can change it, without a trace in its weights or code."""

    file = "tweak.json"
    batches: ClassVar = collections.deque(maxlen=1000)

    def __init__(self):
        super().__init__()
        tweak = Path(self.file)
        self.gains = json.loads(tweak.read_text()) if tweak.exists() else [1] * 8
        self.out = nn.Identity()

    def forward(self, x):
        self.batches.append(len(x))
        x = self.conv2(self.block(F.relu(self.conv1(x - 0.5))))
        parts = [part * gain for part, gain in zip(x.split(1, 1), self.gains, strict=True)]
        return self.fc(F.relu(self.out(torch.cat(parts, 1))).mean((2, 3)))


class OtherTweaked(Tweaked):
    file = "other-tweak.json"
