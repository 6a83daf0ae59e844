"""The devices that one test can run on, and models served on one without HTTP."""

import asyncio
import importlib.util
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.doubles.activation import doubled
from tests.support.harness import write_model
from trtserve.backends.selection import open_backends
from trtserve.config.server import ServerConfig
from trtserve.core.client import CoreClient
from trtserve.core.services import open_core
from trtserve.errors import ConfigError
from trtserve.executor.executor import open_devices
from trtserve.observability.memory_report import memory_report
from trtserve.repository.catalog import Catalog
from trtserve.repository.planning import make_plans
from trtserve.spec.messages import CoreRequest

# "double" is the TensorRT adapter on tests/support/doubles. Only "gpu" is the real thing.
ON_CUDA = ["double", pytest.param("gpu", marks=pytest.mark.gpu)]
ON_ALL = ["cpu", *ON_CUDA]
WITHOUT_PYCUDA = "double without pycuda"  # as the extras install it, so on cuda-bindings


@contextmanager
def available(device, *, with_builder=True):
    """Yields the value for --device, or skips with the reason."""
    if device in ("double", WITHOUT_PYCUDA):
        with doubled(absent=["pycuda"] if device == WITHOUT_PYCUDA else []):
            yield "cuda:0"
        return
    if device == "gpu":
        from trtserve.backends.tensorrt import bindings

        try:
            bindings.require("cuda.bindings.driver", "Install cuda-bindings")
            importlib.import_module("trtserve.backends.tensorrt.driver").find_gpu(0)
        except ConfigError as error:
            pytest.skip(f"needs a GPU: {error}")
        if with_builder and not any(map(bindings.is_installed, ("tensorrt", "tensorrt_rtx"))):
            pytest.skip("needs TensorRT or TensorRT-RTX")
    yield "cpu" if device == "cpu" else "cuda:0"


class Host:
    """Real streams and a real loader. When it closes, nothing may be left in the ledger."""

    def __init__(self, folder, device, cache_dir):
        self.folder, self.sources = folder, [str(folder)]
        self._settings = {"device": device, "cache_dir": cache_dir}
        self._open = ExitStack()

    def add(self, name, model, **config):
        return write_model(self.folder, name, model, config)

    def config(self, streams=2, graphs=64, **settings):
        """`device` may be a dict of settings, for this host's kind of device."""
        if isinstance(device := settings.get("device"), dict):
            settings["device"] = {"kind": self._settings["device"].partition(":")[0]} | device
        config = ServerConfig.model_validate(self._settings | settings)
        counts = {"stream_count": streams, "kernel_cache_size": graphs}
        counts = {key: count for key, count in counts.items() if count}
        return config.model_copy(update={"device": config.device.model_copy(update=counts)})

    def plans(self, *counts, **settings):
        """It also builds and measures whatever the cache lacks."""
        config = self.config(*counts, **settings)
        sources = Catalog(self.sources, config, None).read_all()
        with open_backends(config, [each.config for each in sources]) as backends:
            return make_plans(sources, config, backends)

    def start(self, streams=2, graphs=64, wait=True, **settings):
        self.close()
        config = self.config(streams, graphs, **settings)
        catalog = Catalog(self.sources, config, None)
        sources = catalog.read_all()
        backends = self._open.enter_context(
            open_backends(config, [each.config for each in sources])
        )
        self.devices = []
        self._open.callback(lambda: [self._require_empty_books(x.budget) for x in self.devices])
        self.devices = self._open.enter_context(open_devices(backends, config))
        self.backend, self.device = backends[0], self.devices[0]
        self.core = open_core(catalog.read_each(), config, self.devices, catalog)
        self.repository, self._clients = self.core.repository, {}
        self._open.callback(self._close_clients)
        self._open.callback(self.repository.close)
        self.started = self.repository.start()
        if wait:
            self.started.result()
        return self

    def model(self, name):
        return self.repository.servables[name].loaded(None)

    def send(self, name, inputs, **options):
        """Sends a request from an event loop, and returns the future of its answer."""
        return self.client.submit(CoreRequest(name, inputs, **options))[0]

    @property
    def client(self):
        """The running event loop's own."""
        if (loop := asyncio.get_running_loop()) not in self._clients:
            self._clients = {x: each for x, each in self._clients.items() if not x.is_closed()}
            self._clients[loop] = CoreClient(self.core)
        return self._clients[loop]

    def _close_clients(self):
        for client in self._clients.values():
            client.close()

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
