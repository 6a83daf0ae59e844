"""What the host has, and whether a kernel runs on its GPU at all."""

import os
import platform
from importlib import metadata

_PACKAGES = ("cuda-bindings", "numpy", "nvidia-ml-py", "onnxruntime", "pycuda", "torch")


def describe(findings):
    installed = {each.name.lower().replace("_", "-") for each in metadata.distributions()}
    names = sorted(name for name in installed if name in _PACKAGES or name.startswith("tensorrt"))
    findings.measure(
        "software",
        f"Python {platform.python_version()} on {platform.platform()}",
        cores=len(os.sched_getaffinity(0)),
        **{name: metadata.version(name) for name in names},
    )

    from gpu_kit import device
    from trtserve.backends.tensorrt.driver import find_gpu
    from trtserve.errors import ConfigError

    try:
        gpu = find_gpu(0)
    except ConfigError as error:
        findings.skip("GPU", f"no GPU: {error}")
        return
    with device.current(), device.open_stream() as stream:
        findings.measure("GPU", f"{gpu}, CUDA {gpu.cuda_version}", free_bytes=device.free_bytes())
        address = device.allocate(4)
        device.Kernels().launch("fill", stream, 1, address, 1, 1, 2)
        found, expected = device.read_count(address, stream), 2 * 7919 + 1
        findings.check("a kernel runs", found == expected, f"it wrote {found}, for {expected}")
