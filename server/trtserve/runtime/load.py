"""Loads a compiled model: reserve, load, measure each profile, check batching."""

from dataclasses import dataclass

from trtserve.backends.contract import Backend, Engine
from trtserve.config.model import ModelConfig
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.budget import Reserve, whole_pages
from trtserve.memory.ledger import Account, Ledger
from trtserve.profiles import Profile
from trtserve.runtime import made_up
from trtserve.runtime.batching_check import Batching, check_batching
from trtserve.runtime.compile import CompiledModel
from trtserve.runtime.needs import ActivationNeeds
from trtserve.runtime.trials import TrialRunner
from trtserve.tensors import Signature


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    account: Account
    signature: Signature
    profiles: tuple[Profile, ...]
    needs: ActivationNeeds
    batching: Batching
    open_max_rows: int  # the most rows merged, where no profile bounds them
    warnings: tuple[str, ...]


def load_engine(
    backend: Backend,
    compiled: CompiledModel,
    config: ModelConfig,
    open_max_rows: int,
    ledger: Ledger,
    reserve: Reserve,
) -> LoadedEngine:
    """Called inside the backend's stream. If it raises, nothing stays held."""
    signature, profiles, account = compiled.signature, compiled.profiles, Account(ledger.device)
    with reserve(account, "loading its weights", compiled.size_bytes) as reservation:
        engine = backend.load(compiled.folder, signature, reservation)
    try:
        sizes = (engine.activation_bytes(index) for index in range(len(profiles)))
        needs = ActivationNeeds([size and whole_pages(size) for size in sizes])
        runner = TrialRunner(engine, needs, ledger, reserve, account)
        warnings = [_measure(signature, *each, needs, runner) for each in enumerate(profiles)]
        batching = check_batching(compiled, config.batching.enabled, open_max_rows, runner.run)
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
        tuple(filter(None, warnings)),
    )


def _measure(
    signature: Signature, index: int, profile: Profile, needs: ActivationNeeds, runner: TrialRunner
) -> str | None:
    """Warms a bounded profile up at its largest shapes. Returns a warning if that can't be done."""
    specs = signature.required_inputs
    if not profile.is_bounded(spec.name for spec in specs):
        return None
    shapes = made_up.shapes_at(specs, profile, "max")
    for value in (1, 0):
        try:
            runner.run(
                index,
                {
                    spec.name: made_up.constant(spec.datatype, shapes[spec.name], value)
                    for spec in specs
                },
            )
        except InvalidRequestError as error:
            failure = error
        except OutOfMemoryError as error:
            raise error.within(f"profile '{profile.name}' at its largest shapes") from None
        else:
            needs.at_max_bytes[index] = needs.largest_bytes(index)
            return None
    return (
        f"profile '{profile.name}' fails on made-up input at its largest shapes, so its memory "
        f"is learned from traffic: {failure}"
    )
