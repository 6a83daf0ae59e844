"""Each datatype of the protocol, with values at its limits."""

import ml_dtypes
import numpy as np

# By datatype: its name in ONNX, its NumPy type, and values at its edges.
DATATYPES = {
    "BOOL": ("bool", np.bool_, [True, False]),
    "UINT8": ("uint8", np.uint8, [0, 255]),
    "UINT16": ("uint16", np.uint16, [0, 65535]),
    "UINT32": ("uint32", np.uint32, [0, 2**32 - 1]),
    "UINT64": ("uint64", np.uint64, [0, 2**64 - 1]),
    "INT8": ("int8", np.int8, [-128, 127]),
    "INT16": ("int16", np.int16, [-32768, 32767]),
    "INT32": ("int32", np.int32, [-(2**31), 2**31 - 1]),
    "INT64": ("int64", np.int64, [-(2**63), 2**63 - 1]),
    "FP16": ("float16", np.float16, [1.5, -65504]),
    "BF16": ("bfloat16", ml_dtypes.bfloat16, [1.5, -(2.0**100)]),
    "FP32": ("float", np.float32, [0.1, -3.4028234e38, 1e-45, 7]),
    "FP64": ("double", np.float64, [0.1, -1.7976931348623157e308, 5e-324]),
    "BYTES": ("string", object, ["", "naïve 猫", "a\0b", "null"]),
}
