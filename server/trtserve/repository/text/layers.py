"""The sentence-transformers modules that follow pooling: Dense, LayerNorm and Normalize.

Each is a function from rows of FP32 vectors to such rows, which any thread may call.
"""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trtserve.errors import ConfigError
from trtserve.repository.discovery.model_files import JsonObject, find, inside, read_file
from trtserve.repository.text.modules import MODULE_CONFIG_NAME, WEIGHTS_NAME, Module
from trtserve.spec.embedding import FINISHED_OUTPUT
from trtserve.spec.tensors import DTYPES, Array

_MAX_WEIGHTS_BYTES = 256 << 20
_FLOAT_TYPES = {"F16": "FP16", "BF16": "BF16", "F32": "FP32", "F64": "FP64"}
# PyTorch's defaults, which sentence-transformers leaves as they are.
_LEAST_NORM = 1e-12
_LAYER_NORM_EPSILON = 1e-5
_USE_THE_GRAPH = (
    f"Export the model with all its modules, and name that output: `output: {FINISHED_OUTPUT}`"
)


def normalized(rows: Array) -> Array:
    result: Array = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _LEAST_NORM)
    return result


def _sigmoid(rows: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -rows))
    return result


def _gelu(rows: Array) -> Array:
    result: Array = rows / 2 * (1 + np.vectorize(math.erf, [np.float32])(rows / math.sqrt(2)))
    return result


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda rows: rows,
    "Tanh": np.tanh,
    "ReLU": lambda rows: np.maximum(rows, 0),
    "GELU": _gelu,
    "Sigmoid": _sigmoid,
    "SiLU": lambda rows: rows * _sigmoid(rows),
}


@dataclass(frozen=True)
class Layer:
    module: Module
    apply: Callable[[Array], Array]  # no closure, since it is pickled for the workers
    in_width: int | None = None  # None: any, which it keeps
    out_width: int | None = None


def torch_class(path: str) -> str:
    """Shortens the path of one of PyTorch's own classes to its name."""
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def require_supported(modules: Sequence[Module]) -> None:
    """Refuses by name the first module that can't be applied to a pooled vector."""
    for module in modules:
        if module.kind not in _READERS:
            raise module.fault(
                f"isn't supported here: only Pooling is, and then {', '.join(_READERS)}. "
                + _USE_THE_GRAPH
            )
        if module.kind == "Normalize" and find(inside(module.folder, MODULE_CONFIG_NAME)):
            _require_on_the_vector(module.config())


def read_layers(modules: Sequence[Module], width: int | None) -> tuple[Layer, ...]:
    """Reads the modules' weights, and checks that each takes the width that it will get."""
    layers = tuple(_READERS[module.kind](module) for module in modules)
    for layer in layers:
        if width and layer.in_width not in (None, width):
            raise layer.module.fault(f"takes vectors of {layer.in_width} values, and gets {width}")
        width = layer.out_width or width
    return layers


def _dense(module: Module) -> Layer:
    config = module.config()
    _require_on_the_vector(config)
    in_width, out_width = config.require("in_features", int), config.require("out_features", int)
    name = torch_class(config.get("activation_function", str) or "Tanh")
    if name not in _ACTIVATIONS:
        raise config.unexpected("activation_function", f"PyTorch's {', '.join(_ACTIVATIONS)}")
    has_residual = config.get("use_residual", bool)
    shapes = {"linear.weight": [out_width, in_width]}
    if config.get("bias", bool) is not False:
        shapes["linear.bias"] = [out_width]
    if has_residual and in_width != out_width:
        shapes["residual.weight"] = [out_width, in_width]
    apply = partial(_apply_dense, _read_weights(module, shapes), name, bool(has_residual))
    return Layer(module, apply, in_width, out_width)


def _apply_dense(
    weights: Mapping[str, Array], activation: str, has_residual: bool, rows: Array
) -> Array:
    linear = rows @ weights["linear.weight"].T + weights.get("linear.bias", 0)
    result = _ACTIVATIONS[activation](linear)
    if has_residual:
        result += rows @ weights["residual.weight"].T if "residual.weight" in weights else rows
    return result


def _layer_norm(module: Module) -> Layer:
    width = module.config().require("dimension", int)
    weights = _read_weights(module, {"norm.weight": [width], "norm.bias": [width]})
    return Layer(module, partial(_apply_layer_norm, weights), width, width)


def _apply_layer_norm(weights: Mapping[str, Array], rows: Array) -> Array:
    centred = rows - rows.mean(axis=1, keepdims=True)
    scaled = centred / np.sqrt(rows.var(axis=1, keepdims=True) + _LAYER_NORM_EPSILON)
    result: Array = scaled * weights["norm.weight"] + weights["norm.bias"]
    return result


_READERS: dict[str, Callable[[Module], Layer]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda module: Layer(module, normalized),
}


def _require_on_the_vector(config: JsonObject) -> None:
    for key in ("module_input_name", "module_output_name"):
        if config.get(key, str) not in (None, FINISHED_OUTPUT):
            raise config.unexpected(key, f"'{FINISHED_OUTPUT}', the only one that is supported")


def _read_weights(module: Module, shapes: dict[str, list[int]]) -> dict[str, Array]:
    safetensors: Any = importlib.import_module("safetensors")  # late: few models need it
    if not find(file := inside(module.folder, WEIGHTS_NAME)):
        raise module.fault(
            f"needs {file}, and there is no such file. A pytorch_model.bin isn't read, since it "
            "can run code. Save the model again with sentence-transformers"
        )
    try:
        tensors = dict(safetensors.deserialize(read_file(file, _MAX_WEIGHTS_BYTES)))
    except safetensors.SafetensorError as error:
        raise ConfigError(f"{file}: is not a valid safetensors file: {error}") from None
    found = {name: list(tensor["shape"]) for name, tensor in tensors.items()}
    if found != shapes or any(0 in shape for shape in shapes.values()):
        raise ConfigError(f"{file}: has the tensors {str(found)[:200]}, expected {shapes}")
    weights = {}
    for name, tensor in tensors.items():
        if tensor["dtype"] not in _FLOAT_TYPES:
            raise ConfigError(f"{file}: '{name}' is {tensor['dtype']}, expected floats")
        values = np.frombuffer(tensor["data"], DTYPES[_FLOAT_TYPES[tensor["dtype"]]])
        weights[name] = values.astype(np.float32, copy=False).reshape(shapes[name])
        if not np.isfinite(weights[name]).all():
            raise ConfigError(f"{file}: '{name}' holds NaN or infinity")
    return weights
