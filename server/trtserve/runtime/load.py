"""Loads a compiled model: reserve, load, measure each profile, check batching."""

from contextlib import closing
from dataclasses import dataclass

from trtserve.backends.contract import Backend, Engine
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.budget import Reserve, whole_pages
from trtserve.memory.ledger import Account, Ledger
from trtserve.profiles import Profile
from trtserve.runtime import made_up
from trtserve.runtime.batching_check import Batching, check_batching
from trtserve.runtime.compile import CompiledModel
from trtserve.runtime.needs import RunNeeds
from trtserve.runtime.room import with_room
from trtserve.runtime.trials import TrialRunner
from trtserve.tensors import Signature


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    account: Account
    signature: Signature
    profiles: tuple[Profile, ...]
    needs: RunNeeds
    batching: Batching
    open_max_rows: int  # the most rows merged, where no profile bounds them
    slack_bytes: int  # to reserve besides, for making a context
    warnings: tuple[str, ...]


def load_engine(
    backend: Backend,
    compiled: CompiledModel,
    open_max_rows: int,
    ledger: Ledger,
    reserve: Reserve,
) -> LoadedEngine:
    """Called inside the backend's stream. If it raises, nothing stays held."""
    recipe, capabilities, account = compiled.recipe, backend.capabilities, Account(ledger.device)
    signature, profiles, slack_bytes = (
        recipe.signature,
        recipe.profiles,
        capabilities.load_slack_bytes,
    )
    # The file's size is no lower bound: a plan holds code too, and may stream its weights.
    engine = with_room(
        lambda reservation: backend.load(compiled.folder, recipe, reservation),
        reserve,
        account,
        "loading its weights",
        least_bytes=0,
        slack_bytes=compiled.size_bytes + slack_bytes,
    )
    try:
        sizes = (engine.activation_bytes(index) for index in range(len(profiles)))
        needs = RunNeeds(
            [None if size is None else whole_pages(size) for size in sizes],
            are_told=capabilities.knows_needs,
        )
        trials = TrialRunner(engine, signature, needs, ledger, reserve, account, slack_bytes)
        with closing(trials):
            warnings = [_measure(signature, *each, needs, trials) for each in enumerate(profiles)]
            batching = check_batching(
                recipe, recipe.config.batching.enabled, open_max_rows, trials.run
            )
    except BaseException:
        engine.close()
        raise
    return LoadedEngine(
        engine,
        account,
        signature,
        profiles,
        needs,
        batching,
        open_max_rows,
        slack_bytes,
        tuple(filter(None, warnings)),
    )


def _measure(
    signature: Signature, index: int, profile: Profile, needs: RunNeeds, runner: TrialRunner
) -> str | None:
    """Warms a bounded profile up at its largest shapes. Returns a warning if that can't be done."""
    specs = signature.required_inputs
    if not profile.is_bounded(spec.name for spec in specs):
        return None
    shapes = made_up.shapes_at(specs, profile, "max")
    for value in (1, 0):
        try:
            runner.run(
                index, {each.name: made_up.filled(each, shapes[each.name], value) for each in specs}
            )
        except InvalidRequestError as error:
            failure = error
        except OutOfMemoryError as error:
            raise error.within(f"profile '{profile.name}' at its largest shapes") from None
        else:
            needs.at_max_bytes[index] = needs.largest_bytes(index)
            return None
    outcome = "isn't warmed up" if needs.at_max_bytes[index] else "learns its memory from traffic"
    return (
        f"profile '{profile.name}' fails on made-up input at its largest shapes, so it {outcome}: "
        f"{failure}"
    )
