"""Measures how far a model's outputs are from the original's, on cases kept in the cache."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from trtserve.config.model import ModelConfig
from trtserve.errors import InvalidRequestError, TrtserveError, UnsupportedModelError
from trtserve.spec.tensors import DATATYPES, FLOAT_DATATYPES, Array

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Deviation:
    """A model's worst error over all outputs and cases. Its fields are a stored format."""

    error: float | None  # None: no tolerance covers it
    detail: str

    def is_within(self, tolerance: float) -> bool:
        return self.error is not None and self.error <= tolerance


@dataclass(frozen=True)
class Check:
    """The cases on which a converted model must keep its answers, and how well it did."""

    cases: Path
    sample_count: int  # 0: the cases are synthetic
    deviation: Deviation | None  # None: it hasn't been run yet

    @property
    def inputs(self) -> str:
        if not self.sample_count:
            return "synthetic input only"
        return f"{self.sample_count} sample{'s' * (self.sample_count > 1)}"

    def require(self, precision: str, config: ModelConfig, where: str = "the CPU") -> None:
        if self.deviation is None or self.deviation.is_within(config.tolerance):
            return
        key: tuple[str, ...] = ("precision",)
        subject, remedy = precision, "use another precision"
        if precision == "native":
            key, subject, remedy = ("options", "graph_opt_level"), "this level", "use a lower one"
        if self.deviation.error is not None:
            remedy = f"raise `tolerance`, which is {config.tolerance:g}, or {remedy}"
        text = (
            f"{subject} is refused: {self.deviation.detail} (on {where}, checked on "
            f"{self.inputs}). {remedy[0].upper()}{remedy[1:]}"
        )
        raise UnsupportedModelError.at((key, text))


def write_case(folder: Path, index: int, inputs: Tensors, outputs: Tensors) -> None:
    """Stores one case as ONNX's own tensors, since an .npz holds neither BF16 nor bytes."""
    for role, tensors in (("inputs", inputs), ("outputs", outputs)):
        protos = map(onnx.numpy_helper.from_array, tensors.values(), tensors)
        graph = onnx.GraphProto(initializer=protos)
        (folder / f"{index:06}.{role}").write_bytes(graph.SerializeToString())


def read_inputs(folder: Path) -> Iterator[Tensors]:
    return map(_read_tensors, sorted(folder.glob("*.inputs")))


def measure_deviation(folder: Path, run: Callable[[Tensors], Tensors]) -> Deviation:
    """Runs the stored cases, and returns the worst error.

    `run` raises InvalidRequestError if the model fails. A float output's error is its worst case's,
    in relative L2. Any other output, such as a class, has no distances, so its error is the share
    of its values that differ.
    """
    # By output, for each case: its squared distance, its squared size and its count of values.
    sums: defaultdict[str, list[tuple[float, float, int]]] = defaultdict(list)
    exact, filled = set(), set()
    if not (paths := sorted(folder.glob("*.outputs"))):
        raise TrtserveError(f"the cases to check it on have gone from {folder}. Load it again")
    for path in paths:
        try:
            outputs = run(_read_tensors(path.with_suffix(".inputs")))
        except InvalidRequestError as error:
            return Deviation(None, f"it fails where the original runs: {error}")
        for name, expected in _read_tensors(path).items():
            if (got := outputs.get(name)) is None or got.shape != expected.shape:
                return Deviation(None, f"output '{name}' changes its shape")
            if DATATYPES[expected.dtype] not in FLOAT_DATATYPES:
                exact.add(name)
                sums[name].append((int((got != expected).sum()), got.size, got.size))
                continue
            filled.update([name] if expected.size else [])
            finite = np.isfinite(expected)
            got, expected = got[finite].astype(np.float64), expected[finite].astype(np.float64)
            if not np.isfinite(got).all():
                return Deviation(None, f"output '{name}' gets a new NaN or infinity")
            sums[name].append(
                (np.square(got - expected).sum(), np.square(expected).sum(), got.size)
            )

    if blank := sorted(name for name in filled if not any(n for _, _, n in sums[name])):
        return Deviation(None, f"the original's output '{blank[0]}' has no finite value to compare")
    errors = {name: _error(cases, is_exact=name in exact) for name, cases in sums.items()}
    name = max(errors, key=errors.__getitem__, default="")
    if not math.isfinite(worst := errors.get(name, 0)):
        return Deviation(None, f"output '{name}' is no longer all zeros")
    if name in exact:
        return Deviation(worst, f"a share of {worst:.3g} of the values of output '{name}' differs")
    return Deviation(worst, f"output '{name}' has a relative error of {worst:.3g}")


def _error(cases: list[tuple[float, float, int]], *, is_exact: bool) -> float:
    distance, size, count = map(sum, zip(*cases, strict=True))
    if not (distance and size):
        return math.inf if distance else 0.0
    if is_exact:
        return float(distance / count)
    # A case that is smaller than usual counts as usual, or a score near zero would fail any model.
    # It is the median, so that one loud case can't excuse the rest.
    usual = statistics.median_low(own / n for _, own, n in cases if own)
    return math.sqrt(max(apart / max(own, usual * n) for apart, own, n in cases if n))


def _read_tensors(path: Path) -> Tensors:
    tensors = {}
    for proto in onnx.GraphProto.FromString(path.read_bytes()).initializer:
        if proto.data_type == onnx.TensorProto.STRING:  # `to_array` would decode them
            tensors[proto.name] = np.array(list(proto.string_data), object).reshape(proto.dims)
        else:
            tensors[proto.name] = onnx.numpy_helper.to_array(proto)
    return tensors
