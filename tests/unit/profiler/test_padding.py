"""Padding and splitting never change an answer, on the CPU and through the TensorRT adapter."""

import asyncio
import json

import numpy as np
import pytest

from tests.support.devices import ON_ALL
from tests.support.padding_cases import AXIS_1, PAD, REDUCED, UNPADDABLE, dims
from tests.support.triton_tools import until
from trtserve.errors import ConfigError, InvalidRequestError, TrtserveError
from trtserve.spec.padding import Padding

TOGETHER = PAD | {"max_delay": "60s"}  # so a batch leaves when it is full, and not before
DOUBLE = "g (float[N, L] x) => (float[N, L] y) {y = Add(x, x)}"
# The output's axes have no useful names, as with many exporters.
MASKED = """g (float[N, L] x, float[N, L] mask, float[N, 2] bias)
    => (float[A, B] y, float[A, 2] top, float[A, C, D] pairs)
    <int64[1] axis = {1}, int64[1] last = {2}> {
    y = Mul(x, mask) sum = ReduceSum(y, axis) count = ReduceSum(mask, axis) mean = Div(sum, count)
    top = Add(mean, bias) row = Unsqueeze(y, axis) column = Unsqueeze(y, last)
    pairs = Mul(row, column)}"""
COUNTED = """g (float[N, L] x, int64[N, 1] x_lengths) => (float[N, 1] y)
    <int64[1] axis = {1}, int64 zero = {0}, int64 one = {1}> {
    shape = Shape(x) length = Gather(shape, one) places = Range(zero, length, one)
    is_kept = Less(places, x_lengths) mask = Cast<to=1>(is_kept) kept = Mul(x, mask)
    sum = ReduceSum(kept, axis) count = ReduceSum(mask, axis) y = Div(sum, count)}"""


def values(*shape, start=1):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture
def device():
    return "cpu"


@pytest.mark.parametrize("device", ON_ALL)
def test_lengths_share_a_run_and_each_gets_its_own_back(host):
    host.add("m", MASKED, batching=TOGETHER, profiles=[dims([1, 2, 3], [1, 8, 16])])
    host.start()
    requests = [
        {"x": values(*shape), "mask": np.ones(shape, "f"), "bias": values(shape[0], 2)}
        for shape in [(2, 5), (1, 7)]
    ]
    answers = host.at_once([("m", each) for each in requests])
    for request, answer in zip(requests, answers, strict=True):
        x, outputs = request["x"], answer.outputs
        assert answer.batch_rows == 3
        np.testing.assert_array_equal(outputs["y"], x, strict=True)
        np.testing.assert_allclose(outputs["top"], x.mean(1, keepdims=True) + request["bias"])
        np.testing.assert_array_equal(outputs["pairs"], x[:, None] * x[..., None], strict=True)


@pytest.mark.parametrize("device", ON_ALL)
def test_a_length_between_profiles_is_padded_to_the_next(host):
    host.add("m", DOUBLE, batching=PAD, profiles=[dims(1, 64), dims(1, 128)])
    host.start()
    for length, profile in [(128, "1"), (100, "1"), (64, "0"), (1, "0")]:
        answer = host.infer("m", x=values(1, length))
        np.testing.assert_array_equal(answer.outputs["y"], 2 * values(1, length), strict=True)
        assert answer.profile.name == profile
    with pytest.raises(InvalidRequestError, match=r"no optimization profile takes 'x' \[1, 129\]"):
        host.infer("m", x=values(1, 129))


@pytest.mark.parametrize(("fill", "pads"), [({"x": 1}, True), ({"x": "1.0"}, True), ({}, False)])
def test_the_declared_value_fills(host, fill, pads):
    batching = {"pad": {"axis": "L", "values": fill}}
    host.add(
        "m",
        REDUCED + "{y = ReduceProd(x, axis)}",
        batching=batching,
        profiles=[dims([1, 1, 2], 2), dims([1, 1, 2], 4)],
    )
    host.start()
    assert bool(host.model("m").padding) is pads
    if pads:
        assert host.infer("m", x=values(1, 3)).outputs["y"].tolist() == [[6]]


def test_a_model_that_sees_the_padding_serves_without_it_and_says_why(host, caplog):
    for name, graph in UNPADDABLE.items():
        host.add(name, graph, batching=PAD | {"enabled": True})
    host.start()
    for name in UNPADDABLE:
        assert host.model(name).padding is None, name
        assert f"model '{name}': batching.pad has no effect: a request" in caplog.text
    answers = host.at_once([("mean", {"x": values(1, length)}) for length in (5, 7) * 8])
    assert [each.outputs["y"].item() for each in answers] == [3, 4] * 8


def test_samples_can_show_what_synthetic_input_does_not(host):
    graph = """g (int64[N, L] x) => (int64[N, 1] y) <int64[1] axis = {1}, int64 far = {1000}> {
        size = Abs(x) is_far = Greater(size, far) count = Cast<to=7>(is_far)
        length = Shape<start=1>(x) parts = Mul(count, length) sum = Add(parts, x)
        y = ReduceSum(sum, axis)}"""
    host.add("blind", graph, batching=PAD)
    path = host.add("told", graph, batching=PAD, samples="samples.jsonl")
    sample = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1, 2], "data": [3000, 4]}]}
    (path.parents[1] / "samples.jsonl").write_text(json.dumps(sample))
    host.start()
    assert (bool(host.model("blind").padding), bool(host.model("told").padding)) == (True, False)


@pytest.mark.parametrize("enabled", ["auto", True])
def test_with_one_length_there_is_no_proof_and_only_true_vouches(host, enabled):
    host.add("m", DOUBLE, batching=PAD | {"enabled": enabled}, profiles=[dims([1, 1, 2], 8)])
    host.start()
    if enabled is True:
        assert host.infer("m", x=values(1, 3)).outputs["y"].tolist() == [[2, 4, 6]]
    else:
        with pytest.raises(InvalidRequestError, match="no optimization profile"):
            host.infer("m", x=values(1, 3))


@pytest.mark.parametrize("axes", [{}, {"y": ["N", "L"]}])
def test_true_does_not_vouch_for_an_output_that_it_cannot_cut(host, caplog, axes):
    graph = "g (float[N, L] x) => (float[A, B] y) {y = Add(x, x)}"
    host.add("m", graph, batching=PAD | {"enabled": True}, profiles=[dims(1, 8)], axes=axes)
    host.start()
    if axes:
        assert host.infer("m", x=values(1, 3)).outputs["y"].tolist() == [[2, 4, 6]]
    else:
        assert host.model("m").padding is None
        assert "where to cut output 'y', so name its axes under `axes`" in caplog.text


def test_a_model_that_is_told_each_rows_length_is_padded(host):
    host.add("m", COUNTED, batching=TOGETHER, profiles=[dims([1, 1, 2], [1, 8, 16])])
    assert host.start().model("m").padding
    answers = host.at_once(
        [("m", {"x": values(1, n), "x_lengths": np.int64([[n]])}) for n in (5, 7)]
    )
    assert [(each.batch_rows, each.outputs["y"].item()) for each in answers] == [(2, 3), (2, 4)]


@pytest.mark.parametrize("device", ON_ALL)
def test_an_input_that_holds_a_shape_is_left_as_it_is(host):
    graph = """g (float[1, L] x, int64[1] n) => (float[1, L] y, float[K] ones)
        <float[1] one = {1}> {y = Neg(x) ones = Expand(one, n)}"""
    sizes = {"n": {"min": [2], "opt": [3], "max": [4]}}
    profiles = [{"dims": {"L": length}, "values": sizes} for length in (4, 8)]
    host.add("m", graph, batching=PAD, profiles=profiles)
    outputs = host.start().infer("m", x=values(1, 3), n=np.int64([2])).outputs
    assert (outputs["y"].tolist(), outputs["ones"].tolist()) == ([[-1, -2, -3]], [1, 1])


def test_a_model_of_fixed_sizes_is_not_told_to_name_its_axes(host):
    host.add("m", DOUBLE, batching=PAD, profiles=[dims(1, 8)], options={"const_shape": True})
    with pytest.raises(ConfigError, match="Every size is fixed, by the model or by `const_shape`"):
        host.start()


def test_a_model_with_a_longest_length_of_its_own_is_still_padded(host):
    graph = """g (float[N, L] x) => (float[N, L] y) <int64[1] zero = {0}, float[1] one = {1},
        int64[1] most = {12}> {table = Expand(one, most) length = Shape<start=1>(x)
        places = Slice(table, zero, length) y = Add(x, places)}"""
    host.add("m", graph, batching=PAD)
    assert host.start().model("m").padding


def test_strings_and_two_axes_of_one_input_are_padded(host):
    graph = """g (string[N, L] s, bool[N, L, L] b) => (string[N, L] t, bool[N, L, L] c) {
        t = StringConcat(s, s) c = Not(b)}"""
    host.add("m", graph, batching=TOGETHER, profiles=[dims([1, 1, 2], [1, 4, 8])])
    requests = [
        {"s": np.full((1, n), b"a", object), "b": np.eye(n, dtype=bool)[None]} for n in (2, 3)
    ]
    for request, answer in zip(
        requests, host.start().at_once([("m", x) for x in requests]), strict=True
    ):
        assert answer.batch_rows == 2
        np.testing.assert_array_equal(answer.outputs["t"], request["s"] * 2, strict=True)
        np.testing.assert_array_equal(answer.outputs["c"], ~request["b"], strict=True)


def test_inputs_that_disagree_on_the_length_and_empty_ones_run_as_they_are(host):
    host.add(
        "m", "g (float[N, L] a, float[N, L] b) => (float[N, L] y) {y = Add(a, b)}", batching=PAD
    )
    shapes = [((1, 3), (1, 1)), ((1, 0), (1, 0)), ((0, 4), (0, 4)), ((1, 5), (1, 5))] * 4
    requests = [{"a": values(*a), "b": values(*b)} for a, b in shapes]
    for request, answer in zip(
        requests, host.start().at_once([("m", x) for x in requests]), strict=True
    ):
        np.testing.assert_array_equal(answer.outputs["y"], request["a"] + request["b"], strict=True)


def test_a_length_that_slips_past_the_check_is_caught_under_traffic(host):
    # No shape can be worked out past its NonZero, so the graph doesn't give it away.
    graph = """g (float[N, L] x) => (float[N, M] y) <float limit = {1000000}, int64 one = {1}> {
        huge = Greater(x, limit) places = NonZero(huge) columns = Gather(places, one)
        length = Shape<start=1>(x) count = Shape(columns) end = Sub(length, count)
        start = Constant<value_ints=[0]>() axis = Constant<value_ints=[1]>()
        y = Slice(x, start, end, axis)}"""
    host.add("m", graph, batching=TOGETHER, profiles=[dims([1, 1, 2], [1, 4, 8])])
    sent = [np.float32([[1, 1e9]]), values(1, 3)]
    answers = host.start().at_once([("m", {"x": x}) for x in sent])
    assert [each.outputs["y"].tolist() for each in answers] == [[[1]], [[1, 2, 3]]]
    assert not host.model("m").batching.enabled


@pytest.mark.parametrize(
    ("pad", "message"),
    [
        (
            {"axis": "l"},
            "batching.pad.axis: no input has a dynamic axis of that name. Did you mean",
        ),
        ({"axis": "N"}, "batching.pad.axis: it is axis 0 of input 'x'"),
        ({}, "batching.pad.axis"),
        ({"axis": "L", "values": {"z": 1}}, "batching.pad.values.z: no such input has the axis"),
        (
            {"axis": "L", "values": {"x": 0.5}},
            "batching.pad.values.x: got 0.5, expected an integer",
        ),
        ({"axis": "L", "values": {"x": 256}}, "got 256, expected an integer from 0 to 255"),
        ({"axis": "L", "values": {"x": [1]}}, "expected one value"),
    ],
)
def test_a_wrong_declaration_is_refused_with_its_key(host, pad, message):
    host.add("m", "g (uint8[N, L] x) => (uint8[N, L] y) {y = Identity(x)}", batching={"pad": pad})
    with pytest.raises(ConfigError) as caught:
        host.start()
    assert message in str(caught.value)


def test_a_changed_declaration_is_checked_again(host):
    for fill, pads in [(1, True), (2, False), (1, True)]:
        batching = {"pad": {"axis": "L", "values": {"x": fill}}}
        host.add(
            "m",
            REDUCED + "{y = ReduceProd(x, axis)}",
            batching=batching,
            profiles=[dims([1, 1, 2], [1, 2, 4])],
        )
        assert bool(host.start().model("m").padding) is pads


@pytest.mark.parametrize(
    ("profiles", "shape", "runs"),
    [
        ([dims([1, 1, 4], [1, 4, 8])], (10, 3), [4, 4, 2]),
        ([dims([2, 2, 4], [1, 4, 8])], (9, 3), [4, 4, 2]),  # one row runs twice
        ([dims([1, 1, 4], 4), dims([1, 1, 2], 8)], (5, 6), [2, 2, 1]),  # padded too
        ([dims([1, 1, 2], [1, 2, 4]), dims([1, 1, 8], 64)], (3, 4), [2, 1]),  # and not for rows
    ],
)
@pytest.mark.parametrize("device", ON_ALL)
def test_more_rows_than_any_profile_holds_are_split_and_joined(host, profiles, shape, runs):
    host.add("m", DOUBLE, batching=PAD, profiles=profiles)
    answer = host.start().infer("m", x=values(*shape))
    np.testing.assert_array_equal(answer.outputs["y"], 2 * values(*shape), strict=True)
    stats = host.model("m").stats
    assert (sum(stats.runs.values()), stats.batch_rows.total) == (len(runs), sum(runs))
    assert (answer.batch_rows, stats.request_times.count) == (runs[0], 1)


@pytest.mark.parametrize(
    ("graph", "config", "message"),
    [
        (DOUBLE, {"batching": {"enabled": False}}, "no optimization profile"),
        (DOUBLE, {"max_batch_size": 4}, "batch-size must be <= 4"),
        (
            "g (float[N, L] x) => (float[N, L] y) <int64 axis = {0}> {y = CumSum(x, axis)}",
            {},
            "no optimization profile",
        ),
    ],
)
def test_no_split_without_proof_or_against_a_limit(host, graph, config, message):
    host.add("m", graph, profiles=[dims([1, 1, 4], [1, 4, 8])], **config)
    with pytest.raises(InvalidRequestError, match=message):
        host.start().infer("m", x=values(5, 2))


def test_a_piece_that_fails_fails_its_request_and_no_other(host):
    graph = "g (int64[N] i) => (float[N] y) <float[3] table = {5, 6, 7}> {y = Gather(table, i)}"
    host.add("m", graph, profiles=[{"dims": {"N": [1, 1, 2]}}])
    sent = [[0, 1, 2, 99, 0], [2, 1, 0], [1]]
    bad, split, small = host.start().at_once([("m", {"i": np.int64(each)}) for each in sent])
    assert isinstance(bad, InvalidRequestError)
    assert (split.outputs["y"].tolist(), small.outputs["y"].tolist()) == ([7, 6, 5], [6])
    assert host.model("m").in_flight == 0


def test_a_split_answer_keeps_to_the_response_limit_from_its_first_piece(host):
    host.add("m", DOUBLE, profiles=[dims([1, 1, 4], 256)])
    host.start(max_response_size="16KiB")
    with pytest.raises(InvalidRequestError, match="response exceeds"):
        host.infer("m", x=values(17, 256))
    assert sum(host.model("m").stats.runs.values()) == 1


def test_a_piece_without_its_rows_ends_splitting(host):
    graph = """g (float[N] x) => (float[M] y) <float limit = {1000000}> {
        keep = Less(x, limit) y = Compress(x, keep)}"""
    host.add("m", graph, profiles=[{"dims": {"N": [1, 1, 3]}}])
    x = np.float32([1, 2, 3, 1e9, 5])
    with pytest.raises(TrtserveError, match="it had to be split"):
        host.start().infer("m", x=x)
    with pytest.raises(InvalidRequestError, match="no optimization profile"):
        host.infer("m", x=x)


def test_other_models_get_turns_between_pieces_and_leaving_ends_them(host):
    for name in ("long", "short"):
        host.add(name, DOUBLE, profiles=[dims([1, 1, 2], 1)])
    host.start(streams=1)
    rows, ran = 130_000, host.model("long").stats.batch_rows

    async def send():
        long = host.send("long", {"x": np.ones((rows, 1), "f")})
        await asyncio.to_thread(until, lambda: ran.total)
        await host.send("short", {"x": values(1, 1)})
        assert long.cancel()
        await asyncio.to_thread(until, lambda: not host.repository.find("long").is_busy)

    asyncio.run(send())
    assert 0 < ran.total < rows
    assert not host.core._open


def test_no_request_is_padded_further_than_a_trial_was(host):
    graph = """g (float[N, L] x) => (float[N, L] y)
        <int64[1] limit = {1000}, float short = {1}, float long = {0.25}> {
        length = Shape<start=1>(x) is_long = Greater(length, limit)
        scale = Where(is_long, long, short) y = Mul(x, scale)}"""
    host.add("m", graph, batching=PAD | {"max_delay": "300ms"})
    host.start(streams=1)
    answers = host.at_once([("m", {"x": np.ones((1, n), "f")}) for n in (990, 1010, 200, 210)])
    assert [each.outputs["y"][0, 0] for each in answers] == [1, 0.25, 1, 1]
    assert [each.batch_rows for each in answers] == [1, 1, 2, 2]


@pytest.mark.parametrize("name", ["attention_mask", "valid"])
def test_a_request_whose_mask_hides_a_whole_row_is_not_padded(host, name):
    graph = f"""g (float[N, L] x, int64[N, L] {name}) => (float[N, 1] y)
        <int64[1] axis = {{1}}, float one = {{1}}, float far = {{-10000}}, int64[2] t = {{0, 1}}> {{
        known = Gather(t, {name}) kept = Cast<to=1>(known) hidden = Sub(one, kept)
        scores = Mul(hidden, far) weights = Softmax(scores) parts = Mul(x, weights)
        y = ReduceSum(parts, axis)}}"""
    batching = PAD | {"max_delay": "300ms"}
    host.add("m", graph, batching=batching, profiles=[dims([1, 1, 4], [1, 8, 16])])
    requests = [
        {"x": values(1, n), name: np.full((1, n), present)}
        for n, present in [(5, 0), (5, 1), (7, 1)]
    ]
    answers = host.start(streams=1).at_once([("m", each) for each in requests])
    assert [each.outputs["y"].item() for each in answers] == pytest.approx([3, 3, 4])
    assert [each.batch_rows for each in answers] == [1, 2, 2]


def test_a_request_whose_lengths_reach_past_its_end_is_not_padded(host):
    batching = PAD | {"max_delay": "300ms"}
    host.add("m", COUNTED, batching=batching, profiles=[dims([1, 1, 2], [1, 8, 16])])
    requests = [{"x": values(1, n), "x_lengths": np.int64([[7]])} for n in (5, 7)]
    answers = host.start(streams=1).at_once([("m", each) for each in requests])
    assert [each.outputs["y"].item() for each in answers] == [3, 4]


def test_integers_are_tried_with_either_sign(host):
    graph = f"g (int64[N, L] x) => (int64[N, 1] y) {AXIS_1} {{y = ReduceMax(x, axis)}}"
    host.add("m", graph, batching=PAD)
    assert host.start().model("m").padding is None


def test_a_class_that_padding_seldom_changes_is_noticed(host):
    graph = f"""g (float[N, L] x) => (bool[N, 1] y) {AXIS_1[:-1]}, float limit = {{0.1}}> {{
        mean = ReduceMean(x, axis) y = Greater(mean, limit)}}"""
    host.add("m", graph, batching=PAD, profiles=[dims([1, 1, 2], [1, 8, 16])])
    assert host.start().model("m").padding is None


def test_a_failure_while_outputs_are_shared_out_fails_only_that_request(host, monkeypatch):
    trim = Padding.trim

    def failing(self, outputs, length):
        if length == 3:
            raise MemoryError
        return trim(self, outputs, length)

    host.add("m", DOUBLE, batching=PAD, profiles=[dims(1, 8), dims(1, 16)])
    host.start(streams=1)
    monkeypatch.setattr(Padding, "trim", failing)
    with pytest.raises(TrtserveError, match="the server's log has the cause"):
        host.infer("m", x=values(1, 3))
    assert host.infer("m", x=values(1, 2)).outputs["y"].tolist() == [[2, 4]]
