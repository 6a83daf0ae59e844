"""`plan` says that the models fit only on grounds, and otherwise what it lacks."""

import json

import numpy as np
import pytest

from tests.support.harness import parse_model, run_command, write_model
from tests.support.plans import configure, prebuild
from tests.support.python_models import DOUBLE, write_python
from tests.support.sized_by_values import finder, marked, write_samples
from tests.support.two_layers import SMALL_AND_LARGE, send_mixed_traffic, two_layers
from trtserve.cli.plan import plan as print_plan
from trtserve.cli.verdict import verdict
from trtserve.profiler import profile_run
from trtserve.repository.catalog import Catalog

WIDTH = 1 << 13
UP_TO_FOUR = [{"dims": {"N": [1, 1, 4]}}]
NEGATE = "g (float[N] x) => (float[N] y) {y = Neg(x)}"
EVEN = "g (float[N] x) => (float[M, 2] y) <int64[2] s = {-1, 2}> {y = Reshape(x, s)}"
on_both = pytest.mark.parametrize("device", ["cpu", "double"])
on_cpu = pytest.mark.parametrize("device", ["cpu"])
on_double = pytest.mark.parametrize("device", ["double"])


def said(host, **settings):
    """Returns the one device's plan, and its verdict."""
    (plan,) = host.plans(**settings)
    return plan, verdict(plan, is_one_of_several=False)


def causes(plan):
    return [(each.cause, each.model) for each in plan.unknowns]


def add_finder(host, *arrays, **config):
    samples = write_samples(host.folder / "m", arrays)
    host.add("m", finder(WIDTH), samples=samples, **{"profiles": UP_TO_FOUR} | config)


def test_an_open_ended_model_makes_the_answer_unknown_and_that_comes_first(tmp_path):
    write_model(tmp_path, "bounded", NEGATE, {"profiles": UP_TO_FOUR})
    write_model(tmp_path, "open", NEGATE)
    result = run_command("plan", tmp_path, "--memory-budget", "1GiB")
    lead, tables = result.stdout.split("Measured on")
    assert (result.returncode, lead[:7]) == (0, "Unknown")
    assert "model 'open', profile 'default': it is open-ended in 'x'" in lead
    assert "trtserve tune SOURCE" in lead
    assert "'bounded'" not in lead
    assert "fits" not in lead + tables

    result = run_command("plan", tmp_path, "--memory-budget", "1GiB", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["fits"], report["is_bounded"]) == (0, None, False)
    assert report["recommendation"] == lead.strip()

    result = run_command("plan", tmp_path, "--memory-budget", report["least_bytes"] - 1)
    assert (result.returncode, result.stdout[:8]) == (1, "Measured")
    for words in ("It doesn't fit", "1 B too little", "Even that may not be enough"):
        assert words in result.stdout
    assert "which fits" not in result.stdout


@on_double
def test_of_several_devices_no_beats_unknown_and_that_beats_yes(host, capsys):
    def printed(as_json, **settings):
        config = host.config(**settings)
        is_possible = print_plan(Catalog(host.sources, config, None).read_all(), config, as_json)
        return is_possible, capsys.readouterr().out

    host.add("gpu", two_layers(), profiles=SMALL_AND_LARGE)
    host.add("host", NEGATE, device="cpu")
    is_possible, text = printed(False)
    assert is_possible
    assert text.startswith("Unknown: the models on cpu")
    assert "The part on cuda:0 fits" in text
    _, body = printed(True)
    report = json.loads(body)
    assert [each["fits"] for each in (report, *report["devices"])] == [None, True, None]
    assert report["recommendation"].startswith("Unknown")
    assert "It fits" not in text + body

    is_possible, body = printed(True, memory_budget="1MiB")
    report = json.loads(body)
    assert [each["fits"] for each in (report, *report["devices"])] == [False, False, None]
    assert not is_possible
    assert report["recommendation"].startswith("It doesn't fit on cuda:0")


@on_both
def test_a_need_that_depends_on_values_is_unknown_without_samples(host):
    host.add("m", finder(WIDTH), profiles=UP_TO_FOUR)
    plan, text = said(host)
    assert (plan.fits, plan.is_bounded, causes(plan)) == (None, True, [("values", "m")])
    assert "depends on the values of 'x', and it has no samples" in text
    assert "`samples`" in text
    assert plan.models[0].profiles[0].optimal_batch_size is None


@on_both
@pytest.mark.parametrize("is_faked", [False, True])
def test_the_figures_cover_the_sample_that_needs_most(host, is_faked):
    arrays = [marked(4, WIDTH, 0.01), marked(2, WIDTH, 0.1), marked(1, WIDTH, 1)]
    add_finder(host, *arrays, options={"fake_next_exec": is_faked})
    plan, text = said(host)
    assert plan.fits
    assert "holds for inputs like its samples, since" in text
    assert plan.least_bytes > 4 * WIDTH * 16
    host.start(memory_budget=plan.least_bytes)
    for x in (*arrays, marked(4, WIDTH, 1)):
        host.infer("m", x=x)


@on_cpu
def test_out_of_time_the_extreme_samples_are_run_and_the_rest_are_counted(host, monkeypatch):
    monkeypatch.setattr(profile_run, "_SAMPLES_TIME_S", 0)
    add_finder(host, *[marked(2, WIDTH, 0.02)] * 11, marked(1, WIDTH, 1))
    plan, text = said(host)
    assert "(8 of the 12 were run)" in text
    host.start(memory_budget=plan.least_bytes).infer("m", x=marked(4, WIDTH, 1))


@on_cpu
def test_a_need_that_differs_from_run_to_run_gets_a_margin(host):
    graph = f"""g (float[N, {WIDTH}] x) => (int64[2, F] y) {{
        noise = RandomUniformLike<high = 4.0>(x) above = Greater(x, noise) y = NonZero(above)}}"""
    samples = write_samples(host.folder / "m", [x := marked(4, WIDTH, 1)])
    host.add("m", graph, samples=samples, profiles=UP_TO_FOUR)
    host.start(memory_budget=said(host)[0].least_bytes)
    for _ in range(100):
        host.infer("m", x=x)


@on_cpu
def test_each_profile_needs_samples_and_small_ones_are_pointed_out(host):
    graph = "g (float[1, N] x) => (int64[2, F] y) {y = NonZero(x)}"
    profiles = [{"name": "short", "dims": {"N": [1, 4, 8]}}, {"dims": {"N": [9, 16, 16]}}]
    samples = write_samples(host.folder / "m", [marked(1, 4, 1)])
    host.add("m", graph, profiles=profiles, samples=samples)
    assert [each.profile for each in said(host)[0].unknowns] == ["1"]
    write_samples(host.folder / "m", [marked(1, 4, 1), marked(1, 16, 1)])
    assert "No sample is as large as profile 'short' allows" in said(host)[1]


@on_cpu
def test_a_warm_up_request_that_needs_more_than_the_samples_is_counted(host):
    (host.folder / "twos").write_bytes(marked(4, WIDTH, 1).tobytes())
    warmup = [{"inputs": {"x": {"dims": [4, WIDTH], "file": "../twos"}}}]
    add_finder(host, marked(1, WIDTH, 0.01), warmup=warmup)
    host.start(memory_budget=said(host)[0].least_bytes)


@on_double
def test_a_prebuilt_plan_shows_by_a_run_that_its_data_sizes_it(host, tmp_path):
    prebuild(host, tmp_path, model=finder(WIDTH), profiles=UP_TO_FOUR)
    assert causes(said(host)[0]) == [("values", "m")]
    samples = write_samples(host.folder / "m", [marked(4, WIDTH, 0.01), marked(1, WIDTH, 1)])
    configure(host, {"samples": samples})
    plan, _ = said(host)
    assert plan.fits
    host.start(memory_budget=plan.least_bytes).infer("m", x=marked(4, WIDTH, 1))


@on_double
def test_an_ordinary_prebuilt_plan_fits(host, tmp_path):
    prebuild(host, tmp_path)
    assert said(host)[1].startswith("It fits")


@on_both
@pytest.mark.parametrize("is_faked", [False, True])
def test_a_largest_shape_that_fails_is_not_called_open_ended(host, device, is_faked, capsys):
    host.add("m", EVEN, profiles=[{"dims": {"N": [2, 4, 7]}}], options={"fake_next_exec": is_faked})
    plan, text = said(host)
    (profile,) = plan.models[0].profiles
    assert (plan.fits, plan.is_bounded, causes(plan)) == (None, True, [("fails", "m")])
    assert f"its largest shape fails: {profile.failure.strip()}" in text
    assert "'x' [7]" in profile.failure
    assert (profile.activation_bytes is None) == (device == "cpu")
    config = host.config()
    print_plan(Catalog(host.sources, config, None).read_all(), config, as_json=False)
    assert "open-ended" not in capsys.readouterr().out


@on_cpu
def test_an_older_file_of_sizes_is_passed_over_only_if_it_hides_a_failure(host, tmp_path):
    host.add("fails", EVEN, profiles=[{"dims": {"N": [2, 4, 7]}}])
    host.add("sound", NEGATE, profiles=UP_TO_FOUR)
    host.plans(cache_dir=tmp_path / "cache")
    for path in (tmp_path / "cache").rglob("measured-*"):
        stored = json.loads(path.read_text()) | {"weights_bytes": 123}
        del stored["coverage"]
        path.write_text(json.dumps(stored))
    plan, _ = said(host, cache_dir=tmp_path / "cache")
    assert [each.weights_bytes == 123 for each in plan.models] == [False, True]
    assert causes(plan) == [("fails", "fails")]


@on_cpu
def test_optional_inputs_are_measured_or_named(host):
    graph = """g (float[N] x, float[{}] extra = {{{}}}) => (float[N] y) {{
        a = Neg(extra) b = ReduceSum(a) y = Add(x, b)}}"""
    model = parse_model(graph.format(1, 0))
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "E"
    host.add("m", model, profiles=UP_TO_FOUR)
    assert "open-ended in 'extra'" in said(host)[1]

    host.add("m", model, profiles=[{"dims": {"N": [1, 1, 4], "E": [1, 1, 1 << 18]}}])
    plan, text = said(host)
    assert (plan.fits, "optional" in text) == (True, False)
    host.start(memory_budget=plan.least_bytes)
    host.infer("m", x=np.ones(4, "f"), extra=np.ones(1 << 18, "f"))

    host.add("m", graph.format(2048, ", ".join("0" * 2048)), profiles=UP_TO_FOUR)
    assert "holds for requests without the optional 'extra'" in said(host)[1]


@on_both
def test_a_python_model_on_a_gpu_must_declare_its_memory(host, device):
    write_python(host.folder, "declared", DOUBLE, memory="1MiB")
    write_python(host.folder, "host", DOUBLE, device="cpu")
    assert {each.fits for each in host.plans()} == {True}
    write_python(host.folder, "silent", DOUBLE)
    plan = host.plans()[0]
    assert causes(plan) == ([] if device == "cpu" else [("undeclared", "silent")])
    assert "`memory`" in verdict(plan, is_one_of_several=False)


@on_double
def test_a_budget_above_what_the_device_has_is_no_ground(host):
    write_python(host.folder, "m", DOUBLE, memory="3GiB")
    plan, text = said(host, memory_budget="4GiB")
    assert (plan.fits, causes(plan)) == (None, [("device_full", None)])
    assert "cuda:0: the models need at least 3.0 GiB, and it has only" in text


@on_double
def test_a_gpu_needs_a_margin_for_the_overhead_of_loads_that_overlap(host, gpu, monkeypatch):
    monkeypatch.setattr("trtserve.repository.pacing.load_width", lambda: 4)
    gpu.engine_overhead_bytes = 30 << 20
    for name in "abcd":
        host.add(name, two_layers(), profiles=SMALL_AND_LARGE)
    roomy, _ = said(host)
    plan, _ = said(host, memory_budget=roomy.least_bytes)
    assert (plan.fits, causes(plan)) == (None, [("overhead", None)])
    budget = {"memory_budget": roomy.least_bytes + roomy.margin_bytes}
    assert said(host, **budget)[0].fits
    send_mixed_traffic(host.start(**budget), "abcd")


@on_cpu
def test_only_what_would_fit_is_recommended(host):
    for name in "ab":
        host.add(name, two_layers(), profiles=SMALL_AND_LARGE, strategy="static")
    tight = {"memory_budget": said(host)[0].least_bytes - 1}
    text = said(host, **tight)[1]
    assert "make every profile user_managed, which fits" in text
    assert "use --load on-demand, which fits" in text
    assert "user_managed" not in said(host, device={"memory_pool_size": "8KiB"}, **tight)[1]
    assert "user_managed" not in said(host, device={"memory_pool_size": "8KiB"})[1]
    assert "on-demand" not in said(host, memory_budget="1MiB")[1]

    host.add("a", two_layers(), profiles=SMALL_AND_LARGE, options={"force_dynamic_alloc": True})
    host.add("b", two_layers(), profiles=SMALL_AND_LARGE)
    assert "static" not in said(host, device={"memory_pool_size": "8KiB"})[1]
    text = said(host, memory_budget="1MiB", device={"memory_pool_size": "8KiB"})[1]
    assert "MiB and device.memory_pool_size to" in text
