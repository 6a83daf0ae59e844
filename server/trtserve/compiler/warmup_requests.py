"""The requests that a config lists under `warmup`. Unlike made-up runs, they must succeed."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.compiler.synthetic import constant
from trtserve.compiler.validation import Fitter
from trtserve.config.tensors import WarmupConfig, WarmupInput
from trtserve.errors import ConfigError, InvalidRequestError
from trtserve.protocol import binary_data
from trtserve.spec.tensors import DTYPES, FLOAT_DATATYPES, MAX_ELEMENTS, MAX_RANK, Array

if TYPE_CHECKING:
    from trtserve.profiler.trials import TrialRunner

logger = logging.getLogger(__name__)

# Larger inputs aren't made: that would fill the host before the budget could refuse the run.
_MAX_ROW_BYTES = 1 << 30


def check_warmup(recipe: Recipe) -> None:
    for index, request in enumerate(recipe.config.warmup):
        with _naming(index, request):
            _prepare(recipe, request)


def run_warmup(name: str, recipe: Recipe, trials: "TrialRunner") -> None:
    """Sizes that were written for a GPU may take a CPU too long, which is no fault."""
    for index, request in enumerate(recipe.config.warmup):
        with _naming(index, request):
            profile, inputs = _prepare(recipe, request)
            try:
                for _ in range(request.count):
                    trials.run(profile, inputs)
            except InvalidRequestError as error:
                if not trials.was_cut_short:
                    raise
                logger.warning("model '%s': its warm-up is cut short: %s", name, error)
                return


@contextmanager
def _naming(index: int, request: WarmupConfig) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        lead = f"'{request.name}' fails: " if request.name else ""
        raise ConfigError.at((("warmup", index), f"{lead}{error}")) from None


def _prepare(recipe: Recipe, request: WarmupConfig) -> tuple[int, dict[str, Array]]:
    """The profile, and the inputs in the model's shapes."""
    view, sent = recipe.view, {}
    rows = (request.batch_size,) if view.max_batch_size else ()
    for name, given in request.inputs.items():
        known = view.inputs[name].spec.datatype if name in view.inputs else "FP32"
        try:
            row = _row(given, given.datatype or known)
        except InvalidRequestError as error:
            raise error.within(f"input '{name}'") from None
        if request.batch_size * row.size > MAX_ELEMENTS:
            raise InvalidRequestError("its batch_size is larger than any tensor")
        sent[name] = np.broadcast_to(row, (*rows, *given.dims))
    fitter = Fitter.of(recipe, view)
    profile = fitter.choose_profile(fitter.fit(sent).shapes) or 0
    return profile, {
        x: sent[x].reshape(view.inputs[x].shape_for_model(sent[x].shape)) for x in sent
    }


def _row(given: WarmupInput, datatype: str) -> Array:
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
