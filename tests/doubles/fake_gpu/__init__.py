"""The one imaginary GPU behind all the doubles. Tests set its knobs and read its counters."""

from fake_gpu.device import gpu
from fake_gpu.plans import read_header

__all__ = ["gpu", "read_header"]
