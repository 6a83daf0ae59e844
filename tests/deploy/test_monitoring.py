"""The dashboard and the alerts, against a real Prometheus that scrapes two servers.

One is on the CPU with a worker, and is put through loads, evictions, overload, failing pipelines,
killed processes, a stop and a restart. The other has two GPUs of the double and no workers, so that
queries meet several instances and devices.
"""

import json
import math
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from ruamel.yaml import YAML

from tests.support.devices import available
from tests.support.harness import at_once, run_command, serving, tensor, write_model
from tests.support.lookups import UP_TO_FOUR, X, lookup
from tests.support.python_models import ask, each_request, write_chain, write_python
from tests.support.scraping import ALERTS, DEPLOY, interpolate, scraping
from tests.support.sequence_models import HASH, STATES, send
from tests.support.triton_tools import HELD, adding, until
from tests.support.two_layers import rows, two_layers
from tests.support.wide_models import FILL, config, fill, run, wide_model

PACKAGE = "Debian's prometheus"
UNIT_TESTS = Path(__file__).with_name("alerts_test.yml")
DASHBOARD_FILE = DEPLOY / "grafana/dashboards/trtserve.json"
DASHBOARD = json.loads(DASHBOARD_FILE.read_text("utf-8"))
PANELS = {each["title"]: each for each in DASHBOARD["panels"] if each["type"] != "row"}
(GROUP,) = YAML(typ="safe", pure=True).load(ALERTS)["groups"]
RULES = {each["alert"]: each for each in GROUP["rules"]}

DEVICE_COUNT = 3
LOOKUPS = [f"lookup-{index}" for index in range(12)]  # 4 MiB each, so they don't all fit
SMALL = [f"small-{index}" for index in range(12)]  # more than a panel names
ROW = tensor("x", "FP32", [1, 4], [0] * 4)
FRAGILE = each_request("""
    if x[0] < 0:
        os._exit(1)
    return answer(x)
""")
FAULTY = each_request("""
    assert x[0]
    return answer(x)
""")


def promtool(program, *arguments, **options):
    command = [program("promtool", PACKAGE), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def cpu_server(folder, port=0):
    flags = ("--device", "cpu", "--load", "on-demand", "--memory-budget", "48MiB", "--streams", 2)
    return serving(folder, *flags, "--workers", 1, "--metrics-port", port, logs_tracebacks=True)


def write_cpu_models(folder):
    for name in LOOKUPS:
        write_model(folder, name, lookup(1), UP_TO_FOUR)
    for name in SMALL:
        write_model(folder, name, adding(1), {"pinned": True})
    write_model(folder, "fill", FILL)
    write_model(folder, "held", adding(1), HELD | {"queue": {"max_size": 1}})
    write_model(folder, "switching", wide_model(), config("on_profile_change"))
    # The budget holds one of its largest runs, and not two.
    write_model(folder, "wide", wide_model(), config("user_managed", contexts=2))
    write_model(folder, "both", adding(1), {"pinned": True})
    write_model(folder, "sums", HASH, {"sequences": STATES | {"slots": 1}, "pinned": True})
    write_python(folder, "fragile", FRAGILE, memory="1MiB", pinned=True)
    write_python(folder, "faulty", FAULTY)
    write_chain(folder, "chain", "fragile", "faulty")


def start_two_gpus(stack, folder):
    write_model(folder, "both", two_layers(), {"replicas": 2, "strategy": "static"} | UP_TO_FOUR)
    (folder / "server.yaml").write_text("sources: .\ndevice: {enable_multi_gpu: true}")
    stack.enter_context(available("double"))
    sys.modules["fake_gpu"].gpu.device_count = 2
    flags = ("--config", folder / "server.yaml", "--device", "cuda", "--metrics-port", 0)
    return stack.enter_context(serving(*flags, "--triton-metrics"))


def address(server):
    return server.addresses["metrics_url"].split("/")[2]


def use_everything(cpu, gpus):
    gpus.infer("both", {"x": rows(2)})
    for name in LOOKUPS:
        cpu.post(name, X).raise_for_status()
    for name in (*SMALL, "both"):
        cpu.post(name, ROW).raise_for_status()
    for count in (1, 5, 1):
        run(cpu, "switching", count)
    assert cpu.post("made-up").status_code == 404
    run(cpu, "wide", 128)
    assert send(cpu, "sums", 1, 1, "s") == 1


def break_the_pipeline(cpu):
    """Its first step crashes three times, and then its second raises."""
    for value in (-1, 1, -1, 1, -1, 1, 0):
        assert ask(cpu, "chain", value).status_code == (200 if value == 1 else 500)


def kill(server, name):
    """Kills one of its processes, and waits until the replacement gives metrics."""

    def is_back():
        with suppress(httpx.HTTPError):
            return server.metric("server_restarts_total", process=label) == 1

    label = {"trtserve-w0": "worker-0", "trtserve-core": "core"}[name]
    next(each for each in server.processes if each.name() == name).kill()
    until(is_back)


def overload(cpu):
    def enough_waits():
        at_once(lambda _: run(cpu, "wide", 128), range(12))
        runs = sum(each.value for each in cpu.samples() if each.name == "trtserve_runs_total")
        return cpu.metric("memory_waits_total") > runs / 5

    for name in LOOKUPS * 4:
        cpu.post(name, X).raise_for_status()
    until(enough_waits)
    assert "budget" in fill(cpu, 1 << 30).json()["error"]
    for _ in range(20):
        assert cpu.post("held", ROW, parameters={"timeout": 1000}).status_code == 503
    with pytest.raises(httpx.ReadTimeout):
        cpu.http.post("/v2/models/held/infer", json={"inputs": [ROW]}, timeout=0.05)
    until(lambda: cpu.metric("requests_total", model="held", outcome="cancelled"))


@pytest.fixture(scope="module")
def watched(program, tmp_path_factory):
    """Prometheus, and what was noted along the way."""

    def note_alerts(awaited):
        until(lambda: (awaited, seen.cpu) in prometheus.alerts())
        seen.alerts |= prometheus.alerts()

    binary, seen = program("prometheus", PACKAGE), SimpleNamespace(alerts={})
    models = tmp_path_factory.mktemp("cpu")
    write_cpu_models(models)
    with ExitStack() as stack:
        gpus = start_two_gpus(stack, tmp_path_factory.mktemp("gpus"))
        with cpu_server(models) as cpu, ThreadPoolExecutor(2) as threads:
            seen.cpu, seen.gpus = address(cpu), address(gpus)
            folder = tmp_path_factory.mktemp("prometheus")
            prometheus = stack.enter_context(scraping(binary, folder, [seen.cpu, seen.gpus]))
            use_everything(cpu, gpus)  # while Prometheus takes 5 s to find its targets
            ask(cpu, "faulty", 1).raise_for_status()
            prometheus.wait_for_scrapes(DEVICE_COUNT)
            for name in LOOKUPS[:6]:
                cpu.post(name, X).raise_for_status()
            seen.healthy_s = prometheus.wait_for_scrapes(DEVICE_COUNT)

            kill(cpu, "trtserve-w0")
            broken = threads.submit(break_the_pipeline, cpu)
            overload(cpu)
            broken.result()
            use_everything(cpu, gpus)
            waiting = threads.submit(send, cpu, "sums", 2, 5, "se")
            until(lambda: cpu.metric("sequences_waiting"))
            queued = threads.submit(cpu.post, "held", ROW, parameters={"timeout": 120_000_000})
            until(lambda: "held" in [x["model"] for x in cpu.memory()["models"] if x["in_flight"]])
            seen.end_s = prometheus.wait_for_scrapes(DEVICE_COUNT)
            seen.memory = {seen.cpu: cpu.memory(), seen.gpus: gpus.memory()}
            seen.texts = [each.http.get("/metrics").text for each in (cpu, gpus)]
            note_alerts("TrtserveSequencesWaiting")

            kill(cpu, "trtserve-core")
            assert (queued.result().status_code, waiting.result()[0]) == (503, 503)
            seen.new_core_s = prometheus.wait_for_scrapes(DEVICE_COUNT)

        note_alerts("TrtserveDown")
        with cpu_server(models / "both", seen.cpu.split(":")[1]):
            note_alerts("TrtserveRestarted")
        seen.prometheus = prometheus
        yield seen


def drawn(watched, title, **chosen):
    """A graph's series by their legends."""
    series = {}
    for target in PANELS[title]["targets"]:
        query = interpolate(target["expr"], **chosen)
        for labels, values in watched.prometheus.range(query, watched.end_s):
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format(**labels)
            assert legend not in series
            series[legend] = values
    return series


def latest(watched, title, **chosen):
    series = drawn(watched, title, **chosen).items()
    return {legend: values[0] for legend, values in series if 0 in values}


def tabled(watched, title, **chosen):
    """A table's rows, with its columns merged by their labels and renamed."""
    merged, panel = {}, PANELS[title]
    names = panel["transformations"][-1]["options"]["renameByName"]
    for target in panel["targets"]:
        query = interpolate(target["expr"], **chosen)
        for labels, value in watched.prometheus.instant(query, watched.end_s):
            row = merged.setdefault(frozenset(labels.items()), dict(labels))
            row[names[f"Value #{target['refId']}"]] = value
    return list(merged.values())


def test_the_dashboard_is_up_to_date(tmp_path):
    subprocess.run([sys.executable, DEPLOY / "grafana/dashboard.py", tmp_path / "new"], check=True)
    is_same = (tmp_path / "new").read_text("utf-8") == DASHBOARD_FILE.read_text("utf-8")
    assert is_same, "Run `make docs`"


def test_high_water_marks_are_never_added_up():
    marked = [
        (panel, target["expr"])
        for panel in PANELS.values()
        for target in panel["targets"]
        if re.search("_(peak|persisting)_", target["expr"])
    ]
    assert marked
    for panel, query in marked:
        assert not re.search(r"\bsum|\+", query)
        assert "stacking" not in panel["fieldConfig"]["defaults"]["custom"]


def test_promtool_accepts_the_rules_and_their_unit_tests_pass(program):
    for arguments in (("check", "rules", "--lint-fatal", ALERTS), ("test", "rules", UNIT_TESTS)):
        result = promtool(program, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r'alertname="(\w+)"', UNIT_TESTS.read_text("utf-8"))) == RULES.keys()


def test_the_advice_names_real_flags_and_panels_and_the_page_has_each_alert():
    advice = " ".join(each["annotations"]["description"] for each in RULES.values())
    flags = set(re.findall(r"`(--[a-z-]+)", advice))
    assert flags
    assert flags <= set(re.findall(r"--[a-z-]+", run_command("serve", "--help").stdout))
    assert all("`trtserve status`" in x["annotations"]["description"] for x in RULES.values())
    assert set() < set(re.findall(r'"(.+?)"', advice)) <= PANELS.keys()
    page = (DEPLOY.parent / "docs/operations/monitoring.md").read_text("utf-8")
    assert set(re.findall(r"(?m)^\| `(Trtserve\w+)`", page)) == RULES.keys()


def test_promtool_finds_fault_only_with_tritons_names(program, watched):
    plain, with_triton = (promtool(program, "check", "metrics", input=x) for x in watched.texts)
    assert (plain.returncode, plain.stderr) == (0, "")
    assert {line[:3] for line in with_triton.stderr.splitlines()} == {"nv_"}


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_data(watched, title):
    panel, prometheus = PANELS[title], watched.prometheus
    assert panel["description"]
    one = {"instance": watched.cpu, "device": "cpu"}
    for chosen in [{}] if title == "Models on more than one replica" else [{}, one]:
        for target in panel["targets"]:
            query = interpolate(target["expr"], **chosen)
            if target["instant"]:
                values = [value for _, value in prometheus.instant(query, watched.end_s)]
            else:
                series = prometheus.range(query, watched.end_s)
                assert len(series) <= 11, query
                values = [value for _, each in series for value in each.values()]
            assert any(map(math.isfinite, values)), query
    if panel["type"] == "timeseries":
        assert any(value > 0 for each in drawn(watched, title).values() for value in each.values())


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_shows_only_the_chosen_instance(watched, title):
    for target in PANELS[title]["targets"]:
        query = interpolate(target["expr"], instance="elsewhere")
        assert watched.prometheus.instant(query, watched.end_s) == []


def test_the_variables_offer_what_the_chosen_instance_has(watched):
    def options(name, **chosen):
        (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == name)
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        match = {"match[]": interpolate(series, **chosen)}
        return set(watched.prometheus.get(f"label/{label}/values", **match))

    assert options("instance") == {watched.cpu, watched.gpus}
    assert options("device") == {"cpu", "cuda:0", "cuda:1"}
    assert options("device", instance=watched.cpu) == {"cpu"}
    assert options("model") > {*LOOKUPS, "both"}
    assert options("model", instance=watched.gpus) == {"both"}


@pytest.mark.parametrize("title", ["Who holds the memory", "What it is held for"])
@pytest.mark.parametrize("chosen", [{}, {"device": "cuda:1"}, {"model": "(wide|both)"}], ids=str)
def test_a_stack_adds_up_to_committed_at_every_moment(watched, title, chosen):
    totals = Counter()
    for legend, values in drawn(watched, title, **chosen).items():
        if legend not in ("Budget", "Observed"):
            totals.update(values)
    query = interpolate('sum(trtserve_device_memory_committed_bytes{device=~"$device"})', **chosen)
    ((_, committed),) = watched.prometheus.range(query, watched.end_s)
    assert dict(totals) == committed


def test_the_stacks_agree_with_the_ledger(watched):
    report = watched.memory[watched.cpu]
    (device,), held = report["devices"], {x["model"]: x for x in report["models"]}
    shown = latest(watched, "Who holds the memory", instance=watched.cpu, model="wide")
    assert shown.pop("Observed") > 0
    assert shown == {
        "wide": held.pop("wide")["committed_bytes"],
        "(other models)": sum(each["committed_bytes"] for each in held.values()),
        "(idle pool)": device["idle_pool_bytes"],
        "(idle I/O buffers)": device["idle_io_bytes"],
        "(loading or unloading)": 0,
        "Budget": 48 << 20,
    }
    assert shown["(idle pool)"] > 0
    kinds = latest(watched, "What it is held for", instance=watched.cpu)
    assert kinds == device["by_kind"] | {"Budget": 48 << 20}


def test_the_tables_agree_with_the_ledger(watched):
    def row(figures, *labels, **more):
        columns = {
            f"{when}{what}".replace("_", " ").capitalize(): figures[f"{when}{what}_bytes"]
            for when in ("", "peak_", "persisting_")
            for what in ("requested", "committed")
        }
        return columns | {label: figures[label] for label in labels} | more

    models, profiles = [], []
    for instance, report in watched.memory.items():
        for model in report["models"]:
            own = {key: model[key] for key in ("model", "version", "device")}
            own["instance"] = instance
            models.append(row(model, **own))
            profiles += [row(each, "profile", "strategy", **own) for each in model["profiles"]]
    for title, expected in {"Models": models, "Profiles": profiles}.items():
        shown = tabled(watched, title)
        assert {frozenset(x.items()) for x in shown} == {frozenset(x.items()) for x in expected}
    assert {(x["device"], x["Committed"], x["Budget"]) for x in tabled(watched, "Devices")} == {
        (x["device"], x["committed_bytes"], x["budget_bytes"])
        for report in watched.memory.values()
        for x in report["devices"]
    }


def test_the_traffic_panels_show_what_was_sent(watched):
    assert latest(watched, "Queue depth", model="held") == {"(all)": 1, "held": 1}
    assert latest(watched, "Batch size", model="wide") == {"wide": pytest.approx(128, rel=0.01)}
    assert latest(watched, "Profile switches").keys() == {"(all)", "switching"}
    failures = {"(unknown): invalid", "fill: rejected", "held: timeout", "held: cancelled"}
    failures |= {f"{each}: error" for each in ("chain", "fragile", "faulty")}
    assert latest(watched, "Failures by model").keys() == failures
    assert latest(watched, "Turned away, by model").keys() == {"fill", "held"}
    assert latest(watched, "Callers who left").keys() == {"held"}
    shares = latest(watched, "Share turned away")
    assert (0 < shares[watched.cpu] < 0.5, shares[watched.gpus]) == (True, 0)


def test_the_fleets_tables_agree_with_each_replicas_ledger(watched):
    replicas = {x["instance"]: x for x in tabled(watched, "Replicas")}
    copies, budgets = Counter(), {}
    for instance, report in watched.memory.items():
        committed, budgets[instance], reclaimable = (
            sum(each[f"{figure}_bytes"] for each in report["devices"])
            for figure in ("committed", "budget", "reclaimable")
        )
        shown = replicas.pop(instance)
        assert shown["Full"] == committed / budgets[instance]
        assert shown["Full"] == latest(watched, "How full each replica is")[instance]
        assert shown["Firmly held"] == (committed - reclaimable) / budgets[instance]
        assert shown["Models"] == len({each["model"] for each in report["models"]})
        for each in report["models"]:
            copies[instance, each["model"]] += each["committed_bytes"]
    assert not replicas
    assert {
        (x["instance"], x["model"]): (x["Committed"], x["Of the budget"])
        for x in tabled(watched, "Which replica holds what")
    } == {key: (size, size / budgets[key[0]]) for key, size in copies.items()}

    (shared,) = tabled(watched, "Models on more than one replica")
    smaller = min(copies[each, "both"] for each in watched.memory)
    assert (shared["model"], shared["Replicas"], shared["Extra"]) == ("both", 2, smaller)
    # Two GPUs of one server are one replica.
    assert tabled(watched, "Models on more than one replica", instance=watched.gpus) == []


def test_the_panels_of_pipelines_sequences_and_workers_show_what_happened(watched):
    steps = {"chain, step 1: fragile", "chain, step 2: faulty"}
    assert latest(watched, "Step latency, p95").keys() == steps
    assert latest(watched, "Where pipelines spend their time").keys() == steps
    instances = tabled(watched, "Python instances")
    assert {(x["model"], x["Processes"], x["Declared"]) for x in instances} == {
        ("fragile", 1, 1 << 20),
        ("faulty", 1, 0),
    }
    used = {x["model"]: x["Used"] for x in instances if x["Used"] < x["Resident"]}
    assert latest(watched, "Python host memory") == used
    assert latest(watched, "Python restarts") == {"fragile": 3}
    for title, value in {"Open sequences": 1, "Sequences waiting": 1, "Sequence state": 4}.items():
        assert latest(watched, title) == {"(all)": value, "sums": value}
    core, worker = (f"{watched.cpu} {each}" for each in ("core", "worker-0"))
    assert latest(watched, "Restarts of cores and workers") == {worker: 1}
    assert latest(watched, "Host memory of cores and workers").keys() == {core, worker}


def test_every_series_that_an_alert_names_is_scraped(watched):
    queries = " ".join(each["expr"] for each in RULES.values())
    selectors = re.findall(r"\b(?:up|process_\w+|trtserve_\w+)\b(?:\{.*?\})?", queries)
    assert len(selectors) > len(RULES)
    missing = [x for x in selectors if not watched.prometheus.instant(x, watched.end_s)]
    # The double's NVML knows of no process but the server's own.
    assert missing == ["trtserve_process_memory_device_bytes"]


def test_no_alert_holds_for_a_server_that_only_evicts_now_and_then(watched):
    prometheus, at_s = watched.prometheus, watched.healthy_s
    assert prometheus.instant("increase(trtserve_model_evictions_total[5m]) > 0", at_s)
    assert [name for name, rule in RULES.items() if prometheus.instant(rule["expr"], at_s)] == []


def holding(watched, alert, at_s):
    return [labels for labels, _ in watched.prometheus.instant(RULES[alert]["expr"], at_s)]


def test_a_failing_pipeline_raises_one_alert_for_each_cause(watched):
    for alert, model in {"PythonRestarts": "fragile", "ModelErrors": "faulty"}.items():
        assert [x["model"] for x in holding(watched, f"Trtserve{alert}", watched.end_s)] == [model]


def test_a_new_core_or_worker_is_not_taken_for_a_new_server(watched):
    def restarts(at_s):
        return {x for x in RULES if x.endswith("Restarted") and holding(watched, x, at_s)}

    assert restarts(watched.end_s) == {"TrtserveWorkerRestarted"}
    assert restarts(watched.new_core_s) == {"TrtserveWorkerRestarted", "TrtserveCoreRestarted"}


def test_real_trouble_raises_the_alerts(watched):
    # On a slow machine a scrape of the other server may time out, which is rightly an alert too.
    raised = watched.alerts.keys() - {("TrtserveDown", watched.gpus)}
    assert raised == {
        (name, watched.cpu) for name in RULES.keys() - {"TrtserveMemoryOutsideLedger"}
    }
    for (_, instance), alert in watched.alerts.items():
        assert instance in alert["annotations"]["summary"]
        assert not re.search("error expanding|<no value>|%!", alert["annotations"]["summary"])
