"""Works out what one of transformers' image processors does, from its saved settings."""

import math
from typing import Any, get_args

from trtserve.config.images import MAX_SIDE, Interpolation, Preprocessing
from trtserve.errors import ConfigError
from trtserve.repository.discovery.model_files import JsonObject
from trtserve.repository.images.classes import UNNAMED, ProcessorClass
from trtserve.spec.views import Framing

Size = tuple[int, int]  # height, width

_FILTERS: tuple[str, ...] = get_args(Interpolation)  # in the order of Pillow's numbers
_USUAL_STEPS = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_pad"}
# These change only labels and annotations, or ask for RGB, which every picture is made.
_HARMLESS_STEPS = {"do_convert_rgb", "do_convert_annotations", "do_reduce_labels"}
# Only some classes act on these, each in its own way.
_KEYS_OF_A_CLASS = ("crop_pct", "max_size", "size_divisor", "keep_aspect_ratio", "include_top")
_FORMER_KEYS = {"do_pad": "pad_and_return_pixel_mask", "do_rescale": "rescale"}
_CONVNEXT_STRETCHES_FROM = 384


class _NoSuchStepError(ConfigError):
    """The file is sound, but asks for a step that isn't made here."""


def read_processor(file: JsonObject, kind: ProcessorClass, kind_origin: str) -> Preprocessing:
    """Returns a processor's steps.

    One that can't be made is listed under the key that can replace it.
    """
    return _Processor(file, kind).steps(kind_origin)


def numbers(file: JsonObject, key: str, value: object, *, is_factor: bool) -> tuple[float, ...]:
    """Checks a key's number, or list of numbers. A factor is above zero."""
    values: list[Any] = value if isinstance(value, list) else [value]
    least = 0 if is_factor else -math.inf
    if not values or not all(
        type(x) in (int, float) and least < x and abs(x) < 1e30 for x in values
    ):
        raise file.unexpected(key, "numbers above zero" if is_factor else "numbers")
    return tuple(map(float, values))


def share(file: JsonObject, key: str, value: object) -> float:
    """Checks the share of a side that a crop keeps. timm has a few above 1."""
    if not isinstance(value, int | float) or not 0.01 <= value <= 100:
        raise file.unexpected(key, "a share, such as 0.875")
    return value


def side(file: JsonObject, key: str, value: object) -> int:
    if type(value) is not int or not 0 < value <= MAX_SIDE:
        raise file.unexpected(key, f"sides of 1 to {MAX_SIDE} pixels")
    return value


class _Processor:
    def __init__(self, file: JsonObject, kind: ProcessorClass) -> None:
        self._file = file
        self._kind = kind
        self._name = f"{kind.name}ImageProcessor" if kind.name else "an unnamed processor"

    def steps(self, kind_origin: str) -> Preprocessing:
        refusals, framing = {}, Framing("none")
        try:
            framing = self._framing()
        except _NoSuchStepError as error:
            refusals["resize"] = str(error)
        known = _USUAL_STEPS | _HARMLESS_STEPS | self._kind.defaults.keys()
        for key in self._file.given_keys():
            if key.startswith("do_") and key not in known and self._file.raw(key):
                why = str(self._file.fault(key, f"isn't a step that is known of {self._name}"))
                refusals = dict.fromkeys(("resize", "mean", "std"), why)
        resample = self._value("resample")
        if resample is not None and (type(resample) is not int or resample not in range(6)):
            raise self._file.unexpected("resample", "one of Pillow's filters, 0 to 5")
        is_flipped = self._kind.name == "MobileViT" and self._is_on("do_flip_channel_order")
        origins = {
            "kind": kind_origin,
            "resize": self._origin("size", "crop_size", "crop_pct", "pad_size"),
            "interpolation": self._origin("resample"),
            "channels": self._origin("do_flip_channel_order"),
            "scale": self._origin("rescale_factor", "do_rescale"),
            "mean": self._origin("image_mean"),
            "std": self._origin("image_std"),
        }
        return Preprocessing(
            self._file.origin,
            self._name,
            framing,
            "bilinear" if resample is None else _FILTERS[resample],
            "bgr" if is_flipped else None,
            *self._normalisation(),
            origins,
            refusals,
        )

    def _value(self, key: str) -> Any:
        value = self._file.raw(key)
        if value is None and key in _FORMER_KEYS:
            value = self._file.get(_FORMER_KEYS[key], bool)
        return self._kind.defaults.get(key) if value is None else value

    def _is_on(self, key: str) -> bool:
        self._file.get(key, bool)
        return bool(self._value(key)) and key not in self._kind.skipped.split()

    def _origin(self, *keys: str) -> str:
        given = [self._file.key_prefix + key for key in keys if self._file.raw(key) is not None]
        return f"{self._file.origin}: {', '.join(given)}" if given else f"{self._name}'s default"

    def _refusal(self, key: str, text: str) -> _NoSuchStepError:
        return _NoSuchStepError(str(self._file.fault(key, text)))

    def _numbers(self, key: str, *, is_factor: bool) -> tuple[float, ...]:
        return numbers(self._file, key, self._value(key), is_factor=is_factor)

    def _normalisation(self) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
        """Returns the scale, mean and std that its arithmetic comes to."""
        scale = 1.0
        mean: tuple[float, ...] = (0.0,)
        std: tuple[float, ...] = (1.0,)
        if self._is_on("do_rescale"):
            scale = 1 / 255
            if (factor := self._value("rescale_factor")) is not None:
                (scale,) = numbers(self._file, "rescale_factor", [factor], is_factor=True)
        if self._is_on("do_normalize"):
            mean = self._numbers("image_mean", is_factor=False)
            std = self._numbers("image_std", is_factor=True)
        if self._kind.name == "EfficientNet":
            if self._is_on("do_rescale") and self._is_on("rescale_offset"):
                mean = tuple(each + 1 for each in mean)
            if self._is_on("include_top"):  # which divides by the std once more
                again = self._numbers("image_std", is_factor=True)
                std = tuple(each * each for each in again) if self._is_on("do_normalize") else again
        return scale, mean, std

    def _framing(self) -> Framing:
        if self._kind is UNNAMED:
            self._require_plain()
        framing = self._resize() if self._is_on("do_resize") else Framing("none")
        if self._is_on("do_center_crop"):
            size = self._pair("crop_size")
            if framing.size not in (None, size):
                raise self._refusal("do_center_crop", "a second crop isn't made")
            framing = framing._replace(size=size, anchor="centre_down")
        if self._is_on("do_pad") and self._kind.name == "DPT":
            if self._value("size_divisor") not in (None, 1, framing.multiple):
                raise self._refusal("size_divisor", "padding to a multiple isn't made")
        elif self._is_on("do_pad") and self._value("pad_size") is not None:
            size = self._pair("pad_size")
            if framing.size not in (None, size):
                raise self._refusal("pad_size", "padding after a crop isn't made")
            if framing.size is None:
                framing = framing._replace(size=size, anchor="corner", fill=None)
        elif self._is_on("do_pad") and framing.size is None:
            framing = framing._replace(pads=True, fill=None)
        if framing.rule == "stretch" and framing.size is None:
            return framing._replace(size=framing.to)
        return framing

    def _require_plain(self) -> None:
        """Refuses what only the class could give a meaning to."""
        unclear = [key for key in _KEYS_OF_A_CLASS if self._file.raw(key)]
        if type(self._value("size")) is int and self._is_on("do_center_crop"):
            unclear.append("size")
        if self._value("size") is not None and self._value("do_resize") is None:
            unclear.append("size")
        if self._value("crop_size") is not None and self._value("do_center_crop") is None:
            unclear.append("crop_size")
        if unclear:
            raise self._refusal(
                unclear[0],
                "its meaning depends on the processor's class, which neither "
                "`image_processor_type` nor a config.json gives",
            )

    def _resize(self) -> Framing:
        name, size = self._kind.name, self._size("size", is_square=self._kind.is_square)
        if "CLIP" in name and self._is_on("use_square_size"):
            size = {"height": 224, "width": 224}  # the class's own, whatever the file's size is
        keys = sorted(size)
        if keys == ["height", "width"] and name != "ConvNext":
            return self._resize_to(size["height"], size["width"])
        if keys == ["shortest_edge"] and name != "DPT":
            return self._resize_shorter(size["shortest_edge"])
        if name == "Sam" and keys == ["longest_edge"]:
            return Framing("fit_up", (size["longest_edge"],) * 2)
        if name not in ("ConvNext", "DPT", "Levit", "PoolFormer", "Sam"):
            if keys == ["longest_edge", "shortest_edge"]:
                bounds = size["shortest_edge"], size["longest_edge"]
                return Framing("bounded", bounds, multiple=16 if name == "Yolos" else 1)
            if keys == ["max_height", "max_width"]:
                return Framing("fit_down", (size["max_height"], size["max_width"]))
        raise self._refusal("size", f"has the keys {keys!a}, which aren't known of {self._name}")

    def _resize_to(self, height: int, width: int) -> Framing:
        if self._kind.name == "PoolFormer":
            kept = share(self._file, "crop_pct", self._value("crop_pct"))
            to = int(height / kept), int(width / kept)
            return Framing("cover" if height == width else "stretch", to)
        if self._kind.name == "DPT":
            step = side(self._file, "ensure_multiple_of", self._value("ensure_multiple_of") or 1)
            if self._is_on("keep_aspect_ratio"):
                return Framing("nearest", (height, width), multiple=step)
            height, width = (max(round(each / step), 1) * step for each in (height, width))
            return Framing("stretch", (height, width), multiple=step)
        return Framing("stretch", (height, width))

    def _resize_shorter(self, edge: int) -> Framing:
        name, size = self._kind.name, None
        if name == "ConvNext":
            size = edge, edge
            if edge >= _CONVNEXT_STRETCHES_FROM:
                return Framing("stretch", size)
        if name in ("ConvNext", "PoolFormer"):
            edge = int(edge / share(self._file, "crop_pct", self._value("crop_pct")))
        elif name == "Levit":
            edge = int(256 / 224 * edge)
        return Framing("cover", (max(edge, 1),) * 2, size, "centre_down")

    def _size(self, key: str, *, is_square: bool) -> dict[str, int]:
        """Returns a size in the form that transformers writes today."""
        value = self._value(key)
        if isinstance(value, list) and len(value) == 2:
            value = {"height": value[0], "width": value[1]}
        elif not isinstance(value, dict) and is_square:
            value = {"height": value, "width": value}
        elif not isinstance(value, dict):
            value = {"shortest_edge": value}
            if "max_size" in self._kind.defaults:
                value["longest_edge"] = side(self._file, "max_size", self._value("max_size"))
        return {name: side(self._file, key, x) for name, x in value.items() if x is not None}

    def _pair(self, key: str) -> Size:
        size = self._size(key, is_square=True)
        if sorted(size) != ["height", "width"]:
            raise self._file.unexpected(key, "a height and a width")
        return size["height"], size["width"]
