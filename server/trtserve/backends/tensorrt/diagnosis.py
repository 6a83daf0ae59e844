"""Tells from TensorRT's messages what failed: the device, the library, or which node.

Those messages wrap their cause in assertions and places in NVIDIA's source, and with no driver a
line about that follows most of them. Only the cause is kept.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trtserve.errors import DeviceError, DeviceFullError, OutOfMemoryError, TrtserveError

_HOST_FULL = re.compile(
    r"bad_alloc|host memory allocation failed|failed to allocate host memory"
    r"|LLVM ERROR: out of memory|Requested amount of memory \(",
    re.IGNORECASE,
)
DEVICE_FULL = re.compile(
    r"out[ _]?of[ _]?memory|(cuda ?error|with error):? 2\b|GPU memory allocation (of .* )?failed"
    r"|Requested amount of GPU memory|allocator error allocating|due to insufficient memory"
    r"|Failed to allocate weight streaming|ALLOC_FAILED",
    re.IGNORECASE,
)
_WORKSPACE_FULL = re.compile(
    r"insufficient workspace|within workspace limit|ran out of scratch memory", re.IGNORECASE
)
# Said both of the device's memory and of the workspace's limit.
_REQUEST_REFUSED = re.compile(r"OutOfMemory \(Requested size was (\d+) bytes")
_DEVICE_FAILED = re.compile(
    r"\b(Cuda Runtime|Cuda Driver|Cask|Cudnn|Cublas|CuTensor|NVRTC)\b|CUDA initialization failure"
    r"|\bcuda ?error:? \d+|CUDA_ERROR_",
    re.IGNORECASE,
)
NO_DRIVER = re.compile(r"error:? 35\b", re.IGNORECASE)
_MODEL_AT_FAULT = re.compile(r"API Usage Error|Shape Error|Invalid Node")
_LACKS_OPERATOR = re.compile(
    r"^false$|plugin (was )?not found|not found in (the )?plugin registry|failed to load \w+ plugin"
    r"|no importer registered|has no runners",
    re.IGNORECASE,
)
_ABOUT_SHAPES = re.compile(
    r"broadcast|conformable|Condition '\S+' violated|reshap|volume|not self-consistent"
    r"|overflow|cannot be negative|negative extent|must be equal|violate shape|"
    r"dimensions? (mismatch|must)",
    re.IGNORECASE,
)
# For a call on a loaded engine, whose error codes don't tell these apart. They can't be those of a
# build: there Myelin's errors are about the model, and any word about shapes will do.
RUN_DEVICE_FAULT = re.compile(r"Error Code \d+: (Cuda|Myelin|Cask|Cudnn|Cublas|CuTensor)\b", re.I)
RUN_SHAPE_FAULT = re.compile(
    r"Shape Error|shapeMachine|reshape would change volume|shape calculation overflow"
    r"|Condition '[<=]+' violated|condition\[\d+\] is false"
)
# Each is cut out of a message, in this order.
_WRAPPING = tuple(
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"\s+In \S+ at \S+:\d+",
        r"^\S+\.(cpp|cu) \(\d+\) - ",
        r"\s*Instruction: [A-Z_]+ .*",
        r"\s*\(See https?://.*",
        r"\[\S+\.(cpp|h):[^\]]*\]\s*",
        r"^.*\.cpp:\d+: CHECK\w*\(.*?\) failed\.\s*",
        r"^.*?Assertion .*? failed\.\s*",
        r"^Parameter check failed, condition: .*?\.(\s+|$)",
        r"\s*(Please set|For UINT8 quantization, the) k[A-Z_8]+.*",
    )
)


class Fault(NamedTuple):
    """One thing that TensorRT refuses."""

    said: str  # in its own words
    operator: str = ""  # if it blames a node
    node: str = ""  # that node's name

    @property
    def lacks_operator(self) -> bool:
        return bool(_LACKS_OPERATOR.search(self.said))

    @property
    def is_about_shapes(self) -> bool:
        return bool(_ABOUT_SHAPES.search(cause_in(self.said)))

    @property
    def is_internal(self) -> bool:
        """Whether the library broke down, with no word of what is wrong with the model."""
        if self.operator or _MODEL_AT_FAULT.search(self.said) or self.is_about_shapes:
            return False
        return "Error Code" in self.said or not self.said


def without_driver_noise(errors: Sequence[str]) -> list[str]:
    """Drops the errors about a missing driver, which is no fault in a build that needs no GPU."""
    return [text for text in errors if not NO_DRIVER.search(text)]


def plugin_lacks_gpu(errors: Sequence[str]) -> bool:
    """Tells whether a plugin failed for want of a driver, which some need even to be made."""
    return any(re.search(r"Cuda Error in \w+: 35\b", text) for text in errors)


def cause_in(said: str) -> str:
    """Returns the sentence in one of TensorRT's messages. It is empty if there is only a check."""
    lines = [line for line in said.strip().splitlines() if line.strip()]
    if lines and lines[0].startswith("Invalid Node"):  # the library's own errors follow
        lines = [line for line in lines[1:] if not NO_DRIVER.search(line)][:1]
    text = " ".join(lines)
    if found := re.search(r"Error Code:? \d+: [\w ]+? \((.*)\)\s*$", text, re.DOTALL):
        text = found[1]
    elif found := re.search(r'&& ((?:"[^"]*"\s*)+)$', text):  # C++: a condition, then its text
        text = "".join(re.findall(r'"([^"]*)"', found[1]))
    elif text.startswith("Assertion failed: "):
        text = text.removeprefix("Assertion failed: ").partition(": ")[2]
    for pattern in _WRAPPING:
        text = pattern.sub("", text)
    return " ".join(text.split()).rstrip(" .!")


def blames_model(error: str) -> bool:
    return bool(_MODEL_AT_FAULT.search(error)) and not DEVICE_FULL.search(error)


def is_short_of_workspace(messages: Sequence[str], limit_bytes: int) -> bool:
    """Tells whether a build met its workspace's limit, with no word that the device ran out."""
    is_short = False
    for text in messages:
        request = _REQUEST_REFUSED.search(text)
        if _WORKSPACE_FULL.search(text) or (request and int(request[1]) > limit_bytes):
            is_short = True
        elif DEVICE_FULL.search(text):
            return False
    return is_short


def device_failure(
    lead: str, errors: Sequence[str], warnings: Sequence[str] = (), *, has_gpu: bool = True
) -> TrtserveError | None:
    """Returns the error to raise if memory ran out or the device failed, and otherwise None.

    A tactic that runs out of memory is only warned of and skipped. The error that follows, when
    none is left, says that a node has no implementation.
    """
    if errors and blames_model(errors[0]):
        return None
    for text in (*errors, *warnings):
        is_full = DEVICE_FULL.search(text)
        if _HOST_FULL.search(text) or (is_full and not has_gpu):
            return OutOfMemoryError(
                f"{lead}: the host ran out of memory. Free some, or run `trtserve build` on a "
                f"larger machine. TensorRT says: {cause_in(text)}"
            )
        if is_full:
            return DeviceFullError(
                f"{lead}: the GPU ran out of memory. See who holds it with `nvidia-smi`, or lower "
                f"the profiles' max. TensorRT says: {cause_in(text)}"
            )
    if text := next(filter(_DEVICE_FAILED.search, errors), ""):
        return DeviceError(
            f"{lead}: the GPU or its driver failed. TensorRT says: {cause_in(text) or text}"
        )
    return None
