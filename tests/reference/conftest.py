"""One real server, on models from the hub, and the worst figures seen.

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
    parser.addoption("--exports", default=ROOT / "exports", help="a build cache that is kept")


@pytest.fixture(scope="session")
def serve(pytestconfig, tmp_path_factory):
    @contextmanager
    def serve(*sources, cache=None):
        cache = cache or tmp_path_factory.mktemp("cache")
        settings = ["--device", "cpu", "--grpc-port", 0, "--cache-dir", cache]
        command = [str(pytestconfig.getoption("--server-python")), "-m", "trtserve"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(harness, "TRTSERVE", command)
            with harness.serving(*sources, *settings) as server:
                yield server

    return serve


@pytest.fixture(scope="session")
def server(pytestconfig, serve):
    sources = (
        "embedder=hf://sentence-transformers/all-MiniLM-L6-v2",
        "reranker=hf://cross-encoder/ms-marco-MiniLM-L6-v2",
        "resnet18=hf://timm/resnet18.a1_in1k",
    )
    with serve(ROOT / "engines", *sources, cache=pytestconfig.getoption("--exports")) as server:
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
