"""The project's tests that are marked `gpu`, each as a finding."""

from pathlib import Path

import pytest

from gpu_kit.findings import FAILED, PASSED, SKIPPED
from gpu_kit.parts import CUDA_LAYERS

_TESTS = Path(__file__).parents[3] / "tests"
# The first needs no TensorRT, and is a part of its own. The others download their model.
_LEFT_OUT = ("test_cuda.py", "test_minilm")
_LEAST_MARGIN_S = 15


class _Recorder:
    """A pytest plugin. It starts no test that the time left might not hold."""

    def __init__(self, findings):
        self.names = []
        self._findings = findings
        self._outcomes = {}
        self._longest_s = 0

    def pytest_collectreport(self, report):
        if report.failed:
            self._findings.add(report.nodeid, FAILED, _cause(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if self.names and self._findings.seconds_left < max(1.5 * self._longest_s, _LEAST_MARGIN_S):
            pytest.skip("out of time. Run this part with --only")
        self.names.append(item.name)

    def pytest_runtest_logreport(self, report):
        self._longest_s = max(self._longest_s, report.duration)
        outcome = self._outcomes.setdefault(report.nodeid, [PASSED, ""])
        if report.failed and outcome[0] != FAILED:
            outcome[:] = FAILED, _cause(report)
        elif report.skipped:
            reason = getattr(report, "wasxfail", None) or report.longrepr[2]
            outcome[:] = SKIPPED, reason.removeprefix("Skipped: ")
        if report.when == "teardown":
            self._findings.add(report.nodeid.removeprefix("tests/"), *outcome)


def _cause(report):
    lines = report.longreprtext.splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return "\n".join([*errors[:1], *lines[-40:]])


def _run(findings, paths):
    recorder = _Recorder(findings)
    flags = [
        "-m",
        "gpu",
        "-v",
        "--tb=short",
        "--continue-on-collection-errors",
        "--fresh-processes",
    ]
    flags += ["-p", "pytest_timeout", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    status = pytest.main([*flags, *map(str, paths)], [recorder])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        findings.add("pytest", FAILED, f"it ended with {status!r}")
    return recorder.names


def cuda_layer(findings):
    names = _run(findings, [_TESTS / "tensorrt/test_cuda.py"])
    for layer in CUDA_LAYERS:
        if not any(layer in name.partition("[")[2] for name in names):
            findings.add(layer, FAILED, "no test was started on this binding")


def gpu_tests(findings):
    """Only files that have such tests are imported: the others need packages that don't travel."""
    signs = ("ON_CUDA", "ON_ALL", "mark.gpu")
    paths = [
        path
        for path in sorted(_TESTS.rglob("test_*.py"))
        if not path.name.startswith(_LEFT_OUT) and any(map(path.read_text().__contains__, signs))
    ]
    _run(findings, paths)
