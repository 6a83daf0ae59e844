"""What every backend must do alike: ONNX Runtime, and TensorRT on the double and on a GPU."""

import numpy as np
import onnx
import pytest

from tests.support.devices import ON_ALL, available
from tests.support.harness import parse_model, run_command, serving, tensor, write_model
from tests.support.two_layers import (
    SMALL_AND_LARGE,
    WEIGHTS,
    WIDTH,
    assert_right,
    rows,
    send_mixed_traffic,
    two_layers,
)
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES

pytestmark = pytest.mark.parametrize("device", ON_ALL)

MIB = 1 << 20


def add_each_strategy(host, **config):
    for strategy in Strategy:
        host.add(strategy, two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE, **config)
    return list(Strategy)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_every_strategy_answers_rightly_from_several_streams(host, cuda_graphs):
    names = add_each_strategy(host, options={"cuda_graphs": cuda_graphs})
    send_mixed_traffic(host.start(streams=3), names, count=90)
    for seed in range(8):  # the same shapes with new values, as a graph would replay them
        for name in names:
            assert_right(host.infer(name, x=rows(4, seed)), rows(4, seed))

    device, models = host.memory(), [host.memory(name) for name in names]
    idle_bytes = device.idle_pool_bytes + device.idle_io_bytes
    assert device.committed_bytes == sum(each.committed_bytes for each in models) + idle_bytes
    for model in models:
        assert model.weights_bytes >= WEIGHTS.nbytes
        own_bytes = sum(profile.committed_bytes for profile in model.profiles)
        overhead_bytes = model.by_kind[Kind.OVERHEAD]
        assert model.committed_bytes == model.weights_bytes + overhead_bytes + own_bytes
        assert model.peak_requested_bytes <= model.peak_committed_bytes


def test_each_strategy_holds_what_it_promises(host):
    add_each_strategy(host, contexts=1)
    host.start()
    small, large = (each.activation_bytes for each in host.memory("static").profiles)
    assert small * 10 < large

    def held(name, count):
        host.infer(name, x=rows(count))
        return host.memory(name).by_kind[Kind.ACTIVATION]

    def near(size_bytes):
        return pytest.approx(size_bytes, abs=1 << 16)

    assert [held("static", count) for count in (1, 100, 1)] == [near(large)] * 3
    switching = [held("on_profile_change", count) for count in (1, 100, 1)]
    assert switching == [near(small), near(large), near(small)]
    assert host.memory().pool_bytes == 0

    # A lease follows the shapes, not the profile.
    assert held("user_managed", 100) == 0
    assert 0 < host.memory().pool_bytes < large / 4
    assert held("user_managed", 2048) == 0
    assert host.memory().pool_bytes == near(large)


@pytest.mark.parametrize("strategy", ["static", "user_managed"])
def test_steady_traffic_allocates_and_frees_nothing(host, strategy, monkeypatch):
    host.add("m", two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE)
    host.start(streams=1)
    for count in (2048, 8):
        host.infer("m", x=rows(count))
    calls, allocator = [], host.backend.allocator
    with monkeypatch.context() as patch:
        for name in ("allocate", "free"):
            real = getattr(allocator, name)
            patch.setattr(allocator, name, lambda arg, real=real: calls.append(arg) or real(arg))
        pinned_bytes = host.memory().pinned_host_bytes
        send_mixed_traffic(host, ["m"])
        assert (calls, host.memory().pinned_host_bytes) == ([], pinned_bytes)
        host.close()
    assert calls, "the frees of closing show that the count can move"


def test_traffic_stays_within_a_budget_that_holds_one_large_run(host):
    names = ["a", "b", "c"]
    for name in names:
        host.add(name, two_layers(), profiles=SMALL_AND_LARGE)
    host.start(streams=1).infer("a", x=rows(2048))  # which also fills the cache
    budget_bytes = host.memory().committed_bytes * 5 // 4
    send_mixed_traffic(host.start(streams=3, memory_budget=budget_bytes), names, count=40)
    assert host.memory().peak_committed_bytes <= budget_bytes


@pytest.mark.parametrize(
    ("budget", "purpose"), [("64KiB", "of weights"), ("3MiB", "the largest run")]
)
def test_a_load_that_does_not_fit_is_refused_with_the_numbers(host, budget, purpose):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start()
    with pytest.raises(OutOfMemoryError, match=f"{purpose}.* needs at least .* memory budget of"):
        host.start(memory_budget=budget)


def test_every_datatype_that_tensorrt_has_goes_in_and_out(host):
    types = {"BOOL": "bool", "UINT8": "uint8", "INT8": "int8", "INT32": "int32", "INT64": "int64"}
    types |= {"FP16": "float16", "BF16": "bfloat16", "FP32": "float"}
    inputs, outputs = (
        ", ".join(f"{kind}[N, 3] {prefix}{name}" for name, kind in types.items())
        for prefix in ("", "same_")
    )
    nodes = " ".join(f"same_{name} = Identity({name})" for name in types)
    host.add("m", f"g ({inputs}) => ({outputs}) {{{nodes}}}")
    values = np.array([[0, 1, 100], [7, 0, 3]])
    arrays = {name: values.astype(DTYPES[name]) for name in types} | {"INT64": values << 40}
    answer = host.start().infer("m", **arrays)
    for name, array in arrays.items():
        assert answer.outputs[f"same_{name}"].dtype == array.dtype
        assert answer.outputs[f"same_{name}"].tolist() == array.tolist()


def test_scalars_and_empty_tensors(host):
    graph = "g (float[N] x, float k) => (float[N] y, float twice) {y = Mul(x, k) twice = Add(k, k)}"
    host.add("m", graph, profiles=[{"dims": {"N": [0, 2, 4]}}])
    host.start()
    for x in ([1, 2], [], [3]):
        outputs = host.infer("m", x=np.float32(x), k=np.array(2, np.float32)).outputs
        assert outputs["y"].tolist() == [2 * each for each in x]
        assert (outputs["twice"].shape, outputs["twice"].item()) == ((), 4)


@pytest.mark.parametrize("strategy", list(Strategy))
def test_outputs_whose_shapes_depend_on_the_data(host, strategy):
    graph = """g (float[N] x) => (int64[1, A] where, float[N] y, int64[1, B] zeros)
        <float zero = {0}> {where = NonZero(x) y = Neg(x) e = Equal(x, zero) zeros = NonZero(e)}"""
    host.add("m", graph, strategy=strategy, profiles=[{"dims": {"N": [1, 8, 500_000]}}])
    if host.start().backend.capabilities.name == "tensorrt-rtx":
        pytest.skip("TensorRT-RTX has no NonZero")
    for x in ([0, 5, 0, 7], [0, 0, 0, 0], [1, 0, 1, 1], np.arange(500_000) % 2, [4]):
        x = np.float32(x)
        outputs = host.infer("m", x=x).outputs
        np.testing.assert_array_equal(outputs["where"], np.array(np.nonzero(x)))
        np.testing.assert_array_equal(outputs["zeros"], np.array(np.nonzero(x == 0)))
        np.testing.assert_array_equal(outputs["y"], -x)


@pytest.mark.parametrize("strategy", list(Strategy))
def test_the_values_of_a_shape_tensor_choose_the_profile_and_the_shape(host, strategy):
    profiles = [
        {"name": name, "values": {"size": {"min": least, "opt": most, "max": most}}}
        for name, least, most in (("small", [1, 1], [4, 4]), ("large", [5, 1], [600, 600]))
    ]
    graph = "g (float[1, 1] x, int64[2] size) => (float[H, W] y) {y = Expand(x, size)}"
    host.add("m", graph, strategy=strategy, profiles=profiles, options={"cuda_graphs": True})
    host.start(streams=1)
    for value, size in enumerate([[2, 3]] * 6 + [[3, 2], [500, 7], [2, 3]]):
        answer = host.infer("m", x=np.float32([[value]]), size=np.int64(size))
        np.testing.assert_array_equal(answer.outputs["y"], np.full(size, value))
        assert answer.profile.name == ("large" if size[0] > 4 else "small")
    with pytest.raises(InvalidRequestError, match=r"'size' \[2, 9\]: .* 'size' \[1..4, 1..4\]"):
        host.infer("m", x=np.float32([[1]]), size=np.int64([2, 9]))
    with pytest.raises(InvalidRequestError, match=r"shape for input 'size': got \[3\]"):
        host.infer("m", x=np.float32([[1]]), size=np.int64([2, 2, 2]))


def test_shapes_that_the_model_refuses_fail_only_their_own_request(host):
    graph = "g (float[N, A] a, float[N, B] b) => (float[N, A] y) {y = Add(a, b)}"
    host.add("m", graph, profiles=[{"dims": {"N": [1, 2, 4], "A": [2, 4, 8], "B": [2, 4, 8]}}])
    good = {"a": np.ones((1, 3), "f"), "b": np.ones((1, 3), "f")}
    bad = good | {"b": np.ones((1, 5), "f")}
    first, refused, last = host.start(streams=1).at_once([("m", good), ("m", bad), ("m", good)])
    assert isinstance(refused, InvalidRequestError)
    assert "'b' [1, 5]" in str(refused)
    assert first.outputs["y"].tolist() == last.outputs["y"].tolist() == [[2, 2, 2]]


def test_axes_named_with_a_question_mark_are_not_tied(host):
    model = parse_model("g (float[A] a, float[B] b) => (float[C] y) {y = Concat<axis=0>(a, b)}")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "?"
    sizes = {"min": [1], "opt": [2], "max": [4]}
    host.add("m", model, profiles=[{"shapes": {"a": sizes, "b": sizes}}])
    answer = host.start().infer("m", a=np.float32([1]), b=np.float32([2, 3]))
    assert answer.outputs["y"].tolist() == [1, 2, 3]


def test_external_weights_are_part_of_the_cache_key(host):
    answers = []
    for value in (1, 2):
        model = parse_model("g (float[2, 512] x) => (float[2, 512] y) {y = Mul(x, w)}")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(512, value, "f"), "w"))
        path = host.folder / f"m{value}" / "model.onnx"
        path.parent.mkdir()
        onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    host.start()
    for name in ("m1", "m2"):
        answers.append(host.infer(name, x=np.ones((2, 512), "f")).outputs["y"][0, 0])
    assert answers == [1, 2]


def test_a_real_server_answers_a_real_client(device, tmp_path):
    write_model(tmp_path, "m", two_layers(), {"profiles": SMALL_AND_LARGE})
    with available(device) as flag, serving(tmp_path, "--device", flag) as server:
        outputs, explanation = server.infer("m", {"x": rows(20)})
        np.testing.assert_array_equal(outputs["y"], np.maximum(rows(20) @ WEIGHTS, 0) @ WEIGHTS)
        assert explanation["profile"] == "large"
        assert server.post("m", tensor("x", "FP32", [0, WIDTH], [])).status_code == 400
        metadata = server.metadata("m")
        assert metadata["batching"]["enabled"]
        assert metadata["platform"] == ("onnxruntime_onnx" if flag == "cpu" else "tensorrt_plan")
        assert server.metric("model_memory_peak_committed_bytes", device=flag) > WEIGHTS.nbytes
        pinned = [each for each in server.samples() if each.name.endswith("pinned_host_bytes")]
        # The largest trial at load has 2 MiB of input and as much output.
        assert [4 * MIB <= each.value <= 6 * MIB for each in pinned] == [True] * (flag != "cpu")


def test_doctor_passes(device):
    with available(device) as flag:
        result = run_command("doctor", "--device", flag)
    assert result.returncode == 0, result.stdout + result.stderr
    for strategy in Strategy:
        assert f"{strategy:<19}ok: 48 of 48" in result.stdout
    assert "ledger" in result.stdout
