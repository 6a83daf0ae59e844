"""Serves a small model under each strategy and batched, and checks its answers and the ledger."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from trtserve.backends.contract import Backend, DeviceGauges
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import TrtserveError
from trtserve.executor.executor import DeviceExecutor
from trtserve.repository.discovery.sources import ModelSource
from trtserve.spec.messages import CoreRequest
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Array
from trtserve.units import format_size

_WIDTH, _HIDDEN_WIDTH = 128, 8192
_PROFILE_ROWS = ([1, 4, 16], [17, 128, 512])
# Changing shapes and profiles, then one shape often enough to be recorded on every stream.
_REQUEST_ROWS = (1, 512, 7, 16, 100, 17, 3, 300) + (4,) * 40
# A driver rounds each allocation up, and keeps a little for each stream and thread.
_LEDGER_TOLERANCE, _LEDGER_SLACK_BYTES = 0.1, 32 << 20
_BATCHED = "with batching"

Case = tuple[Array, Array]  # an input, and NumPy's answer


class Check(NamedTuple):
    name: str
    has_passed: bool | None  # None: it can't be told on this device
    detail: str


def run_self_test(backend: Backend, config: ServerConfig) -> Iterator[Check]:
    with tempfile.TemporaryDirectory(prefix="trtserve-") as folder:
        path = Path(folder) / "model.onnx"
        cases = _write_model(path)
        config = config.model_copy(update={"cache_dir": Path(folder)})
        sources = _sources(path, with_graphs=backend.capabilities.device_kind == "cuda")
        with _serving(sources, config, backend) as core:
            for source in sources:
                yield _check_answers(core, source.name, cases)

        # A second time: what the libraries set up once, such as kernels, is now in the baseline.
        before = backend.gauges()
        with _serving(sources, config, backend) as core:
            for name in (each.name for each in sources):
                check = _check_answers(core, name, cases)
                if not check.has_passed:
                    yield check._replace(name="after a reload", detail=f"{name}: {check.detail}")
            books = core.repository.devices[0].budget.ledger.device.committed
            yield _check_ledger(books.now, before, backend.gauges())
        yield Check("unloading", books.now == 0, f"{format_size(books.now)} left in the ledger")


def _write_model(path: Path) -> list[Case]:
    """Writes a model of small integers, so that every precision gives exactly the same answer."""
    random = np.random.default_rng(0)

    def draw(*shape: int) -> Array:
        return random.integers(-1, 2, shape).astype(np.float32)

    weights = {"up": draw(_WIDTH, _HIDDEN_WIDTH), "down": draw(_HIDDEN_WIDTH, _WIDTH)}
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[rows, {_WIDTH}] x) => (float[rows, {_WIDTH}] y) {{
            wide = MatMul(x, up) positive = Relu(wide) y = MatMul(positive, down)}}"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    path.write_bytes(model.SerializeToString())
    inputs = [draw(rows, _WIDTH) for rows in _REQUEST_ROWS]
    return [(x, np.maximum(x @ weights["up"], 0) @ weights["down"]) for x in inputs]


def _sources(path: Path, *, with_graphs: bool) -> list[ModelSource]:
    settings: dict[str, dict[str, object]] = {each: {"strategy": each} for each in Strategy}
    if with_graphs:
        settings["with CUDA graphs"] = {"options": {"cuda_graphs": True}}
    # Its batches wait to fill, so that requests share runs however fast the device is.
    settings[_BATCHED] = {"batching": {"max_delay": "200ms"}}
    # The others are unbatched, so that the requests spread over the streams.
    common = {
        "profiles": [{"dims": {"rows": rows}} for rows in _PROFILE_ROWS],
        "batching": {"enabled": False},
    }
    return [
        ModelSource(name, "1", path, ModelConfig.model_validate(common | own), "the self-test")
        for name, own in settings.items()
    ]


@contextmanager
def _serving(sources: list[ModelSource], config: ServerConfig, backend: Backend) -> Iterator[Core]:
    device = DeviceExecutor(backend, config)
    core = Core({each.name: [each] for each in sources}, config, [device])
    try:
        core.repository.start().result()
        yield core
    finally:
        core.repository.close()
        device.close()


def _check_answers(core: Core, name: str, cases: list[Case]) -> Check:
    async def count_wrong_and_merged() -> tuple[int, int]:
        with closing(CoreClient(core)) as client:
            replies = [client.infer(CoreRequest(name, {"x": x})) for x, _ in cases]
            answers = await asyncio.gather(*replies, return_exceptions=True)
        wrong = merged = 0
        for answer, (_, y) in zip(answers, cases, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            wrong += not np.array_equal(answer.outputs["y"], y)
            merged += answer.batch_rows > len(y)
        return wrong, merged

    try:
        wrong, merged = asyncio.run(count_wrong_and_merged())
    except TrtserveError as error:
        return Check(name, False, str(error))
    detail = f"{len(cases) - wrong} of {len(cases)} answers equal NumPy's"
    if name != _BATCHED:
        return Check(name, not wrong, detail)
    if not merged and (model := core.repository.find(name).loaded(None)):
        return Check(name, False, f"{detail}, but none shared a run: {model.batching.reason}")
    return Check(name, not wrong and merged > 0, f"{detail}, and {merged} shared a run")


def _check_ledger(ledger_bytes: int, before: DeviceGauges, after: DeviceGauges) -> Check:
    if before.observed_bytes is not None and after.observed_bytes is not None:
        growth_bytes, subject = after.observed_bytes - before.observed_bytes, "this process's use"
        if_different = False
    else:
        growth_bytes = before.free_bytes - after.free_bytes
        subject, if_different = "the use by all processes", None
    tolerance_bytes = ledger_bytes * _LEDGER_TOLERANCE + _LEDGER_SLACK_BYTES
    return Check(
        "ledger",
        abs(growth_bytes - ledger_bytes) <= tolerance_bytes or if_different,
        f"it holds {format_size(ledger_bytes)}, and {subject} grew by {format_size(growth_bytes)}",
    )
