"""The GPU kit's runner, and its parts on a double of the driver. No archive is made here."""

import json
import os
import subprocess
import sys
import time
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.bindings import libraries
from tests.support.paths import ROOT

OWN_PARTS = """
import os, pathlib, signal, subprocess, sys, time

def passes(findings):
    findings.check("sum", True, "TensorRT failed in backends/tensorrt/calls.py", total=2)

def skips_one(findings):
    passes(findings)
    findings.skip("other", "no such card")

def hangs(findings):
    time.sleep(600)

def crashes(findings):
    left = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    findings.measure("left behind", "", pid=left.pid)
    os.kill(os.getpid(), signal.SIGSEGV)

def raises(findings):
    raise KeyError("lost")

def says_nothing(findings):
    pass

def expects_other_weights(findings):
    from gpu_kit.parts.serving import Plan, send_each, serving
    Plan(1).write(pathlib.Path("models"), "m")
    with serving() as server:
        for seed in (1, 2):
            findings.measure(str(seed), "", **send_each(server.url, {"m": Plan(seed)}).outcomes)
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")


def kit(module):
    return import_module(f"gpu_kit.{module}")


def run(folder, parts, need="driver", driver_folders=()):
    """Each part is a function's name, with any fields of a Part. Returns the report's file."""
    (folder / "own_parts.py").write_text(OWN_PARTS)
    runner, source = kit("runner"), ROOT / "tools/gpu_kit/stand_in/kernels.cu"
    made = []
    for function, fields in parts.items():
        name = function.rpartition(":")[2]
        packages = [folder, *driver_folders[1:]]
        environ = kit("main").environment(ROOT, folder / name, need, packages, source)
        if driver_folders:
            environ = kit("main").rehearsing(environ, ROOT, need, driver_folders[0])
        fields = {"share": 100, "runs_on": "nothing", "environ": environ} | fields
        made.append(runner.Part(name, function, **fields))
    report = runner.Report(folder / "report.json", is_rehearsal=True, kit={})
    runner.run_parts(made, report, folder, time.time() + 280)
    document = json.loads(report.path.read_text())
    parts = {each["name"]: each for each in document["parts"]}
    return document | {"parts": parts, "summary": report.summary()}


def test_a_part_that_hangs_or_crashes_is_reported_and_the_rest_still_run(tmp_path):
    names = ("crashes", "raises", "says_nothing", "passes")
    report = run(
        tmp_path, {"own_parts:hangs": {"share": 3}} | {f"own_parts:{x}": {} for x in names}
    )
    parts = report["parts"]
    assert [each["status"] for each in parts.values()] == ["failed"] * 4 + ["passed"]
    assert report["verdict"] == "failed"
    for cause in ("stopped at its limit", "Segmentation fault", "KeyError", "reported nothing"):
        assert cause in report["summary"].partition("Broken:")[2]
    assert "in crashes" in parts["crashes"]["log_tail"]
    left_pid = parts["crashes"]["findings"][0]["figures"]["pid"]
    with pytest.raises(psutil.NoSuchProcess):  # noqa: PT012
        while psutil.Process(left_pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        raise psutil.NoSuchProcess(left_pid)


@pytest.mark.parametrize(
    ("parts", "verdict"),
    [
        ({"own_parts:passes": {}}, "passed"),
        ({"own_parts:skips_one": {}}, "incomplete"),
        ({"own_parts:passes": {}, "own_parts:hangs": {"skip_reason": "no card"}}, "incomplete"),
        ({"own_parts:passes": {"skip_reason": "no card"}}, "nothing ran"),
    ],
)
def test_a_skip_is_never_a_pass(tmp_path, parts, verdict):
    report = run(tmp_path, parts)
    assert report["verdict"] == verdict
    assert ("card" in report["summary"].partition("Not tested:")[2]) == (verdict != "passed")
    assert "REHEARSAL" in report["summary"]


def test_the_report_never_calls_the_stand_in_tensorrt(tmp_path):
    report = run(tmp_path, {"own_parts:passes": {"runs_on": kit("runner").STAND_IN}})
    (finding,) = report["parts"]["passes"]["findings"]
    assert finding["detail"] == "[stand-in] failed in backends/tensorrt/calls.py"


def test_on_another_python_it_says_so_and_nothing_passes(tmp_path):
    with zipfile.ZipFile(tmp_path / "kit.pyz", "w") as archive:
        archive.writestr("__main__.py", kit("build").MAIN)
        archive.writestr("manifest.json", json.dumps({"python": "3.4", "platform": "Linux x86_64"}))
        for path in (ROOT / "tools").rglob("*.py"):
            archive.write(path, path.relative_to(ROOT))
    done = subprocess.run([sys.executable, "kit.pyz"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3
    assert "this kit is for Python 3.4" in done.stdout
    report = json.loads((tmp_path / "gpu-kit-report.json").read_text())
    assert {each["status"] for each in report["parts"]} == {"skipped"}


@pytest.fixture(scope="module")
def driver_folders(package_index, tmp_path_factory):
    """The rehearsal's driver, and the real pycuda."""
    if reason := libraries.why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("driver")
    pycuda = Path(libraries.pycuda(folder)["PYTHONPATH"].split(os.pathsep)[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tools")
        kit("build").compile_rehearsal_driver(folder, libraries._headers(), pycuda)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder, pycuda


@pytest.mark.parametrize(
    "part", ["server-bindings", "memory", "ledger", "driver-figures", "workers"]
)
def test_the_server_passes_on_the_stand_in(tmp_path, driver_folders, part):
    function, _, need = kit("main").PARTS[part]
    report = run(tmp_path, {f"gpu_kit.parts.{function}": {}}, need, driver_folders)
    assert report["verdict"] == "passed", json.dumps(report["parts"], indent=1)


def test_a_wrong_answer_is_seen(tmp_path, driver_folders):
    report = run(tmp_path, {"own_parts:expects_other_weights": {}}, "stand-in", driver_folders)
    findings = report["parts"]["expects_other_weights"]["findings"]
    assert [each["figures"] for each in findings] == [{"right": 1}, {"wrong": 1}]


@pytest.mark.parametrize("has_faults", [True, False])
def test_the_answer_checks_are_called_as_they_expect(tmp_path, has_faults):
    """With NumPy in PyTorch's place. Variants that aren't spoilt after all must fail the part."""
    answers, path = kit("parts.answers"), tmp_path / "findings"

    def compute(faults, inputs):
        faults = faults if has_faults else answers.Faults()
        hidden = np.sin(inputs["input_ids"][..., None] + np.arange(4, dtype=np.float32))
        mask = np.maximum(inputs["attention_mask"], faults.ignores_mask)[..., None]
        hidden += (hidden * mask).sum(1, keepdims=True)
        hidden += faults.mean_share * hidden.mean(0) + faults.leak_share * np.roll(hidden, 1, 0)
        return {"last_hidden_state": hidden.astype(np.float32)}

    findings = kit("findings").Findings(path, time.time())
    answers.judge(findings, "it", answers.Subject(*answers.text_model(4), compute))
    failed = [x["name"] for x in kit("findings").read_findings(path) if x["status"] == "failed"]
    assert len(failed) == (0 if has_faults else 3)
    assert all("loses" in name for name in failed)


@pytest.mark.parametrize(
    ("help_text", "wanted", "unwanted"),
    [
        ("--includeDataTransfers", "--includeDataTransfers --noSpinWait --noCudaGraph", "--use"),
        ("--noDataTransfers", "--exposeDMA", "--no"),
    ],
    ids=["11", "10"],
)
def test_trtexec_is_asked_for_the_loops_work(tmp_path, monkeypatch, help_text, wanted, unwanted):
    script, calls = tmp_path / "trtexec", tmp_path / "calls"
    script.write_text(f'#!/bin/sh\necho "$@" >> {calls}\necho {help_text} Throughput: 1.5e+03 qps')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    benchmark = import_module("benchmarks.speed.bare_tensorrt")
    rates, reason = benchmark.trtexec_rates("m.plan", {"x": (1, 8)}, 1)
    assert (list(rates.values()), reason) == ([1500, 1500], None)
    as_the_loop = calls.read_text().splitlines()[1]
    assert "--shapes='x':1x8" in as_the_loop
    assert wanted in as_the_loop
    assert unwanted not in as_the_loop
