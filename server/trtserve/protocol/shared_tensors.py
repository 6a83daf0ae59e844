"""The tensors that a request has in shared memory. Decoding only notes where they are."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trtserve.spec.tensors import Shape


class Place(NamedTuple):
    """A stretch of a region, as the caller has given it."""

    region: str
    offset: int
    size_bytes: int


class SharedInput(NamedTuple):
    place: Place
    datatype: str
    shape: Shape


@dataclass(slots=True)
class SharedTensors:
    inputs: dict[str, SharedInput] = field(default_factory=dict)
    outputs: dict[str, Place] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)  # the outputs that a response has filled
