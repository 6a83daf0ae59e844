"""Reads how a model's own files say that its pictures are prepared: transformers', or timm's."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from trtserve.config.images import Interpolation, Preprocessing
from trtserve.protocol.json_data import show
from trtserve.repository.discovery.model_files import (
    JsonObject,
    Location,
    find_nearest,
    local_paths,
    model_folders,
    needing_the_hub,
)
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.images.classes import BY_MODEL_TYPE, BY_NAME, UNNAMED
from trtserve.repository.images.steps import numbers, read_processor, share, side
from trtserve.spec.views import Framing

logger = logging.getLogger(__name__)

_PROCESSOR = "processor_config.json"
_PREPROCESSOR = "preprocessor_config.json"
_CONFIG = "config.json"
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_CLASS_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
_TIMM_DEFAULTS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def read_preprocessing(folders: Sequence[Location]) -> Preprocessing | None:
    """Returns the steps that the nearest folder with such files gives, or None if none has any.

    It raises if a file is wrong, or can't be read. It needs no model and no server.
    """
    for index, folder in enumerate(folders):
        # The order is transformers' own.
        file = _read([folder], _PROCESSOR).section("image_processor")
        if file.members is None:
            file = _read([folder], _PREPROCESSOR)
        if file.members is not None and file.raw("pretrained_cfg") is None:
            return _of_transformers(file, folders[index:])
        config = file if file.members else _read([folder], _CONFIG)
        if config.raw("pretrained_cfg") is not None:
            return _of_timm(config.section("pretrained_cfg"))
        if config.raw("architecture") and config.raw("input_size"):  # as timm once wrote it
            return _of_timm(config)
    return None


def with_preprocessing(source: ModelSource) -> ModelSource:
    """Returns the source with what its files say laid under each entry of its `images`."""
    images = source.config.images
    names = [name for name, image in images.items() if image.use_model_files]
    if not names:
        return source
    with needing_the_hub(f"images.{names[0]}.use_model_files"):
        if (own := read_preprocessing(model_folders(source))) is None:
            return source
    logger.info("model '%s': pictures follow %s, for %s", source.name, own.origin, own.kind)
    images = images | {name: images[name].over(own) for name in names}
    return replace(source, config=source.config.model_copy(update={"images": images}))


def preprocessing_paths(source: ModelSource) -> list[Path]:
    """Lists the files on this machine that could change its pictures, there or not."""
    if not any(image.use_model_files for image in source.config.images.values()):
        return []
    return local_paths(model_folders(source), (_PROCESSOR, _PREPROCESSOR, _CONFIG))


def _read(folders: Sequence[Location], name: str) -> JsonObject:
    return JsonObject.read(find_nearest(folders, name))


def _of_transformers(file: JsonObject, folders: Sequence[Location]) -> Preprocessing:
    """Finds the processor's class as AutoImageProcessor does, but never runs a model's code."""
    naming, key = file, next((key for key in _CLASS_KEYS if file.get(key, str)), None)
    if key is None:
        naming = _read(folders, _CONFIG)
        key = next((key for key in (_CLASS_KEYS[0], "model_type") if naming.get(key, str)), None)
    kind, why = UNNAMED, None
    if key:
        name = naming.require(key, str)
        found = BY_MODEL_TYPE.get(name) if key == "model_type" else None
        kind = found or BY_NAME.get(_CLASS_SUFFIX.sub("", name), UNNAMED)
        if kind is UNNAMED:
            why = naming.fault(key, f"the steps of {show(name)} aren't known")
    if kind is UNNAMED and not why and file.raw("auto_map"):
        why = file.fault("auto_map", "its steps are in the model's own code, which is never run")
    origin = f"{naming.origin}: {naming.key_prefix}{key}" if key else "nothing"
    if why is None:
        return read_processor(file, kind, origin)
    # Any class gives these keys the same meaning. The rest is for the config to say.
    kept = {key: file.raw(key) for key in ("resample", "do_rescale", "rescale_factor")}
    steps = read_processor(replace(file, members=kept), UNNAMED, origin)
    return replace(steps, refusals=dict.fromkeys(("resize", "mean", "std"), str(why)))


def _of_timm(file: JsonObject) -> Preprocessing:
    """Follows timm's transform for evaluation, at the size that the model was trained at."""
    values = {key: file.raw(key) or default for key, default in _TIMM_DEFAULTS.items()}
    if not isinstance(shape := values["input_size"], list) or len(shape) != 3:
        raise file.unexpected("input_size", "channels, height and width")
    _, height, width = (side(file, "input_size", each) for each in shape)
    kept = share(file, "crop_pct", values["crop_pct"])
    to = max(math.floor(height / kept), 1), max(math.floor(width / kept), 1)
    mean = numbers(file, "mean", values["mean"], is_factor=False)
    std = numbers(file, "std", values["std"], is_factor=True)

    framing, refusals = Framing("cover", to, (height, width)), {}
    if (mode := values["crop_mode"]) == "squash":
        framing = framing._replace(rule="stretch")
    elif mode == "border":
        red, green, blue = (min(max(round(255 * each), 0), 255) for each in (mean * 3)[:3])
        framing = framing._replace(rule="fit", fill=(red, green, blue))
    elif mode != "center":
        refusals["resize"] = str(file.unexpected("crop_mode", "center, squash or border"))
    if values["interpolation"] not in get_args(Interpolation):
        refusals["interpolation"] = str(file.unexpected("interpolation", "one of Pillow's filters"))

    def origin(*keys: str) -> str:
        given = [file.key_prefix + key for key in keys if file.raw(key)]
        return f"{file.origin}: {', '.join(given)}" if given else "timm's default"

    origins = {key: origin(key) for key in ("interpolation", "mean", "std")}
    origins |= {"kind": file.origin, "resize": origin("input_size", "crop_pct", "crop_mode")}
    origins |= {"channels": origin(), "scale": origin()}
    interpolation = str(values["interpolation"])
    return Preprocessing(
        file.origin, "timm", framing, interpolation, None, 1 / 255, mean, std, origins, refusals
    )
