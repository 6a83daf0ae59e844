"""`Tensor`: a named array in host memory, and its exchange with frameworks through DLPack."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from trtserve.stub.errors import TritonModelException, as_text, require_type

if TYPE_CHECKING:
    from trtserve.transport import Array, Channel, Frame

# In the order of Triton's numbers for them, from 1. NumPy has no BF16, so those are its bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
    "BF16": np.dtype(np.uint16),
}
NUMBERS = {datatype: number for number, datatype in enumerate(DTYPES, 1)}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items() if name not in ("BYTES", "BF16")}

# From dlpack.h.
_HOST_DEVICES = (1, 3)  # the CPU, and pinned memory
_UINT, _BFLOAT = 1, 4


class Tensor:
    __slots__ = ("__weakref__", "_array", "_content", "_datatype", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if not (type(name) is str and isinstance(array, np.ndarray)):
            name = as_text("a tensor's name", name)
            require_type(f"the data of tensor '{name}'", array, np.ndarray, np.generic)
            array = np.asarray(array)
        if not name:
            raise TritonModelException("Tensor name cannot be an empty string.")
        if not array.flags.c_contiguous:  # Triton copies it now, so its buffer may be used again
            array = array.copy()
        self._name, self._array, self._content = name, array, array
        self._datatype = _DATATYPES.get(array.dtype) or self._convert()

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return NUMBERS[self._datatype]

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> Array:
        if self._datatype == "BF16":
            raise TritonModelException(
                "Tensor dtype is BF16 and cannot be converted to NumPy. Use to_dlpack()"
            )
        return self._array

    def to_dlpack(self) -> Any:
        if self._datatype == "BYTES":
            raise TritonModelException("DLPack does not have support for string tensors.")
        capsule = np.require(self._content, requirements=["C", "W"]).__dlpack__()
        if self._datatype == "BF16":
            _head_of(capsule).code = _BFLOAT
        return capsule

    def __dlpack__(self, stream: object = None) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST_DEVICES[0], 0

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        """Takes a capsule, or an object that gives one. One on a GPU is copied to the host."""
        if hasattr(source, "__dlpack_device__"):
            is_on_host = source.__dlpack_device__()[0] in _HOST_DEVICES
            capsule = (source if is_on_host else _copy_to_host(source)).__dlpack__()
        elif _head_of(source).device_type in _HOST_DEVICES:
            capsule = source
        else:
            capsule = _copy_to_host(source).__dlpack__()
        head = _head_of(capsule)
        if is_bf16 := head.code == _BFLOAT:
            head.code = _UINT
        tensor = Tensor(name, np.from_dlpack(_Exporter(capsule)))
        if is_bf16:
            tensor._datatype = "BF16"
        return tensor

    def _convert(self) -> str:
        """Prepares an array that isn't of native numbers for sending, and returns its datatype."""
        array, dtype = self._array, self._array.dtype
        if dtype.kind in "OSUT":
            self._content = content = np.empty(array.shape, object)
            content.reshape(-1)[:] = [
                bytes(each) if isinstance(each, (bytes, bytearray)) else str(each).encode()
                for each in array.ravel().tolist()
            ]
            return "BYTES"
        if dtype.name == "bfloat16":
            self._content = array.view(np.uint16)
            return "BF16"
        if datatype := _DATATYPES.get(dtype.newbyteorder("=")):
            self._content = array.astype(DTYPES[datatype])
            return datatype
        raise TritonModelException(f"tensor '{self._name}' is of {dtype}, which can't be sent")


def pack(channel: Channel, tensors: list[Tensor]) -> list[Any]:
    return [channel.pack(each._name, each._datatype, each._content) for each in tensors]


def unpack(frame: Frame, entries: list[Any]) -> list[Tensor]:
    tensors = []
    for entry in entries:
        tensors.append(tensor := Tensor.__new__(Tensor))
        tensor._name, tensor._datatype = entry[0], entry[1]
        tensor._array = tensor._content = frame.tensor(entry)
    return tensors


def require_tensors(role: str, tensors: Any) -> list[Tensor]:
    if type(tensors) is not list:
        require_type(role, tensors, list, tuple)
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TritonModelException(f"{role} holds {type(each).__name__}, expected Tensor")
    return list(tensors)


class _Head(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _head_of(capsule: object) -> _Head:
    try:
        return _Head.from_address(_pointer_in(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"got {type(capsule).__name__}, expected an unused DLPack capsule, or an object with "
            "`__dlpack__` and `__dlpack_device__`"
        ) from None


class _Exporter:
    """Offers a bare capsule in the form that NumPy takes."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST_DEVICES[0], 0


def _copy_to_host(source: object) -> Any:
    """Copies a GPU's tensor with a framework that the model has imported."""
    if torch := sys.modules.get("torch"):
        return torch.from_dlpack(source).cpu()
    if cupy := sys.modules.get("cupy"):
        return cupy.from_dlpack(source).get()
    raise TritonModelException("a tensor on a GPU is copied by torch or cupy. Import one of them")
