"""Whether ViT-B/16 recognizes SigLIP's pictures of prompts: python -m benchmarks.prompts"""

from __future__ import annotations

import torch
from timm.data import ImageNetInfo

import featviz as fv
from benchmarks.scores import contact_sheet
from benchmarks.subjects import OUT, subject

if __name__ == "__main__":
    classes, vit = subject("resnet18").channels("fc", 8, 3), subject("vit")
    names = [ImageNetInfo().index_to_description(index).split(",")[0] for index in classes]
    net = fv.load("hf:google/siglip-base-patch16-224", precision="fp32")
    pictures = [x.image for x in fv.render(net, fv.text([f"a photo of a {x}" for x in names]))]
    found = (
        vit.read(vit.head, torch.stack(pictures)).topk(5).indices == torch.tensor(classes)[:, None]
    )
    print(f"{int(found.sum())} of {len(classes)} prompts are in the ViT's top 5.")
    contact_sheet([(", ".join(names), pictures)], OUT / "prompts.png", 224)
