"""What a model imports as `triton_python_backend_utils`. The names and signatures are Triton's."""

from __future__ import annotations

import os
import struct
import sys
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from trtserve.stub import requests, responses
from trtserve.stub.calls import ask
from trtserve.stub.errors import TritonError as TritonError
from trtserve.stub.errors import TritonModelException as TritonModelException
from trtserve.stub.errors import as_text, require_type
from trtserve.stub.link import link
from trtserve.stub.metrics import MetricFamily as MetricFamily
from trtserve.stub.model_config import ModelConfig as ModelConfig
from trtserve.stub.requests import InferenceRequest as InferenceRequest
from trtserve.stub.requests import PreferredMemory as PreferredMemory
from trtserve.stub.responses import InferenceResponse as InferenceResponse
from trtserve.stub.tensor import DTYPES, NUMBERS
from trtserve.stub.tensor import Tensor as Tensor

if TYPE_CHECKING:
    from trtserve.transport import Array

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = responses.COMPLETE_FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = requests.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = requests.RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU = requests.MemoryType.TRITONSERVER_MEMORY_GPU
TRITONSERVER_MEMORY_CPU = requests.MemoryType.TRITONSERVER_MEMORY_CPU

_TYPES: dict[str, type] = {name: each.type for name, each in DTYPES.items() if name != "BF16"}
TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name.replace('BYTES', 'STRING')}": bool if name == "BOOL" else each
    for name, each in _TYPES.items()
}
_LENGTH = struct.Struct("<I")
_MAX_LOG_CHARACTERS = 1 << 16


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request._inputs:
        if tensor._name == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    for tensor in inference_response._tensors:
        if tensor._name == name:
            return tensor
    return None


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    """Returns the folder of the version that is served."""
    return os.environ["TRITON_MODEL_DIR"]


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return next((each for name, each in _TYPES.items() if NUMBERS[name] == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(object if np.dtype(data_type).kind == "S" else data_type)
    return next((NUMBERS[name] for name in _TYPES if DTYPES[name] == dtype), None)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    """Returns strings in the protocol's binary form, or None if they aren't strings."""
    tensor = Tensor("strings", input_tensor)
    if tensor._datatype != "BYTES":
        return None
    return b"".join(_LENGTH.pack(len(each)) + each for each in tensor._content.flat)


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    content, strings, end = memoryview(encoded_tensor).cast("B"), [], 0
    while end < len(content):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        strings.append(content[start:end].tobytes())
    return np.array(strings, object)


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    if files:
        raise TritonModelException("files can't be given to a load. Put them in the model's folder")
    ask("load_model", as_text("model_name", model_name), as_text("config", config))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    ask("unload_model", as_text("model_name", model_name), bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str | bytes = "") -> bool:
    version = model_version.decode() if isinstance(model_version, bytes) else str(model_version)
    return bool(ask("is_model_ready", as_text("model_name", model_name), version))


class LogLevel(Enum):
    """The values are those of `logging`."""

    VERBOSE = 10
    INFO = 20
    WARNING = 30
    ERROR = 40


class Logger:
    VERBOSE = LogLevel.VERBOSE
    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        message = as_text("message", message)
        require_type("level", level, LogLevel)
        if link.is_open:
            link.send_soon("log", level.value, message[:_MAX_LOG_CHARACTERS])
        else:  # a process that the model has started, whose output reaches the log too
            print(message, file=sys.stderr)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, LogLevel.VERBOSE)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, LogLevel.ERROR)
