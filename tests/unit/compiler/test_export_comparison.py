"""An export is served only if it gives what the original does, at every shape that is tried."""

import numpy as np
import onnx
import pytest

from tests.support import text_models
from trtserve.compiler.export.comparison import require_same_answers
from trtserve.errors import UnsupportedModelError


@pytest.fixture
def compare(tmp_path):
    onnx.save(text_models.text_model(), tmp_path / "model.onnx")
    cases = [
        {"input_ids": ids, "attention_mask": (ids > 0) * 1, "token_type_ids": ids * 0}
        | {"position_ids": ids * 0 + range(ids.shape[1])}
        for ids in map(np.array, ([[2, 3]], [[2, 4, 5, 3], [2, 3, 0, 0]]))
    ]

    def compare(change):
        def original(inputs):
            rows = list(map(text_models.hidden, inputs["input_ids"]))
            return change(np.array(rows), inputs["attention_mask"][..., None])

        return require_same_answers(tmp_path / "model.onnx", original, cases)

    return compare


def test_rounding_and_the_paddings_vectors_dont_count(compare):
    errors = compare(lambda vectors, mask: vectors * mask * (1 + 1e-6))
    assert list(errors) == [(1, 2), (2, 4)]
    assert max(errors.values()) == pytest.approx(1e-6, rel=0.2)


def test_a_difference_at_one_shape_is_refused_with_the_figures(compare):
    figures = r"may be 1e-04, and is:\n +at \[1, 2\]: 0.0e\+00\n +at \[2, 4\]: 1.0e-03"
    with pytest.raises(UnsupportedModelError, match=figures):
        compare(lambda vectors, _: vectors * (1.001 if len(vectors) > 1 else 1))


@pytest.mark.parametrize(
    ("change", "finding"),
    [(lambda x, _: x * float("nan"), "nan"), (lambda x, _: x[:1], r"shape \[2, 4, 6\], not")],
)
def test_so_is_nan_or_another_shape(compare, change, finding):
    with pytest.raises(UnsupportedModelError, match=finding):
        compare(change)
