"""The status page, in a real Chromium against real servers, and the report behind it."""

import contextlib
import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browsing import visiting
from tests.support.devices import available
from tests.support.harness import run_command, serving, tensor, write_model
from tests.support.lookups import UP_TO_FOUR, X, control, write_lookups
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
} | {"Held now": "committed_bytes"}
MARKUP = "<img src=x onerror=alert(1)>"
BROKEN = "<i>broken"
ODD_NAME = "-it's $HOME & <i>#1?"
LONG_NAME = "a_name_that_goes_on_and_on_with_nowhere_to_break" * 2

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    write_model(folder, "layers", two_layers(), {"profiles": PROFILES, "pinned": True})
    write_model(folder, "second", two_layers(), {"profiles": PROFILES[1:]})
    for name in ("busy", "cold", LONG_NAME):
        write_model(folder, name, NEGATE)
    write_model(folder, ODD_NAME, NEGATE)
    write_model(folder, BROKEN, NEGATE, {MARKUP: 1})
    flags = "--load=on-demand", "--exit-on-error=false", "--memory-budget=8MiB"
    with serving(folder, *flags) as server:
        for name, count in (("layers", 2), ("layers", 200), ("second", 50)):
            server.infer(name, {"x": rows(count)})
        for name in (LONG_NAME, ODD_NAME):
            server.post(quote(name), ROW).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def page(browser, server):
    with visiting(browser, server) as page:
        yield page


def stop_clock(page):
    """The page then asks again only when the test moves its clock on."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)


def answering(**reports):
    """Gives the page these reports, by the last word of their paths, in place of the server's."""

    def prepare(page):
        for name, report in reports.items():
            page.route(f"**/{name}", lambda route, _, own=report: route.fulfill(json=own))

    return prepare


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
        for name in ("budget", "committed", "pool"):
            figure = page.locator(".figures div").filter(has_text=re.compile(f"^{name}", re.I))
            expect(figure.locator(".figure")).to_have_text(format_size(device[f"{name}_bytes"]))
        # What a phone or a keyboard can't get from a tooltip is printed.
        assert page.locator("main [title]").count() == 0
        for meaning in ("its use, as the system sees it", "shared working memory"):
            expect(page.get_by_text(meaning)).to_be_visible()
        parts = page.locator(".holders li", has_text="layers v1").locator(".parts")
        for kind, word in (("weights", "weights"), ("activation", "activations")):
            expect(parts).to_contain_text(f"{word} {format_size(ledger['by_kind'][kind])}")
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
        model(page, BROKEN).locator(".fault").select_text()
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


def measured(page, reports):
    """What the page makes of each report, given as (instance, second, counts, ms, failures)."""

    def report(instance, clock_s, counts, total_ms, invalid):
        own = {"model": "m", "version": "1", "latency_total_ns": total_ms * 1e6}
        own |= {"requests": {"success": sum(counts or ()), "invalid": invalid}}
        return {
            "instance": instance,
            "clock_ns": clock_s * 1e9,
            "latency_bounds_ns": [1e6, 5e6],
            "unknown_requests": {"success": 0},
            "models": [own | {"latency_counts": counts}] if counts else [],
        }

    script = """async (reports) => {
        const traffic = new (await import("./page/traffic.js")).Traffic();
        return reports.map((each) => traffic.measure(each).get("m/1") ?? null);
    }"""
    return page.evaluate(script, [report(*each) for each in reports])


def test_rates_and_latencies_are_the_difference_of_two_reports(page):
    reports = [
        ("a", 10, [0, 0, 50], 9000, 7),
        ("b", 12, [1, 0, 0], 1, 0),
        ("a", 14, [150, 49, 51], 9400, 15),
        ("b", 13, [1, 0, 2], 21, 0),
        # A version that comes back after a rollback brings its old counts.
        ("c", 20, None, 0, 0),
        ("c", 21, [500, 0, 0], 500, 0),
        ("c", 23, [504, 0, 0], 504, 0),
        # A model that was removed and put back has lost them.
        ("c", 24, [1, 0, 0], 1, 0),
    ]
    assert measured(page, reports) == [
        None,
        None,
        {"perS": 52, "failedPerS": 2, "meanNs": 2e6, "p99BoundNs": 5e6, "isP99Above": False},
        {"perS": 2, "failedPerS": 0, "meanNs": 1e7, "p99BoundNs": 5e6, "isP99Above": True},
        None,
        None,
        {"perS": 2, "failedPerS": 0, "meanNs": 1e6, "p99BoundNs": 1e6, "isP99Above": False},
        None,
    ]


def test_a_rate_follows_a_change_within_a_few_seconds(page):
    counts = [0] * 21 + list(range(10, 51, 10)) + [50] * 4
    rates = measured(page, [("a", x, [count, 0, 0], 0, 0) for x, count in enumerate(counts)])
    assert [rates[second]["perS"] for second in (20, 24, 25, 29)] == [0, 10, 10, 0]


def test_a_failed_model_comes_first_with_its_cause_as_plain_text(page):
    first = page.locator("tbody").first
    expect(first.locator(".state")).to_have_text("failed")
    expect(first.locator(".fault")).to_contain_text(MARKUP)
    expect(first.locator(".toggle")).to_have_text(BROKEN)
    assert page.locator("img, main i").count() == 0


def test_failures_are_counted_at_the_top(browser, server):
    with visiting(browser, server, stop_clock) as page:
        expect(page.locator("#health")).to_have_text("ready, but 1 of 7 models has failed")
        expect(page.locator("#health")).not_to_have_class(re.compile("ready"))
        for _ in range(3):
            assert server.post(BROKEN, ROW).is_error
        page.clock.run_for(1000)
        expect(page.locator("#alerts")).to_contain_text(re.compile("3 in all.*can't be read"))
        expect(page.locator("[data-key='Failed/s'] .bad")).to_contain_text(re.compile("[1-9]"))
        page.get_by_role("button", name="Show why").click()
        expect(page.locator(".toggle")).to_have_text([BROKEN])


def test_old_figures_show_their_age_and_one_slow_answer_delays_no_other(browser, server):
    with visiting(browser, server, stop_clock) as page:
        expect(page.locator("#age")).to_have_text("updated just now")
        held = []
        page.route("**/v2/status", lambda route: held.append(route))

        def question_after(time_ms):
            page.clock.run_for(time_ms)
            until(lambda: page.title() and held)  # Playwright calls handlers only within a call
            return held.pop()

        slow = question_after(6000)
        expect(page.locator("#age")).to_have_text("updated 6 s ago")
        expect(page.locator("#health")).to_contain_text("waiting for the server; these figures")
        expect(page.locator("body")).to_have_class("stale")
        slow.continue_()
        expect(page.locator("#age")).to_have_text("updated just now")
        prompt = question_after(1000)
        expect(page.locator("body")).not_to_have_class("stale")
        prompt.fulfill(status=503, json={"error": "its core is being restarted"})
        expect(page.locator("#health")).to_contain_text("503 (its core is being restarted)")


def test_the_filter_finds_what_was_meant_among_a_thousand(browser, server):
    report = status(server)
    like = next(each for each in report["models"] if each["model"] == "cold")
    evicted = {"state": "on_demand", "reason": "evicted; its next request loads it"}
    report["models"] = [
        like | {"model": "ab", "version": "1", "state": "unloaded", "reason": "unloaded"},
        like | {"model": "a", "version": "1", "state": "ready"},
        like | {"model": "a", "version": "12", "state": "ready"},
        like | {"model": "b", "version": "1", **evicted},
        like | {"model": "unfailed", "version": "1", "state": "loading"},
        like | {"model": "x", "version": "1", "state": "failed", "reason": "?"},
        *(like | {"model": f"m{number}", "version": "3"} for number in range(994)),
    ]
    meant = {
        "a": ["a v1", "a v12", "unfailed v1", "ab v1"],
        "a v12": ["a v12"],
        "b v1": ["b v1", "ab v1"],
        '"a"': ["a v1", "a v12"],
        "evicted": ["b v1"],
        "EVIC": ["b v1"],
        "loaded": ["a v1", "a v12"],
        "unloaded": ["ab v1"],
        "b not loaded": ["b v1", "ab v1"],
        "m993 on demand": ["m993 v3"],
        "is:failed": ["x v1"],
        "nothing": [],
    }
    with visiting(browser, server, answering(status=report)) as page:
        expect(page.locator("#more-models")).to_contain_text("50 of 1,000 models are shown")
        for text, names in meant.items():
            page.get_by_label("Filter").fill(text)
            assert page.locator(".toggle").all_text_contents() == names, text


def test_a_models_details_open_by_keyboard_and_keep_the_focus(browser, server):
    assert server.post("second", tensor("x", "FP32", [1, 256], [0] * 256)).status_code == 400
    with visiting(browser, server, stop_clock) as page:
        toggle = model(page, "second").locator(".toggle")
        toggle.press("Enter")
        details = model(page, "second").locator(".details")
        expect(details.locator(".ranges li")).to_have_text(
            ["[9..256, 256] xlarge user_managedtakes 50%"]
        )
        expect(details.locator(".shapes li")).to_have_text(
            ["[50, 256] xlarge1 request", "[1, 256] xno profile1 request, 1 failed"]
        )
        expect(details).to_contain_text("No profile takes 1 of its 2 requests")
        line = f"trtserve tune --url {server.url} --device=cpu ./second"
        expect(details.locator("pre")).to_have_text(line)

        # Once it is unloaded, its row moves down.
        before = page.locator(".toggle").all_text_contents()
        control(server, "unload", "second").raise_for_status()
        page.clock.run_for(1000)
        expect(model(page, "second").locator(".state")).to_have_text("unloaded")
        assert page.locator(".toggle").all_text_contents() != before
        expect(toggle).to_be_focused()
        control(server, "load", "second").raise_for_status()

        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert page.evaluate("getSelection().toString()") == line
        page.keyboard.press("/")
        expect(page.get_by_label("Filter")).to_be_focused()
        page.locator(".holders").get_by_role("button", name="layers v1").press("Enter")
        expect(page.locator(".toggle")).to_be_focused()
        expect(page.locator(".advice")).to_contain_text("between runs, for small (static)")


def test_the_tune_line_runs_whatever_the_models_name(page, server, folder):
    page.get_by_label("Filter").fill(f'"{ODD_NAME}"')
    page.locator(".toggle").click()
    line = page.locator(".details pre").text_content()
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    assert str(folder) not in page.content()
    with contextlib.chdir(folder):
        result = run_command(*words[1:])
    assert (words[0], result.returncode) == ("trtserve", 0), result.stderr
    assert f"{ODD_NAME}: tuned from 1 request to {server.url}" in result.stdout
    page.get_by_label("Filter").fill("")


def test_the_timeline_tells_who_held_the_memory_at_each_event(browser, server):
    def sample(time_s, **models_mib):
        models = {name: size << 20 for name, size in models_mib.items()}
        sizes = {"budget_bytes": 8 << 20, "committed_bytes": sum(models.values()) + (1 << 20)}
        return {"time": time_s, "device": "cpu", "models": models, "other_models_bytes": 0, **sizes}

    def event(time_s, kind, name, **more):
        return {"time": time_s, "kind": kind, "model": name, "message": MARKUP, "count": 1, **more}

    samples = [sample(0, old=4), sample(60, constructor=2), sample(100, constructor=2)]
    events = [
        *(event(x, "eviction", "old", bytes=4 << 20, for_model=MARKUP) for x in (10, 20, 50)),
        event(80, "refusal", "vast", bytes=9 << 20, count=7, last_time=90),
        event(85, "restart", None, bytes=None, for_model=None),
    ]
    answers = answering(timeline={"time": 100, "samples": samples}, events={"events": events})
    with visiting(browser, server, answers, timezone_id="UTC") as page:
        moment, chart = page.locator(".moment li"), page.get_by_role("slider")
        rest = "pool, buffers and loads 1.0 MiB"
        expect(moment).to_have_text(["Latest: 3.0 MiB of 8.0 MiB", "constructor 2.0 MiB", rest])
        expect(page.locator("#alerts li")).to_contain_text(
            ["Restart", "vast needed 9.0 MiB", "old has been evicted 3 times"]
        )
        plot, old = (page.locator(x).bounding_box() for x in (".plot", ".plot .colour-0"))
        assert old["height"] == pytest.approx(plot["height"] / 2, abs=1)
        tick = page.locator(".tick.refusal").bounding_box()
        shares = (tick["x"] - plot["x"]) / plot["width"], tick["width"] / plot["width"]
        assert shares == pytest.approx((0.8, 0.1), abs=0.01)

        for _ in range(3):
            chart.press("PageDown")
        expect(moment).to_contain_text(["00:00:50: 5.0 MiB of 8.0 MiB", "old 4.0 MiB", rest])
        expect(page.locator(".timeline .event")).to_contain_text([f"old for {MARKUP}4.0 MiB"])
        chart.click(position={"x": 0.85 * plot["width"], "y": 50})
        expect(page.locator(".timeline .event")).to_contain_text(["7 times", "the server"])
        page.get_by_label("Kind of event").select_option("Eviction")
        expect(page.locator("#event-list li")).to_have_count(3)
        assert page.locator("img").count() == 0


def test_it_tells_of_a_real_eviction_and_of_a_restarted_core(browser, tmp_path):
    write_lookups(tmp_path, 2)
    flags = "--load=on-demand", "--memory-budget=7MiB", "--workers=1"
    with serving(tmp_path, *flags) as server:
        for name in "01":
            server.post(name, X).raise_for_status()
        with visiting(browser, server, stop_clock) as page:
            eviction = page.locator("#event-list li", has_text="Eviction")
            expect(eviction).to_contain_text(re.compile(r"0 for 1 on cpu4\.0 MiB"))
            expect(page.locator(".tick.eviction")).to_have_count(1)
            expect(page.locator(".moment")).to_contain_text("1 4.0 MiB")
            model(page, "0").locator(".toggle").click()
            expect(model(page, "0").locator(".shapes")).to_have_text("[1] xprofile 01 request")
            expect(model(page, "0").locator(".state")).to_have_text("evicted")
            assert states(server) == {"0": "on_demand", "1": "ready"}

            # Its counts start again, so they mustn't be compared with the old core's.
            old = status(server)["instance"]
            server.core.kill()
            until(lambda: server.http.get("/v2/status").json().get("instance", old) != old)
            page.clock.run_for(2000)
            expect(page.locator("#alerts")).to_contain_text("Restart")


@pytest.mark.parametrize("width", [320, 768, 1024])
def test_nothing_is_cut_off_on_a_narrow_screen(browser, server, width):
    with visiting(browser, server, viewport={"width": width, "height": 700}) as page:
        for name in ("layers", LONG_NAME):
            model(page, name).locator(".toggle").click()
        expect(page.locator(".details .shapes")).to_have_count(2)
        expect(page.get_by_role("slider")).to_be_visible()
        expect(cell(model(page, "layers").locator(".profile"), "Peak committed")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        # Names are whole, since they may differ only at the end, and labels keep apart.
        expect(page.locator(".holders").get_by_text(LONG_NAME)).to_be_visible()
        spilt = "all => all.filter(x => x.scrollWidth > x.clientWidth).map(x => x.textContent)"
        boxes = "td, th, dd, .card, .holders .name, .event > *, .rows li > *"
        assert page.locator(boxes).evaluate_all(spilt) == []
        padding = "x => parseFloat(getComputedStyle(x).paddingRight)"
        assert cell(model(page, "layers"), "Persisting requested").evaluate(padding) >= 4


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
        give("wrong")
        expect(page.get_by_role("alert")).to_contain_text("refused that key")
        page.route("**/v2/**", lambda route: route.abort())
        give("first-key")
        expect(page.locator("#health")).to_have_text("the server doesn't answer")
        expect(page.get_by_role("alert")).to_be_empty()
        page.unroute("**/v2/**")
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
        expect(page.locator("#totals")).to_contain_text("Models loaded60 of 60")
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
        model(page, "twice").locator(".toggle").click()
        expect(page.locator(".steps li")).to_contain_text(
            [re.compile(rf"{x}ready, holds 3.0 MiB.* a call") for x in ("x → t0", "t0 → y")]
        )
        expect(page.locator(".details")).to_contain_text("nothing to tune: it is an ensemble")
        control(server, "unload", "double")
        expect(model(page, "twice").locator(".fault")).to_contain_text("step 'double' is not ready")
