"""`fuse_preprocess`: an image model that takes bytes, and answers as it did for floats."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.http as triton

from tests.support.builds import RTX, build, real_rtx
from tests.support.devices import ON_ALL, available
from tests.support.harness import parse_model, serving, write_model
from trtserve.errors import ConfigError

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGENET = {"from": "uint8", "layout": "nhwc", "scale": "1/255", "mean": MEAN, "std": STD}
PROFILES = [{"dims": {"N": [1, 2, 4], "H": [8, 32, 64], "W": [8, 32, 64]}}]


@pytest.fixture
def device():
    return "cpu"


def classifier(channels=3, opset=21):
    model = parse_model(f"""g (float[N, {channels}, H, W] image) => (float[N, 8, 1, 1] y) {{
        a = Conv(image, w) b = Relu(a) y = GlobalAveragePool(b)}}""")
    model.opset_import[0].version = opset
    weights = np.random.default_rng(0).normal(size=(8, channels, 3, 3)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def pictures(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)


def normalised(images):
    scaled = images.astype("f") * np.float32(1 / 255)
    return ((scaled - np.array(MEAN, "f")) / np.array(STD, "f")).transpose(0, 3, 1, 2).copy()


def direct(model, **inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


def fused(step, **config):
    return {"options": {"fuse_preprocess": {"image": step}}, **config}


def body_bytes(array, datatype):
    tensor = triton.InferInput("image", list(array.shape), datatype).set_data_from_numpy(array)
    body, json_bytes = triton.InferenceServerClient.generate_request_body([tensor])
    return len(body) - json_bytes


@pytest.mark.parametrize("device", ON_ALL)
def test_the_same_answers_for_a_quarter_of_the_bytes(tmp_path, device):
    write_model(tmp_path, "floats", classifier(), {"profiles": PROFILES})
    write_model(tmp_path, "bytes", classifier(), fused(IMAGENET, profiles=PROFILES))
    images = pictures(2, 48, 32, 3)
    with (
        available(device) as flag,
        serving(tmp_path, "--device", flag, "--load", "on-demand") as server,
    ):
        for _ in ("before it loads", "and after"):
            (spec,) = server.metadata("bytes")["inputs"]
            assert spec == {"name": "image", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}
            got = server.infer("bytes", {"image": images})[0]["y"]
        expected = server.infer("floats", {"image": normalised(images)})[0]["y"]
        assert server.metadata("bytes")["batching"]["enabled"]
    np.testing.assert_allclose(got, expected, rtol=1e-6 if device == "cpu" else 1e-2)
    assert 4 * body_bytes(images, "UINT8") == body_bytes(normalised(images), "FP32")


@pytest.mark.parametrize("opset", [9, 21])
def test_missing_channels_are_zeros(host, opset):
    host.add("m", model := classifier(4, opset), **fused(IMAGENET | {"channels": 3}))
    images = pictures(1, 8, 8, 3)
    padded = np.pad(normalised(images), [(0, 0), (0, 1), (0, 0), (0, 0)])
    got = host.start().infer("m", image=images).outputs["y"]
    np.testing.assert_allclose(got, direct(model, image=padded), rtol=1e-5)


def test_inside_a_branch_with_half_floats_and_external_weights(host):
    model = parse_model("""g (float16[1, 3, 2, 2] image, bool flip) => (float16[1, 3, 2, 2] y) {
        moved = Add(image, w)
        y = If(flip) <then_branch = a () => (float16[1, 3, 2, 2] p) {p = Neg(image)},
                      else_branch = b () => (float16[1, 3, 2, 2] q) {q = Identity(moved)}>}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f2"), "w"))
    path = host.add("m", model, **fused({"layout": "NCHW", "mean": 128, "std": 2}))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    images = pictures(1, 3, 2, 2)
    host.start()
    for flip, expected in ((True, 64 - images / 2), (False, images / 2 - 63)):
        got = host.infer("m", image=images, flip=np.array(flip)).outputs["y"]
        np.testing.assert_array_equal(got, expected)


def test_with_a_fixed_shape_and_lower_precision(host):
    np.savez(host.folder / "samples.npz", image=pictures(6, 32, 32, 3))
    config = fused(IMAGENET, precision="int8", samples="../samples.npz", tolerance="5%")
    config["options"]["const_shape"] = True
    host.add("m", classifier(), **config, profiles=PROFILES)
    images = pictures(2, 32, 32, 3)
    got = host.start().infer("m", image=images).outputs["y"]
    expected = direct(classifier(), image=normalised(images))
    assert 0 < np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("model", "steps", "message"),
    [
        (classifier(), {"imag": {}}, "imag: the model has no such input. Did you mean 'image'"),
        (classifier(), {"image": {"mean": [1, 2]}}, "mean has 2 numbers, expected one, or"),
        (classifier(), {"image": {"channels": 4}}, "got 4 channels, and the input has 3"),
        ("g (float[N, 8, 8, 3] x) => (float[N, 8, 8, 3] y) {y = Neg(x)}", {"x": {}}, "like NHWC"),
        (classifier(opset=6), {"image": {}}, "needs opset 7 or later"),
        ("g (float[N] x) => (float[N] y) {y = Neg(x)}", {"x": {}}, "floats with four axes"),
    ],
)
def test_what_cannot_be_fused_is_named(host, model, steps, message):
    host.add("m", model, options={"fuse_preprocess": steps})
    with pytest.raises(ConfigError, match=message):
        host.start()


@real_rtx
@pytest.mark.usefixtures("cache")
def test_the_real_rtx_builds_it(tmp_path):
    write_model(tmp_path, "m", classifier(4), fused(IMAGENET | {"channels": 3}, profiles=PROFILES))
    assert build(tmp_path, *RTX)
