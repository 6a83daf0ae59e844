"""Loads a compiled model: reserve, load, measure each profile, check batching."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from trtserve.backends.contract import Backend, Capabilities, Engine, Recipe
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.budget import Reserve, whole_pages
from trtserve.memory.ledger import Account, Kind, Ledger
from trtserve.runtime import made_up
from trtserve.runtime.batching_check import check_batching
from trtserve.runtime.compile import CompiledModel
from trtserve.runtime.measured import Measured
from trtserve.runtime.needs import ProfileSizes, RunNeeds
from trtserve.runtime.room import with_room
from trtserve.runtime.trials import TrialRunner
from trtserve.tensors import Shape


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    account: Account
    recipe: Recipe
    needs: RunNeeds
    slack_bytes: int  # to reserve besides, for what the library allocates unannounced

    @contextmanager
    def trials(self, ledger: Ledger, reserve: Reserve) -> Iterator[TrialRunner]:
        signature, slack_bytes = self.recipe.signature, self.slack_bytes
        runner = TrialRunner(
            self.engine, signature, self.needs, ledger, reserve, self.account, slack_bytes
        )
        with closing(runner):
            yield runner


def load_engine(
    backend: Backend,
    compiled: CompiledModel,
    measured: Measured | None,
    ledger: Ledger,
    reserve: Reserve,
) -> LoadedEngine:
    """Called inside the backend's stream. The caller closes the engine."""
    recipe, capabilities, account = compiled.recipe, backend.capabilities, Account(ledger.device)
    slack_bytes = capabilities.load_slack_bytes
    # The file's size is no lower bound: a plan holds code too, and may stream its weights.
    engine = with_room(
        lambda reservation: backend.load(compiled.folder, recipe, reservation),
        reserve,
        account,
        "loading its weights",
        least_bytes=measured.weights_bytes if measured else 0,
        slack_bytes=slack_bytes + (0 if measured else compiled.size_bytes),
    )
    told = (engine.activation_bytes(index) for index in range(len(recipe.profiles)))
    sizes = [ProfileSizes(None if each is None else whole_pages(each)) for each in told]
    needs = RunNeeds(measured.profiles if measured else sizes, are_told=capabilities.knows_needs)
    return LoadedEngine(engine, account, recipe, needs, slack_bytes)


def measure(
    loaded: LoadedEngine, capabilities: Capabilities, open_max_rows: int, trials: TrialRunner
) -> Measured:
    recipe, weights_bytes = loaded.recipe, loaded.account.by_kind[Kind.WEIGHTS]
    warnings = warm_up(loaded, trials)
    batching = check_batching(
        recipe,
        recipe.config.batching.enabled,
        open_max_rows,
        trials.run,
        checks_values=capabilities.checks_values,
    )
    state_bytes = loaded.engine.context_state_bytes
    return Measured(weights_bytes, state_bytes, loaded.needs.sizes, batching, warnings)


def warm_up(loaded: LoadedEngine, trials: TrialRunner) -> tuple[str, ...]:
    """Runs each bounded profile at its largest shapes. Returns a warning for each that fails."""
    warnings = []
    specs, needs = loaded.recipe.signature.required_inputs, loaded.needs
    for index, profile in enumerate(loaded.recipe.profiles):
        if not profile.is_bounded(spec.name for spec in specs):
            continue
        try:
            run_made_up(loaded.recipe, trials, index, made_up.shapes_at(specs, profile, "max"))
        except OutOfMemoryError as error:
            raise error.within(f"profile '{profile.name}' at its largest shapes") from None
        except InvalidRequestError as error:
            is_known = needs.sizes[index].at_max_bytes
            outcome = "isn't warmed up" if is_known else "learns its memory from traffic"
            warnings.append(
                f"profile '{profile.name}' fails on made-up input at its largest shapes, so it "
                f"{outcome}: {error}"
            )
        else:
            needs.mark_at_max(index)
    return tuple(warnings)


def run_made_up(
    recipe: Recipe, trials: TrialRunner, profile: int, shapes: dict[str, Shape]
) -> None:
    """On ones, and if the model refuses those, on zeros."""

    def run(value: int) -> None:
        specs = recipe.signature.required_inputs
        trials.run(
            profile, {each.name: made_up.filled(each, shapes[each.name], value) for each in specs}
        )

    try:
        run(1)
    except InvalidRequestError:
        run(0)
