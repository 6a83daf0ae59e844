"""The tensors to send: from a samples file, from .npy files, or synthetic."""

import io
import math
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtserve.backends.contract import ModelFile, Recipe
from trtserve.cli.client.remote import RemoteModel
from trtserve.compiler import synthetic
from trtserve.compiler.samples import read_samples
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, InvalidRequestError
from trtserve.protocol.image_files import media_type
from trtserve.protocol.request import decode_request
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import (
    DATATYPES,
    DTYPES,
    FLOAT_DATATYPES,
    MAX_ELEMENTS,
    MAX_RANK,
    Array,
    Axis,
    Shape,
    Signature,
    TensorSpec,
    missing_batch_axis,
)
from trtserve.spec.views import TensorView, View

_MAX_SYNTHETIC_ELEMENTS = 1 << 28
_INDEX_WORDS = {"id", "ids", "idx", "index", "indexes", "indices", "label", "labels", "type"}

# For open-ended axes: the first that keeps a row small. Strided networks need a multiple of 32.
_OPEN_SIZES = (32, 8, 2)
_MAX_ROW_ELEMENTS = 1 << 20


class Inputs(NamedTuple):
    requests: list[dict[str, Array]]
    synthetic: list[str]  # the names of those that no file gave
    images: Sequence[str] = ()  # and of those that are a JPEG, PNG or WebP file

    @property
    def advice(self) -> str:
        """The hint to print after a refusal, if any input was synthetic."""
        if not self.synthetic:
            return ""
        return (
            f"\nMade up: {self.describe_synthetic()}. If the model can't take that, give --shape "
            "INPUT=1x128, INPUT=@FILE.npy or --samples FILE"
        )

    def as_sent(self, *, is_binary: bool) -> list[dict[str, Array]]:
        """Returns the requests as they are to be encoded. JSON carries an image as base64."""
        if is_binary or not self.images:
            return self.requests
        (request,) = self.requests
        return [request | {x: np.array([b64encode(request[x][0])], object) for x in self.images}]

    def describe_synthetic(self) -> str:
        return ", ".join(f"{name} {list(self.requests[0][name].shape)}" for name in self.synthetic)


class Sources(NamedTuple):
    """What the command line says of the inputs."""

    samples: Path | None
    files: Mapping[str, Path]
    shapes: Mapping[str, Shape]

    def read(self, model: RemoteModel) -> Inputs:
        if model.is_undescribed:
            return Inputs(self._as_they_are(), [])
        if self.samples:
            return Inputs(_from_samples(model, self.samples), [])
        arrays = {name: _from_file(model, name, path) for name, path in self.files.items()}
        given = {
            name: model.input(name).sizes_of(array)
            for name, array in arrays.items()
            if not (name in model.image_inputs and array.dtype.hasobject)
        }
        given |= {name: _checked(model.input(name), x) for name, x in self.shapes.items()}
        shapes = complete(model.signature, model.profiles, given)
        missing = [name for name in shapes if name not in arrays]
        arrays |= {name: _make_up(model.input(name), shapes[name]) for name in missing}
        return Inputs([arrays], missing, [name for name in self.files if name not in given])

    def _as_they_are(self) -> list[dict[str, Array]]:
        if self.samples and self.samples.suffix.lower() != ".npz":
            return _from_bodies(self.samples)
        if self.shapes or not self.files:
            raise ConfigError(
                "the server doesn't list this model's inputs. Give each as INPUT=@FILE.npy, or "
                "request bodies as JSON Lines with --samples FILE"
            )
        return [{name: _of_own_datatype(path) for name, path in self.files.items()}]


def parse_sources(
    samples: Path | None, files: Sequence[str], shapes: Sequence[tuple[str, Shape]]
) -> Sources:
    if samples and (files or shapes):
        raise ConfigError("--samples gives every input, so it can't go with --shape or INPUT=@FILE")
    paths = []
    for text in files:
        name, _, path = text.partition("=@")
        if not (name and path):
            raise ConfigError(f"got {text!r}, expected an input as INPUT=@FILE.npy")
        paths.append((name, Path(path).expanduser() if path.startswith("~/") else Path(path)))
    names = [name for name, _ in (*paths, *shapes)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"input '{repeated[0]}' is given twice")
    for each in filter(None, (samples, *(path for _, path in paths))):
        if not each.exists() or each.is_dir():
            raise ConfigError(f"{each}: there is no such file")
    return Sources(samples, dict(paths), dict(shapes))


def _from_samples(model: RemoteModel, path: Path) -> list[dict[str, Array]]:
    """Reads a samples file. Whether a profile takes a sample is for the server to say."""
    signature = model.signature
    ranges: dict[str, tuple[AxisRange | None, ...] | None] = {
        x.name: None for x in signature.inputs
    }
    if not missing_batch_axis(signature):  # an .npz is split into as few rows as the model takes
        for spec in signature.required_inputs:
            rows = min(each.row_range([spec.name], 1).start for each in model.profiles)
            others = (None,) * (len(spec.wire_shape) - 1)
            ranges[spec.name] = (AxisRange(rows, rows, MAX_ELEMENTS), *others)
    tensors = {spec.name: TensorView(spec) for spec in signature.inputs}
    recipe = Recipe(
        ModelFile(path, signature, (), {}),
        ModelConfig().model_copy(update={"samples": path}),
        (Profile("any", Strategy.USER_MANAGED, ranges),),
        View(tensors, {}, 0, limits_rows=False, changes_outputs=False),
    )
    return [sample.inputs for sample in read_samples(recipe, warns=True)]


def _from_bodies(path: Path) -> list[dict[str, Array]]:
    try:
        lines = _read(path).splitlines()
        requests = [decode_request(line, None).inputs for line in lines if line.strip()]
    except InvalidRequestError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not requests:
        raise ConfigError(f"{path}: holds no samples")
    return requests


def _of_own_datatype(path: Path) -> Array:
    array = _read_npy(path, _read(path))
    if (cast := _cast(array, DATATYPES.get(array.dtype, "BYTES"))) is None:
        raise ConfigError(f"{path}: holds {array.dtype}, for which the protocol has no datatype")
    return cast


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror or error}") from None


def _from_file(model: RemoteModel, name: str, path: Path) -> Array:
    spec, content = model.input(name), _read(path)
    if not media_type(content):
        if name in model.image_inputs and not content.startswith(np.lib.format.MAGIC_PREFIX):
            raise ConfigError(f"{path}: is not a JPEG, a PNG, a WebP or an .npy")
        return _from_npy(spec, path, content)
    if name not in model.image_inputs:
        raise ConfigError(
            f"{path}: is an image, and input '{name}' takes only tensors. List it under `images` "
            "in the model's config"
        )
    return np.array([content], object)


def _read_npy(path: Path, content: bytes) -> Array:
    try:
        array: Array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise ConfigError(
            f"{path}: is not an .npy of numbers or text: {str(error).partition(' when ')[0]}. Save "
            "it with numpy.save(FILE, array)"
        ) from None
    return array


def _from_npy(spec: TensorSpec, path: Path, content: bytes) -> Array:
    array = _read_npy(path, content)
    if not spec.admits(array.shape):
        raise ConfigError(
            f"{path}: has the shape {list(array.shape)}, and input '{spec.name}' takes "
            f"{spec.wire_shape}"
        )
    if (cast := _cast(array, spec.datatype)) is None:
        raise ConfigError(
            f"{path}: holds {array.dtype} values that input '{spec.name}', of {spec.datatype}, "
            "can't take without loss. Convert them, and save it again"
        )
    return cast


def _cast(array: Array, datatype: str) -> Array | None:
    """Converts an array, or returns None if a value would change. Floats may be rounded."""
    kind, dtype = array.dtype.kind, DTYPES[datatype]
    if datatype == "BYTES":
        if kind == "U":
            array = np.asarray(np.char.encode(array, "utf-8", "surrogatepass"))
        return array.astype(object) if kind in "SU" else None
    if datatype == "BF16" and array.dtype == np.dtype("V2"):  # as NumPy saves bfloat16
        return array.view(dtype)
    if kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if kind == "f" and datatype in FLOAT_DATATYPES:
            return cast if np.array_equal(np.isfinite(cast), np.isfinite(array)) else None
        is_same = np.array_equal(cast.astype(array.dtype), array)
        return cast if is_same and np.array_equal(cast < 0, array < 0) else None


def _checked(spec: TensorSpec, sizes: Shape) -> Shape:
    lead = f"--shape: got {list(sizes)}, and input '{spec.name}'"
    if not spec.is_shape:
        if not spec.admits(sizes) or len(sizes) > MAX_RANK:
            raise ConfigError(f"{lead} takes {spec.wire_shape}")
    elif len(sizes) != (count := math.prod(spec.wire_shape)):
        raise ConfigError(f"{lead} holds a shape of {count} values")
    elif max(sizes, default=0) > np.iinfo(DTYPES[spec.datatype]).max:
        raise ConfigError(f"{lead} holds only {spec.datatype}")
    return sizes


def _make_up(spec: TensorSpec, sizes: Shape) -> Array:
    """Makes a synthetic input, by its name. 0 is the one index that every table has.

    Ones suit masks, lengths and divisors.
    """
    if not spec.is_shape and math.prod(size or 1 for size in sizes) > _MAX_SYNTHETIC_ELEMENTS:
        raise ConfigError(
            f"input '{spec.name}' would have the shape {list(sizes)}, which is too large to make "
            "up. Give a smaller one with --shape"
        )
    words = {word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", spec.name)}
    is_mask = any("mask" in word for word in words)
    is_index = bool(words & _INDEX_WORDS) and not is_mask
    if spec.datatype in FLOAT_DATATYPES and not (is_mask or is_index):
        return np.asarray(synthetic.distinct(spec, sizes or (1,), (0, 1), 1)[0]).reshape(sizes)
    return np.array(synthetic.filled(spec, sizes, 0 if is_index else 1), order="C")


def complete(
    signature: Signature, profiles: tuple[Profile, ...], given: Mapping[str, Shape]
) -> dict[str, Shape]:
    """Adds a shape for each required input, in the first profile that takes them all.

    If none does, the server will say why. A shape tensor's values stand for its shape.
    """
    choices = [_in_profile(signature, profile, given) for profile in profiles]
    pairs = zip(profiles, choices, strict=True)
    return next((x for profile, x in pairs if profile.admits(tuple(x.items()))), choices[0])


def _in_profile(
    signature: Signature, profile: Profile, given: Mapping[str, Shape]
) -> dict[str, Shape]:
    for open_size in _OPEN_SIZES:
        chooser = _Chooser(signature, profile, given, open_size)
        made = [chooser.add(x) for x in signature.required_inputs if x.name not in given]
        if all(math.prod(shape[1:]) <= _MAX_ROW_ELEMENTS for shape in made):
            break
    return chooser.shapes


class _Chooser:
    def __init__(
        self, signature: Signature, profile: Profile, given: Mapping[str, Shape], open_size: int
    ) -> None:
        self.shapes = dict(given)
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._profile, self._given, self._open_size = profile, given, open_size
        self._has_rows = missing_batch_axis(signature) is None

    def add(self, spec: TensorSpec) -> Shape:
        ranges = self._profile.ranges[spec.name]
        if spec.is_shape:
            shape = tuple(bounds.opt if bounds else 1 for bounds in ranges or ())
        else:
            ranges = (None,) if ranges is None else ranges
            axes = (Axis(None),) * len(ranges) if spec.axes is None else spec.axes
            shape = tuple(
                self._size(spec, index, axis, bounds) if axis.size is None else axis.size
                for index, (axis, bounds) in enumerate(zip(axes, ranges, strict=True))
            )
        self.shapes[spec.name] = shape
        return shape

    def _size(self, spec: TensorSpec, index: int, axis: Axis, bounds: AxisRange | None) -> int:
        for size, other_bounds in self._counterparts(spec, index, axis):
            if bounds in (None, other_bounds) or (bounds and bounds.min <= size <= bounds.max):
                return size
        if bounds is None:
            return self._open_size if index else 1
        if self._has_rows and not index:
            return min(max(bounds.min, 1), bounds.max)
        return bounds.opt

    def _counterparts(
        self, spec: TensorSpec, index: int, axis: Axis
    ) -> Iterator[tuple[int, AxisRange | None]]:
        """Yields the sizes that an axis may have to equal.

        First come the dynamic axes of the same name, then those in the same place in an input that
        was given.
        """
        found, own_names = [], {each.name for each in spec.axes or () if each.name}
        for name, shape in self.shapes.items():
            other, ranges = self._specs[name], self._profile.ranges[name]
            if other.is_shape or other.axes is None or ranges is None:
                continue
            for place, (other_axis, size) in enumerate(zip(other.axes, shape, strict=True)):
                is_namesake = axis.name is not None and axis.name == other_axis.name
                is_beside = (
                    name in self._given
                    and place == index
                    and other.wire_shape[:index] == spec.wire_shape[:index]
                    and other_axis.name not in own_names
                )
                if other_axis.size is None and (is_namesake or is_beside):
                    found.append(((not is_namesake, place != index), size, ranges[place]))
        return ((size, bounds) for _, size, bounds in sorted(found, key=lambda each: each[0]))
