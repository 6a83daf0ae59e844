"""Finds a library and GPUs that work together, or says what is missing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

from trtserve.backends.contract import Backend, Compiler
from trtserve.backends.tensorrt import bindings
from trtserve.backends.tensorrt.bindings import LIBRARIES, Library
from trtserve.backends.tensorrt.compatibility import find_installation, remedy
from trtserve.config.device import DeviceSettings
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu


class UnfitGpuError(ConfigError):
    """There is a GPU, but nothing that is installed can use it."""


@dataclass(frozen=True)
class Choice:
    """A TensorRT library, and the GPUs to use it on.

    Its imports are late, since they need the library bound.
    """

    library: Library
    gpus: "list[Gpu]"  # in the order of preference
    title: str  # the library, with its version
    caveats: Sequence[str] = ()  # what was passed over, or is tried against advice, and why

    @property
    def advice(self) -> str:
        """How to get a builder for its first GPU."""
        return remedy(LIBRARIES["tensorrt"], self.gpus[0])

    def open_backends(self, settings: DeviceSettings) -> Iterator[Backend]:
        from trtserve.backends.tensorrt.backend import TensorRtBackend

        return (TensorRtBackend(self.library, gpu, settings) for gpu in self.gpus)

    def open_compilers(self, settings: DeviceSettings) -> Iterator[Compiler]:
        """Opens a compiler for each model of GPU, since GPUs of one model share their plans."""
        from trtserve.backends.tensorrt.compiler import TensorRtCompiler

        gpus: list[Gpu | None] = [*{gpu.name: gpu for gpu in self.gpus}.values()]
        return (TensorRtCompiler(self.library, gpu, settings) for gpu in gpus or [None])


def choose_gpus(config: ServerConfig, *, needs_gpu: bool, will_run: bool) -> Choice:
    """Chooses a library and the GPUs that it fits, or raises ConfigError.

    Only TensorRT-RTX can do without a GPU, and only to build.
    """
    if not (libraries := installed_libraries(config)):
        raise _not_installed(LIBRARIES[config.backend or "tensorrt"], config.device)
    first = libraries[0]
    # The cheap questions first, so that a server which ends up on the CPU never loads TensorRT.
    bindings.require("cuda.bindings.driver", first.remedy)
    try:
        return _Matching(config, will_run=will_run).choose(libraries)
    except ConfigError as error:
        if needs_gpu or not first.is_rtx:
            raise
        bindings.bind(first)
        caveat = f"the plans are built with no GPU, because {error}"
        return Choice(first, [], first.name, [caveat] if isinstance(error, UnfitGpuError) else [])


def installed_libraries(config: ServerConfig) -> list[Library]:
    """Lists the installed libraries that the config allows, in the order of preference."""
    allowed = [LIBRARIES[config.backend]] if config.backend else LIBRARIES.values()
    return [each for each in allowed if bindings.is_installed(each.module)]


def has_gpu() -> bool:
    """Tells whether CUDA sees a GPU, as far as can be told with what is installed."""
    try:
        bindings.require("cuda.bindings.driver", "")
        from trtserve.backends.tensorrt.driver import require_gpu

        require_gpu(0)
    except ConfigError:
        return False
    return True


def _not_installed(library: Library, settings: DeviceSettings) -> ConfigError:
    try:
        bindings.require("cuda.bindings.driver", "")
        from trtserve.backends.tensorrt.driver import find_gpu

        advice = remedy(library, find_gpu(settings.device_id))
    except TrtserveError:
        advice = library.remedy
    return ConfigError(f"{library.name} is not installed. {advice}")


class _Matching:
    """One search for a library and GPUs that fit.

    A GPU is asked only when it is needed, since that may make a context on it.
    """

    def __init__(self, config: ServerConfig, *, will_run: bool) -> None:
        from trtserve.backends.tensorrt.driver import gpu_count, require_gpu

        settings = config.device
        named = settings.preferred_gpu_ids or ()
        if not named and "device_id" in settings.model_fields_set:
            named = (settings.device_id,)
        self._ordinals = list(named or [0])
        for ordinal in self._ordinals:
            require_gpu(ordinal)
        if not settings.preferred_gpu_ids and (settings.enable_multi_gpu or not named):
            self._ordinals += [each for each in range(gpu_count()) if each not in self._ordinals]
        self._most = len(self._ordinals) if settings.enable_multi_gpu else 1
        self._required = set(named) if settings.kind == "cuda" else set()
        self._is_on_purpose = settings.kind == "cuda" and config.backend is not None
        self._will_run = will_run
        self._reasons: dict[str, None] = {}  # in order, and each once
        self._advice = ""
        self._usable_gpu = cache(self._open_gpu)

    def choose(self, libraries: Sequence[Library]) -> Choice:
        """Binds the first library that fits all the GPUs wanted, or else the one that fits most.

        The lean runtime comes last whatever it fits, since it builds nothing.
        """
        for has_builder in (True, False):
            for choice in self._ranked([x for x in libraries if x.has_builder == has_builder]):
                try:
                    bindings.bind(choice.library)
                except ConfigError as error:
                    self._reasons[str(error)] = None
                else:
                    return replace(choice, caveats=[*self._reasons, *choice.caveats])
        raise UnfitGpuError("; ".join(self._reasons) + (self._advice and f". {self._advice}"))

    def _ranked(self, libraries: Sequence[Library]) -> Iterator[Choice]:
        partial = []
        for choice in filter(None, map(self._match, libraries)):
            ordinals = [gpu.ordinal for gpu in choice.gpus]
            if ordinals == self._ordinals[: self._most]:
                yield choice
            elif ordinals and self._required.issubset(ordinals):
                partial.append(choice)
        yield from sorted(partial, key=lambda choice: -len(choice.gpus))

    def _match(self, library: Library) -> Choice | None:
        try:
            installed = find_installation(library)
        except ConfigError as error:
            self._reasons[str(error)] = None
            return None

        def fits(gpu: "Gpu") -> bool:
            if objection := installed.objection(gpu, may_be_unlisted=self._is_on_purpose):
                self._reasons[objection] = None
                self._advice = self._advice or remedy(library, gpu)
            return not objection

        usable = filter(None, map(self._usable_gpu, self._ordinals))
        gpus = list(islice(filter(fits, usable), self._most))
        caveats = [
            f"{installed.objection(gpu)}. It is tried because --device and --backend ask for it"
            for gpu in gpus
            if not installed.lists(gpu)
        ]
        return Choice(library, gpus, str(installed), caveats)

    def _open_gpu(self, ordinal: int) -> "Gpu | None":
        from trtserve.backends.tensorrt.driver import find_gpu, total_and_free_bytes

        try:
            gpu = find_gpu(ordinal)
        except TrtserveError as error:
            self._reasons[f"cuda:{ordinal} doesn't answer: {error}"] = None
            return None
        if gpu.is_prohibited:
            self._reasons[f"the compute mode of cuda:{ordinal} prohibits its use"] = None
            return None
        try:
            if gpu.is_exclusive and self._will_run:
                total_and_free_bytes(gpu)  # which makes a context for a moment
        except TrtserveError as error:
            reason = f"cuda:{ordinal} is in exclusive-process mode, and isn't free: {error}"
            self._reasons[reason] = None
            return None
        return gpu
