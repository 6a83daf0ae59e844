"""The imaginary GPUs behind all the doubles. Tests set their knobs and read their counters."""

from fake_gpu.device import gpu
from fake_gpu.plans import read_header

__all__ = ["gpu", "read_header"]
