"""Resolves a model that has no file to say what its tensors are: a Python model or an ensemble."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from trtserve.compiler.resolve.io_mapping import with_labels
from trtserve.compiler.resolve.sequences import with_sequences
from trtserve.config.document import KeyPath
from trtserve.config.ensemble import StepConfig
from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig
from trtserve.config.tensors import InputConfig, OutputConfig, TensorConfig, reshape_fault
from trtserve.errors import ConfigError, Fault
from trtserve.spec.ensemble import Graph, Link, Step
from trtserve.spec.tensors import MAX_ELEMENTS, MAX_RANK, Shape, TensorSpec, axes_of
from trtserve.spec.views import TensorView, View


class Interface(NamedTuple):
    """What an ensemble must know of a model that it calls."""

    view: View
    is_decoupled: bool = False


def declared_view(config: ModelConfig) -> View:
    """Returns the tensors that a config declares, or raises ConfigError with all its faults."""
    rows = config.max_batch_size if isinstance(config.max_batch_size, int) else 0
    lead, faults = (-1,) * bool(rows), list[Fault]()
    views: dict[str, dict[str, TensorView]] = {"inputs": {}, "outputs": {}}
    for role, own in views.items():
        for name, tensor in getattr(config, role).items():
            try:
                own[name] = _tensor_view((role, name), tensor, lead)
            except ConfigError as error:
                faults += error.faults or [((role, name, "labels"), str(error))]
    if not (config.outputs or (config.inputs and config.backend == "python")):
        remedy = ", or in its auto_complete_config" * (config.backend == "python")
        text = f"none is declared. List each input and output with its datatype and dims{remedy}"
        faults.append((("outputs",), text))
    if faults:
        raise ConfigError.at(*faults)
    inputs, outputs = views.values()
    is_reshaped = any(each.model_shape is not None for each in outputs.values())
    view = View(inputs, outputs, rows, limits_rows=True, changes_outputs=is_reshaped)
    view = with_sequences(view, config, None, faults)
    if faults:
        raise ConfigError.at(*faults)
    return view


def _tensor_view(keys: tuple[str, str], tensor: TensorConfig, lead: Shape) -> TensorView:
    if tensor.datatype is None or tensor.dims is None:
        key = "datatype" if tensor.datatype is None else "dims"
        raise ConfigError.at(((*keys, key), "is missing, and the model has no file that gives it"))
    if abs(math.prod(tensor.dims)) > MAX_ELEMENTS or len(tensor.dims) >= MAX_RANK:
        raise ConfigError.at(((*keys, "dims"), "is larger than any tensor"))
    if tensor.reshape is not None and (fault := reshape_fault(tensor.dims, tensor.reshape)):
        raise ConfigError.at(((*keys, "reshape"), fault))
    is_optional = isinstance(tensor, InputConfig) and tensor.optional
    spec = TensorSpec(keys[1], tensor.datatype, axes_of(lead + tensor.dims), is_optional)
    view = TensorView(spec, None if tensor.reshape is None else lead + tensor.reshape)
    if isinstance(tensor, OutputConfig) and tensor.labels:
        return with_labels(view, spec, tensor)
    return view


class _Tensor(NamedTuple):
    """One end of a link."""

    spec: TensorSpec
    has_rows: bool
    owner: str  # for messages


def resolve_graph(
    config: ModelConfig, view: View, interface_of: Callable[[StepConfig], Interface]
) -> Graph:
    """Checks an ensemble's steps against their models, or raises ConfigError with all its faults.

    `interface_of` raises ConfigError for a model that can't be a step.
    """
    assert config.ensemble is not None
    faults, interfaces = list[Fault](), list[Interface]()
    for index, step in enumerate(config.ensemble.steps):
        try:
            interfaces.append(interface_of(step))
        except ConfigError as error:
            faults.append((_keys(index, "model"), str(error)))
    if faults:
        raise ConfigError.at(*faults)
    return _Resolver(config.ensemble.steps, interfaces, view).resolve()


def _keys(index: int, *rest: str) -> KeyPath:
    return "ensemble", "steps", index, *rest


class _Resolver:
    def __init__(
        self, steps: Sequence[StepConfig], interfaces: Sequence[Interface], view: View
    ) -> None:
        self._steps = steps
        self._interfaces = interfaces
        self._view = view
        self._faults: list[Fault] = []
        self._producers: dict[str, int] = {}  # by tensor: its step's index
        self._tensors = {
            name: _Tensor(_inside(each), bool(view.max_batch_size), f"its input '{name}'")
            for name, each in view.inputs.items()
        }

    def resolve(self) -> Graph:
        for index in range(len(self._steps)):
            self._add_outputs(index)
        steps = [self._step(index) for index in range(len(self._steps))]
        outputs = tuple(self._output_links())
        used = {tensor for step in self._steps for tensor in step.inputs.values()}
        for name in self._view.inputs.keys() - used - self._view.outputs.keys():
            self._faults.append((("inputs", name), "is not used: no step takes it"))
        steps = [steps[index] for index in self._order()]
        self._check_streams(steps)
        if self._faults:
            raise ConfigError.at(*self._faults)
        return Graph(tuple(steps), outputs)

    def _add_outputs(self, index: int) -> None:
        step, view = self._steps[index], self._interfaces[index].view
        for name, tensor in step.outputs.items():
            keys = _keys(index, "outputs", name)
            if earlier := self._tensors.get(tensor):
                self._faults.append((keys, f"the tensor '{tensor}' is {earlier.owner} already"))
                continue
            self._producers[tensor] = index
            if name in view.outputs:
                spec, owner = view.outputs[name].spec, f"output '{name}' of '{step.model}'"
                self._tensors[tensor] = _Tensor(spec, bool(view.max_batch_size), owner)
            else:
                self._faults.append((keys, _no_such(step.model, "output", name, view.outputs)))

    def _step(self, index: int) -> Step:
        step, (view, is_decoupled) = self._steps[index], self._interfaces[index]
        links = []
        for name, tensor in step.inputs.items():
            keys = _keys(index, "inputs", name)
            if name not in view.inputs:
                self._faults.append((keys, _no_such(step.model, "input", name, view.inputs)))
                continue
            owner = f"input '{name}' of '{step.model}'"
            target = _Tensor(view.inputs[name].spec, bool(view.max_batch_size), owner)
            links.append(self._link(tensor, target, keys))
        for name, each in view.inputs.items():
            if name not in step.inputs and not each.spec.optional:
                text = f"no tensor is mapped to input '{name}', which '{step.model}' needs"
                self._faults.append((_keys(index, "inputs"), text))
        if view.limits_rows and 0 < view.max_batch_size < self._view.max_batch_size:
            text = f"'{step.model}' takes only {view.max_batch_size} rows"
            self._faults.append(
                (("max_batch_size",), f"got {self._view.max_batch_size}, and {text}")
            )
        version = None if step.version is None else str(step.version)
        return Step(index + 1, step.model, version, tuple(links), step.outputs, is_decoupled)

    def _output_links(self) -> Iterator[Link]:
        for name, each in self._view.outputs.items():
            target = _Tensor(_inside(each), bool(self._view.max_batch_size), f"its output '{name}'")
            yield self._link(name, target, ("outputs", name))

    def _link(self, tensor: str, target: _Tensor, keys: KeyPath) -> Link:
        if (source := self._tensors.get(tensor)) is None:
            if tensor not in self._producers:
                remedy = suggest(tensor, list(self._tensors))
                self._faults.append((keys, f"no step produces the tensor '{tensor}'. {remedy}"))
            return Link(tensor, target.spec)
        if source.spec.datatype != target.spec.datatype or not _may_agree(source, target):
            given, taken = (f"{x.spec.datatype} {x.spec.wire_shape}" for x in (source, target))
            text = f"{source.owner} is {given}, and {target.owner} is {taken}"
            self._faults.append((keys, f"inconsistent type or shape of '{tensor}': {text}"))
        if source.has_rows == target.has_rows:
            return Link(tensor, target.spec)
        return Link(tensor, target.spec, "add" if target.has_rows else "drop")

    def _order(self) -> list[int]:
        needs = {
            index: [self._producers[x] for x in step.inputs.values() if x in self._producers]
            for index, step in enumerate(self._steps)
        }
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            cycle = error.args[1]
            names = " -> ".join(f"'{self._steps[index].model}'" for index in cycle)
            self._faults.append((_keys(cycle[0]), f"its steps form a cycle: {names}"))
            return []

    def _check_streams(self, steps: Sequence[Step]) -> None:
        """Requires each decoupled step to follow from the last, or nothing would pair them up."""
        following: set[str] = set()  # the tensors that come from the last one's responses
        last = None
        for step in steps:
            follows = any(link.tensor in following for link in step.inputs)
            if step.is_decoupled and last and not follows:
                text = f"it and {last} are both decoupled, and neither takes the other's tensors"
                self._faults.append((_keys(step.number - 1), text))
            if step.is_decoupled:
                last, following = step, set()
            if follows or step.is_decoupled:
                following.update(step.outputs.values())


def _inside(tensor: TensorView) -> TensorSpec:
    """Returns one of the ensemble's own tensors as its steps see it."""
    spec, shape = tensor.spec, tensor.model_shape
    return spec if shape is None else TensorSpec(spec.name, spec.datatype, axes_of(shape))


def _may_agree(source: _Tensor, target: _Tensor) -> bool:
    """Says whether some shape suits both ends, perhaps with a row's axis added or dropped."""
    if source.spec.axes is None or target.spec.axes is None:
        return True
    given, taken = source.spec.wire_shape, target.spec.wire_shape
    pairs = [(given, taken), (given[source.has_rows :], taken[target.has_rows :])]
    return any(
        len(first) == len(second)
        and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))
        for first, second in pairs
    )


def _no_such(model: str, role: str, name: str, known: Mapping[str, TensorView]) -> str:
    return f"'{model}' has no {role} '{name}'. {suggest(name, list(known))}"
