"""Loads a compiled model's weights inside the budget, and watches its first run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from trtserve.backends.contract import (
    Backend,
    Engine,
    Recipe,
    RunResult,
    ShortOfMemoryError,
)
from trtserve.compiler.compile import CompiledModel
from trtserve.errors import UnsupportedModelError
from trtserve.memory.budget import Reservation, Reserve, whole_pages
from trtserve.memory.ledger import Account, Ledger
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import ProfileSizes, RunNeeds
from trtserve.spec.tensors import FLOAT_DATATYPES, Signature

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FirstRunCheck:
    """Checks a model's first outputs, at load or under traffic: `var_sanity_check_first_run`.

    Two streams may both find it due, which only repeats a warning.
    """

    def __init__(self, name: str, signature: Signature, *, is_due: bool) -> None:
        self.is_due = is_due
        self._name = name
        self._outputs = signature.outputs

    def look_at(self, result: RunResult) -> None:
        """Warns of wrong shapes and of values that aren't finite, and refuses an unwritten output.

        Only a trial run can show that, so under traffic it never raises.
        """
        if result.unwritten:
            raise UnsupportedModelError(
                f"its first run left output '{result.unwritten[0]}' unwritten, so callers would "
                "get whatever the buffer held. Mend the model or its plugin, or set "
                "`var_sanity_check_first_run: false` under `options`"
            )
        self.is_due = False
        for spec in self._outputs:
            if (array := result.outputs.get(spec.name)) is None:
                continue
            lead = f"model '{self._name}': in its first run, output '{spec.name}'"
            # No refusal: exporters often declare shapes wrongly, and such models answer well.
            if not spec.admits(array.shape):
                logger.warning(
                    "%s has the shape %s, and declares %s", lead, list(array.shape), spec.wire_shape
                )
            if spec.datatype in FLOAT_DATATYPES and not (finite := np.isfinite(array)).all():
                count = array.size - np.count_nonzero(finite)
                logger.warning("%s has NaN or infinity in %d of %d values", lead, count, array.size)


@dataclass(frozen=True)
class LoadedEngine:
    """A loaded engine, with its account and what its runs are known to need."""

    engine: Engine
    account: Account
    recipe: Recipe
    needs: RunNeeds
    first_run: FirstRunCheck
    has_slow_setup: bool  # as in Capabilities
    runs_on_thread: bool  # the calling thread does the computing


def load_engine(
    backend: Backend,
    compiled: CompiledModel,
    measured: Measured | None,
    first_run: FirstRunCheck,
    ledger: Ledger,
    reserve: Reserve,
) -> LoadedEngine:
    """Reserves room for the weights, and loads them.

    Call it inside the backend's stream. The caller closes the engine.
    """
    recipe, capabilities, account = compiled.recipe, backend.capabilities, Account(ledger.device)
    # The estimate is no lower bound: a plan holds code too, and may stream its weights.
    estimate_bytes = (
        0 if measured else compiled.memory_plan.weights_bytes + capabilities.load_slack_bytes
    )
    load = partial(
        with_reservation,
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


def with_reservation(
    work: Callable[[Reservation], T],
    reserve: Reserve,
    owner: Account,
    purpose: str,
    least_bytes: int,
    slack_bytes: int = 0,
) -> T:
    """Does work whose size only the library knows, in a reservation.

    It tries again with more, until it fits or the budget refuses. Slack is taken if it is there.
    """
    while True:
        with reserve(owner, purpose, least_bytes, least_bytes + slack_bytes) as reservation:
            given_bytes = reservation.left_bytes
            try:
                return work(reservation)
            except ShortOfMemoryError as error:
                least_bytes = given_bytes + error.missing_bytes
                slack_bytes = max(slack_bytes, least_bytes)
