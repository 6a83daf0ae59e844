"""`var_sanity_check_first_run`: one look at a model's first outputs, at load or under traffic."""

import logging

import numpy as np

from trtserve.backends.contract import RunResult
from trtserve.errors import UnsupportedModelError
from trtserve.spec.tensors import FLOAT_DATATYPES, Signature

logger = logging.getLogger(__name__)


class FirstRunCheck:
    """Two streams may both find it due, which only repeats a warning."""

    def __init__(self, name: str, signature: Signature, *, is_due: bool) -> None:
        self.is_due = is_due
        self._name = name
        self._outputs = signature.outputs

    def look_at(self, result: RunResult) -> None:
        """Only a trial run can show an unwritten output, so under traffic it never raises."""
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
