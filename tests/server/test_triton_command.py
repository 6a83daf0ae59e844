"""`trtserve triton`: its flags, its control modes and Triton's metrics.

Its defaults listen on every interface, so they are only ever translated here, and never served.
"""

import re
import shutil
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.harness import TRITON, run_command, serving, tensor, write_model
from tests.support.triton_flags import settings, translated
from tests.support.triton_tools import NEGATE, adding, index, statistics, until, write_triton_model
from trtserve.errors import ConfigError
from trtserve.observability.triton_metrics import TritonMetrics

X = tensor("x", "FP32", [1, 4], [0, 0, 0, 0])
ZEROS = np.zeros((1, 4), np.float32)
COUNTERS = [
    *(f"nv_inference_{x}" for x in ("request_success", "request_failure", "count", "exec_count")),
    *(f"nv_inference_{x}_duration_us" for x in ("request", "queue")),
    *(f"nv_inference_compute_{x}_duration_us" for x in ("input", "infer", "output")),
]
GAUGES = ["nv_inference_pending_request_count", "nv_model_load_duration_secs"]
CPU_GAUGES = ["nv_cpu_utilization", "nv_cpu_memory_total_bytes", "nv_cpu_memory_used_bytes"]


@pytest.fixture
def device():
    return "cpu"


def hosts(config):
    return config.host, config.grpc_host or config.host, config.metrics_host or config.host


def answer(server, name):
    """None if it doesn't serve."""
    response = server.post(name, X)
    return response.json()["outputs"][0]["data"][0] if response.is_success else None


def is_ready(server):
    return server.http.get("/v2/health/ready").status_code == 200


def nv_metrics(text):
    """Each family's type, and each value by its series, exactly as they are written."""
    types = dict(re.findall(r"^# TYPE (nv_\w+) (\w+)$", text, re.MULTILINE))
    values = dict(re.findall(r"^(nv_.*) (\S+)$", text, re.MULTILINE))
    assert all(re.fullmatch(r"\d+(\.\d+)?", each) for each in values.values()), "no exponents"
    assert {series.partition("{")[0] for series in values} == set(types)
    return types, {series: float(value) for series, value in values.items()}


# Flags


def test_the_defaults_are_tritons():
    config = settings()
    assert hosts(config) == ("0.0.0.0",) * 3
    assert (config.port, config.grpc_port, config.metrics_port) == (8000, 8001, 8002)
    assert (config.load, config.allow_load_calls, config.poll_interval_ns) == ("all", False, 0)
    assert (config.exit_on_error, config.strict_readiness) == ("preloaded", True)
    assert config.grace_period_ns == 30 * 10**9
    assert (config.triton_metrics, config.log_level) == (("inference", "gpu", "cpu"), "info")


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("--http-port=1 --grpc-port 2", {"port": 1, "grpc_port": 2}),
        ("--metrics-port=0", {"metrics_port": 0}),
        ("--allow-http=false", {"allow_http": False}),
        ("--allow-grpc=0 --grpc-port=2", {"grpc_port": None}),
        ("--allow-metrics=False", {"metrics_port": None, "triton_metrics": ()}),
        ("--allow-gpu-metrics=off", {"triton_metrics": ("inference", "cpu")}),
        ("--allow-cpu-metrics=0 --allow-gpu-metrics=1", {"triton_metrics": ("inference", "gpu")}),
        ("--allow-http=true --allow-grpc=ON --allow-metrics=1", {}),
        ("--model-control-mode=none --repository-poll-secs=3", {}),
        ("--model-control-mode=poll", {"poll_interval_ns": 15 * 10**9}),
        ("--model-control-mode=POLL --repository-poll-secs=2", {"poll_interval_ns": 2 * 10**9}),
        ("--model-control-mode=poll --repository-poll-secs=0", {}),
        (
            "--model-control-mode=explicit",
            {"load": "explicit", "allow_load_calls": True, "allow_remote_admin": True},
        ),
        (
            "--model-control-mode=explicit --load on-demand --load-model=a --load-model=b",
            {
                "load": "on-demand",
                "allow_load_calls": True,
                "allow_remote_admin": True,
                "preload": ("a", "b"),
            },
        ),
        ("--exit-on-error=false", {"exit_on_error": False}),
        ("--strict-readiness=false", {"strict_readiness": False}),
        ("--exit-timeout-secs=0", {"grace_period_ns": 0}),
        ("--exit-timeout-secs=90", {"grace_period_ns": 90 * 10**9}),
        ("--http-max-input-size=1000", {"max_request_bytes": 1000}),
        ("--model-config-name=h100", {"triton_config_name": "h100"}),
        ("--log-verbose=0", {}),
        ("--log-verbose=3", {"log_level": "debug"}),
        ("--log-verbose=true --log-info=false", {"log_level": "debug"}),
        ("--log-info=false", {"log_level": "warning"}),
        ("--log-info=false --log-warning=false", {"log_level": "error"}),
        ("--log-format=ISO8601", {}),
        ("--log-file= --allow-client-shm=false --strict-model-config=false", {}),
        ("--allow-client-shm=true", {"allow_client_shm": True}),
        ("--id=triton --reuse-http-port=1", {"server_name": "triton", "reuse_port": True}),
        ("--disable-auto-complete-config", {"triton_require_config": True}),
        ("--strict-model-config=true", {"triton_require_config": True}),
        ("--backend-config=tensorrt,version-compatible=true", {"allow_host_code": True}),
        ("--model-load-gpu-limit=0:0.6 --model-load-gpu-limit=1:.6", {"memory_budget": "60%"}),
        ("--grpc-use-ssl=false --allow-sagemaker=0", {}),
    ],
)
def test_each_flag_changes_its_own_settings_and_no_other(line, changes):
    usual, found = vars(settings()), vars(settings(line))
    assert {key: value for key, value in found.items() if value != usual[key]} == changes


def test_metrics_follow_the_http_address_and_grpc_does_not():
    assert hosts(settings("--http-address=127.0.0.1")) == ("127.0.0.1", "0.0.0.0", "127.0.0.1")
    line = "--grpc-address=::1 --metrics-address=localhost"
    assert hosts(settings(line)) == ("0.0.0.0", "::1", "localhost")


def test_load_model_takes_a_star():
    config = settings("--model-control-mode=explicit --load-model=*")
    assert config.preloads("any")
    assert not settings("--model-control-mode=explicit --load-model=a").preloads("any")


def test_repositories_add_up_under_any_of_the_flags_names():
    found = translated("--model-repository=a --model-store b --model-repo=c")
    assert found.repositories == ["a", "b", "c"]


def test_flags_beat_variables_which_beat_the_file_which_beats_tritons_defaults(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text("{host: 127.0.0.1, port: 1, grpc_port: 1, metrics_port: 1}")
    environ = {"TRTSERVE_PORT": "2", "TRTSERVE_GRPC_PORT": "2"}
    config = settings("--http-port=3", path, environ)
    assert (config.port, config.grpc_port, config.metrics_port) == (3, 2, 1)
    assert hosts(config) == ("127.0.0.1",) * 3


@pytest.mark.parametrize("mode", ["none", "poll", "explicit"])
def test_a_control_mode_that_is_given_beats_the_file(tmp_path, mode):
    (path := tmp_path / "server.yaml").write_text("{poll_interval: 1s, allow_load_calls: true}")
    line = f"--model-control-mode={mode}"
    assert vars(settings(line, path)) == vars(settings(line))


def test_flags_that_only_tune_are_listed_and_change_nothing():
    line = """--backend-config=tensorrt,a=1 --backend-config=python,plugins=2 --http-thread-count 8
        --trace-config=triton,file=t --trace-config level=OFF --min-supported-compute-capability 6
        --metrics-config=summary_latencies=false"""
    named = set(re.findall(r"--backend-config=[a-z,]+|--[a-z-]+", line))
    assert sorted(translated(line).ignored) == sorted(named)
    assert vars(settings(line)) == vars(settings())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--load-model=a", "needs --model-control-mode=explicit"),
        ("--load-model=a --model-control-mode=poll", "needs --model-control-mode=explicit"),
        ("--allow-http=false --allow-grpc=false", "nothing could be served"),
        ("--grpc-use-ssl=1", "needs --grpc-server-cert"),
        ("--trace-level=TIMESTAMPS", "there is no tracing"),
        ("--trace-config level=TENSORS", "there is no tracing"),
        ("--metrics-config=summary_latencies=true", "summary_latencies=true can't be honoured"),
        ("--min-supported-compute-capability=8.0", "CUDA_VISIBLE_DEVICES"),
        ("--backend-config=default-max-batch-size=0", "max_batch_size: 0"),
        ("--backend-config=tensorrt", "expected SETTING=VALUE"),
        ("--model-load-gpu-limit=0:0.5 --model-load-gpu-limit=1:0.6", "Give one fraction"),
        ("--model-load-gpu-limit=0:1.5", "expected GPU:FRACTION"),
        ("--model-load-gpu-limit=0:much", "expected a number"),
        ("--allow-sagemaker=true", "--allow-sagemaker can't be honoured"),
        ("--allow-vertex-ai=true", "--allow-vertex-ai can't be honoured"),
        ("--http-restricted-api=model-repository:key=value", "--http-restricted-api"),
        ("--grpc-restricted-protocol=health:key=value", "--grpc-restricted-protocol"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, words):
    with pytest.raises(ConfigError, match=words):
        translated(line)


@pytest.mark.parametrize(
    "flag",
    [
        "--http-port=65536",
        "--grpc-port=-1",
        "--exit-on-error=maybe",
        "--exit-timeout-secs=1.5",
        "--log-verbose=much",
        "--model-control-mode=lazy",
        "--no-such-flag=1",
    ],
)
def test_a_bad_flag_is_bad_usage(flag, capsys):
    with pytest.raises(SystemExit) as raised:
        translated(flag)
    assert raised.value.code == 2
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


# Control modes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "good", adding(1))
    write_model(folder, "broken", NEGATE).write_bytes(b"not a model")
    pbtxt = r"""max_batch_size: 2 metric_tags { key: "team-name" value: "a\"b\\c\n" }
        dynamic_batching { max_queue_delay_microseconds: 3600000000 }"""
    write_triton_model(folder, "held", NEGATE, pbtxt)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--exit-on-error=false", "--http-thread-count=8", "--rate-limit=off"]
    with serving(f"--model-repository={folder}", *flags, command=TRITON) as server:
        yield server


def test_a_model_that_fails_at_start_up_ends_the_server(folder):
    result = run_command(*TRITON, f"--model-repository={folder}")
    assert result.returncode == 2
    assert "model 'broken'" in result.stderr
    assert "Traceback" not in result.stderr


def test_without_exit_on_error_the_rest_serve_and_the_server_is_not_ready(server):
    assert (answer(server, "good"), answer(server, "broken")) == (1, None)
    assert server.http.get("/v2/health/live").status_code == 200
    response = server.http.get("/v2/health/ready")
    assert (response.status_code, "'broken'" in response.text) == (400, True)
    row = index(server)["broken"]
    assert (row["state"], "model.onnx" in row["reason"]) == ("UNAVAILABLE", True)


def test_mode_none_refuses_load_calls(server):
    words = "explicit model load / unload is not allowed"
    for action in ("load", "unload"):
        response = server.http.post(f"/v2/repository/models/good/{action}")
        assert (response.status_code, words in response.text) == (503, True)
    with server.grpc_client() as client, pytest.raises(InferenceServerException, match=words):
        client.unload_model("good")
    assert answer(server, "good") == 1


def test_flags_that_only_tune_get_one_line_of_the_log(server):
    (line,) = (each for each in server.log if "--http-thread-count" in each)
    assert "--rate-limit" in line


def test_mode_explicit_over_grpc_alone_from_two_repositories(folder, tmp_path):
    write_model(tmp_path, "other", NEGATE)
    flags = f"""--model-repository={folder} --model-repository={tmp_path} --log-verbose=1
        --model-control-mode=explicit --load-model=other --load-model=broken --load-model=absent
        --exit-on-error=false --strict-readiness=false --allow-http=false --allow-metrics=false"""
    with serving(*flags.split(), command=TRITON) as server, server.grpc_client() as client:
        assert server.addresses.keys() & {"url", "grpc", "metrics_url"} == {"grpc"}
        assert client.is_server_ready()
        states = {row.name: row.state for row in client.get_model_repository_index().models}
        assert states == {
            "other": "READY",
            "good": "",
            "held": "",
            **dict.fromkeys(("broken", "absent"), "UNAVAILABLE"),
        }
        client.load_model("good")
        client.unload_model("other")
        assert (client.is_model_ready("good"), client.is_model_ready("other")) == (True, False)


def test_mode_poll_follows_the_repository(tmp_path):
    for name in ("changed", "newer", "damaged", "misconfigured", "removed", "stillborn"):
        write_model(tmp_path, name, adding(1))
    (tmp_path / "stillborn" / "config.pbtxt").write_text("max_batch_size: many")
    flags = f"""--model-repository={tmp_path} --model-control-mode=poll --repository-poll-secs=1
        --exit-on-error=false --allow-grpc=false"""
    with serving(*flags.split(), command=TRITON) as server:

        def serves(**answers):
            return all(answer(server, name) == each for name, each in answers.items())

        def has_failed(*names):
            rows = index(server)
            return all(rows[name].get("reason") for name in names)

        assert "grpc" not in server.addresses
        assert not is_ready(server)
        assert server.http.post("/v2/repository/models/removed/unload").status_code == 503

        write_model(tmp_path, "added", adding(2))
        write_model(tmp_path, "changed", adding(2))
        write_model(tmp_path, "newer", adding(2), version=2)
        (tmp_path / "damaged" / "1" / "model.onnx").write_bytes(b"half a file")
        (tmp_path / "misconfigured" / "config.pbtxt").write_text("max_batch_size {")
        (tmp_path / "stillborn" / "config.pbtxt").unlink()
        (tmp_path / "removed").rename(tmp_path / ".removed")
        until(lambda: has_failed("damaged", "misconfigured"))
        until(lambda: index(server)["removed"].get("reason") == "unloaded")
        until(lambda: serves(added=2, changed=2, newer=2, stillborn=1) and is_ready(server))
        assert serves(damaged=1, misconfigured=1, removed=None)

        write_model(tmp_path, "damaged", adding(3))
        (tmp_path / "misconfigured" / "config.pbtxt").unlink()
        (tmp_path / ".removed").rename(tmp_path / "removed")
        shutil.rmtree(tmp_path / "newer" / "2")
        until(lambda: not has_failed("misconfigured") and not has_failed("damaged"))
        until(lambda: serves(damaged=3, misconfigured=1, removed=1, newer=1))
        assert is_ready(server)


# Metrics


def test_the_metrics_port_has_tritons_names_and_nothing_but_metrics(server):
    with httpx.Client(base_url=server.addresses["metrics_url"], trust_env=False) as port:
        response = port.get("/metrics")
        assert [port.get(x).status_code for x in ("/v2", "/v2/memory", "/docs")] == [404] * 3
    expected = dict.fromkeys(COUNTERS, "counter") | dict.fromkeys(GAUGES + CPU_GAUGES, "gauge")
    types, values = nv_metrics(response.text)
    assert types == expected == nv_metrics(server.http.get("/metrics").text)[0]
    assert response.headers["content-type"].startswith("text/plain")
    assert "trtserve_model_ready" in response.text
    assert 0 <= values["nv_cpu_utilization"] <= 1
    assert 0 < values["nv_cpu_memory_used_bytes"] < values["nv_cpu_memory_total_bytes"]


def test_the_inference_metrics_count_as_tritons_do(server):
    def value(name, reason=None):
        middle = f'reason="{reason}",' * bool(reason)
        labels = rf'_team_name="a\"b\\c\n",model="held",{middle}version="1"'
        return nv_metrics(server.http.get("/metrics").text)[1][f"nv_{name}{{{labels}}}"]

    assert server.post("held", X, parameters={"timeout": 1}).status_code == 503
    for _ in range(2):
        assert server.post("held", X | {"name": "z"}).status_code == 400
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(answer, server, "held")
        until(lambda: value("inference_pending_request_count") == 1)
        assert (answer(server, "held"), first.result()) == (0, 0)
    server.post("held", tensor("x", "FP32", [2, 4], [0] * 8)).raise_for_status()

    counts = {"request_success": 3, "count": 4, "exec_count": 2, "pending_request_count": 0}
    assert {name: value(f"inference_{name}") for name in counts} == counts
    failures = {"REJECTED": 1, "OTHER": 0, "CANCELED": 0, "BACKEND": 0}
    assert {each: value("inference_request_failure", each) for each in failures} == failures
    times = statistics(server, "held")["inference_stats"]
    times["request"] = times["success"]
    for name in ("request", "queue", "compute_input", "compute_infer", "compute_output"):
        assert value(f"inference_{name}_duration_us") == times[name]["ns"] // 1000
    assert value("model_load_duration_secs") > 0
    prometheus = {each.name for each in server.samples()}  # a strict parser reads them too
    assert "nv_inference_pending_request_count" in prometheus


def test_cpu_utilization_is_since_the_last_scrape(host, monkeypatch):
    repository = host.start(triton_metrics=["cpu"]).repository
    times = namedtuple("times", "user idle iowait guest")
    readings = iter([times(90, 10, 0, 0), times(91, 12, 1, 1), times(94, 13, 1, 1)])
    monkeypatch.setattr("psutil.cpu_times", lambda: next(readings))
    metrics = TritonMetrics(repository)
    scrapes = [nv_metrics(metrics.text().decode())[1] for _ in range(2)]
    assert [each["nv_cpu_utilization"] for each in scrapes] == [0.25, 0.75]


def test_a_caller_makes_no_series(server):
    before = nv_metrics(server.http.get("/metrics").text)[1].keys()
    assert (answer(server, "absent"), answer(server, "good/versions/7")) == (None, None)
    assert nv_metrics(server.http.get("/metrics").text)[1].keys() == before


def test_serve_has_none_of_them_unless_asked(host):
    host.add("m", NEGATE)
    assert TritonMetrics(host.start().repository).text() == b""
    text = TritonMetrics(host.start(triton_metrics=["cpu"]).repository).text()
    assert list(nv_metrics(text.decode())[0]) == CPU_GAUGES


@pytest.mark.parametrize("device", ["double"])
def test_serve_exports_a_gpus_figures_when_asked(host, gpu):
    with serving(host.folder, "--device", "cuda:0", "--triton-metrics") as server:
        types, values = nv_metrics(server.http.get("/metrics").text)
        free_bytes = server.metric("device_memory_free_bytes")
    label = f'{{gpu_uuid="{gpu.card.uuid_text}"}}'
    found = {key.removesuffix(label): each for key, each in values.items() if key.endswith(label)}
    assert types["nv_energy_consumption"] == "counter"
    assert 0 < found.pop("nv_energy_consumption") < 100  # since the start, not NVML's 9000
    assert found == {  # this GPU doesn't tell its power limit
        "nv_gpu_utilization": 0.25,
        "nv_gpu_power_usage": 70.5,
        "nv_gpu_memory_total_bytes": gpu.card.total_bytes,
        "nv_gpu_memory_used_bytes": gpu.card.total_bytes - free_bytes,
    }
    assert {types[name] for name in found} == {"gauge"}


@pytest.mark.parametrize("device", ["double"])
def test_without_nvml_a_gpu_still_tells_its_memory(host, gpu):
    gpu.has_nvml = False
    text = TritonMetrics(host.start(triton_metrics=["gpu"]).repository).text()
    types, _ = nv_metrics(text.decode())
    assert list(types) == ["nv_gpu_memory_total_bytes", "nv_gpu_memory_used_bytes"]
