"""Reads the inputs that a config gives: its `samples` file, and its `warmup` requests."""

import io
import logging
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.compiler.synthetic import constant
from trtserve.compiler.validation import Fitter
from trtserve.config.document import decode, read_bytes, refuse_lfs_pointer, too_large
from trtserve.config.fields import suggest
from trtserve.config.tensors import WarmupConfig, WarmupInput
from trtserve.errors import ConfigError, InvalidRequestError
from trtserve.host_limits import usable_memory_bytes
from trtserve.protocol import binary_data
from trtserve.protocol.request import decode_request
from trtserve.spec.profiles import Profile, Strategy
from trtserve.spec.tensors import (
    DTYPES,
    FLOAT_DATATYPES,
    MAX_ELEMENTS,
    MAX_RANK,
    Array,
    Sample,
    Tensors,
    TensorSpec,
    missing_batch_axis,
)
from trtserve.spec.views import TensorView, View

logger = logging.getLogger(__name__)

_MAX_LISTED_FAULTS = 5
_MAX_COUNTED_FAULTS = 1000
_MAX_SHARE_OF_MEMORY = 1 / 8  # reading them takes several times their size
# zipfile raises RuntimeError for a password, and NumPy MemoryError for a header that lies.
_ARCHIVE_ERRORS = (
    *(OSError, ValueError, EOFError, AttributeError, RuntimeError, MemoryError),
    *(zipfile.BadZipFile, zlib.error),
)

# Larger inputs aren't made: that would fill the host before the budget could refuse the run.
_MAX_ROW_BYTES = 1 << 30


def profile_chooser(recipe: Recipe) -> Callable[[Mapping[str, Array]], int]:
    """Returns a function that gives inputs their profile, and refuses as the server would."""
    fitter = Fitter.of(recipe)
    return lambda inputs: fitter.choose_profile(fitter.fit(inputs).shapes) or 0


def read_samples(recipe: Recipe, *, warns: bool = False) -> list[Sample]:
    """Reads the samples: request bodies as JSON Lines, or an .npz.

    Each must suit the model. Those outside its profiles are left out, unless all are.
    """
    if (path := recipe.config.samples) is None:
        return []
    check, choose = profile_chooser(_without_ranges(recipe)), profile_chooser(recipe)
    samples, faults, outside = [], [], []
    try:
        content = read_bytes(path, _max_bytes())
    except ConfigError as error:
        text = str(error) if path.exists() else f"{error}. Paths are relative to the config"
        raise ConfigError.at((("samples",), text)) from None
    refuse_lfs_pointer(content, path, "samples")
    is_archive = content.startswith(b"PK") or path.suffix.lower() in (".npz", ".npy")
    for place, given in _from_npz(path, content, recipe) if is_archive else _lines(path, content):
        try:
            inputs = _from_body(given, recipe) if isinstance(given, bytes) else given
            inputs = recipe.view.sequence.for_trial() | inputs if recipe.view.sequence else inputs
            check(inputs)
        except InvalidRequestError as error:
            faults.append(f"{place}: {error}")
            if len(faults) == _MAX_COUNTED_FAULTS:
                break
            continue
        try:
            samples.append(Sample(inputs, choose(inputs)))
        except InvalidRequestError as error:
            outside.append(f"{place}: {error}")
    if len(faults) > _MAX_LISTED_FAULTS:
        least = "at least " if len(faults) == _MAX_COUNTED_FAULTS else ""
        faults[_MAX_LISTED_FAULTS:] = [f"and {least}{len(faults) - _MAX_LISTED_FAULTS} more"]
    if faults or not samples:
        raise ConfigError("\n".join(faults or outside[:1]) or f"{path}: holds no samples")
    if outside and warns:
        logger.warning("%d of the samples are left out. The first is %s", len(outside), outside[0])
    return samples


def _max_bytes() -> int:
    """Returns the limit on the file's size, and on that of the arrays in it."""
    return int(usable_memory_bytes() * _MAX_SHARE_OF_MEMORY)


def _from_body(body: bytes, recipe: Recipe) -> Tensors:
    inputs = decode_request(body, None).inputs
    for name, tensor in recipe.view.inputs.items():
        if name in inputs and tensor.spec.admits(inputs[name].shape):
            inputs[name] = inputs[name].reshape(tensor.shape_for_model(inputs[name].shape))
    return inputs


def _without_ranges(recipe: Recipe) -> Recipe:
    signature = recipe.signature
    if recipe.config.options.const_shape:  # which has put the profile's sizes into the signature
        inputs = (x if x.is_shape else replace(x, axes=None) for x in signature.inputs)
        signature = replace(signature, inputs=tuple(inputs))
    profile = Profile("", Strategy.USER_MANAGED, dict.fromkeys(recipe.profiles[0].ranges))
    return Recipe(replace(recipe.file, signature=signature), recipe.config, (profile,))


def _lines(path: Path, content: bytes) -> Iterator[tuple[str, bytes]]:
    lines = decode(content, path).encode().splitlines()  # text would be split inside strings too
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    if filled and filled[0][1].lstrip().startswith(b"["):
        raise ConfigError(f"{path}: is a JSON list, expected one request body on each line")
    if filled and filled[0][1].strip() == b"{":  # one body, as an editor lays it out
        filled = [(filled[0][0], b"\n".join(lines))]
    return ((f"{path}:{number}", line) for number, line in filled)


def _from_npz(path: Path, content: bytes, recipe: Recipe) -> Iterator[tuple[str, Tensors]]:
    try:
        archive = np.load(io.BytesIO(content), allow_pickle=False)
        if (size_bytes := sum(each.file_size for each in archive.zip.infolist())) > _max_bytes():
            raise too_large(path, size_bytes, _max_bytes())
        arrays: Tensors = {name: np.asarray(archive[name]) for name in archive.files}
    except _ARCHIVE_ERRORS as error:
        cause = str(error).partition(". ")[0]  # NumPy goes on to advise loading it unsafely
        cause = "it holds one array, with no name" if isinstance(error, AttributeError) else cause
        raise ConfigError(
            f"{path}: is not an .npz of numbers or text: {cause}. Save it with "
            "numpy.savez(FILE, INPUT=array)"
        ) from None
    specs = {spec.name: spec for spec in recipe.signature.inputs}
    parts: dict[str, Sequence[Array]] = {}
    for name, array in arrays.items():
        if name not in specs:
            raise ConfigError(f"{path}: the model has no input '{name}'. {suggest(name, [*specs])}")
        array = _for_model(_cast(path, specs[name], array), recipe.view.all_inputs[name])
        parts[name] = _split(array, specs[name], recipe)
    counts = {name: len(each) for name, each in parts.items()}
    count = max(counts.values(), default=0)
    if set(counts.values()) - {1, count}:
        raise ConfigError(f"{path}: its arrays hold different numbers of samples: {counts}")
    for index in range(count):  # an array of one sample goes with all the others
        inputs = {name: each[index % len(each)] for name, each in parts.items()}
        yield f"{path}: sample {index}", inputs


def _for_model(array: Array, tensor: TensorView) -> Array:
    """Reshapes an array that is as clients send it, perhaps with an extra axis, for the model."""
    for start in (0, 1):
        if tensor.spec.admits(sent := array.shape[start:]):
            return array.reshape(array.shape[:start] + tensor.shape_for_model(sent))
    return array


def _split(array: Array, spec: TensorSpec, recipe: Recipe) -> Sequence[Array]:
    """Splits an array into samples: by an extra first axis, or into the fewest rows that run."""
    if spec.axes is not None and array.ndim == len(spec.axes) + 1:
        return [array[index, ...] for index in range(len(array))]
    rows = spec.axes[0].size if spec.axes else None
    if not missing_batch_axis(recipe.signature):
        rows = min(profile.row_range([spec.name], 1).start for profile in recipe.profiles)
    if not rows or not array.ndim or len(array) < rows:
        return [array]
    if (
        len(array) % rows
        and missing_batch_axis(recipe.signature)
        and not recipe.config.options.const_shape
    ):
        return [array]  # axis 0 is no batch, so it has the wrong shape
    return [array[start : start + rows] for start in range(0, len(array) - rows + 1, rows)]


def _cast(path: Path, spec: TensorSpec, array: Array) -> Array:
    """Converts an array to an input's datatype, or raises if its values don't fit that."""
    if spec.datatype == "BYTES" and array.dtype.kind in "SU":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    if spec.datatype != "BYTES" and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(DTYPES[spec.datatype])
        if spec.datatype in FLOAT_DATATYPES:
            if np.array_equal(np.isfinite(cast), np.isfinite(array)):
                return cast
        elif np.array_equal(cast, array):
            return cast
    raise ConfigError(
        f"{path}: '{spec.name}' holds {array.dtype} values that don't fit its datatype, "
        f"{spec.datatype}"
    )


def check_warmup(recipe: Recipe) -> None:
    for index, request in enumerate(recipe.config.warmup):
        with warmup_faults(index, request):
            warmup_inputs(recipe, request)


@contextmanager
def warmup_faults(index: int, request: WarmupConfig) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        lead = f"'{request.name}' fails: " if request.name else ""
        raise ConfigError.at((("warmup", index), f"{lead}{error}")) from None


def warmup_inputs(recipe: Recipe, request: WarmupConfig) -> tuple[int, dict[str, Array]]:
    """Returns a warm-up request's profile, and its inputs in the model's shapes."""
    view, sent = recipe.view, warmup_as_sent(recipe.view, request)
    fitter = Fitter.of(recipe, view)
    profile = fitter.choose_profile(fitter.fit(sent).shapes) or 0
    return profile, {
        x: sent[x].reshape(view.all_inputs[x].shape_for_model(sent[x].shape)) for x in sent
    }


def warmup_as_sent(view: View, request: WarmupConfig) -> dict[str, Array]:
    """Returns a warm-up request's inputs, as a client would send them."""
    sent = {}
    rows = (request.batch_size,) if view.max_batch_size else ()
    for name, given in request.inputs.items():
        known = view.all_inputs[name].spec.datatype if name in view.all_inputs else "FP32"
        try:
            row = _warmup_row(given, given.datatype or known)
        except InvalidRequestError as error:
            raise error.within(f"input '{name}'") from None
        if request.batch_size * row.size > MAX_ELEMENTS:
            raise InvalidRequestError("its batch_size is larger than any tensor")
        sent[name] = np.broadcast_to(row, (*rows, *given.dims))
    for name, first in view.sequence.for_trial().items() if view.sequence else ():
        shape = (*rows, *first.shape[len(rows) :])
        # A config.pbtxt gives a control the dims [1], whatever the model's own shape is.
        if name not in sent or sent[name].size == math.prod(shape):
            sent[name] = (
                sent[name].reshape(shape) if name in sent else np.broadcast_to(first, shape)
            )
    return sent


def _warmup_row(given: WarmupInput, datatype: str) -> Array:
    count = math.prod(given.dims)
    size_bytes = math.prod(size or 1 for size in given.dims) * DTYPES[datatype].itemsize
    if size_bytes > _MAX_ROW_BYTES or len(given.dims) >= MAX_RANK:
        raise InvalidRequestError(f"dims is {list(given.dims)}, which is too large")
    if given.file:
        try:
            with given.file.open("rb") as file:  # as in Triton, one row is taken from its start
                content = memoryview(file.read(None if datatype == "BYTES" else size_bytes))
        except OSError as error:
            raise InvalidRequestError(f"{given.file} can't be read: {error.strerror}") from None
        return binary_data.decode(content, datatype, count).reshape(given.dims)
    if datatype == "BYTES":
        return np.full(given.dims, b"", object)
    if given.data == "zero":
        return constant(datatype, given.dims, 0)
    values = np.asarray(np.random.default_rng(0).random(given.dims, np.float32))
    return np.asarray(values if datatype in FLOAT_DATATYPES else values.round(), DTYPES[datatype])
