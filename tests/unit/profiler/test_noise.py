"""The checks of batching and padding allow for an engine's rounding noise, and for nothing else."""

import itertools

import numpy as np
import pytest

from tests.support.batching_cases import ROWS, UNBATCHABLE
from tests.support.checked_models import KINDS, Checked, on_tensor_cores, with_weights
from tests.support.doubles.activation import doubled
from tests.support.padding_cases import PAD, UNPADDABLE, dims
from trtserve.errors import DeviceError, DeviceFullError, OutOfMemoryError

WIDTH = 64
RANDOM = np.random.default_rng(0)
W = (RANDOM.normal(size=(WIDTH, WIDTH)) / 8).astype("f")
X = RANDOM.normal(size=(4, WIDTH)).astype("f")
LAYERS = "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) h = MatMul(d, w)"
NETWORK = f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] h) {{{LAYERS}}}"
TOKENS = f"float[N, L, {WIDTH}] x, float[N, L, 1] mask"
MASKED_MEAN = "kept = Mul(h, mask) sum = ReduceSum(kept, axis) count = ReduceSum(mask, axis)"
POOLED = f"g ({TOKENS}) => (float[N, 1, {WIDTH}] y) <int64[1] axis = {{1}}> {{{LAYERS} "
ONE_PROFILE = [dims([1, 2, 8], [1, 8, 64])]
TWO_PROFILES = [dims([1, 2, 8], [1, 8, 16]), dims([1, 2, 8], [17, 32, 64])]
FIXED_LENGTHS = [dims([1, 2, 8], 16), dims([1, 2, 8], 64)]
# The knob's values: kernels that differ by shape, by profile alone, or from run to run.
NOISES = [True, "by_profile", "atomics"]
every_noise = pytest.mark.parametrize("noise", NOISES)
each_precision = pytest.mark.parametrize("precision", KINDS)


@pytest.fixture
def noise():
    return True


@pytest.fixture(scope="module")
def double():
    with doubled() as gpu:
        yield gpu


@pytest.fixture
def checked(double, tmp_path, noise):
    double.noise = noise
    return lambda model, **config: Checked(tmp_path, model, **config)


def network(graph=NETWORK, precision="tf32", **weights):
    return on_tensor_cores(with_weights(graph, w=W, **weights), precision)


def apart(one, other):
    return np.linalg.norm(one - other) / np.linalg.norm(one)


@each_precision
def test_the_doubles_answer_moves_with_the_kernel_and_not_with_batch_mates(checked, precision):
    model = checked(network(precision=precision), profiles=[{"dims": {"N": [1, 2, 8]}}] * 2)

    def first_row(profile, rows):
        return model.run(profile, {"x": X[rows]})["h"][0]

    answer = first_row(0, [0, 1])
    np.testing.assert_array_equal(first_row(0, [0, 2]), answer)
    for other in (first_row(1, [0, 1]), first_row(0, [0, 1, 2])):
        assert 1e-4 < apart(answer, other) < 3e-3


def test_the_double_is_exact_where_a_gpu_would_be(checked):
    def moves(model, **config):
        run = checked(model, **config).run
        return apart(run(0, {"x": X[:2]})["h"], run(0, {"x": X})["h"][:2]) > 1e-6

    assert not moves(network(), tf32=False)
    assert moves(network(precision="fp16"), tf32=False)
    assert not moves(NETWORK.replace(LAYERS, "h = Tanh(x)"))


@every_noise
@each_precision
def test_a_noisy_network_keeps_its_batching(checked, precision, noise):
    model = checked(network(precision=precision))
    assert model.batching().enabled
    assert ("apart from rounding noise of" in model.batching().reason) is (noise != "by_profile")
    assert model.batching(has_tensor_cores=False).enabled is (noise == "by_profile")


@every_noise
@each_precision
@pytest.mark.parametrize("profiles", [ONE_PROFILE, TWO_PROFILES, FIXED_LENGTHS])
def test_a_noisy_network_with_a_mask_keeps_its_padding(checked, precision, profiles):
    graph = f"{POOLED}{MASKED_MEAN} y = Div(sum, count)}}"
    verdict = checked(network(graph, precision), batching=PAD, profiles=profiles).padding()
    assert verdict.enabled, verdict.reason


@pytest.mark.parametrize(
    ("noise", "profiles"),
    [(True, ONE_PROFILE), (True, FIXED_LENGTHS), ("by_profile", TWO_PROFILES)],
)
def test_without_a_mask_padding_rests_on_the_measured_noise(checked, profiles):
    model = network(
        POOLED.replace(TOKENS, TOKENS.partition(", float")[0]) + "y = ReduceSum(h, axis)}"
    )
    model = checked(model, batching=PAD, profiles=profiles)
    assert "apart from rounding noise of" in model.padding().reason
    assert not model.padding(has_tensor_cores=False).enabled


@pytest.mark.parametrize("noise", [True, "by_profile"])
def test_noise_above_the_usual_is_measured_up_to_a_ceiling(checked):
    model = checked(
        f"g ({TOKENS}) => (float[N, L, {WIDTH}] y) {{y = Mul(x, mask)}}",
        batching=PAD,
        profiles=TWO_PROFILES,
    )

    def verdicts(size):
        def run(profile, inputs):
            """Its kernels change just once along each axis, far from the first sizes."""
            y = model.run(profile, inputs)["y"]
            random = np.random.default_rng([len(y) > 7, y.shape[1] > 40])
            return {"y": y * random.normal(1, size, WIDTH).astype("f")}

        return model.batching(run).enabled, model.padding(run).enabled

    assert verdicts(0.01) == (True, True)
    assert verdicts(0.1) == (False, False)


@every_noise
@each_precision
def test_every_model_that_mixes_rows_is_caught_through_the_noise(checked, precision):
    graphs = {name: graph for name, (graph, _) in UNBATCHABLE.items() if "string" not in graph}
    graphs["random"] = ROWS + "{noise = RandomUniformLike(x) y = Add(x, noise)}"
    for name, graph in graphs.items():
        sizes = {"N": [1, 2, 8]} | ({"L": [1, 8, 16]} if "L]" in graph else {})
        config = {"profiles": [{"dims": sizes}]}
        assert not checked(on_tensor_cores(graph, precision), **config).batching().enabled, name


@every_noise
@each_precision
def test_every_model_that_sees_its_padding_is_caught_through_the_noise(checked, precision):
    for name, graph in UNPADDABLE.items():
        model = on_tensor_cores(graph, precision)
        batching = PAD | {"enabled": True}
        assert not checked(model, batching=batching, profiles=TWO_PROFILES).padding().enabled, name


@pytest.mark.parametrize(
    "nodes",
    [
        # Far below the noise, but it comes from other rows' values.
        "mean = ReduceMean(x, axis) leak = Mul(mean, tiny) y = Add(h, leak)",
        # A step of one row is within the noise, and the steps add up.
        "n = Shape<end=1>(x) f = Cast<to=1>(n) s = Mul(f, slope) e = Mul(h, s) y = Add(h, e)",
        # It is as large over one step as over many, as noise is, but far too large.
        "n = Shape<end=1>(x) m = Min(n, two) f = Cast<to=1>(m) y = Mul(h, f)",
    ],
    ids=["faint", "drift", "step"],
)
def test_mixing_does_not_pass_for_noise(checked, nodes):
    graph = f"""g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) <int64[1] axis = {{0}},
        int64[1] two = {{2}}, float tiny = {{0.00001}}, float slope = {{0.0008}}> {{
        {LAYERS} {nodes}}}"""
    assert "output 'y' changes" in checked(network(graph)).batching().reason


@pytest.mark.parametrize(
    "nodes",
    [
        # Each hidden position counts for a five-hundredth.
        """soft = Max(mask, faint) kept = Mul(h, soft) sum = ReduceSum(kept, axis)
        count = ReduceSum(soft, axis) y = Div(sum, count)""",
        # The first padded position does all the harm, which is 2%.
        f"""{MASKED_MEAN} mean = Div(sum, count) least = ReduceMin(mask, axis)
        scale = Max(least, most) y = Mul(mean, scale)""",
    ],
    ids=["growing", "at-once"],
)
@pytest.mark.parametrize("noise", [True, "by_profile"])
def test_a_leak_of_padding_below_the_ceiling_does_not_pass_for_noise(checked, nodes):
    model = network(f"{POOLED}{nodes}}}", faint=np.float32(0.002), most=np.float32(0.98))
    verdict = checked(model, batching=PAD, profiles=TWO_PROFILES).padding()
    assert "output 'y' changes when it is padded" in verdict.reason


# Its classes come in pairs that are nearly tied, so that one answer in fifty or so flips on noise.
CLASSES = np.repeat(RANDOM.normal(size=(WIDTH, 4)), 2, 1) + RANDOM.normal(size=(WIDTH, 8)) / 100
SCORES = f"{LAYERS} logits = MatMul(h, classes) scores = MatMul(logits, same)"


def tagger(nodes="y = ArgMax<axis=2, keepdims=0>(scores)", inputs=TOKENS):
    graph = f"""g ({inputs}) => (int64[N, L] y) <int64[1] zero = {{0}}, int64[1] one = {{1}},
        float part = {{0.1}}> {{{SCORES} {nodes}}}"""
    return network(graph, classes=CLASSES.astype("f"), same=np.eye(8, dtype="f"))


LONG = [dims([1, 2, 8], [48, 64, 128])]


@pytest.mark.parametrize("noise", [True, "atomics"])
def test_classes_that_flip_on_noise_keep_batching_and_padding(checked):
    model = checked(tagger(), batching=PAD, profiles=LONG)
    for check in (model.batching, model.padding):
        assert check().enabled
        assert "near-ties" in check().reason
        assert not check(has_tensor_cores=False).enabled


def test_a_probability_of_nearly_zero_may_move_by_the_least_step_of_fp16(checked):
    def run(profile, inputs):
        x = inputs["x"]
        return {"y": np.where(x > 0.1 * (len(x) > 1), 2**-24, 0).astype("f")}

    assert checked(network()).batching(run).enabled


def test_a_single_class_may_flip(checked):
    model = checked(NETWORK.replace(LAYERS, "h = Tanh(x)"))
    calls = []

    def run(profile, inputs):
        """The first request that isn't constant is a near-tie."""
        x = inputs["x"]
        calls.extend(row for row in x[:1] if row.min() < row.max())
        is_tie = (x == calls[0]).all(1) if calls else False
        return {"y": x.argmax(1) + (len(x) > 1) * is_tie}

    assert model.batching(run).reason.endswith("apart from near-ties")


@pytest.mark.parametrize(
    ("check", "nodes"),
    [
        ("batching", "m = ReduceMean(scores, zero) e = Mul(m, part) s = Add(scores, e)"),
        ("padding", "m = ReduceMean(scores, one) s = Add(scores, m)"),
    ],
)
def test_flips_do_not_excuse_mixing_or_a_leak_behind_a_class(checked, check, nodes):
    model = tagger(f"{nodes} y = ArgMax<axis=2, keepdims=0>(s)")
    verdict = getattr(checked(model, batching=PAD, profiles=LONG), check)()
    assert "output 'y' changes" in verdict.reason


def test_one_integer_in_many_that_tells_the_place_in_the_batch_is_no_near_tie(checked):
    model = checked(tagger(), profiles=LONG)

    def run(profile, inputs):
        y = model.run(profile, inputs)["y"]
        y[:, 0] = range(len(y))
        return {"y": y}

    assert "output 'y' changes in a batch" in model.batching(run).reason


@pytest.mark.parametrize("error", [DeviceError, DeviceFullError])
@pytest.mark.parametrize("check", ["batching", "padding"])
def test_a_failure_of_the_device_in_any_run_is_never_a_verdict(checked, check, error):
    model = network(POOLED + "y = ReduceSum(h, axis)}")
    check = getattr(model := checked(model, batching=PAD, profiles=ONE_PROFILE), check)

    def failing_at(number):
        numbers = itertools.count()

        def run(profile, inputs):
            if next(numbers) == number:
                raise error("the enqueue failed")
            return model.run(profile, inputs)

        return run, numbers

    run, numbers = failing_at(None)
    assert check(run).enabled
    for number in range(0, next(numbers), 3):
        with pytest.raises(error):
            check(failing_at(number)[0])


def test_the_largest_batch_that_was_tried_is_given_where_a_profile_takes_more(checked):
    profiles = [{"dims": {"N": [1, 2, 4]}}, {"dims": {"N": [5, 8, 101]}}]
    model = checked(network(), profiles=profiles)

    def run_up_to(most_rows):
        def run(profile, inputs):
            if len(inputs["x"]) > most_rows:
                raise OutOfMemoryError("the budget has no room")
            return model.run(profile, inputs)

        return run

    def run_with_a_bad_last_row(profile, inputs):
        outputs = model.run(profile, inputs)
        outputs["h"][100:] = 0
        return outputs

    verdicts = [model.batching(run_up_to(rows)) for rows in (101, 30, 4)]
    assert [(x.enabled, x.max_rows) for x in verdicts] == [(True, 101), (True, 25), (True, 4)]
    assert not model.batching(run_with_a_bad_last_row).enabled


def test_an_effect_of_a_rows_place_is_not_its_own_noise(checked):
    model = checked(network(), profiles=[{"dims": {"N": [1, 4, 32]}}], tf32=False)

    def run_with_later_rows_a_little_off(profile, inputs):
        outputs = model.run(profile, inputs)
        outputs["h"][4:] *= 1.02
        return outputs

    assert model.batching().enabled
    assert "changes in a batch" in model.batching(run_with_later_rows_a_little_off).reason
