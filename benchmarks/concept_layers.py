"""Which layer's concepts are drawn most clearly: python -m benchmarks.concept_layers FLOWERS

A picture is clear if it looks like its concept's own crops. SigLIP judges that: the figure is the
cosine between the picture and the mean of the crops, each less the mean of its layer's concepts.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import featviz as fv
from benchmarks import judges, planted
from benchmarks.measuring import print_table
from benchmarks.subjects import OUT, SIZE
from featviz.images.pictures import from_image

COUNT, PHOTOS, CROPS = 6, 48, 3
# Each with its layers, and whether its class of daisies is the target.
MODELS = {
    "fine-tune": (("layer2", "layer3", "layer4"), True),
    "resnet18": (("layer2", "layer3", "layer4"), True),
    "resnet50": (("conv4", "conv5"), True),
    "hf:facebook/dinov2-small": (("encoder.layer.5", "encoder.layer.8", "encoder.layer.11"), False),
    "vit": (("*.layer*.8", "*.layer*.10"), True),
}


def clarity(found: list[fv.Objective]) -> tuple[float, float]:
    """That cosine, and the share of the pictures that are nearest to their own crops."""
    rows = [[x.picture, *x.crops()[:CROPS]] for x in found]
    seen = [
        judges.embed(torch.stack([from_image(x.resize((SIZE, SIZE))) for x in y])) for y in rows
    ]
    sides = torch.stack([x[0] for x in seen]), torch.stack([x[1:].mean(0) for x in seen])
    pictures, crops = (F.normalize(side - side.mean(0)) for side in sides)
    cosines = pictures @ crops.T
    is_own = cosines.argmax(1) == torch.arange(len(found))
    return float(cosines.diagonal().mean()), float(is_own.float().mean())


if __name__ == "__main__":
    folder, rows = Path(sys.argv[1]), []
    OUT.mkdir(parents=True, exist_ok=True)
    for model in sys.argv[2:] or MODELS:
        layers, has_target = MODELS[model]
        net = planted.five_flowers(folder) if model == "fine-tune" else fv.load(model)
        kinds = ["daisy"] if has_target else planted.KINDS
        files = [x for kind in kinds for x in sorted((folder / kind).glob("*.jpg"))[: 4 * PHOTOS]]
        target = fv.channel(None, "daisy") if has_target else None
        for layer in (net.layers(pattern)[0].name for pattern in layers):
            found = fv.concepts(net, files[:: len(files) // PHOTOS], target, layer, COUNT)
            rows.append([model, layer, *clarity(found)])
            found.sheet().save(OUT / f"concepts-{model.rpartition('/')[2]}-{layer}.png")
            print(rows[-1], file=sys.stderr, flush=True)
    print_table(["Model", "Layer", "Cosine", "Matched"], rows)
