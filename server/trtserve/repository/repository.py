"""The models that the server knows, loaded or not."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trtserve.config.server import ServerConfig
from trtserve.errors import NotFoundError, TrtserveError, UnavailableError
from trtserve.protocol.json_data import show
from trtserve.repository.loader import load_model
from trtserve.repository.sources import ModelSource
from trtserve.runtime.cache import BuildCache
from trtserve.scheduling.device import Device
from trtserve.scheduling.model import Model
from trtserve.scheduling.stats import ModelStats


@dataclass(eq=False)
class Entry:
    source: ModelSource
    stats: ModelStats = field(default_factory=ModelStats)
    model: Model | None = None  # set once by the loader's thread, when it is ready to serve

    def ready_model(self, version: str | None) -> Model:
        """The statuses and words are Triton's, which clients match on."""
        if self.model:
            return self.model
        lead = f"Request for unknown model: '{self.source.name}'"
        if version is None:
            raise NotFoundError(f"{lead} has no available versions: it is still loading")
        raise UnavailableError(f"{lead} version {version} is not at ready state")


class Repository:
    """Owns the models and the build cache. Its set of names never changes, so any thread reads."""

    def __init__(
        self, sources: Sequence[ModelSource], config: ServerConfig, device: Device
    ) -> None:
        self.device = device
        self.entries = {source.name: Entry(source) for source in sources}
        self.unknown_stats = ModelStats()  # requests for names and versions that aren't here
        self.is_ready = False
        self._config = config
        self._cache = BuildCache(config.cache_dir)

    def find(self, name: str, version: str | None) -> Entry:
        entry = self.entries.get(name)
        if entry is None:
            raise NotFoundError(f"Request for unknown model: {show(name)} is not found")
        if version not in (None, entry.source.version):
            raise NotFoundError(
                f"Request for unknown model: '{name}' version {show(version)} is not found, "
                f"only version {entry.source.version}"
            )
        return entry

    def load_all(self) -> None:
        """Each model serves as soon as it has loaded. The first failure ends the loading."""
        for name, entry in self.entries.items():
            try:
                entry.model = load_model(
                    entry.source, self._config, self.device, self._cache, entry.stats
                )
            except TrtserveError as error:
                raise error.within(f"model '{name}'") from None
        self.is_ready = True

    def close(self) -> None:
        """After loading has ended and the device's lanes have stopped."""
        with self.device.backend.stream():
            for entry in self.entries.values():
                if entry.model:
                    entry.model.close()
                    entry.model = None
        self._cache.close()
