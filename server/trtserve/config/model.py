"""A model's config. Names, types and shapes come from the model, and it can only narrow them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from trtserve.config.document import KeyPath
from trtserve.config.ensemble import EnsembleConfig
from trtserve.config.fields import (
    AnyCase,
    AxisSize,
    Count,
    EmptySections,
    Int64,
    Natural,
    OneOrMany,
    PrecisionName,
    Settings,
    SizeBytes,
    StrategyName,
    auto_or_boolean,
    validate_beside,
)
from trtserve.config.images import ImageConfig
from trtserve.config.options import EngineOptions
from trtserve.config.queue import BatchingConfig, QueueConfig
from trtserve.config.sequences import DEFAULT_SLOTS, SequenceConfig
from trtserve.config.tensors import InputConfig, OutputConfig, WarmupConfig
from trtserve.config.text import TextConfig
from trtserve.units import parse_share_bytes

MAX_INSTANCES = 256
ENSEMBLE_PLATFORM = "ensemble"
# For each backend that runs in a process of its own, Triton's `platform`.
PROCESS_PLATFORMS = {"python": "python", "pytorch": "pytorch_libtorch"}
SUPPORTED = "only TensorRT, ONNX, Python and TorchScript models are, and ensembles"


def _range(value: object) -> object:
    if isinstance(value, int | str):
        return [value] * 3
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise ValueError(f"got {value}, expected [min, opt, max], or one size")
    return value


def _ordered(sizes: tuple[int, int, int]) -> tuple[int, int, int]:
    if list(sizes) != sorted(sizes):
        raise ValueError("got min {}, opt {}, max {}; expected min <= opt <= max".format(*sizes))
    return sizes


def _versions(value: object) -> str | tuple[int, ...]:
    if (word := str(value).strip().lower()) in ("latest", "all"):
        return word
    if match := re.fullmatch(r"latest\s+0*([1-9]\d{0,9})", word):
        return "latest" if match[1] == "1" else f"latest {match[1]}"
    words = [str(each).strip() for each in (value if isinstance(value, list | tuple) else [value])]
    if not words or not all(each.isdecimal() for each in words):
        raise ValueError(f"got {value!r}, expected latest, latest N, all, or a list of versions")
    return tuple(sorted(set(map(int, words))))


def _gpus(value: object) -> str | tuple[int, ...] | None:
    if (word := str(value).strip().lower()) == "all":
        return word
    words = [
        str(x).strip() for x in (value if isinstance(value, list | tuple) else word.split(","))
    ]
    if not words or not all(map(str.isdecimal, words)):
        raise ValueError(f"got {value!r}, expected all, or a list of GPU numbers")
    return tuple(dict.fromkeys(map(int, words)))


def _batch_size(value: object) -> str | int:
    if (word := str(value).strip().lower()) != "auto" and not word.isdecimal():
        raise ValueError(f"got {value!r}, expected a number of rows, 0 for no batch axis, or auto")
    if word != "auto" and int(word) >= 1 << 63:
        raise ValueError(f"got {value}, which is more rows than any tensor has")
    return word if word == "auto" else int(word)


def _device(value: object) -> str | None:
    match = re.fullmatch(r"auto|(cpu|cuda)|cuda:0*(\d+)", str(value).strip().lower())
    if match is None:
        raise ValueError(f"got {value!r}, expected cpu, cuda or cuda:N")
    return f"cuda:{match[2]}" if match[2] else match[1]


def _share(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}, expected a number such as 0.02, or 2%")
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", str(value))
    return float(match[1]) / 100 if match else value


def _below_all(share: float) -> float:
    if share >= 1:
        raise ValueError(f"got {share:g}, which is {share:.0%}, expected less, such as 0.05 or 5%")
    return share


def _resident_share(value: object) -> object:
    # A bare 0 could mean `false`, or that none stays, which is the opposite.
    if re.fullmatch(r"[\d.\s]+", str(value)):
        raise ValueError(f"got {value}, expected a size or a share with its unit: 2GiB, 50%")
    if (value := auto_or_boolean(value)) is None or isinstance(value, bool):
        return "0%" if value else None
    parse_share_bytes(str(value), whole_bytes=0)
    return str(value)


Range = Annotated[
    tuple[AxisSize, AxisSize, AxisSize], BeforeValidator(_range), AfterValidator(_ordered)
]


class ValueRange(Settings):
    min: tuple[Int64, ...] = Field(description="The least of each.")
    opt: tuple[Int64, ...] = Field(description="What to optimise for.")
    max: tuple[Int64, ...] = Field(description="The most of each.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of axes")
        for sizes in zip(self.min, self.opt, self.max, strict=True):
            _ordered(sizes)
        return self


class ShapeRange(ValueRange):
    min: tuple[AxisSize, ...] = Field(description="The smallest shape.")
    opt: tuple[AxisSize, ...] = Field(description="The shape to optimise for.")
    max: tuple[AxisSize, ...] = Field(description="The largest shape.")


class ProfileConfig(Settings):
    index: Natural | None = Field(
        default=None,
        description="Which profile of a prebuilt plan this is. By default, its position.",
    )
    name: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="By default, its index."
    )
    strategy: StrategyName | None = Field(default=None, description="By default, the model's.")
    dims: dict[str, Range] = Field(
        default_factory=dict, description="By axis name: `[min, opt, max]`, or one size."
    )
    shapes: dict[str, ShapeRange] = Field(
        default_factory=dict, description="By input. For that input it beats `dims`."
    )
    values: dict[str, ValueRange] = Field(
        default_factory=dict, description="By input, for one that holds a shape."
    )


class _AutoProfiles(tuple[ProfileConfig, ...]):
    """`profiles: auto`. It lists none, and yet differs from a config that leaves the key out."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AutoProfiles)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "auto"


class ModelConfig(Settings):
    source: str | None = Field(
        default=None,
        description="A path, or a hub repository or file. By default, the folder's model.",
    )
    filename: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="The model file's name in each version folder."
    )
    platform: Annotated[Literal["tensorrt_plan", "onnxruntime_onnx"], AnyCase] | None = Field(
        default=None,
        description="Which file serves where a folder has both, and what a file is if its suffix "
        "doesn't say.",
    )
    backend: Annotated[Literal["python", "pytorch"], AnyCase] | None = Field(
        default=None,
        description="`python` runs a `model.py`, and `pytorch` a TorchScript `model.pt`. By "
        "default, the files of its version folders tell.",
    )
    versions: Annotated[str | tuple[int, ...], BeforeValidator(_versions)] = Field(
        default="latest",
        description="Which version folders serve: `latest`, `latest 2`, `all`, or a list.",
    )
    device: Annotated[str | None, BeforeValidator(_device)] = Field(
        default=None,
        description="`cpu`, beside the server's GPUs; or `cuda:N`, one of them. By default, the "
        "first with room.",
    )
    replicas: Count = Field(default=1, description="On how many GPUs it is loaded.")
    gpus: Annotated[str | tuple[int, ...] | None, BeforeValidator(_gpus)] = Field(
        default=None,
        description="Load it on each of these that the server uses, or on `all`. `device` and "
        "`replicas` beat it.",
    )
    strategy: StrategyName | None = Field(
        default=None, description="For profiles that name none. By default, the server's."
    )
    contexts: Count | None = Field(
        default=None,
        description="The most that run at once in each group. By default, one a stream.",
    )
    pinned: bool = Field(default=False, description="Never evicted, nor unloaded for being idle.")
    precision: PrecisionName | None = Field(
        default=None,
        description="`native` is the file's own; `fp32` means the same. By default, the server's "
        "`device.precision_mode`.",
    )
    gpu_precision: PrecisionName | None = Field(
        default=None, description="The same, for an ONNX model on a GPU only. `precision` beats it."
    )
    samples: Path | None = Field(
        default=None,
        description="A file of real inputs: request bodies as JSON Lines, or an `.npz`.",
    )
    tolerance: Annotated[
        float, BeforeValidator(_share), Field(gt=0, allow_inf_nan=False), AfterValidator(_below_all)
    ] = Field(
        default=0.01,
        description="The largest relative L2 error that a lower precision may cause, such as 0.02 "
        "or 2%.",
    )
    max_batch_size: Annotated[Literal["auto"] | int | None, BeforeValidator(_batch_size)] = Field(
        default=None,
        description="The most rows in a request or a batch; 0 for no batch axis. `auto` sets no "
        "limit. With any of them, a tensor with no other axis has one of size 1, as in Triton.",
    )
    inputs: Annotated[dict[str, InputConfig], EmptySections] = Field(
        default_factory=dict,
        description="By name, where clients see less than the model takes. A Python model or an "
        "ensemble lists all.",
    )
    outputs: Annotated[dict[str, OutputConfig], EmptySections] = Field(
        default_factory=dict,
        description="By name, where clients see less than the model gives. If any is listed, an "
        "ONNX model serves only those.",
    )
    axes: dict[str, tuple[str | None, ...]] = Field(
        default_factory=dict,
        description="Axis names by tensor, for axes that have none or a useless one such as `?`.",
    )
    profiles: tuple[ProfileConfig, ...] = Field(
        default=(),
        description="Ranges of shapes, or `auto` to learn them from traffic. By default, one named "
        "`default`, or on TensorRT `auto` if that would lack ranges.",
    )
    gpu_profiles: tuple[dict[str, ValueRange], ...] = Field(
        default=(),
        description="Profiles for an ONNX model on a GPU only, each by input: its shapes, or its "
        "values if it holds a shape. `profiles` beats it.",
    )
    preferred_profiles: tuple[Natural, ...] = Field(
        default=(), description="Indexes of profiles. The others run only what these can't."
    )
    warmup: tuple[WarmupConfig, ...] = Field(
        default=(), description="Requests that must succeed at load, before it serves."
    )
    batching: BatchingConfig = Field(
        default=BatchingConfig(), description="Merging requests into one run."
    )
    sequences: SequenceConfig | None = Field(
        default=None, description="Makes its requests the chunks of sequences, which have state."
    )
    text: TextConfig | None = Field(
        default=None, description="Makes it take text, to embed, rerank or classify it."
    )
    images: Annotated[dict[str, ImageConfig], EmptySections] = Field(
        default_factory=dict, description="By input: makes it take JPEG, PNG and WebP files too."
    )
    queue: QueueConfig = Field(default=QueueConfig(), description="Limits on waiting.")
    options: EngineOptions = Field(
        default=EngineOptions(), description="Each one that is given beats the server's."
    )
    plugins: Annotated[tuple[Path, ...], OneOrMany] = Field(
        default=(), description="TensorRT plugin libraries."
    )
    allow_host_code: bool = Field(
        default=False, description="Load a plan that carries code for the host."
    )
    weight_streaming: Annotated[str | None, BeforeValidator(_resident_share)] = Field(
        default=None,
        description="How much of the streamable weights stays on the GPU: a size, a share, or "
        "`true` for none. By default they aren't streamed.",
    )
    python: Path | None = Field(
        default=None,
        description="A Python model's interpreter, an environment's folder, or an archive of one. "
        "By default, the server's interpreter.",
    )
    instances: Count = Field(
        default=1, le=MAX_INSTANCES, description="A Python model's processes, on each device."
    )
    memory_bytes: SizeBytes | None = Field(
        default=None,
        alias="memory",
        description="Device memory to reserve for a Python model, for all its processes together.",
    )
    decoupled: bool = Field(
        default=False, description="A Python model sends any number of responses to a request."
    )
    parameters: dict[str, str] = Field(
        default_factory=dict,
        description="For a Python model's code, which finds them in its config.",
    )
    calls: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(), description="The models that a Python model calls, for `check` and `plan`."
    )
    ensemble: EnsembleConfig | None = Field(
        default=None, description="Makes it a graph of other models, with no file of its own."
    )

    @property
    def is_engine(self) -> bool:
        """Whether it is compiled from a file. Any other model's config must declare its tensors."""
        return not (self.backend or self.ensemble)

    @property
    def learns_profiles(self) -> bool:
        """Whether it says `profiles: auto`."""
        return isinstance(self.profiles, _AutoProfiles)

    @property
    def own_platform(self) -> str:
        """Triton's name for its kind, if it is no engine."""
        return PROCESS_PLATFORMS[self.backend] if self.backend else ENSEMBLE_PLATFORM

    @property
    def step_models(self) -> list[str]:
        return list(dict.fromkeys(x.model for x in self.ensemble.steps)) if self.ensemble else []

    @property
    def classifier_sections(self) -> list[tuple[KeyPath, TextConfig | ImageConfig]]:
        """The sections that could make it a classifier, each with the keys that lead to it."""
        own: list[tuple[KeyPath, TextConfig | ImageConfig | None]] = [(("text",), self.text)]
        own += [(("images", name), each) for name, each in self.images.items()]
        return [(keys, section) for keys, section in own if section]

    @property
    def classifier(self) -> tuple[KeyPath, TextConfig | ImageConfig] | None:
        return next((x for x in self.classifier_sections if x[1].task == "classify"), None)

    @property
    def task(self) -> str | None:
        """What it serves under /v1."""
        return next(filter(None, (section.task for _, section in self.classifier_sections)), None)

    @property
    def slot_count(self) -> int:
        """How many of its sequences may be open."""
        assert self.sequences is not None
        if self.sequences.slots or self.sequences.strategy == "oldest":
            return self.sequences.slots or DEFAULT_SLOTS
        rows = self.max_batch_size if isinstance(self.max_batch_size, int) else 0
        return max(rows, 1) * (self.instances if self.backend else self.contexts or 1)

    @property
    def gpu_keys(self) -> list[str]:
        """The keys that are turned on, of those that mean nothing on a CPU."""
        settings = {
            "device": self.device not in (None, "cpu"),
            "replicas": self.replicas > 1,
            "plugins": self.plugins,
            "allow_host_code": self.allow_host_code,
            "weight_streaming": self.weight_streaming,
        }
        return [key for key, value in settings.items() if value]

    @property
    def latest_count(self) -> int:
        """How many versions `latest` or `latest N` picks."""
        return int(str(self.versions).partition(" ")[2] or 1)

    @property
    def data_paths(self) -> list[Path]:
        """The files that it names, besides the model and its plugins."""
        paths = [self.samples, *(each.labels for each in self.outputs.values())]
        paths += [section.labels_path for _, section in self.classifier_sections]
        paths += [each.file for request in self.warmup for each in request.inputs.values()]
        paths += [x.initial_file for x in self.sequences.states.values()] if self.sequences else []
        return list(filter(None, paths))

    def with_paths(self, found: Callable[[Path], Path]) -> Self:
        """Returns a copy with each of its data paths, and each plugin's, replaced by `found`."""

        def moved(section: Settings, key: str) -> Any:
            path = getattr(section, key)
            return section.model_copy(update={key: found(path)}) if path else section

        def with_files(request: WarmupConfig) -> WarmupConfig:
            inputs = {name: moved(each, "file") for name, each in request.inputs.items()}
            return request.model_copy(update={"inputs": inputs})

        def with_states(own: SequenceConfig) -> SequenceConfig:
            states = {name: moved(each, "initial_file") for name, each in own.states.items()}
            return own.model_copy(update={"states": states}) if states else own

        update = {
            "sequences": self.sequences and with_states(self.sequences),
            "samples": self.samples and found(self.samples),
            "python": self.python and found(self.python),
            "plugins": tuple(map(found, self.plugins)),
            "outputs": {name: moved(each, "labels") for name, each in self.outputs.items()},
            "warmup": tuple(map(with_files, self.warmup)),
            "text": self.text and self.text.with_paths(found),
            "images": {name: each.with_paths(found) for name, each in self.images.items()},
        }
        given = {key: value for key, value in update.items() if value}
        return self.model_copy(update=given) if given else self

    @property
    def profile_indexes(self) -> list[int]:
        entries = enumerate(self.profiles)
        return [place if each.index is None else each.index for place, each in entries]

    @property
    def profile_names(self) -> list[str]:
        entries = zip(self.profiles, self.profile_indexes, strict=True)
        return [profile.name or str(index) for profile, index in entries]

    @field_validator("replicas")
    @classmethod
    def _not_on_one_device(cls, replicas: int, info: ValidationInfo) -> int:
        if replicas > 1 and (device := info.data.get("device")) not in (None, "cuda"):
            raise ValueError(f"got {replicas}, but `device: {device}` is one device. Give only one")
        return replicas

    @field_validator("profiles", mode="wrap")
    @classmethod
    def _distinct(cls, profiles: object, handler: ValidatorFunctionWrapHandler) -> object:
        if isinstance(profiles, str | _AutoProfiles):
            if str(profiles).strip().lower() != "auto":
                raise ValueError(f"got {profiles!r:.200}, expected a list, or auto")
            return _AutoProfiles()
        problems: dict[tuple[int | str, ...], str] = {}
        indexes, names = set(), set()
        for place, index, name in _identities(profiles):
            if index in indexes:
                problems[place,] = f"two have the index {index}. Give each its own"
            elif name in names:
                problems[place,] = f"two are named '{name}'. Rename one"
            indexes.add(index)
            names.add(name)
        return validate_beside(handler, profiles, problems)

    @field_serializer("profiles", mode="wrap")
    def _as_written(self, profiles: object, handler: SerializerFunctionWrapHandler) -> Any:
        return "auto" if self.learns_profiles else handler(profiles)


def _identities(profiles: object) -> Iterator[tuple[int, int, str]]:
    """Yields the place, index and name of each profile that has no fault in those two keys."""
    for place, entry in enumerate(profiles if isinstance(profiles, list | tuple) else ()):
        if isinstance(entry, dict):
            entry = {key: entry.get(key) for key in ("index", "name")}
        try:
            profile = ProfileConfig.model_validate(entry)
        except ValidationError:
            continue
        index = place if profile.index is None else profile.index
        yield place, index, profile.name or str(index)
