"""Sorts `tritonserver`'s flags for its own internals into those that work, tune or are refused."""

import argparse
import math
from dataclasses import dataclass, field
from pathlib import Path

from trtserve.errors import ConfigError

BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}

# None of these changes an answer or a metric. docs/reference/triton.md gives the reasons.
_TUNING = """
    backend-directory buffer-manager-thread-count cache-config cache-directory
    cuda-memory-pool-byte-size cuda-virtual-address-size enable-peer-access
    grpc-infer-allocation-pool-size grpc-infer-thread-count grpc-max-response-pool-size
    host-policy http-thread-count
    metrics-interval-ms model-load-retry-count model-load-thread-count model-namespacing
    pinned-memory-pool-byte-size rate-limit rate-limit-resource repoagent-directory
    response-cache-byte-size sagemaker-address sagemaker-port sagemaker-safe-port-range
    sagemaker-thread-count trace-count trace-file trace-log-frequency trace-rate
    vertex-ai-default-model vertex-ai-port vertex-ai-thread-count
""".split()  # noqa: SIM905
# Refused unless they are turned off.
_REFUSED = {
    "allow-sagemaker": "SageMaker's routes aren't served",
    "allow-vertex-ai": "Vertex AI's routes aren't served",
    "http-restricted-api": "use --api-keys",
    "grpc-restricted-protocol": "use --api-keys",
    "trace-level": "there is no tracing",
}
# Flags whose values are SETTING=VALUE, and the settings that are refused unless turned off.
_REFUSED_SETTINGS = {
    "trace-config": ("level", "there is no tracing"),
    "metrics-config": ("summary_latencies", "use the histograms among the trtserve_* metrics"),
}
_OTHERS = "backend-config", "min-supported-compute-capability", "model-load-gpu-limit"
_LEAST_COMPUTE_CAPABILITY = 7.5  # that TensorRT itself needs


@dataclass
class Internals:
    settings: dict[str, object] = field(default_factory=dict)  # by key of the server config
    device: dict[str, object] = field(default_factory=dict)  # by field of its `device`
    ignored: list[str] = field(default_factory=list)


def add_internal_flags(parser: argparse.ArgumentParser) -> None:
    for name in (*_TUNING, *_REFUSED, *_REFUSED_SETTINGS, *_OTHERS):
        parser.add_argument(f"--{name}", action="append", help=argparse.SUPPRESS)


def translate_internals(given: argparse.Namespace) -> Internals:
    """Turns those flags into settings.

    Raises ConfigError for a flag that asks for something that can't be done here.
    """

    def values(flag: str) -> list[str]:
        return getattr(given, flag.replace("-", "_")) or []

    for flag, reason in _REFUSED.items():
        if any(map(_is_on, values(flag))):
            raise _refusal(flag, reason)
    for flag, (refused, reason) in _REFUSED_SETTINGS.items():
        for text in values(flag):
            _, name, value = _setting(flag, text)
            if name == refused and _is_on(value):
                raise _refusal(f"{flag}={text}", reason)
    for text in values(flag := "min-supported-compute-capability"):
        if _number(flag, text) > _LEAST_COMPUTE_CAPABILITY:
            raise _refusal(flag, "choose the GPUs with CUDA_VISIBLE_DEVICES")

    tuning = (*_TUNING, *_REFUSED_SETTINGS, flag)
    found = Internals(ignored=[f"--{each}" for each in tuning if values(each)])
    _read_backend_config(values("backend-config"), found)
    _read_gpu_limits(values("model-load-gpu-limit"), found)
    return found


def _read_backend_config(texts: list[str], found: Internals) -> None:
    """Reads `--backend-config`.

    Settings of other backends can't matter, since their models are refused by name.
    """
    plugins: list[Path] = []
    for text in texts:
        match _setting("backend-config", text):
            case "tensorrt", "plugins", value:
                plugins += [Path(each).absolute() for each in value.split(";") if each]
                found.settings["plugins"] = plugins
            case "tensorrt", "version-compatible", value:
                found.settings["allow_host_code"] = value
            case "" | "tensorrt" | "onnxruntime", "default-max-batch-size", value:
                if not (value.isdecimal() and len(value) < 10 and int(value)):
                    reason = "give 1 or more, or write `max_batch_size: 0` in each model's config"
                    raise _refusal(f"backend-config={text}", reason)
                found.device["batch_size"] = int(value)
            case _:
                found.ignored.append(f"--backend-config={text.partition('=')[0]}")


def _read_gpu_limits(texts: list[str], found: Internals) -> None:
    flag, shares = "model-load-gpu-limit", set()
    for text in texts:
        gpu, _, share = text.partition(":")
        if not (gpu.isdecimal() and 0 < _number(flag, share) <= 1):
            raise ConfigError(f"--{flag}: got {text!r}, expected GPU:FRACTION, such as 0:0.8")
        shares.add(float(share))
    if len(shares) > 1:
        raise _refusal(flag, "every device has the same budget here. Give one fraction")
    if shares and (fraction := shares.pop()) < 1:
        found.settings["memory_budget"] = f"{fraction * 100:g}%"


def _setting(flag: str, text: str) -> tuple[str, str, str]:
    """Splits `[GROUP,]SETTING=VALUE`."""
    key, is_split, value = text.partition("=")
    if not is_split:
        raise ConfigError(f"--{flag}: got {text!r}, expected SETTING=VALUE")
    group, _, name = key.rpartition(",")
    return group, name, value


def _number(flag: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ConfigError(f"--{flag}: got {text!r}, expected a number")
    return number


def _is_on(value: str) -> bool:
    return BOOLEANS.get(value.lower(), value.lower() != "disabled")


def _refusal(flag: str, reason: str) -> ConfigError:
    return ConfigError(f"--{flag} can't be honoured: {reason}")
