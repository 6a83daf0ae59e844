"""`trtserve tune`, on real models, from a running server, from samples and by probing."""

import json
import socket

import numpy as np
import pytest

from tests.support import shaped_models as shaped
from tests.support.builds import RTX, real_rtx
from tests.support.harness import run_command, serving, tensor, write_model

COMMENTED = """\
# Who owns this: search.
pinned: true  # it must stay
profiles:
  - dims: {batch: [1, 1, 4], length: [1, 16, 1000]}

# Keep this short.
queue: {max_size: 64}
"""


def tune(*arguments, status=0):
    result = run_command("tune", *arguments, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments, status=1):
    result = run_command("tune", *arguments)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return " ".join(result.stderr.split())


def only_profile(report):
    ((profile,),) = (each["config"]["profiles"] for each in report["models"])
    return profile


def write_samples(path, *shapes):
    bodies = ({"inputs": [tensor("x", "FP32", x, [1] * int(np.prod(x)))]} for x in shapes)
    path.write_text("\n".join(map(json.dumps, bodies)))
    return path


def test_traffic_is_recorded_tuned_for_written_and_then_served(tmp_path):
    write_model(tmp_path, "m", shaped.doubling(), COMMENTED)
    lengths = [100] * 18 + [1000] * 2
    with serving(tmp_path) as server:
        assert server.http.get("/v2/models/m/shapes").json() == {"shapes": []}
        assert "has had no requests yet" in refusal(tmp_path, "--url", server.url)
        assert "NAME=SOURCE" in refusal(f"other={tmp_path / 'm'}", "--url", server.url)
        for length in lengths:
            server.infer("m", {"x": shaped.values(length)})
        too_long = tensor("x", "FP32", [1, 1200, shaped.WIDTH], [0] * 1200 * shaped.WIDTH)
        assert server.post("m", too_long).status_code == 400
        assert server.http.get("/v2/models/m/shapes").json()["shapes"] == [
            {"inputs": {"x": [1, length, shaped.WIDTH]}, "count": count, "refused": refused}
            for length, count, refused in ((100, 18, 0), (1000, 2, 0), (1200, 1, 1))
        ]
        assert server.http.get("/v2/models/absent/shapes").status_code == 404
        text = run_command("tune", tmp_path, "--url", server.url).stdout
        assert (tmp_path / "m/config.yaml").read_text() == COMMENTED
        (model,) = tune(tmp_path, "--url", server.url, "--write")["models"]

    for words in ("21 requests", "present", "proposed", "85.7%", "####", "measured", "It fits"):
        assert words in text
    common, large = model["config"]["profiles"]
    assert (common["strategy"], common["dims"]["length"]) == ("on_profile_change", [1, 100, 128])
    assert (large["strategy"], large["dims"]["length"][2]) == ("user_managed", 1536)
    assert model["config"]["queue"] == {"max_size": 64}
    written = (tmp_path / "m/config.yaml").read_text()
    assert written.startswith("# Who owns this: search.\npinned: true  # it must stay\nprofiles:\n")
    assert written.endswith("\n\n# Keep this short.\nqueue: {max_size: 64}\n")
    with serving(tmp_path) as server:
        for length, name in ((100, "common"), (1, "common"), (1000, "large"), (1200, "large")):
            outputs, explained = server.infer("m", {"x": shaped.values(length)})
            np.testing.assert_array_equal(outputs["y"], 2 * shaped.values(length))
            assert explained["profile"] == name
        held = server.memory("m")["profiles"]["common"]["committed_bytes"]
        assert held == model["proposed"]["held_bytes"]


def test_shapes_outlast_an_eviction_and_a_split_request_counts_once(tmp_path):
    config = {"profiles": [{"dims": {"batch": [1, 1, 2], "length": [1, 4, 8]}}]}
    write_model(tmp_path, "m", shaped.doubling(), config)
    with serving(tmp_path, "--load", "on-demand") as server:
        server.infer("m", {"x": shaped.values(4, rows=7)})
        server.http.post("/v2/repository/models/m/unload").raise_for_status()
        (entry,) = server.http.get("/v2/models/m/shapes").json()["shapes"]
    assert entry == {"inputs": {"x": [7, 4, shaped.WIDTH]}, "count": 1, "refused": 0}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (shaped.positioned(), {"length": (1, shaped.POSITIONS)}),
        (shaped.counting_positions(), {"length": (1, shaped.POSITIONS - 1)}),
        (shaped.listening(), {"samples": (400, 204_800)}),
        (shaped.whispering(), {"features": 80, "frames": 3000}),
        (shaped.pyramid(), {"c": 3, "height": (32, 1024), "width": (32, 1024)}),
    ],
    ids=["positions", "counted positions", "a least length", "one shape", "multiples of 32"],
)
def test_probing_finds_the_limits_that_the_file_leaves_out(model, expected, tmp_path):
    write_model(tmp_path, "m", model)
    dims = only_profile(tune(tmp_path))["dims"]
    found = {name: x if isinstance(x := dims[name], int) else (x[0], x[2]) for name in expected}
    assert found == expected


def test_axes_that_move_together_get_ranges_that_do(tmp_path):
    write_model(tmp_path, "masked", shaped.MASKED)
    write_model(tmp_path, "past", shaped.WITH_PAST)
    masked, past = (x["config"]["profiles"][0] for x in tune(tmp_path)["models"])
    assert masked["shapes"]["x"] == masked["shapes"]["mask"]
    assert masked["shapes"]["x"]["max"][1] > 1000
    dims = {name: np.array(sizes) for name, sizes in past["dims"].items()}
    assert (dims["new"] + dims["past"] == dims["total"]).all()
    assert min(dims["new"][2], dims["past"][2]) > 1000


def test_a_limit_on_a_product_is_found_at_the_corner(tmp_path):
    write_model(tmp_path, "m", shaped.LIMITED_AREA)
    dims = only_profile(tune(tmp_path))["dims"]
    assert 65536 // 4 <= dims["height"][2] * dims["width"][2] <= 65536


def test_tall_and_wide_shapes_get_a_profile_each_if_their_product_would_fail(tmp_path):
    write_model(tmp_path / "models", "m", shaped.LIMITED_AREA)
    samples = write_samples(tmp_path / "samples.jsonl", [1, 40, 1600], [1, 1600, 40], [1, 8, 8])
    (model,) = tune(tmp_path / "models", "--samples", samples, "--write")["models"]
    assert model["left_out"] == []
    assert sum(each["share"] for each in model["proposed"]["profiles"]) == pytest.approx(1)
    assert checked(tmp_path / "models")["status"] == "serves"


def test_no_profile_has_more_rows_than_the_model_or_its_config_takes(tmp_path):
    write_model(tmp_path / "models", "own", shaped.FEW_ROWS)
    write_model(
        tmp_path / "models",
        "set",
        "g (float[batch, n] x) => (float[batch, n] y) { y = Neg(x) }",
        {"max_batch_size": 6},
    )
    samples = write_samples(tmp_path / "samples.jsonl", [1, 8], [5, 8], [500, 8])
    for model in tune(tmp_path / "models", "--samples", samples)["models"]:
        assert max(np.max(each["dims"]["batch"]) for each in model["config"]["profiles"]) == 6
        assert [each["inputs"] for each in model["left_out"]] == [{"x": [500, 8]}]


def test_it_tunes_for_that_servers_budget_and_streams_and_counts_on_slices(tmp_path):
    config = {"profiles": [{"dims": {"batch": [1, 1, 4], "length": [1, 8, 512]}}]}
    write_model(tmp_path, "m", shaped.doubling(), config)
    flags = "--streams", 8, "--memory-budget", "12MiB"
    with serving(tmp_path, *flags) as server:
        for rows in (1, 1, 64):
            server.infer("m", {"x": shaped.values(400, rows)})
        report = tune(tmp_path, "--url", server.url, "--write")
        server.http.post("/v2/repository/models/m/load").raise_for_status()
        server.infer("m", {"x": shaped.values(400, 64)})
    assert report["verdict"].startswith("It fits on cpu, with 8 streams")
    (model,) = report["models"]
    assert (model["present"]["profiles"][0]["share"], model["left_out"]) == (1, [])


def test_a_model_sized_by_values_is_measured_on_the_samples_that_are_given(tmp_path):
    graph = """g (float[n] x) => (float[m] y) {
        most = ReduceMax(x) count = Cast<to = 7>(most) y = ConstantOfShape(count) }"""
    write_model(tmp_path / "models", "m", graph)
    np.savez(samples := tmp_path / "samples.npz", x=np.full((1, 4), 1 << 20, np.float32))
    report = tune(tmp_path / "models", "--samples", samples)
    assert report["models"][0]["proposed"]["profiles"][0]["activation_bytes"] >= 4 << 20
    assert "inputs like its samples" in report["verdict"]


def test_probing_alone_keeps_what_the_present_profiles_take(tmp_path):
    write_model(
        tmp_path,
        "m",
        shaped.doubling(),
        {"profiles": [{"dims": {"batch": 1, "length": [1, 8, 9000]}}]},
    )
    assert only_profile(tune(tmp_path))["dims"]["length"][2] == 9000


def test_a_model_that_cannot_take_a_proposal_is_skipped_and_the_rest_are_tuned(tmp_path):
    write_model(tmp_path, "sound", shaped.positioned())
    write_model(tmp_path, "versions", shaped.positioned(100), {"versions": "all"})
    write_model(tmp_path, "versions", shaped.positioned(), version=2)
    write_model(tmp_path, "preferring", shaped.positioned(), {"preferred_profiles": [0]})
    report = tune(tmp_path, "--write")
    reasons = {each["model"]: each["reason"] for each in report["skipped"]}
    assert [each["model"] for each in report["models"]] == ["sound"]
    assert "in version 1" in reasons["versions"]
    assert "preferred_profiles" in reasons["preferring"]
    assert run_command("check", tmp_path).returncode == 0


def test_check_takes_a_largest_shape_whose_first_axes_are_no_batch(tmp_path):
    graph = "g (float[?, ?] a, float[?, ?] c) => (float[?, ?] y) { y = MatMul(a, c) }"
    ends = {"min": [1, 1], "opt": [4, 4], "max": [9, 9]}
    write_model(tmp_path, "m", graph, {"profiles": [{"shapes": {"a": ends, "c": ends}}]})
    assert checked(tmp_path)["status"] == "serves"


def test_samples_that_the_model_cannot_run_are_named_and_not_covered(tmp_path):
    write_model(tmp_path / "models", "m", shaped.pyramid())
    shapes = [1, 3, 64, 96], [1, 3, 64, 96], [1, 3, 250, 250]
    samples = write_samples(tmp_path / "samples.jsonl", *shapes)
    report = tune(tmp_path / "models", "--samples", samples)
    dims = only_profile(report)["dims"]
    assert (dims["height"], dims["width"]) == ([32, 64, 96], [32, 96, 128])
    ((left_out,),) = (each["left_out"] for each in report["models"])
    assert left_out["inputs"] == {"x": [1, 3, 250, 250]}
    assert "the model fails on it" in left_out["reason"]


def test_several_models_are_fitted_into_one_budget_and_serve_in_it(tmp_path):
    for name in "ab":
        write_model(tmp_path / "models", name, shaped.doubling(gain=ord(name)))
    write_model(tmp_path / "models", "fixed", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    budget = "--memory-budget", "6MiB"
    report = tune(tmp_path / "models", *budget, "--write")
    assert (report["fits"], [each["model"] for each in report["skipped"]]) == (True, ["fixed"])
    with serving(tmp_path / "models", *budget) as server:
        for model in report["models"]:
            (profile,) = model["config"]["profiles"]
            rows, length = (np.max(profile["dims"][name]) for name in ("batch", "length"))
            server.infer(model["model"], {"x": shaped.values(length, rows)})


def test_a_budget_with_no_room_is_a_no_and_writes_nothing(tmp_path):
    write_model(tmp_path, "m", shaped.positioned())
    said = refusal(tmp_path, "--memory-budget", "70KiB", "--write")
    assert "nothing was written" in said or "Raise --memory-budget" in said
    assert [each.name for each in (tmp_path / "m").iterdir()] == ["1"]


def test_a_triton_config_is_left_alone_and_gets_a_yaml_beside_it(tmp_path):
    write_model(tmp_path, "m", shaped.positioned())
    (pbtxt := tmp_path / "m/config.pbtxt").write_text(text := "max_batch_size: 2\n")
    assert "Name the model's folder" in refusal(pbtxt, status=2)
    report = tune(tmp_path, "--write")
    assert "config.yaml beside it" in report["models"][0]["notes"][0]
    assert only_profile(report)["dims"]["batch"][2] == 2
    assert pbtxt.read_text() == text
    assert run_command("check", tmp_path).returncode == 0


def test_what_cannot_be_tuned_says_what_to_do(tmp_path):
    file = write_model(tmp_path / "models", "m", shaped.doubling())
    (plan := tmp_path / "built.plan").write_bytes(b"ftrt")
    assert "Tune the ONNX file that it came from" in refusal(plan)
    assert "absent" in refusal(tmp_path / "absent", status=2)
    assert "no such file" in refusal(file, "--samples", tmp_path / "absent.jsonl", status=2)
    wrong = write_samples(tmp_path / "wrong.jsonl", [2])
    assert "the samples don't suit it" in refusal(file, "--samples", wrong)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "Is trtserve running there?" in refusal(file, "--url", url)
    (bare := tmp_path / "bare.onnx").write_bytes(file.read_bytes())
    assert "has no config.yaml to edit" in refusal(tmp_path / "models", bare, "--write")
    assert not (tmp_path / "models/m/config.yaml").exists()


@real_rtx
def test_what_it_proposes_builds_on_the_real_builder(tmp_path):
    write_model(tmp_path, "pyramid", shaped.pyramid())
    write_model(tmp_path, "positioned", shaped.positioned())
    report = tune(tmp_path, *RTX, "--write")
    assert report["fits"] is None
    assert {x["proposed"]["profiles"][0]["figure"] for x in report["models"]} == {
        "from the builder"
    }
    checked = run_command("check", tmp_path, *RTX)
    assert (checked.returncode, checked.stderr) == (0, "")


def checked(folder, *flags):
    (model,) = json.loads(run_command("check", folder, "--json", *flags).stdout)["models"]
    return model


@pytest.mark.parametrize(
    ("model", "dims", "nearest"),
    [
        (shaped.positioned(), {"length": [1, 8, 1024]}, "runs is [1, 300, 64]"),
        (shaped.counting_positions(), {"batch": [1, 1, 8], "length": [1, 8, 300]}, "is [1, 299]"),
        (
            shaped.pyramid(),
            {"n": 1, "c": 3, "height": 500, "width": 500},
            "are [1, 3, 480, 480] and [1, 3, 512, 512]",
        ),
    ],
    ids=["too long", "one too long", "no multiple of 32"],
)
def test_check_and_plan_name_a_largest_shape_that_fails_and_the_nearest(
    model, dims, nearest, tmp_path
):
    write_model(tmp_path, "m", model, {"profiles": [{"dims": dims}]})
    found = checked(tmp_path)
    assert found["status"] == "invalid"
    assert nearest in found["error"]
    if "height" in dims:  # a load doesn't run an open-ended batch, and takes ones for ids
        assert (
            nearest in json.loads(run_command("plan", tmp_path, "--json").stdout)["recommendation"]
        )


def test_check_does_not_say_serves_of_a_model_that_nothing_has_run(tmp_path):
    graph = """g (float[n] x, int64[1] key) => (float[n] y) {
        table = Constant<value = float[1] {1}>() right = Constant<value = int64[1] {42}>()
        index = Sub(key, right) gain = Gather(table, index) y = Mul(x, gain) }"""
    write_model(tmp_path, "m", graph)
    assert (checked(tmp_path)["status"], run_command("check", tmp_path).returncode) == (
        "untried",
        0,
    )
    np.savez(tmp_path / "m/samples.npz", x=np.ones((1, 3), np.float32), key=np.array([[42]]))
    (tmp_path / "m/config.yaml").write_text("samples: samples.npz")
    assert checked(tmp_path)["status"] == "serves"


@real_rtx
@pytest.mark.parametrize("model", [shaped.listening(), shaped.pyramid()], ids=["audio", "picture"])
def test_the_ranges_that_check_offers_build_and_run(model, tmp_path):
    write_model(tmp_path, "m", model, {"profiles": [{"name": "mine"}]})
    found = checked(tmp_path, *RTX)
    assert found["status"] == "needs ranges"
    (tmp_path / "m/config.yaml").write_text(found["error"].partition("\n\n")[2])
    assert checked(tmp_path, *RTX)["status"] == "serves"
