"""On-demand loading beside a neighbour that takes memory, and the ledger against NVML."""

import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pynvml

from gpu_kit import device
from gpu_kit.parts.serving import MIXED_SHAPES, STRATEGIES, control, phase_s, serving, total
from gpu_kit.stand_in.plan import MIB, Plan
from gpu_kit.traffic import send_each, send_for
from trtserve.backends.tensorrt.driver import find_gpu

_WEIGHTS_BYTES = 96 * MIB
_RETRY_S = 5.5  # after a failed load, the server refuses that model for 5 s
_HIDDEN_BYTES = 64 * MIB
# The driver rounds each allocation up to 2 MiB, and keeps a little for each stream and thread.
_LEDGER_TOLERANCE, _LEDGER_SLACK_BYTES = 0.05, 32 * MIB


@contextmanager
def _neighbour(left_bytes):
    """This process takes the GPU's free memory, but for that much."""
    with device.current(), ExitStack() as taken:
        step_bytes = 1 << 34
        while step_bytes >= 2 * MIB:
            try:
                if device.free_bytes() - left_bytes >= step_bytes:
                    taken.callback(device.free, device.allocate(step_bytes))
                    continue
            except device.CudaError as error:
                if not error.is_out_of_memory:
                    raise
            step_bytes //= 2
        yield


def on_demand(findings):
    plans = {f"m{index}": Plan(index, weights_bytes=_WEIGHTS_BYTES) for index in range(6)}
    for index, (name, plan) in enumerate(plans.items()):
        plan.write(Path("models"), name, strategy=STRATEGIES[index % 3])

    budget_bytes = 448 * MIB
    with serving("--load", "on-demand", "--memory-budget", f"{budget_bytes}B") as server:
        tally = send_each(server.url, plans)
        tally += send_for(phase_s(findings, 4), server.url, plans, MIXED_SHAPES, 8)
        evictions = total(server, "model_evictions_total")
        peak_bytes = server.memory()["devices"][0]["peak_committed_bytes"]
        findings.check(
            "more models than the budget holds",
            tally.is_all_right and evictions > 0 and peak_bytes <= budget_bytes,
            f"{tally}; {evictions} evictions; at most {peak_bytes / MIB:.0f} MiB held",
            **tally.figures,
        )

    # The plans have been read by now, which takes a process with a CUDA context of its own.
    with serving("--load", "on-demand", "--memory-budget", "900MiB") as server:
        tally = send_each(server.url, {"m0": plans["m0"]})
        with _neighbour(left_bytes=_WEIGHTS_BYTES * 5 // 2):
            tally += send_each(server.url, plans)
            tally += send_for(phase_s(findings, 4), server.url, plans, MIXED_SHAPES, 4)
        evictions = total(server, "model_evictions_total")
        findings.check(
            "a card that is fuller than the ledger",
            tally.is_all_right and evictions > 0,
            f"{tally}; {evictions} evictions",
            **tally.figures,
        )

        for loaded in server.memory()["models"]:
            control(server, "unload", loaded["model"])
            del plans[loaded["model"]]  # it stays out
        with _neighbour(left_bytes=0):
            tally = send_each(server.url, plans)
        findings.check("a full card gives 503", tally.outcomes.keys() == {"503"}, str(tally))
        time.sleep(_RETRY_S)
        tally = send_each(server.url, plans)
        findings.check("after the neighbour has left", tally.is_all_right, str(tally))


class _Meter:
    """The ledger and NVML, each as its growth since this was made."""

    def __init__(self, server):
        pynvml.nvmlInit()
        self._server = server
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(find_gpu(0).uuid)
        self._start = self._read()

    def _read(self):
        books = self._server.memory()["devices"][0]
        found = {
            "ledger_bytes": books["committed_bytes"],
            "nvml_device_bytes": pynvml.nvmlDeviceGetMemoryInfo(self._handle).used,
            "nvml_process_bytes": books.get("observed_bytes"),
        }
        return {name: value for name, value in found.items() if value is not None}

    def compare(self, findings, name):
        grown = {key: x - self._start[key] for key, x in self._read().items() if key in self._start}
        is_own = "nvml_process_bytes" in grown
        ledger_bytes = grown["ledger_bytes"]
        nvml_bytes = grown["nvml_process_bytes" if is_own else "nvml_device_bytes"]
        whose = "the server's use" if is_own else "the use by all processes"
        findings.check(
            name,
            abs(nvml_bytes - ledger_bytes)
            <= ledger_bytes * _LEDGER_TOLERANCE + _LEDGER_SLACK_BYTES,
            f"the ledger grew by {ledger_bytes / MIB:.0f} MiB, and {whose} by "
            f"{nvml_bytes / MIB:.0f} MiB",
            **grown,
        )


def ledger(findings):
    plans = {
        name: Plan(index, weights_bytes=65 * MIB, width=512)
        for index, name in enumerate(STRATEGIES)
    }
    plans["hidden"] = Plan(3, hidden_bytes=_HIDDEN_BYTES)
    for name, plan in plans.items():
        strategy = name if name in STRATEGIES else "user_managed"
        plan.write(Path("models"), name, strategy=strategy, options={"cuda_graphs": True})
    shapes, seconds = MIXED_SHAPES + [(2, 16)] * 40, phase_s(findings, 4)

    with serving("--load", "explicit") as server:
        # What the driver sets up once, for the first kernel and graph, belongs in the baseline.
        control(server, "load", "static")
        tally = send_for(seconds / 2, server.url, {"static": plans["static"]}, [(2, 16)], 8)
        control(server, "unload", "static")
        try:
            meter = _Meter(server)
        except pynvml.NVMLError as error:
            findings.skip("the ledger against NVML", f"NVML has no figures for this GPU: {error}")
            return
        for name in plans:
            control(server, "load", name)
        meter.compare(findings, "after loading")
        overheads = {x: server.memory(x)["by_kind"].get("overhead", 0) for x in plans}
        findings.check(
            "what a load takes outside the allocator",
            overheads["hidden"] >= _HIDDEN_BYTES * 0.9,
            f"a model that takes {_HIDDEN_BYTES // MIB} MiB so is charged "
            f"{overheads['hidden'] / MIB:.0f} MiB",
            **{f"{name}_bytes": size_bytes for name, size_bytes in overheads.items()},
        )
        tally += send_for(seconds, server.url, plans, shapes, 16)
        findings.check("answers", tally.is_all_right, str(tally))
        meter.compare(findings, "after traffic")
        for _ in range(10):
            control(server, "unload", "hidden")
            control(server, "load", "hidden")
        for name in plans:
            control(server, "unload", name)
        meter.compare(findings, "after ten reloads, and unloading")
