"""TensorRT's enumerations, Dims, and the classes that its users derive from."""

import operator
from enum import Enum, IntEnum

import numpy as np


class _Enum(Enum):
    """Converts to an integer when asked, but neither equals one nor does arithmetic."""

    def __index__(self):
        return self.value


def _enum(name, members):
    return _Enum(name, members, start=0)


DataType = _enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64 INT4 FP4 E8M0")
TensorIOMode = _enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _enum("TensorLocation", "DEVICE HOST")
Strategy = _enum("ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED")
ErrorCodeTRT = _enum(
    "ErrorCodeTRT",
    "SUCCESS UNSPECIFIED_ERROR INTERNAL_ERROR INVALID_ARGUMENT INVALID_CONFIG FAILED_ALLOCATION "
    "FAILED_INITIALIZATION FAILED_EXECUTION FAILED_COMPUTATION INVALID_STATE UNSUPPORTED_STATE",
)
NetworkDefinitionCreationFlag = _enum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
BuilderFlag = _enum("BuilderFlag", {"TF32": 6, "WEIGHT_STREAMING": 20})
MemoryPoolType = _enum("MemoryPoolType", {"WORKSPACE": 0, "TACTIC_DRAM": 4})
PreviewFeature = _enum("PreviewFeature", "ALIASED_PLUGIN_IO_10_03 RUNTIME_ACTIVATION_RESIZE_10_10")
Specialization = _enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE")
ComputeCapability = _enum(
    "ComputeCapability",
    {"NONE": 0, "CURRENT": 1} | {f"SM{number}": number for number in (75, 80, 86, 89, 120, 121)},
)


def nptype(trt_type):
    names = {"FLOAT": "float32", "HALF": "float16"}
    return np.dtype(names.get(trt_type.name, trt_type.name.lower())).type


def typed(value, *kinds):
    if not isinstance(value, kinds):
        raise TypeError(f"incompatible function arguments: {value!r} is no {kinds[0].__name__}")
    return value


class Dims:
    """Not a tuple. Made from None it is the invalid value that a failed query returns."""

    __slots__ = ("_sizes",)

    def __init__(self, shape=()):
        self._sizes = None if shape is None else tuple(map(operator.index, shape))

    def __len__(self):
        return -1 if self._sizes is None else len(self._sizes)

    def __getitem__(self, index):
        return (self._sizes or ())[index]

    def __eq__(self, other):
        return isinstance(other, Dims | tuple | list) and self._sizes == tuple(other)

    def __repr__(self):
        return repr(self._sizes)


class _NeedsBaseInit(type):
    def __call__(cls, *arguments, **keywords):
        instance = super().__call__(*arguments, **keywords)
        if not hasattr(instance, "_constructed"):
            raise TypeError(f"{cls.__name__} must call the __init__ of its TensorRT base class")
        return instance


class _Interface(metaclass=_NeedsBaseInit):
    """The methods to override are absent, so a call to one that was left out fails."""

    def __init__(self):
        self._constructed = True


class ILogger(_Interface):
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity


class Logger(ILogger):
    def log(self, severity, msg):
        if severity <= self.WARNING:
            print(msg)


class IErrorRecorder(_Interface): ...


class IGpuAllocator(_Interface): ...


class IOutputAllocator(_Interface): ...


class IProgressMonitor(_Interface): ...
