"""Finds, from configs alone, which models a pipeline runs and which of them it needs at once."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from trtserve.errors import ConfigError
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.ensembles import EnsembleResolver, unknown_model

_MAX_CHAINS = 10_000


class Pipeline(NamedTuple):
    """An ensemble, or a Python model that says which models it calls."""

    name: str
    version: str
    # An ensemble's steps can take turns. But a Python model stays loaded while it waits for a call,
    # so the models of each chain of calls are needed together.
    chains: list[tuple[str, ...]]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(name for chain in self.chains for name in chain))


def find_pipelines(sources: Sequence[ModelSource]) -> list[Pipeline]:
    """Raises ConfigError for an unknown model, or a cycle of ensembles."""
    versions = {name: list(own) for name, own in groupby(sources, key=lambda each: each.name)}

    def sources_of(name: str) -> Sequence[ModelSource]:
        if name not in versions:
            raise unknown_model(name, list(versions))
        return versions[name]

    def chains_of(source: ModelSource, callers: tuple[str, ...]) -> list[tuple[str, ...]]:
        chains: dict[tuple[str, ...], None] = {}
        for model in resolver.models_of(source):
            if model.name not in callers and len(chains) < _MAX_CHAINS:
                require_known_calls(model, list(versions))
                chains[own := (*callers, model.name)] = None
                for name in model.config.calls:
                    chains |= dict.fromkeys(chains_of(versions[name][-1], own))
        return list(chains)

    resolver = EnsembleResolver(sources_of)
    callers = (each for each in sources if each.config.ensemble or each.config.calls)
    return [Pipeline(each.name, each.version, chains_of(each, ())) for each in callers]


def require_known_calls(source: ModelSource, names: list[str]) -> None:
    unknown = [(index, x) for index, x in enumerate(source.config.calls) if x not in names]
    with source.locating_faults():
        if unknown:
            raise ConfigError.at(
                *((("calls", i), str(unknown_model(x, names))) for i, x in unknown)
            )
