"""The status page, in a real Chromium against real servers, and the report behind it."""

import json
import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browsing import visiting
from tests.support.devices import available
from tests.support.harness import serving, tensor, write_model
from tests.support.lookups import UP_TO_FOUR, control, write_lookups
from tests.support.python_models import DOUBLE, ask, write_chain, write_python
from tests.support.triton_tools import NEGATE, until
from tests.support.two_layers import rows, two_layers
from trtserve.units import format_size

ROW = tensor("x", "FP32", [1, 4], [1, 2, 3, 4])
PROFILES = [
    {"name": "small", "strategy": "static", "dims": {"N": [1, 1, 8]}},
    {"name": "large", "strategy": "user_managed", "dims": {"N": [9, 64, 256]}},
]
FIGURES = {
    f"{when.title()} {what}": f"{when}_{what}_bytes"
    for when in ("peak", "persisting")
    for what in ("requested", "committed")
}
MARKUP = "<img src=x onerror=alert(1)>"
LONG_NAME = "a_name_that_goes_on_and_on_with_nowhere_to_break" * 2

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "layers", two_layers(), {"profiles": PROFILES, "pinned": True})
    write_model(folder, "second", two_layers(), {"profiles": PROFILES[1:]})
    for name in ("busy", "cold", LONG_NAME):
        write_model(folder, name, NEGATE)
    write_model(folder, "broken", NEGATE, {MARKUP: 1})
    flags = "--load=on-demand", "--exit-on-error=false", "--memory-budget=8MiB"
    with serving(folder, *flags) as server:
        for name, count in (("layers", 2), ("layers", 200), ("second", 50)):
            server.infer(name, {"x": rows(count)})
        server.post(LONG_NAME, ROW).raise_for_status()
        yield server


def model(page, name):
    return page.locator(f"tbody[data-model='{name}']")


def cell(row, label):
    return row.locator(f"[data-label='{label}']").first


def status(server):
    return server.http.get("/v2/status").raise_for_status().json()


def states(server):
    return {each["model"]: each["state"] for each in status(server)["models"]}


def test_it_shows_the_ledgers_figures(browser, server):
    ledger, (device,) = server.memory("layers"), server.memory()["devices"]
    with visiting(browser, server) as page:
        expect(page.locator("#health")).to_have_text("ready")
        for name in ("budget", "committed", "pool"):
            figure = page.locator(".figures div").filter(has_text=re.compile(f"^{name}", re.I))
            expect(figure.locator("dd")).to_have_text(format_size(device[f"{name}_bytes"]))
        layers = model(page, "layers")
        expect(layers.locator("tr.model")).to_contain_text("ready pinned")
        shown = [(layers.locator("tr.model"), ledger)]
        for each in PROFILES:
            row = layers.locator("tr.profile", has_text=each["name"])
            expect(row.locator("code")).to_have_text(each["strategy"])
            shown.append((row, ledger["profiles"][each["name"]]))
        for row, figures in shown:
            for label, key in FIGURES.items():
                expect(cell(row, label)).to_have_text(format_size(figures[key]))


def test_the_picture_is_to_scale(browser, server):
    ledger, (device,) = server.memory("layers"), server.memory()["devices"]
    with visiting(browser, server) as page:
        bar = page.locator(".budget")
        px_per_byte = bar.bounding_box()["width"] / device["budget_bytes"]
        parts = [each.bounding_box()["width"] for each in bar.locator(".part").all()]
        assert sum(parts) == pytest.approx(device["committed_bytes"] * px_per_byte, abs=1)
        for kind in ("weights", "activation"):
            drawn = bar.locator(".part", has_text="layers v1").locator(f".{kind}").bounding_box()
            assert drawn["width"] == pytest.approx(ledger["by_kind"][kind] * px_per_byte, abs=1)
            assert drawn["width"] > 10
        pool = page.locator(".holders li", has_text="idle pool").locator(".size")
        expect(pool).to_have_text(format_size(device["idle_pool_bytes"]))


def test_it_follows_loads_traffic_and_unloads(browser, server):
    with visiting(browser, server) as page:
        busy = model(page, "busy")
        expect(busy.locator(".state")).to_have_text("on demand")
        expect(cell(busy, "Requests/s")).to_have_text("0")
        # Text that is selected for copying stays so while the page changes around it.
        model(page, "broken").locator(".fault").select_text()
        for _ in range(20):
            server.post("busy", ROW).raise_for_status()
        assert server.post("busy").status_code == 400
        expect(busy.locator(".state")).to_have_text("ready")
        for label in ("Requests/s", "Failed/s", "Mean latency", "p99 latency"):
            expect(cell(busy, label)).to_contain_text(re.compile("[1-9]"))
        expect(cell(model(page, "cold"), "Requests/s")).to_have_text("0")
        assert MARKUP in page.evaluate("getSelection().toString()")

        server.http.post("/v2/repository/models/busy/unload").raise_for_status()
        expect(busy.locator(".state")).to_have_text("unloaded")
        expect(busy.locator("code")).to_have_text("user_managed")
        expect(page.locator(".holders")).not_to_contain_text("busy")


def test_rates_and_latencies_are_the_difference_of_two_reports(browser, server):
    def report(instance, clock_s, counts, total_ms, invalid):
        requests = {"success": sum(counts), "invalid": invalid}
        figures = {
            "requests": requests,
            "latency_counts": counts,
            "latency_total_ns": total_ms * 1e6,
        }
        return {
            "instance": instance,
            "clock_ns": clock_s * 1e9,
            "latency_bounds_ns": [1e6, 5e6],
            "models": [{"model": "m", "version": "1", **figures}],
        }

    reports = [
        report("a", 10, [0, 0, 50], 9000, 7),
        report("b", 12, [1, 0, 0], 1, 0),
        report("a", 14, [150, 49, 51], 9400, 15),
        report("b", 13, [1, 0, 2], 21, 0),
        # A version that comes back after a rollback brings its old counts.
        report("c", 20, [0, 0, 0], 0, 0) | {"models": []},
        report("c", 21, [500, 0, 0], 500, 0),
        report("c", 23, [504, 0, 0], 504, 0),
    ]
    script = """async (reports) => {
        const traffic = new (await import("./page/traffic.js")).Traffic();
        return reports.map((each) => traffic.measure(each).get("m/1") ?? null);
    }"""
    with visiting(browser, server) as page:
        assert page.evaluate(script, reports) == [
            None,
            None,
            {"perS": 52, "failedPerS": 2, "meanNs": 2e6, "p99BoundNs": 5e6, "isP99Above": False},
            {"perS": 2, "failedPerS": 0, "meanNs": 1e7, "p99BoundNs": 5e6, "isP99Above": True},
            None,
            None,
            {"perS": 2, "failedPerS": 0, "meanNs": 1e6, "p99BoundNs": 1e6, "isP99Above": False},
        ]


def test_a_failed_model_comes_first_with_its_cause_as_plain_text(browser, server):
    with visiting(browser, server) as page:
        first = page.locator("tbody").first
        expect(first.locator(".state")).to_have_text("failed")
        expect(first.locator(".fault")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0


@pytest.mark.parametrize("width", [320, 768, 1024])
def test_nothing_is_cut_off_on_a_narrow_screen(browser, server, width):
    with visiting(browser, server, viewport={"width": width, "height": 700}) as page:
        expect(cell(model(page, "layers"), "Persisting committed")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        spilt = "all => all.filter(x => x.scrollWidth > x.clientWidth).map(x => x.textContent)"
        assert page.locator("td, th, dd, .card").evaluate_all(spilt) == []


def test_with_keys_it_asks_for_one_and_lets_go_of_a_removed_one(browser, tmp_path):
    write_model(tmp_path / "models", "secret", NEGATE)
    (keys := tmp_path / "keys").write_text("infer first-key\ninfer second-key\n")
    with (
        serving(tmp_path / "models", "--api-keys", keys) as server,
        visiting(browser, server) as page,
    ):

        def give(key):
            page.get_by_label("Key").fill(key)
            page.keyboard.press("Enter")

        for key, refusal in (("wrong", "refused that key"), ("clé→", "in ASCII")):
            give(key)
            expect(page.get_by_role("alert")).to_contain_text(refusal)
            assert "secret" not in page.content()
        give(" infer first-key # mine")
        expect(model(page, "secret")).to_be_visible()
        page.reload()
        expect(model(page, "secret")).to_be_visible()
        assert page.url == f"{server.url}/"

        keys.write_text("infer second-key\n")
        expect(page.get_by_role("alert")).to_contain_text("refused that key")
        assert "secret" not in page.content()
        give("second-key")
        page.get_by_role("button", name="Forget the key").click()
        page.reload()
        expect(page.get_by_label("Key")).to_be_visible()


def test_with_many_models_and_through_a_restart(browser, tmp_path):
    for number in range(60):
        write_model(tmp_path, f"m{number}", NEGATE)
    with serving(tmp_path) as server, visiting(browser, server) as page:
        expect(page.locator("#model-count")).to_have_text("60 of 60 loaded")
        expect(page.locator(".holders")).to_contain_text("50 other models")
        expect(page.locator("tbody")).to_have_count(50)
        page.get_by_role("button", name="Show more").click()
        expect(page.locator("tbody")).to_have_count(60)
        page.get_by_label("Filter").fill("M5 ready")
        expect(page.locator("tr.model th")).to_have_text([f"m{x} v1" for x in (5, *range(50, 60))])
        page.get_by_label("Filter").fill("")

        (tmp_path / "m59/1/model.onnx").write_text("not a model")
        assert control(server, "load", "m59").status_code == 400
        expect(page.locator("tbody").first).to_contain_text("The last reload failed: ")
        page.get_by_label("Filter").fill("failed")
        expect(page.locator("tr.model")).to_contain_text([re.compile("m59 v1ready")])
        page.get_by_label("Filter").fill("")

        server.process.terminate()
        expect(page.locator("#health")).to_contain_text("doesn't answer; these figures are from")
        server.process.wait()
        with serving(tmp_path / "m7", "--port", urlsplit(server.url).port):
            expect(page.locator("#health")).to_have_text("ready")
            expect(page.locator("tr.model th")).to_have_text(["m7 v1"])


def test_each_device_has_a_card_and_each_copy_its_own_figures(browser, tmp_path):
    write_model(tmp_path, "both", two_layers(), {"replicas": 2, "profiles": PROFILES})
    (config := tmp_path / "s.yaml").write_text("sources: .\ndevice: {enable_multi_gpu: true}")
    with available("double"):
        sys.modules["fake_gpu"].gpu.device_count = 2
        with (
            serving("--config", config, "--device", "cuda") as server,
            visiting(browser, server) as page,
        ):
            expect(page.locator("tr.copy th")).to_have_text(["on cuda:0", "on cuda:1"])
            for index, copy in enumerate(server.memory()["models"]):
                card = page.locator(f"[data-device='cuda:{index}']")
                size = card.locator("li", has_text="both v1").locator(".size")
                expect(size).to_have_text(format_size(copy["committed_bytes"]))
                peak = cell(page.locator("tr.copy").nth(index), "Peak committed")
                expect(peak).to_have_text(format_size(copy["peak_committed_bytes"]))


def test_the_report_counts_as_the_metrics_do(server):
    report = status(server)
    (layers,) = (each for each in report["models"] if each["model"] == "layers")
    assert layers["requests"]["success"] == sum(layers["latency_counts"]) == 2
    assert len(layers["latency_counts"]) == len(report["latency_bounds_ns"]) + 1
    total_s = server.metric("request_duration_seconds_sum", model="layers")
    assert math.isclose(layers["latency_total_ns"] / 1e9, total_s)
    assert report["memory"]["models"] == server.memory()["models"]


def test_the_report_tells_a_failure_from_an_absence(tmp_path):
    path = write_model(tmp_path, "m", NEGATE)
    good = path.read_bytes()
    with serving(tmp_path, "--load=on-demand", "--idle-timeout=1s") as server:

        def load(content):
            path.write_bytes(content)
            return server.http.post("/v2/repository/models/m/load").status_code

        assert states(server) == {"m": "on_demand"}
        assert (load(b"not a model"), states(server)) == (400, {"m": "failed"})
        assert load(good) == 200
        until(lambda: states(server) == {"m": "on_demand"})
        assert load(b"not a model") == 400
        server.http.post("/v2/repository/models/m/unload").raise_for_status()
        assert states(server) == {"m": "unloaded"}


def test_a_model_whose_old_copy_has_gone_first_is_loading(tmp_path):
    write_lookups(tmp_path, 1)
    seen = set()
    with serving(tmp_path, "--memory-budget=7MiB") as server, ThreadPoolExecutor(1) as thread:
        while not seen - {"ready", "unloading"}:
            for size in (5, 6):
                changed = UP_TO_FOUR | {"queue": {"max_size": size}}
                (tmp_path / "0/config.yaml").write_text(json.dumps(changed))
                reload = thread.submit(control, server, "load", "0")
                while not reload.done():
                    seen.add(states(server)["0"])
                reload.result().raise_for_status()
    assert seen - {"ready", "unloading"} == {"loading"}


def test_it_shows_each_steps_time_and_each_processs_memory(browser, tmp_path):
    write_python(tmp_path, "double", DOUBLE, memory="3MiB")
    write_chain(tmp_path, "twice", "double", "double")
    with serving(tmp_path) as server, visiting(browser, server) as page:
        steps = model(page, "twice").locator("tr.step")
        expect(steps).to_have_text(["step 1: doublenot called yet", "step 2: doublenot called yet"])
        ask(server, "twice", 1).raise_for_status()
        expect(steps.last).to_contain_text(re.compile(r"\d \S?s on average, over 1 call"))
        process = model(page, "double").locator("tr.process")
        expect(process).to_contain_text(re.compile(r"MiB resident.*declares 3(\.0)? MiB"))
        expect(page.locator(".budget .declared")).to_have_count(1)
        control(server, "unload", "double")
        expect(model(page, "twice").locator(".fault")).to_contain_text("step 'double' is not ready")
