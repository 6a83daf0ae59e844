"""Loads a compiled model: reserve, load, measure each profile, check its answers, and time it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from trtserve.backends.contract import Backend, Capabilities, Engine, Recipe
from trtserve.compiler.compile import CompiledModel
from trtserve.compiler.precision.accuracy import measure_deviation
from trtserve.compiler.precision.materializers import MATERIALIZERS
from trtserve.compiler.resolve.config import open_max_rows
from trtserve.compiler.samples import profile_chooser, read_samples
from trtserve.config.server import ServerConfig
from trtserve.memory.budget import Reserve, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.profiler.checks.batching import check_batching
from trtserve.profiler.checks.padding import check_padding
from trtserve.profiler.first_run import FirstRunCheck
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import ProfileSizes, RunNeeds
from trtserve.profiler.room import with_room
from trtserve.profiler.timing import time_profiles
from trtserve.profiler.trials import TrialRunner
from trtserve.profiler.warm_up import warm_up
from trtserve.spec.tensors import Sample


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    account: Account
    recipe: Recipe
    needs: RunNeeds
    first_run: FirstRunCheck
    has_slow_setup: bool  # as in Capabilities
    runs_on_thread: bool  # the calling thread does the computing

    @contextmanager
    def trials(
        self, ledger: Ledger, reserve: Reserve, others_wait: Callable[[], bool] = lambda: False
    ) -> Iterator[TrialRunner]:
        with closing(TrialRunner(self, ledger, reserve, others_wait)) as runner:
            yield runner


def load_engine(
    backend: Backend,
    compiled: CompiledModel,
    measured: Measured | None,
    first_run: FirstRunCheck,
    ledger: Ledger,
    reserve: Reserve,
) -> LoadedEngine:
    """Called inside the backend's stream. The caller closes the engine."""
    recipe, capabilities, account = compiled.recipe, backend.capabilities, Account(ledger.device)
    # The estimate is no lower bound: a plan holds code too, and may stream its weights.
    estimate_bytes = (
        0 if measured else compiled.memory_plan.weights_bytes + capabilities.load_slack_bytes
    )
    load = partial(
        with_room,
        lambda reservation: backend.load(compiled.folder, recipe, reservation),
        reserve,
        account,
        "loading its weights",
        least_bytes=measured.weights_bytes if measured else 0,
        slack_bytes=estimate_bytes,
    )
    engine = compiled.load_unchanged(load)
    told = (engine.activation_bytes(index) for index in range(len(recipe.profiles)))
    sizes = [ProfileSizes(None if each is None else whole_pages(each)) for each in told]
    needs = RunNeeds(measured.profiles if measured else sizes, are_told=capabilities.knows_needs)
    runs_on_thread = capabilities.device_kind == "cpu"
    return LoadedEngine(
        engine, account, recipe, needs, first_run, capabilities.has_slow_setup, runs_on_thread
    )


def measure(
    loaded: LoadedEngine,
    compiled: CompiledModel,
    capabilities: Capabilities,
    server: ServerConfig,
    trials: TrialRunner,
) -> Measured:
    """Runs its trials. Raises FileChangedError if their samples or cases have been rewritten."""
    with compiled.trial_files.reading():
        return _measure(loaded, compiled, capabilities, server, trials)


def _measure(
    loaded: LoadedEngine,
    compiled: CompiledModel,
    capabilities: Capabilities,
    server: ServerConfig,
    trials: TrialRunner,
) -> Measured:
    recipe, weights_bytes = loaded.recipe, loaded.account.by_kind[Kind.WEIGHTS]
    samples, choose = read_samples(recipe), profile_chooser(recipe)
    warnings, deviation = warm_up(recipe, loaded.needs, samples, trials), None
    if compiled.check:
        deviation = measure_deviation(compiled.check.cases, lambda x: trials.run(choose(x), x))
    materializer = MATERIALIZERS.get(compiled.precision)
    tolerance, checks_values = (
        materializer.batch_tolerance if materializer else 0,
        capabilities.checks_values,
    )
    is_gpu = capabilities.device_kind == "cuda"
    batching = check_batching(
        recipe,
        samples,
        server.device.batch_size,
        trials.run,
        least_tolerance=tolerance,
        checks_values=checks_values,
        has_tensor_cores=is_gpu,
    )
    padding = check_padding(
        recipe,
        samples,
        trials.run,
        least_tolerance=tolerance,
        checks_values=checks_values,
        has_tensor_cores=is_gpu,
    )
    if padding and not padding.enabled and recipe.config.batching.pad:
        warnings += (f"batching.pad has no effect: {padding.reason}",)
    state_bytes, sizes = loaded.engine.context_state_bytes, loaded.needs.sizes
    measured = Measured(weights_bytes, state_bytes, sizes, batching, warnings, deviation, padding)
    return with_timings(measured, recipe, samples, server, trials)


def with_timings(
    measured: Measured,
    recipe: Recipe,
    samples: Sequence[Sample],
    server: ServerConfig,
    trials: TrialRunner,
) -> Measured:
    if not measured.batching.enabled:
        return replace(measured, timings=())
    most_rows = open_max_rows(recipe.config, server)
    return replace(measured, timings=time_profiles(recipe, samples, most_rows, trials))
