"""Lays `max_batch_size`, `inputs` and `outputs` over a model's signature, by Triton's rules.

As in ranges.py, faults are added to a list, and with any a result is of no use.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from trtserve.backends.contract import ModelFile
from trtserve.compiler.resolve.ranges import noting
from trtserve.config.document import KeyPath, read_text
from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig
from trtserve.config.tensors import InputConfig, OutputConfig, TensorConfig, reshape_fault
from trtserve.errors import ConfigError, Fault
from trtserve.spec.profiles import AxisRange, Profile
from trtserve.spec.tensors import MAX_ELEMENTS, Shape, Signature, TensorSpec, axes_of
from trtserve.spec.views import TensorView, View

_MAX_BYTES = 64 << 20


class Declarations:
    """The tensors that a config declares, checked against the signature of the model's own file."""

    def __init__(
        self, signature: Signature, config: ModelConfig, faults: list[Fault], *, is_plan: bool
    ) -> None:
        self._config = config
        # Triton completes a plan's outputs, and an ONNX model's only if none is listed.
        self._hides_outputs = bool(config.outputs) and not is_plan
        self._faults = faults
        self._declared: dict[tuple[str, str], tuple[TensorSpec, TensorConfig]] = {}
        self._match("inputs", signature.inputs, config.inputs)
        self._match("outputs", signature.outputs, config.outputs)
        signature = self._visible(signature)
        self._is_batched = self._has_batch_axis(signature)
        for (role, name), (spec, tensor) in self._declared.items():
            with noting(faults):
                self._check(spec, tensor, (role, name))
        if isinstance(config.max_batch_size, int) and self._is_batched:
            faults.extend(_without_batch_axis(signature, config.max_batch_size))

    @property
    def max_batch_size(self) -> int | None:
        """The config's limit on rows, with `auto` resolved. None: there is no limit."""
        if (size := self._config.max_batch_size) == "auto":
            return None if self._is_batched else 0
        return size

    def narrow(self, profile: Profile) -> Profile:
        """Gives each open-ended axis that `dims` fixes that size, so that it needs no range."""
        ranges = dict(profile.ranges)
        for name, tensor in self._inputs().items():
            if (shape := self._model_shape(tensor)) is not None and name in ranges:
                if (own := ranges[name]) is None:
                    own = (None,) * len(shape)
                if len(own) == len(shape) and not self._declared["inputs", name][0].is_shape:
                    ranges[name] = tuple(
                        bounds or (None if size == -1 else AxisRange(size, size, size))
                        for bounds, size in zip(own, shape, strict=True)
                    )
        return replace(profile, ranges=ranges)

    def view(self, served: ModelFile, profiles: Sequence[Profile], open_max_rows: int) -> View:
        """Returns the model as its clients see it.

        `served` has the signature as the options have left it.
        """
        config, signature, inputs = self._config, self._visible(served.signature), self._inputs()
        outputs = {x.name: self._output(x, config.outputs.get(x.name)) for x in signature.outputs}
        rows = self.max_batch_size or 0
        if self._is_batched and not rows and _all_have_open_rows(signature):
            names = [spec.name for spec in signature.required_inputs]
            rows = max(each.row_range(names, open_max_rows).stop - 1 for each in profiles)
        return View(
            {spec.name: self._input(spec, inputs.get(spec.name)) for spec in signature.inputs},
            outputs,
            max_batch_size=rows,
            limits_rows=self.max_batch_size is not None,
            changes_outputs=len(outputs) < len(served.signature.outputs)
            or any(each.model_shape is not None for each in outputs.values()),
            metadata=served.metadata,
        )

    def _visible(self, signature: Signature) -> Signature:
        listed = (spec for spec in signature.outputs if spec.name in self._config.outputs)
        return replace(signature, outputs=tuple(listed)) if self._hides_outputs else signature

    def _inputs(self) -> dict[str, InputConfig]:
        """Returns the declared inputs, less those that `fuse_preprocess` changes."""
        fused = self._config.options.fuse_preprocess
        return {
            name: tensor
            for name, tensor in self._config.inputs.items()
            if name not in fused and ("inputs", name) in self._declared
        }

    def _match(
        self, role: str, specs: Sequence[TensorSpec], tensors: Mapping[str, TensorConfig]
    ) -> None:
        by_name = {spec.name: spec for spec in specs}
        for name, tensor in tensors.items():
            if name in by_name:
                self._declared[role, name] = by_name[name], tensor
                continue
            text = f"the model has no such {role[:-1]}. {suggest(name, list(by_name))}"
            if isinstance(tensor, InputConfig) and tensor.optional:
                text += " (to TensorRT, an input that has a default is a weight)"
            self._faults.append(((role, name), text))

    def _has_batch_axis(self, signature: Signature) -> bool:
        if isinstance(self._config.max_batch_size, int):
            return self._config.max_batch_size > 0
        for spec, tensor in self._declared.values():
            if spec.axes is not None and (dims := _for_model(tensor)) is not None:
                return len(dims) + 1 == len(spec.axes) and spec.axes[0].size is None
        return _all_have_open_rows(signature)

    def _model_shape(self, tensor: TensorConfig) -> Shape | None:
        dims = _for_model(tensor)
        return None if dims is None else (-1,) * self._is_batched + dims

    def _check(self, spec: TensorSpec, tensor: TensorConfig, keys: KeyPath) -> None:
        if tensor.datatype not in (None, spec.datatype):
            text = f"got {tensor.datatype}, and the model has {spec.datatype}"
            self._faults.append(((*keys, "datatype"), text))
        if abs(math.prod(tensor.dims or ())) > MAX_ELEMENTS:
            raise ConfigError.at(((*keys, "dims"), "is larger than any tensor"))
        # Each file is valid alone, but the two may come from different ones.
        if (
            tensor.dims is not None
            and tensor.reshape is not None
            and (fault := reshape_fault(tensor.dims, tensor.reshape))
        ):
            raise ConfigError.at(((*keys, "reshape"), fault))
        if (shape := self._model_shape(tensor)) is None or spec.axes is None:
            return
        if not spec.axes and set(shape) <= {1}:
            return  # Triton has no other way to write a scalar
        pairs = zip(shape, spec.wire_shape, strict=False)
        if len(shape) != len(spec.axes) or any(a != b and -1 not in (a, b) for a, b in pairs):
            note = ", with the batch axis" * self._is_batched
            text = f"got {list(shape)}{note}, and the model has {spec.wire_shape}"
            key = "dims" if tensor.reshape is None else "reshape"
            raise ConfigError.at(((*keys, key), text))

    def _input(self, spec: TensorSpec, tensor: InputConfig | None) -> TensorView:
        if tensor is None:
            return replace(self._tensor(spec, None), is_listed=not spec.optional)
        return self._tensor(replace(spec, optional=spec.optional and tensor.optional), tensor)

    def _output(self, spec: TensorSpec, tensor: OutputConfig | None) -> TensorView:
        view = self._tensor(spec, tensor)
        if tensor and tensor.labels:
            try:
                return with_labels(view, spec, tensor)
            except ConfigError as error:
                self._faults.append((("outputs", spec.name, "labels"), str(error)))
        return view

    def _tensor(self, spec: TensorSpec, tensor: TensorConfig | None) -> TensorView:
        lead, is_like_triton = (-1,) * self._is_batched, self._config.max_batch_size is not None
        if tensor and tensor.dims is not None:
            seen, own = lead + tensor.dims, self._model_shape(tensor)
            own = () if spec.axes == () else own
        elif is_like_triton and spec.axes is not None and spec.wire_shape == list(lead):
            seen, own = (*lead, 1), lead  # Triton's dims can't be empty
        else:
            return TensorView(spec)
        axes = axes_of(seen)
        if own == seen and len(spec.axes or ()) == len(axes):  # profiles go by the axes' names
            pairs = zip(axes, spec.axes or (), strict=True)
            axes = tuple(model if model.size == axis.size else axis for axis, model in pairs)
        return TensorView(replace(spec, axes=axes), None if own == seen else own)


def _for_model(tensor: TensorConfig) -> Shape | None:
    return tensor.dims if tensor.reshape is None else tensor.reshape


def _all_have_open_rows(signature: Signature) -> bool:
    specs = (*signature.required_inputs, *signature.outputs)
    return bool(signature.required_inputs) and all(
        spec.axes and spec.axes[0].size is None for spec in specs
    )


def _without_batch_axis(signature: Signature, max_batch_size: int) -> Iterator[Fault]:
    """Yields a fault if a tensor has no axis to batch on.

    A fixed axis of 1 will do for batches of 1.
    """
    for spec in (*signature.required_inputs, *signature.outputs):
        sizes = (None, 1) if max_batch_size == 1 else (None,)
        if spec.axes is not None and not (spec.axes and spec.axes[0].size in sizes):
            yield (
                ("max_batch_size",),
                f"got {max_batch_size}, but '{spec.name}' has the shape {spec.wire_shape}, with no "
                "dynamic axis 0 to batch on. Write 0, or export the model with one",
            )
            return


def with_labels(view: TensorView, own: TensorSpec, tensor: OutputConfig) -> TensorView:
    """Returns the view with its file's labels. `own` is the output as the model has it."""
    assert tensor.labels is not None
    is_open = own.axes is None or (bool(own.axes) and own.axes[-1].size is None)
    varies = is_open and -1 in (tensor.dims or ())
    return replace(view, labels=read_labels(tensor.labels), has_varying_classes=varies)


def read_labels(path: Path) -> tuple[str, ...]:
    lines = re.split(r"\r\n|\r|\n", read_text(path, max_bytes=_MAX_BYTES))
    while lines and not lines[-1].strip():  # or they would make up for lines that are missing
        lines.pop()
    return tuple(lines)


def label_faults(
    whole: View, config: ModelConfig, outputs: Sequence[TensorSpec] = ()
) -> Iterator[Fault]:
    """Yields a fault for each labels file that can't have one line for each of its classes.

    `outputs` are as the model's own file has them.
    """
    served = {spec.name: spec for spec in outputs}
    for name, view in whole.outputs.items():
        tensor = config.outputs.get(name)
        if not (tensor and tensor.labels) or view.has_varying_classes or view.spec.axes is None:
            continue
        shape = view.spec.wire_shape
        if view.model_shape is None and len(own := served.get(name, view.spec).wire_shape) == len(
            shape
        ):
            shape = list(map(max, shape, own))  # the model may fix what its config leaves open
        row = shape[1:] if whole.max_batch_size else shape
        known = tuple(takewhile(lambda size: size > 0, reversed(row)))[::-1]
        count, classes = len(view.labels), math.prod(known)
        may_fit = len(known) < len(row) and count and count % classes == 0
        if not (view.labels_for(known) or may_fit):
            yield (
                ("outputs", name, "labels"),
                f"{tensor.labels} has {count} labels, and '{name}' has {classes} classes, so "
                "classifications come without labels. Give one line for each class, in order",
            )
