"""Rewrites and runs whole ONNX models. Only a child process imports it.

It holds a model several times over, and ONNX Runtime's Python module, neither of which the server
would get back.
"""

import logging
import pkgutil
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from trtserve.backends.contract import ModelFile
from trtserve.backends.onnx import locale
from trtserve.backends.onnx.file import ELEMENT_TYPES
from trtserve.compiler.cache.store import require_space
from trtserve.compiler.edits.pooling import Pooling, append_nodes
from trtserve.compiler.edits.preprocess import add_nodes
from trtserve.compiler.precision import accuracy
from trtserve.compiler.precision.accuracy import Deviation, Tensors
from trtserve.config.options import Preprocess
from trtserve.errors import InvalidRequestError, OutOfMemoryError, UnsupportedModelError
from trtserve.spec.tensors import TensorSpec

logger = logging.getLogger(__name__)

_LOG_FATAL_ONLY = 4
onnxruntime.set_default_logger_severity(_LOG_FATAL_ONLY)


def edit(
    file: ModelFile,
    steps: Mapping[str, Preprocess],
    served: Sequence[TensorSpec],
    pooling: Pooling | None,
    target: Path,
) -> None:
    """Adds the preprocessing and the pooling, and declares those inputs as they are served."""
    # An edit reads no weights. Those in files of their own are moved, where an entry can hold them.
    keeps_files = all("/" not in each and each != target.name for each in file.external_files)
    model = onnx.load(file.read_path, "protobuf", load_external_data=not keeps_files)
    for spec in file.signature.inputs:
        if spec.name in steps:
            add_nodes(model, spec, steps[spec.name])
    if pooling:
        append_nodes(model, pooling)
    values = {value.name: value for value in model.graph.input}
    for spec in served:
        sizes = [axis.name if axis.size is None else axis.size for axis in spec.axes or ()]
        declared = onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[spec.datatype], sizes)
        values[spec.name].type.CopyFrom(declared)
    if not keeps_files:
        _save(model, file, target)
        return
    assert file.copy is not None
    for name in file.external_files:
        file.copy.with_name(name).rename(target.with_name(name))
    onnx.save(model, target)


def record_cases(file: ModelFile, choices: Sequence[Sequence[Tensors]], folder: Path) -> None:
    """Keeps the first choice of inputs that the model takes, with its unoptimised outputs.

    A choice that gives only finite outputs is preferred.
    """
    run, best, failure = _open(_runnable(file)), None, None
    for choice in choices:
        try:
            if len(choices) == 1 or all(_are_finite(run(inputs)) for inputs in choice):
                best = choice
                break
            best = best or choice
        except InvalidRequestError as error:
            failure = error
    if best is None:
        raise UnsupportedModelError(
            f"it fails on synthetic input, so nothing can be checked. Give it `samples`: {failure}"
        )
    for index, inputs in enumerate(best):
        try:
            accuracy.write_case(folder, index, inputs, run(inputs))
        except InvalidRequestError as error:
            raise UnsupportedModelError(
                f"it fails on sample {index + 1} of {len(best)}: {error}"
            ) from None


def convert(file: ModelFile, converter: str, cases: Path, target: Path) -> Deviation:
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            function = pkgutil.resolve_name(converter)
            samples = [_converted(each, bytes.decode) for each in accuracy.read_inputs(cases)]
            try:
                model = function(onnx.load(_runnable(file), "protobuf"), samples, Path(folder))
                _save(model, file, target)
                del model  # before a session holds it too
            except Exception:
                require_space(Path(folder))
                raise
        return accuracy.measure_deviation(cases, _open(target))
    except (OSError, OutOfMemoryError):
        raise  # these say nothing of the model, so they must not be remembered
    except Exception as error:  # the libraries raise all kinds
        _raise_if_out_of_memory(error)
        logger.debug("the conversion failed", exc_info=True)
        return Deviation(None, f"it can't be converted: {error or type(error).__name__}")


def _runnable(file: ModelFile) -> Path:
    if file.copy and locale.OPERATOR in file.operators:
        locale.use_portable_locale(file.copy)
    return file.read_path


def _save(model: onnx.ModelProto, source: ModelFile, target: Path) -> None:
    onnx.save(model, target, save_as_external_data=bool(source.external_files), location="weights")


def _open(path: Path) -> Callable[[Tensors], Tensors]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        _raise_if_out_of_memory(error)
        raise UnsupportedModelError(
            f"it is checked with ONNX Runtime on the CPU, which can't load it: {error}"
        ) from None
    names = [each.name for each in session.get_outputs()]

    def run(inputs: Tensors) -> Tensors:
        try:
            outputs = session.run(names, _converted(inputs, bytes.decode))
        except Exception as error:
            _raise_if_out_of_memory(error)
            raise InvalidRequestError(" ".join(str(error).split())) from None
        present = zip(names, outputs, strict=True)
        return _converted({name: each for name, each in present if each is not None}, str.encode)

    return run


def _raise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, MemoryError) or re.search(
        "bad_alloc|failed to allocate", str(error), re.I
    ):
        raise OutOfMemoryError(
            "the host ran out of memory while converting or checking it. Free some, or run "
            "`trtserve build` on a larger machine"
        ) from None


def _converted(tensors: Tensors, convert_text: Callable[..., object]) -> Tensors:
    """Converts each string, since the Python module has `str` where the protocol has bytes."""
    each_element = np.vectorize(convert_text, otypes=[object])
    return {name: each_element(x) if x.dtype == object else x for name, x in tensors.items()}


def _are_finite(outputs: Tensors) -> bool:
    return all(np.isfinite(each).all() for each in outputs.values() if each.dtype != object)
