"""The image processors of transformers that are understood, with what a file may leave out.

Only the reference tests have transformers, and they check each of these against its own class.
"""

from collections.abc import Mapping
from typing import NamedTuple


class ProcessorClass(NamedTuple):
    name: str  # without `ImageProcessor`
    model_types: str  # those in a config.json that mean this class, between spaces
    defaults: Mapping[str, object]
    skipped: str = ""  # the usual steps that it never takes, whatever the file says
    is_square: bool = True  # a size that is one number is both sides, and not the shorter one


_BILINEAR, _BICUBIC = 2, 3
_STEPS = {"do_resize": True, "do_rescale": True, "do_normalize": True}
_HALF = _STEPS | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = _STEPS | {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = _STEPS | {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def _with(
    base: Mapping[str, object], resample: int, size: object, crop: int = 0, **others: object
) -> dict[str, object]:
    cropping = {"do_center_crop": True, "crop_size": crop} if crop else {}
    return {**base, "resample": resample, "size": size, **cropping, **others}


_CLIP = _with(_OPENAI, _BICUBIC, 224, 224)
_MOBILENET = _with(_HALF, _BILINEAR, 256, 224)
_DETR = _with(_IMAGENET, _BILINEAR, 800, max_size=1333, do_pad=True)
_NO_CROP, _NO_PAD, _NEITHER = "do_center_crop", "do_pad", "do_center_crop do_pad"

_CLASSES = [
    ProcessorClass(
        "Beit", "beit data2vec-vision", _with(_HALF, _BICUBIC, 224, crop_size=224), _NO_PAD
    ),
    ProcessorClass("Bit", "bit dinov2 focalnet hiera pixio", _CLIP, is_square=False),
    ProcessorClass("Blip", "blip blip-2 instructblip", _with(_OPENAI, _BICUBIC, 384)),
    ProcessorClass("ChineseCLIP", "chinese_clip", _CLIP, is_square=False),
    ProcessorClass("CLIP", "clip aimv2 altclip git groupvit metaclip_2", _CLIP, is_square=False),
    ProcessorClass("ConditionalDetr", "conditional_detr", _DETR, _NO_CROP, is_square=False),
    ProcessorClass(
        "ConvNext",
        "convnext convnextv2 cvt regnet resnet",
        _with(_HALF, _BICUBIC, 384, crop_pct=0.875),
        _NO_PAD,
        is_square=False,
    ),
    ProcessorClass("DeformableDetr", "deformable_detr lw_detr", _DETR, _NO_CROP, is_square=False),
    ProcessorClass("DeiT", "deit", _with(_HALF, _BICUBIC, 256, 224)),
    ProcessorClass("Detr", "detr table-transformer", _DETR, _NO_CROP, is_square=False),
    ProcessorClass("DINOv3ViT", "dinov3_vit", _with(_IMAGENET, _BILINEAR, 224), _NO_PAD),
    ProcessorClass("DPT", "dpt depth_anything", _with(_HALF, _BICUBIC, 384), _NO_CROP),
    ProcessorClass(
        "EfficientNet",
        "efficientnet align",
        _with(_HALF, _BICUBIC, 346, crop_size=289, include_top=True),
        _NO_PAD,
    ),
    ProcessorClass(
        "GroundingDino", "grounding-dino mm-grounding-dino", _DETR, _NO_CROP, is_square=False
    ),
    ProcessorClass("Levit", "levit", _with(_IMAGENET, _BICUBIC, 224, 224), is_square=False),
    ProcessorClass("MobileNetV1", "mobilenet_v1", _MOBILENET, is_square=False),
    ProcessorClass("MobileNetV2", "mobilenet_v2", _MOBILENET, _NO_PAD, is_square=False),
    ProcessorClass(
        "MobileViT",
        "mobilevit mobilevitv2",
        _with(_HALF, _BICUBIC, 224, 256, do_flip_channel_order=True),
        "do_normalize do_pad",
        is_square=False,
    ),
    ProcessorClass("OwlViT", "owlvit", _with(_OPENAI, _BICUBIC, 768, crop_size=768)),
    ProcessorClass(
        "PoolFormer",
        "poolformer",
        _with(_IMAGENET, _BICUBIC, 224, 224, crop_pct=0.9),
        is_square=False,
    ),
    ProcessorClass("Pvt", "pvt pvt_v2", _with(_IMAGENET, _BICUBIC, 224)),
    ProcessorClass(
        "RTDetr",
        "rt_detr deimv2",
        _with(_IMAGENET, _BILINEAR, [640, 640], do_normalize=False),
        _NO_CROP,
        is_square=False,
    ),
    ProcessorClass(
        "Sam",
        "sam sam_hq",
        _with(_IMAGENET, _BILINEAR, {"longest_edge": 1024}, do_pad=True, pad_size=1024),
    ),
    ProcessorClass("Segformer", "segformer upernet", _with(_IMAGENET, _BILINEAR, 512), _NEITHER),
    ProcessorClass("Siglip", "siglip", _with(_HALF, _BICUBIC, [224, 224]), is_square=False),
    ProcessorClass(
        "ViT",
        "vit clipseg dinat ijepa mgp-str swiftformer swin swinv2 trocr vit_mae vit_msn",
        _with(_HALF, _BILINEAR, 224),
    ),
    ProcessorClass("Yolos", "yolos", _DETR, _NO_CROP, is_square=False),
]

BY_NAME = {each.name: each for each in _CLASSES}
BY_MODEL_TYPE = {kind: each for each in _CLASSES for kind in each.model_types.split()}
# For a file whose class nothing names: what all classes do with the keys that it has.
UNNAMED = ProcessorClass("", "", {"do_rescale": True})
