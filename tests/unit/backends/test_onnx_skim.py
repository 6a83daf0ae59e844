"""Reading an ONNX file without its weights."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.harness import parse_model
from trtserve.backends.onnx.file import read_onnx_file, skim
from trtserve.errors import ConfigError

COUNT = 100_000


def heavy_model():
    """Weights as raw bytes and as floats; as an initializer, a constant, and inside a branch."""
    model = parse_model("""g (float[N] x, bool c) => (float[N] y) {
        k = Constant<value = float[1] {0}>()
        y = If(c)<then_branch = a () => (float[N] t) {t = Neg(x)},
                  else_branch = b () => (float[N] e) {e = Abs(x)}>}""")
    constant, branch = model.graph.node
    tensors = [model.graph.initializer.add(), constant.attribute[0].t]
    tensors.append(branch.attribute[0].g.initializer.add())
    for index, tensor in enumerate(tensors):
        tensor.CopyFrom(numpy_helper.from_array(np.ones(COUNT, "f"), f"w{index}"))
    tensors[2].CopyFrom(helper.make_tensor("w2", onnx.TensorProto.FLOAT, [COUNT], [1.0] * COUNT))
    return model, tensors


def test_all_but_the_weights_data_is_kept(tmp_path):
    model, tensors = heavy_model()
    onnx.save(model, tmp_path / "m.onnx")
    for tensor in tensors:
        tensor.ClearField("raw_data")
        tensor.ClearField("float_data")
    with (tmp_path / "m.onnx").open("rb") as file:
        assert onnx.load_from_string(skim(file)) == model


@pytest.mark.parametrize("kept", [slice(300_000), slice(-1), slice(1, None)])
def test_a_large_file_that_is_damaged_is_refused(tmp_path, kept):
    (tmp_path / "m.onnx").write_bytes(heavy_model()[0].SerializeToString()[kept])
    with pytest.raises(ConfigError, match="is not an ONNX model, or is cut short"):
        read_onnx_file(tmp_path / "m.onnx")
