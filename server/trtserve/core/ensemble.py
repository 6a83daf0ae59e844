"""Runs one request to an ensemble, on its sender's event loop.

Each step is an ordinary request, so it batches with other callers' and loads its model on demand.
Between steps the request holds only host memory.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from trtserve.core.core import Core
from trtserve.errors import QueueTimeoutError, TrtserveError
from trtserve.memory.host import HostBudget, HostReservation
from trtserve.spec.ensemble import Link, Step
from trtserve.spec.messages import Answer, CoreRequest, Extras, Steps
from trtserve.spec.sequences import END, START
from trtserve.spec.tensors import DATATYPES, Array, Tensors
from trtserve.spec.views import TensorView

# It is given each response of a decoupled model but the last.
Consume = Callable[[Answer | TrtserveError], Awaitable[None]] | None


class Caller(Protocol):
    """What an ensemble needs of the core's client."""

    core: Core
    memory: HostBudget

    def call(self, request: CoreRequest, consume: Consume = None) -> asyncio.Future[Answer]: ...

    def has_no_more(self, answer: asyncio.Future[Answer]) -> bool: ...


class EnsembleRun:
    def __init__(self, caller: Caller, whole: CoreRequest, plan: Steps, consume: Consume) -> None:
        self._caller = caller
        self._whole = whole
        self._plan = plan
        self._view = plan.view
        self._consume = consume
        self._links = [
            x for x in plan.graph.outputs if x.tensor in whole.outputs or not whole.outputs
        ]
        self._extras = whole.extras._replace(ensembles=(*whole.extras.ensembles, whole.model))
        self._started_ns = time.monotonic_ns()

    async def run(self) -> Answer:
        whole, plan = self._whole, self._plan
        tensors = {
            name: array.reshape(plan.view.inputs[name].shape_for_model(array.shape))
            for name, array in whole.inputs.items()
        }
        # A step that kept a state would miss the chunks that don't ask for its outputs.
        wanted = () if whole.extras.correlation_id else whole.outputs
        answer = await self._run_steps(tensors, plan.graph.steps_for(wanted))
        self._caller.core.record_ensemble_run(whole.model, answer)
        return answer

    async def _run_steps(self, tensors: Tensors, steps: Sequence[Step]) -> Answer:
        """Runs all that doesn't follow a decoupled step, and then the rest for each response."""
        left, running = list(steps), dict[asyncio.Future[Answer], tuple[Step, int]]()
        with HostReservation(self._caller.memory) as memory:
            try:
                while (ready := _ready(left, [x for x, _ in running.values()])) or running:
                    is_alone = self._whole.is_alone and len(ready) + len(running) == 1
                    for step in ready:
                        left.remove(step)
                        started_ns = time.monotonic_ns()
                        running[self._send(step, tensors, is_alone=is_alone)] = step, started_ns
                    await _any_of(list(running))
                    for answer in [each for each in running if each.done()]:
                        step, started_ns = running.pop(answer)
                        outcome = answer.exception() or answer.result()
                        tensors = tensors | self._outputs(step, outcome)
                        self._record(step, started_ns)
                    tensors = self._still_needed(tensors, left, memory)
            finally:
                for answer in running:
                    answer.cancel()
            return await self._stream(tensors, left) if left else self._answer(tensors)

    async def _stream(self, tensors: Tensors, steps: Sequence[Step]) -> Answer:
        """Runs the first of the steps, which is decoupled, and the others for each response."""
        step, *rest = steps
        consume = self._consume
        assert consume is not None
        final: Answer | None = None

        async def follow(outcome: Answer | TrtserveError) -> None:
            nonlocal final
            if isinstance(outcome, TrtserveError):  # which doesn't end its stream
                await consume(self._of_step(step, outcome))
                return
            try:
                answer = await go_on(outcome)
                if self._caller.has_no_more(last):
                    final = answer  # as in Triton, so that it carries the final flag
                elif not answer.is_empty:
                    await consume(answer)
            except TrtserveError as error:
                raise _PassedOnError(error) from None

        async def go_on(outcome: Answer | BaseException) -> Answer:
            outputs = self._outputs(step, outcome)
            return await self._run_steps(tensors | outputs, rest) if outputs else self._answer(None)

        started_ns, last = time.monotonic_ns(), self._send(step, tensors, follow)
        await _any_of([last])
        if isinstance(error := last.exception(), _PassedOnError):
            raise error.args[0]
        self._record(step, started_ns)
        return final or await go_on(error or last.result())

    def _outputs(self, step: Step, outcome: Answer | BaseException) -> Tensors:
        """Returns the tensors of a step's response, or raises its error under the step's name."""
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            outputs = outcome.view.outputs_for_client(outcome.outputs, step.outputs)
        except TrtserveError as error:
            raise self._of_step(step, error) from None
        for name, tensor in step.outputs.items():
            if (given := outcome.view.outputs.get(name)) and given.labels:
                self._inherit_labels(tensor, given)
        return {tensor: outputs[name] for name, tensor in step.outputs.items() if name in outputs}

    def _inherit_labels(self, tensor: str, given: TensorView) -> None:
        """Labels an output that has none. It is done for each run, since a step may be reloaded."""
        if (own := self._plan.view.outputs.get(tensor)) and not own.labels:
            own = replace(own, labels=given.labels, has_varying_classes=given.has_varying_classes)
            self._view = replace(self._view, outputs={**self._view.outputs, tensor: own})

    def _record(self, step: Step, started_ns: int) -> None:
        time_ns = time.monotonic_ns() - started_ns
        self._caller.core.record_step(self._whole.model, self._plan.version, step, time_ns)

    def _send(
        self, step: Step, tensors: Tensors, consume: Consume = None, *, is_alone: bool = False
    ) -> asyncio.Future[Answer]:
        inputs = {
            link.target.name: link.carry(tensors[link.tensor])
            for link in step.inputs
            if link.tensor in tensors
        }
        self._check_datatypes(step.inputs, tensors)
        try:
            request = CoreRequest(
                step.model,
                inputs,
                step.version,
                step.outputs,
                self._time_left_ns(),
                self._whole.priority,
                _size_bytes(inputs),
                is_alone,
                self._extras._replace(is_streamed=consume is not None),
            )
            return self._caller.call(request, consume)
        except TrtserveError as error:
            raise self._of_step(step, error) from None

    def _of_step(self, step: Step, error: TrtserveError) -> TrtserveError:
        """Names the step in its error. One that does so in Triton's words gets Triton's lead."""
        if not (error.is_verbatim and f"'{step.model}'" in str(error)):
            return error.within(str(step))
        led = type(error)(f"in ensemble '{self._whole.model}', {error}")
        led.is_verbatim = True
        return led

    def _check_datatypes(self, links: Sequence[Link], tensors: Tensors) -> None:
        """Blames the step that has broken its config's word, and not the one that it feeds."""
        for link in links:
            array = tensors.get(link.tensor)
            if array is not None and (datatype := DATATYPES[array.dtype]) != link.target.datatype:
                maker = next(x for x in self._plan.graph.steps if link.tensor in x.outputs.values())
                raise TrtserveError(
                    f"{maker}: it gave '{link.tensor}' as {datatype}, and its config says "
                    f"{link.target.datatype}"
                )

    def _time_left_ns(self) -> int:
        plan = self._plan
        left_ns = plan.arrived_ns + plan.timeout_ns - time.monotonic_ns()
        if plan.timeout_ns and left_ns <= 0:
            raise QueueTimeoutError(
                f"Request timeout expired after {plan.timeout_ns / 1e6:g} ms, before its turn"
            )
        return left_ns if plan.timeout_ns else 0

    def _still_needed(
        self, tensors: Tensors, left: Sequence[Step], memory: HostReservation
    ) -> Tensors:
        """Drops the tensors that nothing will read, and reserves for the rest."""
        links = (*self._links, *(link for step in left for link in step.inputs))
        kept = {x.tensor: tensors[x.tensor] for x in links if x.tensor in tensors}
        memory.release()
        own = {name: array for name, array in kept.items() if name not in self._whole.inputs}
        memory.grow(_size_bytes(own), self._caller.core.config.responding_bytes)
        return kept

    def _answer(self, tensors: Tensors | None) -> Answer:
        """Makes the ensemble's own answer. With no tensors, it only ends a stream."""
        plan, given = self._plan, tensors or {}
        return Answer(
            {x.tensor: x.carry(given[x.tensor]) for x in self._links if x.tensor in given},
            plan.version,
            plan.revision,
            self._view,
            None,
            plan.rows,
            self._started_ns - plan.arrived_ns,
            time.monotonic_ns() - self._started_ns,
            _sequence_parameters(self._whole.extras),
            is_empty=tensors is None,
        )


class _PassedOnError(TrtserveError):
    """Carries a later step's failure out through the decoupled step that it follows."""


def _sequence_parameters(extras: Extras) -> dict[str, object] | None:
    """Repeats a chunk's place in its sequence, as Triton's ensembles do."""
    if not extras.correlation_id:
        return None
    flags = {"sequence_start": bool(extras.flags & START), "sequence_end": bool(extras.flags & END)}
    return {"sequence_id": extras.correlation_id, **flags}


def _ready(left: Sequence[Step], running: Sequence[Step]) -> list[Step]:
    """Returns the steps, apart from decoupled ones, whose tensors no other has yet to produce."""
    due = {tensor for step in (*left, *running) for tensor in step.outputs.values()}
    return [
        step
        for step in left
        if not (step.is_decoupled or any(link.tensor in due for link in step.inputs))
    ]


async def _any_of(answers: Sequence[asyncio.Future[Answer]]) -> None:
    if len(answers) > 1:
        await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
    else:
        with suppress(TrtserveError):
            await answers[0]


def _size_bytes(tensors: Mapping[str, Array]) -> int:
    size_bytes = 0
    for array in tensors.values():
        size_bytes += array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)
    return size_bytes
