"""The devices that one test can run on, and models served on one without HTTP."""

import asyncio
import importlib.util
from contextlib import ExitStack, closing, contextmanager

import pytest

from doubles.activation import doubled
from harness import write_model
from trtserve.backends.selection import open_backend
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.catalog import Catalog
from trtserve.repository.memory_report import memory_report
from trtserve.repository.repository import Repository
from trtserve.repository.sources import first_for_cpu
from trtserve.scheduling.device import Device

# "double" is the TensorRT adapter on tests/doubles. Only "gpu" is the real thing.
ON_CUDA = ["double", pytest.param("gpu", marks=pytest.mark.gpu)]
ON_ALL = ["cpu", *ON_CUDA]


@contextmanager
def available(device, *, with_builder=True):
    """Yields the value for --device, or skips with the reason."""
    if device == "double":
        with doubled():
            yield "cuda:0"
        return
    if device == "gpu":
        from trtserve.backends.tensorrt import bindings

        try:
            bindings.require("cuda.bindings.driver", "Install cuda-bindings")
            importlib.import_module("trtserve.backends.tensorrt.driver").find_gpu(0)
            bindings.require("pycuda.driver", bindings.PYCUDA_REMEDY)
        except ConfigError as error:
            pytest.skip(f"needs a GPU and pycuda: {error}")
        if with_builder and not any(map(bindings.is_installed, ("tensorrt", "tensorrt_rtx"))):
            pytest.skip("needs TensorRT or TensorRT-RTX")
    yield "cpu" if device == "cpu" else "cuda:0"


class Host:
    """Real lanes and a real loader. When it closes, nothing may be left in the ledger."""

    def __init__(self, folder, device, cache_dir):
        self.folder = folder
        self._settings = {"device": device, "cache_dir": cache_dir}
        self._open = ExitStack()

    def add(self, name, model, **config):
        return write_model(self.folder, name, model, config)

    def start(self, lanes=2, graphs=64, **settings):
        self.close()
        config = ServerConfig.model_validate(self._settings | settings)
        device = config.device.model_copy(
            update={"stream_count": lanes, "kernel_cache_size": graphs}
        )
        config = config.model_copy(update={"device": device})
        catalog = Catalog([str(self.folder)], config, None)
        sources = catalog.read_all()
        backend = open_backend(config, first_for_cpu(sources))
        self.backend = self._open.enter_context(closing(backend))
        self.device = Device(self.backend, config)
        self.repository = Repository(sources, config, self.device, catalog)
        self._open.callback(self._require_empty_books, self.device.budget)
        self._open.callback(self.device.close)
        self._open.callback(self.repository.close)
        self.repository.start().result()
        return self

    def model(self, name):
        return self.repository.entries[name].model

    def send(self, name, inputs, **options):
        """From an event loop."""
        return self.repository.infer(self.repository.find(name), inputs, **options).reply

    def at_once(self, requests):
        """For each (model, inputs), its answer or its error."""

        async def send():
            replies = [self.send(name, inputs) for name, inputs in requests]
            return await asyncio.gather(*replies, return_exceptions=True)

        return asyncio.run(send())

    def infer(self, name, **inputs):
        (answer,) = self.at_once([(name, inputs)])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def memory(self, name=None):
        report = memory_report(self.repository)
        return (
            next(each for each in report.models if each.model == name)
            if name
            else report.devices[0]
        )

    def close(self):
        self._open.close()

    @staticmethod
    def _require_empty_books(budget):
        books = budget.ledger.device
        assert books.committed.mark <= budget.limit_bytes
        assert (books.committed.now, books.requested.now) == (0, 0)
        assert budget.free_bytes == budget.limit_bytes
