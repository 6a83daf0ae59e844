"""The manifests: valid by their schemas, and their containers' commands run on the CPU."""

import copy
import json
import os
import re
import signal
import subprocess
import time
from functools import reduce
from operator import getitem
from urllib.parse import urlsplit

import jsonschema
import numpy as np
import pydantic
import pytest
from ruamel.yaml import YAML

from tests.support.dockerfile import described
from tests.support.harness import run_command, serving, write_model
from tests.support.manifest_schemas import fetch_kserve, validate
from tests.support.paths import ROOT
from trtserve.config.flags import load_server_config

FOLDER = ROOT / "deploy/kubernetes"
DOUBLE = "double (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"
ON_THIS_MACHINE = "--device=cpu", "--host=127.0.0.1", "--port=0", "--metrics-port=0"
DEFAULT_TERMINATION_S = 30


def read_yaml(path):
    return YAML(typ="safe").load(path)


def role_of(manifest):
    return "".join(re.findall(r"^trtserve-(proxy|replicas)", manifest["metadata"]["name"]))


@pytest.fixture(scope="module")
def built(program):
    """By folder, then by kind. In the fleet, which has two of each, the role comes first."""
    kustomize, folders = program("kustomize", "conda-forge's kustomize"), {}
    for path in FOLDER.glob("*/kustomization.yaml"):
        text = subprocess.check_output([kustomize, "build", path.parent], text=True, timeout=120)
        manifests = list(YAML(typ="safe").load_all(text))
        folders[path.parent.name] = {role_of(x) + x["kind"]: x for x in manifests}
        assert len(folders[path.parent.name]) == len(manifests)
    folders["kserve"]["InferenceService"] = read_yaml(FOLDER / "kserve/example.yaml")
    return folders


@pytest.fixture(scope="module")
def kserve_models(package_index, tmp_path_factory):
    return fetch_kserve(tmp_path_factory.mktemp("kserve"))


def test_every_manifest_is_valid(built, kserve_models):
    manifests = [each for folder in built.values() for each in folder.values()]
    written = {read_yaml(path).get("kind") for path in FOLDER.rglob("*.yaml")}
    assert written - {each["kind"] for each in manifests} == {None, "Kustomization"}
    for manifest in manifests:
        validate(manifest, kserve_models)


@pytest.mark.parametrize(
    ("kind", "keys", "value"),
    [
        ("Deployment", ["template", "spec", "containers", 0, "readynessProbe"], {}),
        ("HorizontalPodAutoscaler", ["maxReplicas"], "4"),
        ("ServiceMonitor", ["endpoints", 0, "scrapeInterval"], "15s"),
        ("ServiceMonitor", ["endpoints", 0, "interval"], "often"),
        ("ServingRuntime", ["protocolVersions"], "v2"),
        ("ServingRuntime", ["containers", 0, "livenessProbe", "httpGet", "url"], "/"),
        ("InferenceService", ["predictor", "model", "storageURI"], "pvc://models"),
    ],
)
def test_the_schemas_refuse_a_mistake(built, kserve_models, kind, keys, value):
    manifest = copy.deepcopy((built["autoscaled"] | built["kserve"])[kind])
    reduce(getitem, keys[:-1], manifest["spec"])[keys[-1]] = value
    with pytest.raises((jsonschema.ValidationError, pydantic.ValidationError)):
        validate(manifest, kserve_models)


class Pod:
    """A pod's volumes as folders. A container sees only those that it mounts."""

    def __init__(self, spec, config_map, folder):
        self._folder, self._config_map = folder, config_map
        self._volumes = {each["name"]: each for each in spec["volumes"]}

    def mounts(self, container):
        folders = {}
        for mount in container["volumeMounts"]:
            volume = self._volumes[mount["name"]]
            folders[mount["mountPath"]] = self._folder / volume["name"]
            folders[mount["mountPath"]].mkdir(exist_ok=True)
        return folders

    def launch(self, container):
        """Its arguments and its environment, with the image's, and the settings that they give."""
        folders = self.mounts(container)

        def mapped(text):
            return re.sub("|".join(folders), lambda path: str(folders[path[0]]), text)

        for name, volume in self._volumes.items():
            if "configMap" in volume:
                assert volume["configMap"]["name"] == self._config_map["metadata"]["name"]
                for file, text in self._config_map["data"].items():
                    (self._folder / name / file).write_text(mapped(text))
        assert "command" not in container  # which would replace the image's `trtserve`
        arguments = [*map(mapped, container["args"])]
        environ = os.environ | {"TRTSERVE_CACHE_DIR": str(folders[described("tensorrt")["VOLUME"]])}
        environ |= {each["name"]: mapped(each["value"]) for each in container.get("env", [])}
        (path,) = (x.removeprefix("--config=") for x in arguments if x.startswith("--config="))
        return arguments, environ, load_server_config(self._folder / path, {}, {})


def probe(server, container, config, kind):
    """The status that the kubelet would get."""
    request = container[f"{kind}Probe"]["httpGet"]
    ports = {each.get("name"): each["containerPort"] for each in container["ports"]}
    assert ports.get(request["port"], request["port"]) == config.port
    return server.http.get(request["path"]).status_code


def assert_doubles(server, model):
    answers, _ = server.infer(model, {"x": np.float32([[1, 2]])})
    assert answers["y"].tolist() == [[2, 4]]


def assert_drains(server, container, config, model, termination_s):
    """After SIGTERM it is alive and not ready, and still answers."""
    assert config.shutdown_delay_ns > 0
    assert config.shutdown_delay_ns + config.grace_period_ns < termination_s * 1e9
    server.process.terminate()
    while probe(server, container, config, "readiness") == 200:
        time.sleep(0.05)
    assert probe(server, container, config, "liveness") == 200
    assert_doubles(server, model)
    server.process.send_signal(signal.SIGINT)  # which cuts the delay short
    server.process.wait(timeout=60)


def lengthen_delay(arguments, folder):
    """So that a loaded machine can't miss the time after SIGTERM."""
    (path,) = folder.glob("*/server.yaml")
    assert f"--config={path}" in arguments
    path.write_text(re.sub(r"(?m)^shutdown_delay: .*", "shutdown_delay: 5min", path.read_text()))


def test_the_init_container_builds_what_the_server_then_serves(built, tmp_path):
    spec = built["base"]["Deployment"]["spec"]["template"]["spec"]
    (builder,), (container,) = spec["initContainers"], spec["containers"]
    pod = Pod(spec, built["base"]["ConfigMap"], tmp_path)
    write_model(pod.mounts(container)["/models"], "double", DOUBLE)

    arguments, environ, built_with = pod.launch(builder)
    done = run_command(*arguments, "--device=cpu", env=environ)
    assert done.returncode == 0, done.stderr
    cache = pod.mounts(container)["/cache"]
    entries = {path: path.stat().st_mtime_ns for path in cache.rglob("manifest.json")}
    assert entries

    arguments, environ, config = pod.launch(container)
    assert (config, builder["image"]) == (built_with, container["image"])
    assert (config.host, config.device.kind) == ("0.0.0.0", "cuda")
    for each in (builder, container):
        assert each["resources"]["limits"]["nvidia.com/gpu"] == 1
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {"http": config.port, "grpc": config.grpc_port, "metrics": config.metrics_port}

    lengthen_delay(arguments, tmp_path)
    with serving(*ON_THIS_MACHINE, "--grpc-port=0", command=arguments, env=environ) as server:
        for kind in ("startup", "liveness", "readiness"):
            assert probe(server, container, config, kind) == 200
        assert_doubles(server, "double")
        assert entries == {path: path.stat().st_mtime_ns for path in cache.rglob("manifest.json")}

        (endpoint,) = built["autoscaled"]["ServiceMonitor"]["spec"]["endpoints"]
        url = urlsplit(server.addresses["metrics_url"])._replace(path=endpoint["path"]).geturl()
        exported = server.http.get(url).text
        for name in re.findall(r"trtserve_\w+", adapter_rule()["metricsQuery"]):
            assert f"\n{name}{{" in exported
        assert_drains(server, container, config, "double", spec["terminationGracePeriodSeconds"])


def test_prometheus_reaches_the_metrics_port_as_the_job_that_the_alerts_select(built):
    service, monitor = (built["autoscaled"][kind] for kind in ("Service", "ServiceMonitor"))
    pod = built["autoscaled"]["Deployment"]["spec"]["template"]
    labels = service["metadata"]["labels"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["spec"]["jobLabel"]] == "trtserve"
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    targets = {each["name"]: each["targetPort"] for each in service["spec"]["ports"]}
    assert {*targets.values()} == {each["name"] for each in pod["spec"]["containers"][0]["ports"]}
    assert [targets[each["port"]] for each in monitor["spec"]["endpoints"]] == ["metrics"]


def test_a_pod_that_is_still_building_is_no_target(built):
    """It has an address and no server, so TrtserveDown would fire in every rollout."""
    (endpoint,) = built["autoscaled"]["ServiceMonitor"]["spec"]["endpoints"]
    (rule,) = endpoint["relabelings"]
    assert (rule["action"], rule["sourceLabels"]) == ("drop", ["__meta_kubernetes_pod_phase"])
    assert [x for x in ("Pending", "Running") if re.fullmatch(rule["regex"], x)] == ["Pending"]


def test_in_a_fleet_the_service_leads_to_proxies_that_find_every_replica(built, program, tmp_path):
    fleet = built["fleet"]
    proxy, replica = (fleet[f"{role}Deployment"]["spec"]["template"] for role in ("proxy", ""))
    front, headless = fleet["Service"], fleet["replicasService"]
    for service, own, other in ((front, proxy, replica), (headless, replica, proxy)):
        selector, (container,) = service["spec"]["selector"].items(), own["spec"]["containers"]
        assert selector <= own["metadata"]["labels"].items()
        assert not selector <= other["metadata"]["labels"].items()
        targets = {each["targetPort"]: each["port"] for each in service["spec"]["ports"]}
        assert targets == {each["name"]: each["containerPort"] for each in container["ports"]}
    monitor = built["autoscaled"]["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitor.items() <= headless["metadata"]["labels"].items()

    (container,), name = replica["spec"]["containers"], headless["metadata"]["name"]
    pod = Pod(replica["spec"], fleet["ConfigMap"], tmp_path)
    _, environ, _ = pod.launch(container)
    config = load_server_config(None, {"load": None, "peers": None}, environ)
    assert (config.load, config.peers, headless["spec"]["clusterIP"]) == (
        "on-demand",
        (name,),
        "None",
    )

    (container,), (volume,) = proxy["spec"]["containers"], proxy["spec"]["volumes"]
    assert volume["configMap"]["name"] == fleet["proxyConfigMap"]["metadata"]["name"]
    (path := tmp_path / "haproxy.cfg").write_text(fleet["proxyConfigMap"]["data"]["haproxy.cfg"])
    given = {
        x["name"]: x.get("value", "").replace("$(NAMESPACE)", "ours") for x in container["env"]
    }
    assert given["REPLICAS"] == f"{name}.ours.svc.cluster.local"
    command = [program("haproxy", "Debian's haproxy"), "-c", "-dW", "-f", path]  # which only reads
    done = subprocess.run(command, env=given, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def adapter_rule():
    (rule,) = read_yaml(FOLDER / "autoscaled/adapter-values.yaml")["rules"]["custom"]
    return rule


def test_the_autoscalers_metric_is_each_pods_requests_in_flight(built, program, tmp_path):
    scaler = built["autoscaled"]["HorizontalPodAutoscaler"]["spec"]
    deployment, rule = built["autoscaled"]["Deployment"], adapter_rule()
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]
    assert [each["pods"]["metric"]["name"] for each in scaler["metrics"]] == [rule["name"]["as"]]

    query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    query = query.replace("<<.LabelMatchers>>", 'namespace="ours"')
    seconds = "trtserve_request_duration_seconds_sum"
    series = {
        f'{seconds}{{namespace="ours",pod="busy",model="a"}}': "0+45x20",
        f'{seconds}{{namespace="ours",pod="busy",model="b"}}': "0+15x20",
        f'{seconds}{{namespace="theirs",pod="busy",model="a"}}': "0+15x20",
        'trtserve_build_info{namespace="ours",pod="busy"}': "1+0x20",
        'trtserve_build_info{namespace="ours",pod="new"}': "1+0x20",
    }
    expected = [{"labels": '{pod="busy"}', "value": 4}, {"labels": '{pod="new"}', "value": 0}]
    case = {
        "interval": "15s",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "5m", "exp_samples": expected}],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [case]}))
    command = [program("promtool", "Debian's prometheus"), "test", "rules", tmp_path / "test.yml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_kserve_runtime_serves_a_folder_under_the_services_name(built, tmp_path):
    runtime, service = (built["kserve"][kind] for kind in ("ServingRuntime", "InferenceService"))
    spec, model = copy.deepcopy(runtime["spec"]), service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["protocolVersion"] in spec["protocolVersions"]
    assert model["modelFormat"]["name"] in [each["name"] for each in spec["supportedModelFormats"]]

    # What KServe's controller does to the container.
    (container,), name = spec["containers"], service["metadata"]["name"]
    assert container["name"] == "kserve-container"
    container["args"] = [x.replace("{{.Name}}", name) for x in container["args"] + model["args"]]
    container["volumeMounts"].append({"name": "storage", "mountPath": "/mnt/models"})
    spec["volumes"].append({"name": "storage"})
    write_model(tmp_path, "storage", DOUBLE)

    arguments, environ, config = Pod(spec, built["kserve"]["ConfigMap"], tmp_path).launch(container)
    assert (config.host, config.port) == ("0.0.0.0", 8080)
    assert int(spec["annotations"]["prometheus.kserve.io/port"]) == config.metrics_port
    lengthen_delay(arguments, tmp_path)
    with serving(*ON_THIS_MACHINE, command=arguments, env=environ) as server:
        assert probe(server, container, config, "readiness") == 200
        assert_doubles(server, name)
        assert_drains(server, container, config, name, DEFAULT_TERMINATION_S)
