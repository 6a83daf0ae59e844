"""Follows an ensemble's steps through the repository, into the ensembles among them too."""

from collections.abc import Callable, Sequence

from trtserve.compiler.resolve.declared import Interface, declared_view, resolve_graph
from trtserve.config.ensemble import StepConfig
from trtserve.config.fields import suggest
from trtserve.errors import ConfigError, Fault
from trtserve.repository.described import Described
from trtserve.repository.discovery.sources import ModelSource

_MAX_DEPTH = 32
_MAX_SUGGESTED_NAMES = 20


class UnknownModelError(ConfigError):
    pass


def unknown_model(name: str, known: list[str]) -> UnknownModelError:
    remedy = suggest(name, known)
    if len(known) > _MAX_SUGGESTED_NAMES and not remedy.startswith("Did"):
        remedy = "Add it to the repository"
    return UnknownModelError(f"there is no model {name!r}. {remedy}")


class EnsembleResolver:
    """Checks ensembles against their steps. It remembers what it finds, so it is for one use."""

    def __init__(
        self,
        sources_of: Callable[[str], Sequence[ModelSource]],
        interface_of: Callable[[ModelSource], Interface] | None = None,
    ) -> None:
        """Both raise ConfigError for a model that can't serve.

        Only `describe` needs the second, and gives it no ensemble.
        """
        self._sources_of = sources_of
        self._interface_of = interface_of
        self._models: dict[tuple[str, str], list[ModelSource]] = {}
        self._interfaces: dict[tuple[str, str], Interface] = {}

    def models_of(self, source: ModelSource, outer: tuple[str, ...] = ()) -> list[ModelSource]:
        """Lists the engines and Python models that it runs. Raises for a cycle, or an unknown one.

        It reads only configs.
        """
        if source.config.ensemble is None:
            return [source]
        if (key := (source.name, source.version)) in self._models:
            return self._models[key]
        found: dict[tuple[str, str], ModelSource] = {}
        faults, outer = list[Fault](), (*outer, source.name)
        for index, step in enumerate(source.config.ensemble.steps):
            try:
                if step.model in outer:  # in Triton's words
                    names = " -> ".join((*outer[outer.index(step.model) :], step.model))
                    raise _CycleError(f"circular dependency between ensembles: {names}")
                if len(outer) >= _MAX_DEPTH:
                    raise _CycleError(f"ensembles are nested more than {_MAX_DEPTH} deep")
                found |= {(x.name, x.version): x for x in self.models_of(self._source(step), outer)}
            except _CycleError as error:
                if len(outer) > 1:
                    raise
                faults.append((("ensemble", "steps", index, "model"), str(error)))
            except ConfigError as error:
                faults.append((("ensemble", "steps", index, "model"), _cause(step, error)))
        with source.locating_faults():
            if faults:
                raise ConfigError.at(*faults)
        self._models[key] = list(found.values())
        return self._models[key]

    def describe(self, source: ModelSource) -> Described:
        self.models_of(source)
        with source.locating_faults():
            graph = resolve_graph(source.config, declared_view(source.config), self._interface)
        return Described.of(source, source, {}, graph)

    def _source(self, step: StepConfig) -> ModelSource:
        versions = {each.version: each for each in self._sources_of(step.model)}
        if step.version is None:
            return next(reversed(versions.values()))
        if (source := versions.get(str(step.version))) is None:
            raise UnknownModelError(
                f"'{step.model}' serves no version {step.version}, only {', '.join(versions)}"
            )
        return source

    def _interface(self, step: StepConfig) -> Interface:
        assert self._interface_of is not None
        try:
            source = self._source(step)
            if (key := (source.name, source.version)) not in self._interfaces:
                self._interfaces[key] = (
                    self.describe(source).interface
                    if source.config.ensemble
                    else self._interface_of(source)
                )
        except ConfigError as error:
            raise ConfigError(_cause(step, error)) from None
        return self._interfaces[key]


class _CycleError(ConfigError):
    """It passes up to the outermost ensemble, which reports it once."""


def _cause(step: StepConfig, error: ConfigError) -> str:
    if isinstance(error, UnknownModelError):
        return str(error)
    first = str(error).partition("\n")[0]  # the rest is in that model's own report
    return f"'{step.model}' can't be loaded: {first}"
