"""A double of the lean runtime, which has no builder, parser or stock plugins."""

from fake_trt.exports import *  # noqa: F403
from fake_trt.exports import _version_from

__getattr__ = _version_from("version")
