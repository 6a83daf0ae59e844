"""Keeps exports in the build cache, and has a child make each one once, within limits."""

import importlib.util
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from trtserve import cancellation
from trtserve.child import call_in_child
from trtserve.child_memory import Allowance
from trtserve.compiler.cache.store import BuildCache, CacheEntry, Staging, key_of
from trtserve.config.server import ServerConfig
from trtserve.errors import TooSlowError, TrtserveError, UnsupportedModelError
from trtserve.spec.classes import PretrainedTask
from trtserve.units import format_size

logger = logging.getLogger(__name__)

GRAPH_NAME = "model.onnx"
TOKENIZER_NAME = "tokenizer.json"

# Raise it when an export would come out differently. The libraries' versions are in no key, since
# a later start must find the entry without them.
_METHOD_VERSION = 1
_REPORT_NAME = "export.json"
# PyTorch, and the weights in its model, its graph and a session, widened if they are FP16.
_BASE_BYTES = 2 << 30
_BYTES_PER_FILE_BYTE = 8
_ENVIRON = {
    # Whatever a model's settings name, nothing more is fetched, and the token is out of reach.
    "HF_HUB_OFFLINE": "1",
    "HF_TOKEN": "",
    "HUGGING_FACE_HUB_TOKEN": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # No GPU's memory is taken behind the ledger.
    "CUDA_VISIBLE_DEVICES": "",
}


class Job(NamedTuple):
    """What is to be exported. All but its name is in the entry's key."""

    name: str  # for the log
    task: PretrainedTask
    makes_graph: bool  # False: only its tokenizer
    max_length: int | None = None  # in tokens
    picture_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Report:
    """What an export has found. Its fields are a stored format: add to them, never rename."""

    libraries: str
    shapes: tuple[tuple[int, ...], ...] = ()  # at which it was compared with the original
    error: float = 0  # the largest, over those
    labels: tuple[str, ...] = ()  # where only the library knows them


_REPORT = TypeAdapter(Report)


@dataclass(frozen=True)
class Export:
    entry: CacheEntry
    report: Report

    @property
    def graph(self) -> Path | None:
        return self._file(GRAPH_NAME)

    @property
    def tokenizer(self) -> Path | None:
        return self._file(TOKENIZER_NAME)

    def _file(self, name: str) -> Path | None:
        return path if (path := self.entry.folder / name) in self.entry.files.digests else None


def export(
    job: Job, identity: str, stage: Callable[[Path], None], cache: BuildCache, server: ServerConfig
) -> Export:
    """Finds an export in the cache, or makes it.

    `identity` stands for the content of the model's files. `stage` puts them in a folder, where the
    libraries then find nothing else.
    """

    def build(staging: Staging) -> None:
        _require_extra(job)
        stage(staging.scratch)
        report = _export_in_child(job, staging, server)
        (staging.folder / _REPORT_NAME).write_bytes(_REPORT.dump_json(report))

    key = key_of([], f"export {_METHOD_VERSION} {identity} {job[1:]}")
    entry = cache.entry(key, build, is_copied=True)
    with entry.files.reading():
        return Export(entry, _REPORT.validate_json((entry.folder / _REPORT_NAME).read_bytes()))


def lack_of_extra(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{what}, which needs the `export` extra. In a clone of trtserve, run "
        "`pip install '.[export]'`"
    )


def _require_extra(job: Job) -> None:
    """Raises before any weights are downloaded. It imports nothing."""
    if job.makes_graph:
        if not all(map(importlib.util.find_spec, ("onnxscript", "torch", "transformers"))):
            raise lack_of_extra(
                "it has no ONNX file of its weights as they are, so it must be exported"
            )
    elif not importlib.util.find_spec("transformers"):
        raise lack_of_extra("it has no tokenizer.json, so one must be made of its vocabulary")


def _export_in_child(job: Job, staging: Staging, server: ServerConfig) -> Report:
    files_bytes = sum(path.stat().st_size for path in staging.scratch.iterdir())
    max_bytes = server.max_export_bytes or _BASE_BYTES + _BYTES_PER_FILE_BYTE * files_bytes

    def make_room(least_bytes: int, takes_more: bool) -> AbstractContextManager[int]:
        if takes_more:
            raise TrtserveError(
                f"its export was stopped at {format_size(max_bytes)} of memory. Raise "
                "--max-export-memory"
            )
        return nullcontext(max_bytes)

    cancellation.begin_step("exporting it")
    logger.info("exporting %s, which is done only once", job.name)
    started_s = time.monotonic()
    try:
        report: Report = call_in_child(
            "trtserve.compiler.export.exporter:export",
            job,
            staging.scratch,
            staging.folder,
            activity="its export",
            environ=_ENVIRON,
            allowance=Allowance(make_room, max_bytes, 0),
            time_limit_s=server.load_timeout_ns / 1e9,  # for the commands that run no tasks
        )
    except TooSlowError as error:
        raise TooSlowError(f"{error}. Raise --load-timeout") from None
    logger.info("exported %s in %.0f s", job.name, time.monotonic() - started_s)
    return report
