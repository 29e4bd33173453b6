"""The architectures that `benchmarks.architectures` checks, and how to build the unusual ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import featviz as fv

TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18
resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32 wide_resnet50_2"""
TIMM = """convnext_atto swin_tiny_patch4_window7_224 deit_tiny_distilled_patch16_224
vit_wee_patch16_reg1_gap_256 maxvit_pico_rw_256 mixer_s32_224 efficientnet_lite0 pvt_v2_b0
cait_xxs24_224 coat_lite_tiny convit_tiny crossvit_tiny_240 edgenext_xx_small efficientformer_l1
efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8 ghostnet_050 gmlp_ti16_224 levit_128s
mobilevit_xxs pit_ti_distilled_224 poolformer_s12 repvgg_a0 resmlp_12_224 resnest14d
tiny_vit_5m_224 visformer_tiny xcit_nano_12_p16_224 dla34"""
# With attention, beside those above: windowed, pooling, cascaded, linear and channel-wise kinds.
MORE_ATTENTION = """vit_tiny_patch16_224 beit_base_patch16_224 vit_small_patch16_dinov3_qkvb
swinv2_tiny_window8_256 swinv2_cr_tiny_224 coatnet_nano_rw_224 twins_svt_small davit_tiny
gcvit_xxtiny hiera_tiny_224 mvitv2_tiny nest_tiny_jx efficientvit_m0 fastvit_sa12
vit_base_patch32_siglip_256 resnet50_clip efficientformerv2_s0"""
_WITHOUT_ATTENTION = (
    "convnext mixer efficientnet fastvit_t8 ghost gmlp pool repvgg resmlp resne dla"
)
OPEN_CLIP = "ViT-S-32 RN50 coca_ViT-B-32"
# Each convolution's kernel, stride, padding and dilation.
CONVOLUTIONS = {
    "unpadded": [(5, 1, 0, 1)] * 4,
    "strided": [(4, 2, 0, 1), (3, 2, 1, 1), (3, 1, 0, 1)],
    "dilated": [(3, 1, 0, 2), (3, 1, 4, 4), (3, 2, 0, 3)],
    "oblong": [((3, 7), (1, 2), 0, 1), ((7, 3), (2, 1), (0, 4), 1), (3, 1, 0, 1)],
}
DETECTORS = """fasterrcnn_mobilenet_v3_large_320_fpn ssdlite320_mobilenet_v3_large ssd300_vgg16
retinanet_resnet50_fpn fcos_resnet50_fpn maskrcnn_resnet50_fpn"""
SEGMENTERS = "lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large fcn_resnet50"
VIDEO = "r3d_18 mc3_18 r2plus1d_18 s3d swin3d_t"

_TOWER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"intermediate_size": 80}
_VIT = _TOWER | {"image_size": 224, "patch_size": 32}
_STAGES = {"hidden_sizes": [16, 24, 40, 48], "depths": [1, 1, 1, 1]}
_SWIN = {"embed_dim": 24, "depths": [1, 2], "num_heads": [2, 3]}
_BACKBONE = {"model_type": "resnet", "embedding_size": 16, "out_features": ["stage4"]} | _STAGES
_DETR = {"backbone_config": _BACKBONE, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
_DETR |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "num_queries": 12, "num_labels": 5}
_TWO_TOWERS = {"vision_config": _VIT, "text_config": _TOWER | {"vocab_size": 99}}
_SQUARE = {"size": {"height": 224, "width": 224}}
_SMALL_DETECTOR = {"size": {"shortest_edge": 160, "longest_edge": 320}}
_SAM = _VIT | {"output_channels": 32, "mlp_dim": 80, "window_size": 4, "global_attn_indexes": [1]}

# The model's class, its config, its processor's family, and that processor's settings.
TRANSFORMERS: dict[str, tuple[str, dict[str, Any], str, dict[str, Any]]] = {
    "vit": ("ViTForImageClassification", _VIT, "ViT", {}),
    "deit": ("DeiTForImageClassificationWithTeacher", _VIT, "DeiT", {}),
    "beit": ("BeitForImageClassification", _VIT, "Beit", {}),
    "dinov2": ("Dinov2ForImageClassification", _VIT, "Bit", {}),
    "dinov2-registers": ("Dinov2WithRegistersModel", _VIT, "Bit", {}),
    "swin": ("SwinForImageClassification", _SWIN, "ViT", {}),
    "swinv2": ("Swinv2ForImageClassification", _SWIN, "ViT", {}),
    "convnext": ("ConvNextForImageClassification", _STAGES, "ConvNext", {"size": 224}),
    "resnet": ("ResNetForImageClassification", _STAGES, "ConvNext", {"size": 224}),
    "mobilenet": (
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.35},
        "MobileNetV2",
        {},
    ),
    "mobilevit": (
        "MobileViTForImageClassification",
        {"hidden_sizes": [16, 24, 32]},
        "MobileViT",
        {},
    ),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
        "EfficientNet",
        _SQUARE,
    ),
    "levit": ("LevitForImageClassification", {"depths": [1, 1, 1]}, "Levit", {}),
    "poolformer": ("PoolFormerForImageClassification", _STAGES, "PoolFormer", {}),
    "segformer": ("SegformerForSemanticSegmentation", {"depths": [1] * 4}, "Segformer", _SQUARE),
    "clip": ("CLIPModel", _TWO_TOWERS, "CLIP", {}),
    "siglip": ("SiglipModel", _TWO_TOWERS, "Siglip", {}),
    "detr": ("DetrForObjectDetection", _DETR, "Detr", _SMALL_DETECTOR),
    "yolos": (
        "YolosForObjectDetection",
        _VIT | {"image_size": [160, 160]},
        "Yolos",
        _SMALL_DETECTOR,
    ),
    "sam": (
        "SamVisionModel",
        _SAM,
        "Sam",
        {"size": {"longest_edge": 224}, "pad_size": {"height": 224, "width": 224}},
    ),
    "videomae": ("VideoMAEForVideoClassification", _VIT | {"num_frames": 4}, "VideoMAE", {}),
}


class UNet(nn.Module):
    """Two levels of Ronneberger et al. 2015, with widths that equal some of its maps' sides."""

    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.bottom = _pair(1, 16), _pair(16, 32), _pair(32, 64)
        self.up2, self.up1 = nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)
        self.join2, self.join1, self.head = _pair(64, 32), _pair(32, 16), nn.Conv2d(16, 3, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        first = self.down1(inputs)
        second = self.down2(nn.functional.max_pool2d(first, 2))
        joined = torch.cat([second, self.up2(self.bottom(nn.functional.max_pool2d(second, 2)))], 1)
        return self.head(self.join1(torch.cat([first, self.up1(self.join2(joined))], 1)))


def _pair(before: int, after: int) -> nn.Module:
    first, second = nn.Conv2d(before, after, 3, padding=1), nn.Conv2d(after, after, 3, padding=1)
    return nn.Sequential(first, nn.BatchNorm2d(after), nn.ReLU(), second, nn.ReLU())


def every_spec() -> list[str]:
    vision = " ".join([TORCHVISION, DETECTORS, SEGMENTERS, VIDEO]).split()
    specs = [f"torchvision:{x}" for x in vision] + [f"timm:{x}" for x in TIMM.split()]
    specs += ["unet", *(f"family:{x}" for x in TRANSFORMERS)]
    return list(dict.fromkeys(specs + with_readings()))


def with_readings() -> list[str]:
    plain = tuple(_WITHOUT_ATTENTION.split())
    timm = [x for x in TIMM.split() if not x.startswith(plain)] + MORE_ATTENTION.split()
    vision = "vit_b_32 swin_t swin_v2_t maxvit_t alexnet inception_v3 resnet18 squeezenet1_1"
    transformers = [x for x in TRANSFORMERS if not x.startswith((*plain, "mobilenet", "video"))]
    return [
        *(f"timm:{x}" for x in timm),
        *(f"torchvision:{x}" for x in vision.split()),
        *(f"family:{x}" for x in transformers),
        *(f"open_clip:{x}" for x in OPEN_CLIP.split()),
        *(f"convolutions:{x}" for x in CONVOLUTIONS),
    ]


def save_family(name: str, folder: Path) -> Any:
    """Save a small random model of a transformers family, and return the processor beside it."""
    import transformers

    kind, config, family, settings = TRANSFORMERS[name]
    model = getattr(transformers, kind)
    model(model.config_class(**config)).save_pretrained(folder)
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(folder)
    return processor


def load(spec: str, folder: Path) -> tuple[fv.Network, Any]:
    """The network with random weights, and its processor if it has one. Large inputs are shrunk."""
    kind, _, name = spec.partition(":")
    options: dict[str, Any] = {"device": "cpu", "precision": "fp32"}
    if kind == "unet":
        return fv.Network(UNet().eval(), (1, 64, 64), **options), None
    if kind == "convolutions":
        layers = (nn.Conv2d(16 if n else 3, 16, *x) for n, x in enumerate(CONVOLUTIONS[name]))
        return fv.Network(nn.Sequential(*layers).eval(), (3, 48, 64), **options), None
    if kind == "open_clip":
        import open_clip

        model = open_clip.create_model(name).eval()
        return fv.Network(
            model, (3, 224, 224), forward="encode_image", mean=0.5, std=0.25, **options
        ), None
    if kind == "family":
        processor = save_family(name, folder)
        return fv.load(f"hf:{folder}", **options), processor
    if name in DETECTORS.split() and not name.startswith("ssd"):
        options["model_args"] = {"min_size": 128, "max_size": 128}
        if "rcnn" in name:
            options["model_args"] |= {"rpn_post_nms_top_n_test": 20, "box_score_thresh": 0.0}
    if name in SEGMENTERS.split():
        options["shape"] = (3, 128, 128)
    if name in VIDEO.split():
        options["shape"] = (3, 16, 224, 224) if name == "s3d" else (3, 4, 64, 64)
    return fv.load(spec, weights="none", **options), None
