"""Compares an exported graph with the model that it was made from. Only a child imports it."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnxruntime

from trtserve.errors import UnsupportedModelError
from trtserve.spec.tensors import Array

Inputs = dict[str, Array]

# Rounding gives about 1e-6. A size or a branch that the trace has fixed gives 1e-2 or more.
TOLERANCE = 1e-4
_LOG_FATAL_ONLY = 4


def require_same_answers(
    graph: Path, original: Callable[[Inputs], Array], cases: Iterable[Inputs]
) -> dict[tuple[int, ...], float]:
    """Returns the error at each case's shape, or refuses the graph with those figures."""
    onnxruntime.set_default_logger_severity(_LOG_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    errors, findings = {}, []
    for inputs in cases:
        shape, expected = next(iter(inputs.values())).shape, original(inputs)
        try:
            (got,) = session.run(None, {name: inputs[name] for name in names})
        except Exception as failure:  # its errors have no common base
            errors[shape], finding = np.inf, f"it fails: {' '.join(str(failure).split())[:200]}"
        else:
            errors[shape] = _error(got, expected, inputs.get("attention_mask"))
            finding = f"{errors[shape]:.1e}"
            if got.shape != expected.shape:
                finding = f"it gives the shape {list(got.shape)}, not {list(expected.shape)}"
        findings.append(f"\n    at {list(shape)}: {finding}")
    if not all(each <= TOLERANCE for each in errors.values()):
        raise UnsupportedModelError(
            "its export differs from the original, so it isn't served. The relative error may be "
            f"{TOLERANCE:.0e}, and is:{''.join(findings)}"
        )
    return errors


def _error(got: Array, expected: Array, mask: Array | None) -> float:
    """Returns the largest relative L2 error of a token's vector, or of a row's logits.

    What is shorter than 1 counts as 1, since a logit may be next to 0.
    """
    if got.shape != expected.shape:
        return np.inf
    if got.ndim == 3 and mask is not None:  # nothing reads the padding's vectors
        got, expected = got[mask != 0], expected[mask != 0]
    lengths = np.maximum(np.linalg.norm(expected, axis=-1), 1)
    return float(np.max(np.linalg.norm(got - expected, axis=-1) / lengths))
