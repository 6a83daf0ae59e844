"""Checks `images` against a model's inputs, and fills in what it leaves out.

A key of the config comes first, then what the model's own files say, and last a default.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtserve.config.fields import suggest
from trtserve.config.images import ImageConfig
from trtserve.config.model import ModelConfig
from trtserve.config.options import Preprocess
from trtserve.errors import ConfigError, Fault
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import DTYPES, FLOAT_DATATYPES, Array, Shape, TensorSpec
from trtserve.spec.views import Framing, ImageInput, TensorView, View

_CHANNEL_COUNTS = {"rgb": 3, "bgr": 3, "grey": 1}
_MASK_NAME = "pixel_mask"  # as transformers has it
_NEUTRAL = {"scale": 1, "mean": 0, "std": 1}
Size = tuple[int, int]  # height, width

_BARS = (114, 114, 114)  # Ultralytics'


def with_images(
    view: View, config: ModelConfig, profiles: Sequence[Profile], faults: list[Fault]
) -> View:
    images = {}
    for name, image in config.images.items():
        try:
            if name not in view.inputs:
                raise _fault(None, f"the model has no such input. {suggest(name, [*view.inputs])}")
            fused = config.options.fuse_preprocess.get(name)
            settled = _settle(image, view.inputs[name], profiles, fused)
            images[name] = replace(settled, mask=_mask(view, config, settled))
        except ConfigError as error:
            faults += [(("images", name, *keys), text) for keys, text in error.faults]
    return replace(view, images=images) if images else view


def _mask(view: View, config: ModelConfig, image: ImageInput) -> TensorSpec | None:
    """Finds the input that says where a model's one picture is, among its padding."""
    if len(config.images) > 1 or _MASK_NAME in config.images or _MASK_NAME not in view.inputs:
        return None
    spec = view.inputs[_MASK_NAME].spec
    is_mask = spec.datatype != "BYTES" and len(spec.wire_shape) == 2 + image.has_rows
    return spec if is_mask else None


def _settle(
    image: ImageConfig, tensor: TensorView, profiles: Sequence[Profile], fused: Preprocess | None
) -> ImageInput:
    spec = tensor.spec
    if spec.datatype not in {*FLOAT_DATATYPES, "UINT8"} or len(spec.axes or ()) not in (3, 4):
        raise _fault(
            None,
            f"that input is {spec.datatype} {spec.wire_shape}, expected floats or UINT8, with "
            "axes for channels, height and width, and at most one more for rows",
        )
    if own := image.own:
        for key, why in own.refusals.items():
            if getattr(image, key) is None:
                raise _fault(None, f"{why}. Give {_listed(image)} here, or send tensors")
        image = image.model_copy(update={"channels": image.channels or own.channels})
    shape = _fixed_sizes(tensor, profiles)
    axes = _axis_letters(image, shape, fused)
    sizes = dict(zip(axes, shape, strict=True))
    has = f"the input's shape is {shape}, read as {axes.upper()}"

    channels = image.channels or ("grey" if sizes.get("c", 1) == 1 else "rgb")
    count = _CHANNEL_COUNTS[channels]
    if sizes.get("c", 1) not in (count, -1):
        key = "channels" if sizes.get("c") in (1, 3) else "layout"
        raise _fault(key, f"{channels} has {count} channel{'s' * (count > 1)}, and {has}")
    framing = _framing(image, (sizes["h"], sizes["w"]), has)
    height, width = framing.size or (-1, -1)
    sizes |= {"c": count, "h": height, "w": width}
    row_shape = tuple(sizes[axis] for axis in axes if axis != "n")
    _require_profile(tensor, profiles, row_shape)

    gains, biases = _normalisation(image, spec.datatype, count, fused)
    if framing.fill is None and _takes_levels(spec.datatype, fused):
        if framing.size and framing.name != "stretch":
            raise _fault(
                "fill",
                "is needed: the model's files pad with zeros after normalising, and this input "
                "takes the levels as they are",
            )
        framing = framing._replace(pads=False)
    return ImageInput(
        datatype=spec.datatype,
        row_shape=row_shape,
        has_rows="n" in axes,
        fixed_rows=max(spec.wire_shape[0], 0) if "n" in axes else 1,
        height=height,
        width=width,
        channels=channels,
        layout="nhwc" if axes.endswith("c") else "nchw",
        framing=framing,
        interpolation=image.interpolation or (own.interpolation if own else "bilinear"),
        background=image.background,
        gains=gains,
        biases=biases,
        max_pixels=image.max_pixels,
    )


def _listed(image: ImageConfig) -> str:
    """Names the keys that the config must give, since the files' own steps can't be followed."""
    assert image.own is not None
    return " and ".join(f"`{key}`" for key in image.own.refusals if getattr(image, key) is None)


def _fixed_sizes(tensor: TensorView, profiles: Sequence[Profile]) -> list[int]:
    """Returns an input's shape, with the axes fixed on which all profiles agree to one size."""
    shape = tensor.spec.wire_shape
    ranges = [each.ranges[tensor.spec.name] or () for each in profiles]
    if tensor.model_shape is None and all(len(each) == len(shape) for each in ranges):
        for axis, bounds in enumerate(zip(*ranges, strict=True)):
            ends = {end for each in bounds for end in each or (-1,)}
            if shape[axis] == -1 and len(ends) == 1:
                shape[axis] = ends.pop()
    return shape


def _axis_letters(image: ImageConfig, shape: list[int], fused: Preprocess | None) -> str:
    """Returns the input's layout, such as nchw, hwc, or nhw for grey with no channel axis."""
    if fused:  # `layout` can only describe the model behind it
        return fused.layout
    if len(shape) == 3 and image.channels == "grey" and 1 not in (shape[0], shape[2]):
        return "nhw"
    counts = [_CHANNEL_COUNTS[image.channels]] if image.channels else [3, 1]
    places = {"nchw": shape[-3], "nhwc": shape[-1]}
    layout = image.layout or _evident(places, counts) or _evident(places, [3, 1])
    if layout is None:
        raise _fault(
            "layout",
            f"the input's shape is {shape}, which doesn't show one axis of 3 channels, or of 1. "
            "Write nchw or nhwc",
        )
    return layout[-len(shape) :]


def _evident(places: Mapping[str, int], counts: list[int]) -> str | None:
    layouts = [layout for layout, size in places.items() if size in counts]
    return layouts[0] if len(layouts) == 1 else None


def _require_profile(tensor: TensorView, profiles: Sequence[Profile], row_shape: Shape) -> None:
    name, lead = tensor.spec.name, tensor.spec.wire_shape[: -len(row_shape)]
    shape = tensor.shape_for_model((*lead, *row_shape))
    for profile in profiles:
        pairs = zip(profile.ranges[name] or (), shape, strict=False)
        if all(not x or size == -1 or x.min <= size <= x.max for x, size in pairs):
            return
    taken = "; ".join(f"profile '{each.name}' takes {each.describe(name)}" for each in profiles)
    raise _fault("size", f"no profile takes the shape {list(shape)}: {taken}")


def _takes_levels(datatype: str, fused: Preprocess | None) -> bool:
    """Tells whether the input gets a picture's levels as they are, to normalise them itself."""
    is_fused = fused and (fused.scale != 1 or any(fused.mean) or set(fused.std) != {1})
    return datatype == "UINT8" or bool(is_fused)


def _normalisation(
    image: ImageConfig, datatype: str, count: int, fused: Preprocess | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns, for each channel, the gain and the bias that a level of 0 to 255 gets."""
    own, takes_levels = image.own, _takes_levels(datatype, fused)
    mean = image.mean or (own.mean if own else (0,))
    std = image.std or (own.std if own else (1,))
    for key, values in (("mean", mean), ("std", std)):
        is_given = getattr(image, key) is not None
        if len(values) not in (1, count) and (is_given or not takes_levels):
            each = f", or one for each of {count} channels" * (count > 1)
            where = f" in {own.origin}" if own and not is_given else ""
            raise _fault(key, f"has {len(values)} numbers{where}, expected one{each}")
    if takes_levels:
        _require_no_more(image, fused)
        return (1.0,) * count, (0.0,) * count
    scale, divisors = image.scale or (own.scale if own else 1 / 255), np.broadcast_to(std, count)
    with np.errstate(all="ignore"):
        gains, biases = scale / divisors, -np.array(mean) / divisors
        ends = np.array([biases, biases + 255 * gains]).astype(DTYPES[datatype])
    if not np.isfinite(ends).all():
        raise _fault(None, f"scale, mean and std give values beyond {datatype}")
    return tuple(gains.tolist()), tuple(biases.tolist())


def _require_no_more(image: ImageConfig, fused: Preprocess | None) -> None:
    """Refuses normalisation keys on an input that takes raw pixels.

    Keys that change nothing, or that repeat `fuse_preprocess`, are allowed.

    A model whose own input is UINT8 does what its files say itself. A fused one does only what
    `fuse_preprocess` says, so no step of the files may be missing there.
    """
    for key, neutral in _NEUTRAL.items():
        done = np.array(getattr(fused, key) if fused else neutral)
        if (given := getattr(image, key)) is None:
            own = image.own if fused and key not in fused.model_fields_set else None
            if own and not _is_same(wanted := np.array(getattr(own, key)), done):
                raise _fault(
                    None,
                    f"{own.origin} gives the {key} {wanted.tolist()}, and "
                    "options.fuse_preprocess has none. Give it there",
                )
            continue
        if _is_same(np.array(given), np.array(neutral)) or _is_same(np.array(given), done):
            continue
        if fused:
            text = f"differs from that of options.fuse_preprocess, {done.tolist()}. Give it there"
        else:
            text = "the input is UINT8, which takes the levels as they are. Leave this out"
        raise _fault(key, text)


def _is_same(first: Array, second: Array) -> bool:
    is_paired = 1 in (first.size, second.size) or first.size == second.size
    return is_paired and np.allclose(first, second, rtol=1e-4, atol=0)


def _fault(key: str | None, text: str) -> ConfigError:
    """Returns the error for a key of one input's `images` entry, or for the whole entry."""
    return ConfigError.at(((key,) if key else (), text))


def _framing(image: ImageConfig, sides: Size, has: str) -> Framing:
    """Returns the framing for an input with these sides, of which an open one is -1.

    `has` describes the input, for messages.
    """
    own = image.own.framing if image.own and "resize" not in image.own.refusals else None
    resize = image.resize or (own.name if own else "stretch")
    if image.crop_share not in (None, 1) and resize != "crop":
        raise _fault("crop_share", f"only `resize: crop` has one, and this is `{resize}`")
    if image.size and not _admits(sides, image.size):
        height, width = image.size
        raise _fault("size", f"got the height {height} and the width {width}, and {has}")

    if own and own.name == resize and not (resize == "crop" and image.crop_share):
        framing = _of_files(image, sides, has)
    else:
        size = sides if min(sides) > 0 else image.size or (own.size if own else None)
        if size is None or not _admits(sides, size):
            raise _fault("size", f"is needed, as [height, width]: {has}")
        framing = _of_config(resize, size, image.crop_share or 1)
    return framing._replace(fill=image.fill) if image.fill else framing


def _admits(sides: Size, size: Size) -> bool:
    return all(side in (wanted, -1) for side, wanted in zip(sides, size, strict=True))


def _of_config(resize: str, size: Size, crop_share: float) -> Framing:
    if resize == "letterbox":
        return Framing("fit", size, size, fill=_BARS)
    if resize == "crop":
        height, width = (math.floor(side / crop_share) for side in size)
        return Framing("cover", (height, width), size)
    return Framing("stretch", size, size)


def _of_files(image: ImageConfig, sides: Size, has: str) -> Framing:
    """Returns the files' own framing, scaled to another size if the config asks for one."""
    assert image.own is not None
    own, origin = image.own.framing, image.own.origin
    size = image.size or (sides if image.resize and min(sides) > 0 else own.size)
    if own.size is None:
        # A fixed input can take pictures that aren't resized: those that have its size.
        if size or (max(sides) > 0 and own.rule != "none"):
            raise _fault(
                "resize",
                f"is needed: {origin} gives each picture a size of its own, and "
                + (f"`size` is {list(size)}" if size else has),
            )
        return own
    assert size is not None
    if not _admits(sides, size):
        raise _fault("size", f"is needed: {origin} makes pictures of {list(size)}, and {has}")
    if size == own.size:
        return own
    if own.rule == "bounded":
        raise _fault("resize", f"is needed: {origin} sets bounds that are for {list(own.size)}")
    height, width = (x * new // old for x, new, old in zip(own.to, size, own.size, strict=True))
    return own._replace(to=(max(height, 1), max(width, 1)), size=size)
