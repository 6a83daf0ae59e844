"""One real server, on the exports that `make test-reference` makes, and the worst figures seen.

The server runs under the tests' own Python, which has PyTorch, unless `--server-python` names
another.
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support import harness
from tests.support.paths import ROOT

FIGURES = pytest.StashKey[dict]()

# Its other threads would spin on the cores that the server needs.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--server-python", default=sys.executable)
    parser.addoption("--torchscript-python", type=Path, default=ROOT / ".venv-jit/bin/python")
    parser.addoption("--exports", default=ROOT / "exports")


@pytest.fixture(scope="session")
def serve(pytestconfig, tmp_path_factory):
    @contextmanager
    def serve(*sources):
        cache = tmp_path_factory.mktemp("cache")
        settings = ["--device", "cpu", "--grpc-port", 0, "--cache-dir", cache]
        command = [str(pytestconfig.getoption("--server-python")), "-m", "trtserve"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(harness, "TRTSERVE", command)
            with harness.serving(*sources, *settings) as server:
                yield server

    return serve


@pytest.fixture(scope="session")
def server(pytestconfig, serve):
    exports = Path(pytestconfig.getoption("--exports"))
    names = ("embedder", "reranker", "resnet18")
    with serve(ROOT / "engines", *(exports / name for name in names)) as server:
        yield server


@pytest.fixture
def note_worst(pytestconfig):
    """Keeps the largest value under each name, for the summary."""
    figures = pytestconfig.stash.setdefault(FIGURES, {})

    def note(name, value):
        figures[name] = max(value, figures.get(name, value))

    return note


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("worst figures")
    for name, value in sorted(config.stash.get(FIGURES, {}).items()):
        terminalreporter.write_line(f"{value:9.2e}  {name}")
