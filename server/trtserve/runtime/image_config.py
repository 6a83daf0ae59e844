"""Checks `images` against a model's inputs, and settles what it leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtserve.config.fields import suggest
from trtserve.config.images import ImageConfig
from trtserve.config.model import ModelConfig
from trtserve.config.options import Preprocess
from trtserve.errors import ConfigError, Fault
from trtserve.profiles import Profile
from trtserve.tensors import DTYPES, FLOAT_DATATYPES, Shape
from trtserve.views import ImageInput, TensorView, View

_CHANNEL_COUNTS = {"rgb": 3, "bgr": 3, "grey": 1}


def with_images(
    view: View, config: ModelConfig, profiles: Sequence[Profile], faults: list[Fault]
) -> View:
    images = {}
    for name, image in config.images.items():
        try:
            if name not in view.inputs:
                raise _fault(None, f"the model has no such input. {suggest(name, [*view.inputs])}")
            fused = config.options.fuse_preprocess.get(name)
            images[name] = _settle(image, view.inputs[name], profiles, fused)
        except ConfigError as error:
            faults += [(("images", name, *keys), text) for keys, text in error.faults]
    return replace(view, images=images) if images else view


def _fault(key: str | None, text: str) -> ConfigError:
    return ConfigError.at(((key,) if key else (), text))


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
    shape = _fixed_sizes(tensor, profiles)
    axes = _axis_letters(image, shape, fused)
    sizes = dict(zip(axes, shape, strict=True))
    has = f"the input's shape is {shape}, read as {axes.upper()}"

    channels = image.channels or ("grey" if sizes.get("c", 1) == 1 else "rgb")
    count = _CHANNEL_COUNTS[channels]
    if sizes.get("c", 1) not in (count, -1):
        key = "channels" if sizes.get("c") in (1, 3) else "layout"
        raise _fault(key, f"{channels} has {count} channel{'s' * (count > 1)}, and {has}")
    height, width = image.size or (sizes["h"], sizes["w"])
    if min(height, width) < 1:
        raise _fault("size", f"is needed, as [height, width]: {has}")
    if sizes["h"] not in (height, -1) or sizes["w"] not in (width, -1):
        raise _fault("size", f"got the height {height} and the width {width}, and {has}")
    sizes |= {"c": count, "h": height, "w": width}
    row_shape = tuple(sizes[axis] for axis in axes if axis != "n")
    _require_profile(tensor, profiles, row_shape)

    gains, biases = _normalisation(image, spec.datatype, count, fused)
    return ImageInput(
        datatype=spec.datatype,
        row_shape=row_shape,
        has_rows="n" in axes,
        fixed_rows=max(spec.wire_shape[0], 0) if "n" in axes else 1,
        height=height,
        width=width,
        channels=channels,
        layout="nhwc" if axes.endswith("c") else "nchw",
        resize=image.resize,
        crop_share=image.crop_share,
        interpolation=image.interpolation,
        fill=image.fill,
        background=image.background,
        gains=gains,
        biases=biases,
        max_pixels=image.max_pixels,
    )


def _fixed_sizes(tensor: TensorView, profiles: Sequence[Profile]) -> list[int]:
    """Its shape, with the axes on which all profiles agree to one size."""
    shape = tensor.spec.wire_shape
    ranges = [each.ranges[tensor.spec.name] or () for each in profiles]
    if tensor.model_shape is None and all(len(each) == len(shape) for each in ranges):
        for axis, bounds in enumerate(zip(*ranges, strict=True)):
            ends = {end for each in bounds for end in each or (-1,)}
            if shape[axis] == -1 and len(ends) == 1:
                shape[axis] = ends.pop()
    return shape


def _axis_letters(image: ImageConfig, shape: list[int], fused: Preprocess | None) -> str:
    """Such as nchw, hwc, or nhw for grey pictures with no axis for their channel."""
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


def _normalisation(
    image: ImageConfig, datatype: str, count: int, fused: Preprocess | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """For each channel, the gain and the bias that a level of 0 to 255 gets."""
    for key, values in (("mean", image.mean), ("std", image.std)):
        if len(values) not in (1, count):
            each = f", or one for each of {count} channels" * (count > 1)
            raise _fault(key, f"has {len(values)} numbers, expected one{each}")
    is_fused = fused and (fused.scale != 1 or any(fused.mean) or set(fused.std) != {1})
    if datatype == "UINT8" or is_fused:
        _require_no_more(image, fused)
        return (1.0,) * count, (0.0,) * count
    std = np.broadcast_to(image.std, count)
    gains, biases = (image.scale or 1 / 255) / std, -np.array(image.mean) / std
    with np.errstate(over="ignore"):
        ends = np.array([biases, biases + 255 * gains]).astype(DTYPES[datatype])
    if not np.isfinite(ends).all():
        raise _fault(None, f"scale, mean and std give values beyond {datatype}")
    return tuple(gains.tolist()), tuple(biases.tolist())


def _require_no_more(image: ImageConfig, fused: Preprocess | None) -> None:
    """The levels go in as they are. A key may say so, or repeat what is fused."""
    for key, neutral in (("scale", 1), ("mean", 0), ("std", 1)):
        given = np.array(getattr(image, key) or neutral)
        done = np.array(getattr(fused, key) if fused else neutral)
        if (given == neutral).all() or np.allclose(given, done, rtol=1e-4, atol=0):
            continue
        if fused:
            text = f"differs from that of options.fuse_preprocess, {done.tolist()}. Give it there"
        else:
            text = "the input is UINT8, which takes the levels as they are. Leave this out"
        raise _fault(key, text)
