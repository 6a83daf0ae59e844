"""The kit's parts. Each is a function that takes a Findings, in a process and folder of its own."""

import os

CUDA_LAYERS = ("pycuda", "cuda-bindings")
REHEARSAL_VARIABLE = "GPU_KIT_REHEARSAL"


def is_rehearsal():
    return REHEARSAL_VARIABLE in os.environ
