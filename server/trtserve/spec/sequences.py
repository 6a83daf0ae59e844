"""The tensors that the server adds to each chunk of a sequence: its controls and its states."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from trtserve.errors import InvalidRequestError
from trtserve.spec.tensors import DTYPES, Array, Shape, Tensors, TensorSpec

ControlKind = Literal["start", "end", "ready", "id"]
SequenceId = int | str  # 0 and "": none

START, END = 1, 2  # the bits of a request's flags, as in Triton


class Control(NamedTuple):
    spec: TensorSpec
    kind: ControlKind
    shape: Shape
    values: tuple[Array, ...]  # for no and for yes. An id has none.


class State(NamedTuple):
    spec: TensorSpec  # of its input
    output: str
    initial: Array


@dataclass(frozen=True, eq=False)
class SequenceTensors:
    """Clients send none of these, and get a state only if the config lists it as an output."""

    controls: tuple[Control, ...]
    states: tuple[State, ...]

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        specs = [each.spec for each in self.controls] + [each.spec for each in self.states]
        return {spec.name: spec for spec in specs}

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(each.output for each in self.states)

    def for_chunk(
        self, sequence_id: SequenceId, flags: int, states: Mapping[str, Array]
    ) -> Tensors:
        """Returns the inputs to add to a chunk. A state that isn't given has its initial value."""
        tensors = {x.spec.name: states.get(x.spec.name, x.initial) for x in self.states}
        is_on = {"start": bool(flags & START), "end": bool(flags & END), "ready": True}
        for each in self.controls:
            tensors[each.spec.name] = (
                each.values[is_on[each.kind]] if each.values else _id_tensor(each, sequence_id)
            )
        return tensors

    def for_empty_slot(self) -> Tensors:
        """Returns the inputs to add to a request that only keeps a place in a batch."""
        tensors = {each.spec.name: each.initial for each in self.states}
        for each in self.controls:
            tensors[each.spec.name] = each.values[0] if each.values else _id_tensor(each, None)
        return tensors

    def for_trial(self) -> Tensors:
        """Returns the inputs to add to a warm-up or a sample: those of a sequence of one chunk."""
        takes_text = any(x.kind == "id" and x.spec.datatype == "BYTES" for x in self.controls)
        return self.for_chunk("1" if takes_text else 1, START | END, {})


def _id_tensor(control: Control, sequence_id: SequenceId | None) -> Array:
    """Refuses an id that the input can't hold, since two sequences could then pass for one."""
    datatype = control.spec.datatype
    if datatype == "BYTES" and not isinstance(sequence_id, int):
        return np.full(control.shape, (sequence_id or "").encode(), object)
    dtype = DTYPES[datatype]
    if (
        datatype == "BYTES"
        or isinstance(sequence_id, str)
        or (sequence_id or 0) >> 8 * dtype.itemsize
    ):
        raise InvalidRequestError(
            f"sequence batching control '{control.spec.name}' is {datatype}, which can't hold the "
            f"correlation ID {sequence_id!r}"
        )
    return np.full(control.shape, sequence_id or 0, f"u{dtype.itemsize}").view(dtype)
