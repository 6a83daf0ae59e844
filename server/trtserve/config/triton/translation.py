"""The one place where a Triton config becomes a model config."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup, ModelQueuePolicy

from trtserve.config.document import KeyPath
from trtserve.config.files import dotted, validate
from trtserve.config.model import ENSEMBLE_PLATFORM, MAX_INSTANCES, PROCESS_PLATFORMS, ModelConfig
from trtserve.config.queue import QueuePolicy
from trtserve.config.triton.message import datatype_name
from trtserve.config.triton.review import (
    ENVIRONMENT_PARAMETER,
    PLATFORMS,
    PROFILE_PARAMETERS,
    STRATEGY_PARAMETER,
    lacking,
    without_effect,
)
from trtserve.config.triton.sequences import sequence_keys
from trtserve.errors import ConfigError, UnsupportedModelError

Keys = dict[str, Any]  # as config.yaml would have them

# A caller may send a config, and could otherwise fill the host or keep the loader for ever.
_MAX_CONTEXTS = 256
_MAX_WARMUP_RUNS = 1000
_PRECISIONS = {"FP32": "native", "FP16": "fp16", "INT8": "int8"}
# For messages: where each of our keys comes from, if its name doesn't say.
_FIELDS = {
    "inputs": "input",
    "outputs": "output",
    "warmup": "model_warmup",
    "versions": "version_policy",
    "strategy": f"parameters.{STRATEGY_PARAMETER}",
    "batching": "dynamic_batching",
    "queue": "dynamic_batching",
    "contexts": "instance_group.count",
    "gpus": "instance_group.gpus",
    "preferred_profiles": "instance_group.profile",
    "gpu_precision": "precision_mode",
    "gpu_profiles": "trt_profile_*_shapes",
    "ensemble": "ensemble_scheduling",
    "sequences": "sequence_batching",
    "decoupled": "model_transaction_policy.decoupled",
    "python": f"parameters.{ENVIRONMENT_PARAMETER}",
    "instances": "instance_group.count",
}
_TENSOR_FIELDS = {
    "datatype": "data_type",
    "labels": "label_filename",
    "ragged": "allow_ragged_batch",
}
_STEP_FIELDS = {
    "model": "model_name",
    "version": "model_version",
    "inputs": "input_map",
    "outputs": "output_map",
}
_INNER_FIELDS = {
    "preferred_sizes": "preferred_batch_size",
    "default_priority": "default_priority_level",
    "by_priority": "priority_queue_policy",
    "controls": "control_input",
    "states": "state",
}

_Sizes = list[int]


@dataclass(frozen=True)
class TritonConfig:
    message: Any  # as it was given; nothing changes it
    origin: str
    model: ModelConfig  # its paths are relative to the model's folder
    ignored: list[str]
    checksums: tuple[tuple[str, str], ...] = ()  # pairs of a file in the folder and its MD5

    def place(self, keys: KeyPath) -> str:
        return _place(self.origin, keys)


def translate(message: Any, origin: str, *, is_trusted: bool = True) -> TritonConfig:
    """Translates a Triton config, or refuses it.

    A config that isn't trusted comes from a caller, and may name only files in the folder.
    """
    if faults := [f"{origin}: {each}" for each in lacking(message)]:
        raise UnsupportedModelError("\n".join(faults))
    file = _file_name if is_trusted else _within_folder
    try:
        keys, checksums = _keys(message, file), tuple(_checksums(message, file))
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}") from None
    model = validate(keys, ModelConfig, lambda keys: _place(origin, keys))
    return TritonConfig(message, origin, model, without_effect(message), checksums)


def _place(origin: str, keys: KeyPath) -> str:
    match keys:
        case ("inputs" | "outputs" as role, name, str(key), *rest):
            keys = (role, name, _TENSOR_FIELDS.get(key, key), *rest)
        case ("ensemble", "steps", *rest):
            rest[1:2] = [_STEP_FIELDS[str(key)] for key in rest[1:2]]
            keys = ("ensemble", "step", *rest)
        case ("batching" | "queue" | "sequences" as section, str(key), *rest):
            keys = (section, _INNER_FIELDS.get(key, key), *rest)
    return f"{origin}: {dotted((_FIELDS.get(str(keys[0]), keys[0]), *keys[1:]))}"


def _keys(config: Any, file: Callable[[str], str]) -> Keys:
    platform = (PLATFORMS | PROCESS_PLATFORMS).get(config.backend, config.backend)
    if platform and config.platform not in ("", platform):
        raise ValueError(f"platform {config.platform!r} isn't that of backend {config.backend!r}")
    platform = platform or config.platform
    environment = config.parameters.get(ENVIRONMENT_PARAMETER)
    strategy = config.parameters.get(STRATEGY_PARAMETER)
    accelerator = _tensorrt_parameters(config.optimization.execution_accelerators)
    mode = accelerator.get("precision_mode")
    keys: Keys = {
        "platform": platform if platform in PLATFORMS.values() else None,
        "backend": next((key for key, x in PROCESS_PLATFORMS.items() if x == platform), None),
        "ensemble": _ensemble(config, platform),
        "python": _environment(environment.string_value) if environment else None,
        "decoupled": config.model_transaction_policy.decoupled or None,
        "filename": file(config.default_model_filename) or None,
        "versions": _versions(config.version_policy),
        # The message can't tell a 0 from nothing.
        "max_batch_size": config.max_batch_size or "auto",
        "inputs": _tensors(
            "input",
            config.input,
            lambda each: {"optional": each.optional, "ragged": each.allow_ragged_batch or None},
        ),
        "outputs": _tensors(
            "output", config.output, lambda x: {"labels": file(x.label_filename) or None}
        ),
        "strategy": strategy.string_value if strategy else None,
        "gpu_precision": _PRECISIONS.get(mode.upper(), mode) if mode else None,
        "gpu_profiles": read_profiles(accelerator) or None,
        "warmup": [_warmup(each, file) for each in config.model_warmup if each.batch_size],
        "options": {"cuda_graphs": 1} if config.optimization.cuda.graphs else None,
    }
    keys |= _instances(config.instance_group)
    if config.HasField("sequence_batching"):
        return keys | sequence_keys(config, keys.get("instances") or 1, file)
    return keys | _scheduling(config)


def _ensemble(config: Any, platform: str) -> Keys | None:
    if not config.HasField("ensemble_scheduling"):
        if platform == ENSEMBLE_PLATFORM:
            raise ValueError("an ensemble needs its steps, under ensemble_scheduling")
        return None
    if platform not in ("", ENSEMBLE_PLATFORM):
        raise ValueError(f"ensemble_scheduling needs the platform {ENSEMBLE_PLATFORM!r}")
    steps = [
        {
            "model": each.model_name,
            # The message can't tell a 0 from nothing.
            "version": each.model_version if each.model_version > 0 else None,
            "inputs": dict(sorted(each.input_map.items())),
            "outputs": dict(sorted(each.output_map.items())),
        }
        for each in config.ensemble_scheduling.step
    ]
    return {"steps": steps}


def _environment(path: str) -> str | None:
    """Translates an environment's path. One that is relative starts at the model's folder."""
    return _file_name(path.replace("$$TRITON_MODEL_DIRECTORY", ".")) or None


def _checksums(config: Any, file: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yields the checksum agent's files and digests. Its keys are such as `MD5:1/model.onnx`."""
    for agent in config.model_repository_agents.agents:
        for key, digest in sorted(agent.parameters.items()):
            algorithm, _, name = key.partition(":")
            if algorithm.lower() != "md5" or not name:
                raise ValueError(
                    f"model_repository_agents: got the key {key[:120]!r}, expected MD5:FILE"
                )
            yield file(name.lstrip("/")), digest.strip().lower()  # the agent joins them as text


def _file_name(name: str) -> str:
    if "\0" in name:
        raise ValueError(f"{name!r} isn't a file's name")
    return name


def _within_folder(name: str) -> str:
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.anchor or ".." in path.parts or name.startswith("~") or not name.isprintable():
            raise ValueError(f"{name[:120]!r} isn't a file inside the model's folder")
    return name


def _versions(policy: Any) -> object:
    match policy.WhichOneof("policy_choice"):
        case "all":
            return "all"
        case "specific":
            return list(policy.specific.versions)
        case "latest":
            return f"latest {policy.latest.num_versions or 1}"
    return None


def _tensors(role: str, tensors: Any, own_keys: Callable[[Any], Keys]) -> Keys:
    found: Keys = {}
    for each in tensors:
        if not each.name or each.name in found:
            raise ValueError(f"each {role} needs a name of its own, and got {each.name!r}")
        found[each.name] = own_keys(each) | {
            "datatype": datatype_name(each.data_type),
            "dims": list(each.dims) or None,
            "reshape": list(each.reshape.shape) if each.HasField("reshape") else None,
        }
    return found


def _tensorrt_parameters(accelerators: Any) -> dict[str, str]:
    own = (each for each in accelerators.gpu_execution_accelerator if each.name == "tensorrt")
    return {key: value for each in own for key, value in each.parameters.items()}


def _warmup(sample: Any, file: Callable[[str], str]) -> Keys:
    inputs = {
        name: {
            "datatype": datatype_name(each.data_type),
            "dims": list(each.dims),
            "data": "random" if each.random_data else "zero",
            "file": f"warmup/{file(each.input_data_file)}" if each.input_data_file else None,
        }
        for name, each in sorted(sample.inputs.items())
    }
    sizes = {"batch_size": sample.batch_size, "count": min(sample.count or 1, _MAX_WARMUP_RUNS)}
    return {"name": sample.name or None, "inputs": inputs} | sizes


def _instances(groups: Any) -> Keys:
    """Translates `instance_group`.

    An instance runs one batch at a time, as a context or a process does. A model is on one kind of
    device.
    """
    active = [group for group in groups if not group.passive]
    on_gpus = [group for group in active if group.kind != ModelInstanceGroup.KIND_CPU]
    counts: Counter[int | None] = Counter()  # by GPU; under None, those on every device
    for group in on_gpus or active:
        for gpu in group.gpus or [None]:
            counts[gpu] += group.count or 1
    everywhere = counts.pop(None, 0)
    keys: Keys = {"preferred_profiles": list(dict.fromkeys(x for g in active for x in g.profile))}
    if (count := everywhere + max(counts.values(), default=0)) > 1:
        keys["instances"] = min(count, MAX_INSTANCES)
    if any(group.count for group in on_gpus or active):
        keys["contexts"] = min(count, _MAX_CONTEXTS)
    if active and not on_gpus:
        return keys | {"device": "cpu"}
    return keys | {"gpus": "all" if everywhere or not counts else list(counts)}


def _scheduling(config: Any) -> Keys:
    """Translates `dynamic_batching`.

    With no `dynamic_batching`, requests are still merged if the batching check passes.
    """
    if not config.HasField("dynamic_batching"):
        return {"queue": {"priority_levels": 1}}
    dynamic = config.dynamic_batching
    if 0 < config.max_batch_size < max(dynamic.preferred_batch_size, default=0):
        raise ValueError("dynamic_batching.preferred_batch_size must be <= max_batch_size")
    batching = {
        "enabled": "by_graph",
        "max_delay": f"{dynamic.max_queue_delay_microseconds}us",
        "preferred_sizes": list(dynamic.preferred_batch_size),
    }
    queue = _policy(dynamic.default_queue_policy) | {
        "priority_levels": dynamic.priority_levels or 1
    }
    if dynamic.priority_levels:
        queue["default_priority"] = dynamic.default_priority_level or None
        queue["by_priority"] = {
            x: _policy(each) for x, each in dynamic.priority_queue_policy.items()
        }
    return {"batching": batching, "queue": queue}


def _policy(policy: Any) -> Keys:
    """Translates a queue policy. Triton's queue has no bound by default, and ours always has."""
    return {
        "max_size": policy.max_queue_size or QueuePolicy().max_size,
        "timeout": f"{policy.default_timeout_microseconds}us",
        "on_timeout": "delay" if policy.timeout_action == ModelQueuePolicy.DELAY else "reject",
    }


def read_profiles(parameters: Mapping[str, str]) -> list[dict[str, dict[str, _Sizes]]]:
    """Reads the TensorRT provider's profiles, in the form of `gpu_profiles`. Raises ValueError.

    Each of three parameters is a list such as `ids:1x8,mask:1x8`. An input that is listed again
    starts its next profile.
    """
    lists = {
        point: _read_list(key, parameters.get(key, "")) for point, key in PROFILE_PARAMETERS.items()
    }
    names = dict.fromkeys(name for each in lists.values() for name in each)
    count = max((len(shapes) for each in lists.values() for shapes in each.values()), default=0)
    for point, each in lists.items():
        for name in names:
            if (own := len(each.get(name, ()))) != count:
                raise ValueError(
                    f"{PROFILE_PARAMETERS[point]}: got {own} shapes for '{name}', expected "
                    f"{count}. The min, opt and max lists must each have every input, once for "
                    "each profile"
                )
    return [
        {name: {point: each[name][index] for point, each in lists.items()} for name in names}
        for index in range(count)
    ]


def _read_list(key: str, text: str) -> dict[str, list[_Sizes]]:
    shapes: dict[str, list[_Sizes]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, sizes = entry.rpartition(":")  # TensorFlow's names have colons
        numbers = sizes.lower().split("x")
        if not name or not all(re.fullmatch(r"\s*-?[0-9]{1,19}\s*", each) for each in numbers):
            raise ValueError(
                f"{key}: got {entry[:120]!r}, expected a form such as input:1x3x224x224"
            )
        shapes.setdefault(name.strip().strip("'"), []).append(list(map(int, numbers)))
    return shapes
