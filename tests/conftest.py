"""The fixtures that tests in every folder share."""

import gc
import os
import shutil
import sys
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from tests.support import forking
from tests.support.devices import Host, available

# Tests compare answers with ONNX Runtime's Python module, which reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Its other threads would spin at the start of every process that a test runs.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# It has an environment and a pytest.ini of its own.
collect_ignore = ["reference"]


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs",
        action="store_true",
        help="fail, rather than skip, a test whose program isn't installed",
    )
    parser.addoption(
        "--server-workers",
        default="0",
        help="give this many workers to every server that a test starts as a process",
    )
    parser.addoption(
        "--fresh-processes",
        action="store_true",
        help="start every process anew, rather than as a fork of one that has made its imports",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"program", "package_index"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.external)


@pytest.fixture(scope="module", autouse=True)
def _old_objects_frozen():
    """Each test on the double ends with a collection, which would visit all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _templates(pytestconfig):
    is_fresh = pytestconfig.getoption("--fresh-processes") or sys.platform != "linux"
    with nullcontext() if is_fresh else forking.templates():
        yield


@pytest.fixture(scope="session")
def program(pytestconfig):
    """`program("promtool", "Debian's prometheus")` gives its path, or skips the test."""
    folders = [Path(sys.executable).parent, pytestconfig.rootpath / ".tools/bin"]
    search_path = os.pathsep.join(map(str, [*folders, *os.get_exec_path()]))

    def find(name, package):
        if path := shutil.which(name, path=search_path):
            return path
        give_up = pytest.fail if pytestconfig.getoption("--require-programs") else pytest.skip
        return give_up(f"{name} isn't installed. It is in {package}")

    return find


@pytest.fixture(scope="session")
def package_index():
    """What installs packages asks for this. Like `program`, it marks its tests `external`."""


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory, pytestconfig):
    """Keeps the user's settings and build cache out of the tests. The hub's cache is shared."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TRTSERVE_")]:
            patch.delenv(name)
        patch.setenv("TRTSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRTSERVE_DEVICE", "cpu")  # or on a machine with a GPU, `auto` would take it
        patch.setenv("TRTSERVE_WORKERS", pytestconfig.getoption("--server-workers"))
        yield


@pytest.fixture
def host(device, tmp_path):
    """On the `device` that the test's module or its parameters name."""
    (tmp_path / "models").mkdir()
    cache_dir = os.environ["TRTSERVE_CACHE_DIR"]
    with available(device) as flag, closing(Host(tmp_path / "models", flag, cache_dir)) as host:
        yield host


@pytest.fixture
def gpu(host):
    """The knobs and counters of a host on the double."""
    return sys.modules["fake_gpu"].gpu


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSERVE_CACHE_DIR", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "compiled-v1"


@pytest.fixture(scope="module")
def browser(program):
    from playwright.sync_api import sync_playwright  # late: the GPU kit runs without it

    path = program("chromium", "Debian's chromium")
    loopback_only = [
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=loopback_only)
