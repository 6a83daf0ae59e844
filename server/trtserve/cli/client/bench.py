"""`trtserve bench`: puts a running server under load, and measures it."""

import argparse
import asyncio
import json
import signal
import ssl
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter, process_time

from tqdm import tqdm

from trtserve.cli.client import report
from trtserve.cli.client.inputs import Inputs, parse_sources
from trtserve.cli.client.load import UNANSWERED, UNSENT, ClosedLoop, FixedRate, Load, http_request
from trtserve.cli.client.remote import LOAD_TIMEOUT_S, RemoteModel, encode_request, find_model
from trtserve.cli.client.report import Tally
from trtserve.cli.endpoint import Endpoint, Json, error_text
from trtserve.errors import TrtserveError

_DRAIN_S = 10  # for the last answers, after the run and its timeout
_POLL_S = 0.05
_MAX_LAG_MS = 10  # at p99, for the rate to count as kept
_SPARE_FILES = 64


def bench(arguments: argparse.Namespace, key: str | None) -> bool:
    """Runs the command, and returns False if Ctrl-C ended it. Raises if no request succeeded."""
    sources = parse_sources(arguments.samples, arguments.files, arguments.shapes)
    endpoint = Endpoint(arguments.url, key, is_direct=True)
    model = find_model(endpoint, arguments.model, arguments.model_version)
    inputs = sources.read(model)
    encoding = arguments.encoding or ("binary" if model.takes_binary else "json")
    loads = _loads(arguments, model, inputs, is_binary=encoding == "binary")
    _send_first(model, inputs, is_binary=encoding == "binary")

    runner = _Runner(model, arguments.warm_up_ns, arguments.duration_ns, arguments.timeout_ns)
    with runner.taking_interrupts():
        runs = runner.run_each(loads)
    result = {
        "model": model.name,
        "url": endpoint.url,
        "encoding": encoding,
        "inputs": _describe(inputs),
        "interrupted": runner.is_interrupted,
        "runs": runs,
    }
    print(json.dumps(result, indent=2) if arguments.json else report.describe(result))
    if arguments.json:
        for warning in filter(None, map(report.client_warning, runs)):
            print(warning, file=sys.stderr)
    if not (runner.is_interrupted or any(x["successes"] or x["requests_per_s"] for x in runs)):
        raise TrtserveError("no request succeeded")
    return not runner.is_interrupted


def _loads(
    arguments: argparse.Namespace, model: RemoteModel, inputs: Inputs, *, is_binary: bool
) -> list[Load]:
    endpoint = model.endpoint
    bodies = (
        encode_request(each, is_binary=is_binary, timeout_ns=arguments.timeout_ns)
        for each in inputs.as_sent(is_binary=is_binary)
    )
    requests = [http_request(endpoint, f"{model.path}/infer", body) for body in bodies]
    tls = ssl.create_default_context() if endpoint.is_tls else None
    if arguments.rate:
        bound = _allow_connections(arguments.max_connections)
        return [FixedRate(endpoint, requests, tls, rate, bound) for rate in arguments.rate]
    if (allowed := _allow_connections(wanted := max(arguments.connections))) < wanted:
        raise TrtserveError(
            f"--connections: this process can open {allowed}, not {wanted}. Raise `ulimit -n`"
        )
    return [ClosedLoop(endpoint, requests, tls, count) for count in arguments.connections]


def _allow_connections(count: int) -> int:
    """Raises the limit on open files as far as it needs and may. Returns how many that allows."""
    if sys.platform == "win32":
        return count
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return count
    with suppress(ValueError, OSError):
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        soft = limit
    return max(soft - _SPARE_FILES, 1)


def _send_first(model: RemoteModel, inputs: Inputs, *, is_binary: bool) -> None:
    """Sends one request ahead, to wait for a model that loads on demand and to catch bad inputs."""
    first = inputs.as_sent(is_binary=is_binary)[0]
    body = encode_request(first, is_binary=is_binary, timeout_ns=None)
    answer = model.endpoint.call(f"{model.path}/infer", *body, timeout_s=LOAD_TIMEOUT_S)
    if inputs.synthetic and answer.status in (400, 413, 422):
        raise TrtserveError(
            f"the server answers {answer.status}: {error_text(answer.body)}{inputs.advice}"
        )


def _describe(inputs: Inputs) -> str:
    if len(inputs.requests) > 1:
        return f"{len(inputs.requests)} samples"
    return ", ".join(
        f"{name} {list(array.shape)}{' (made up)' * (name in inputs.synthetic)}"
        for name, array in inputs.requests[0].items()
    )


class _Runner:
    def __init__(
        self, model: RemoteModel, warm_up_ns: int, duration_ns: int, timeout_ns: int | None
    ) -> None:
        self.is_interrupted = False
        self._model = model
        self._warm_up_s, self._duration_s = warm_up_ns / 1e9, duration_ns / 1e9
        self._timeout_s = timeout_ns / 1e9 if timeout_ns else None

    @contextmanager
    def taking_interrupts(self) -> Iterator[None]:
        """Handles Ctrl-C: the first ends the measuring, and a second one the process."""

        def interrupt(*_: object) -> None:
            self.is_interrupted = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        earlier = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)

    def run_each(self, loads: Sequence[Load]) -> list[Json]:
        if sys.platform == "win32":
            from asyncio import run
        else:
            from uvloop import run
        runs = (run(self._run(load)) for load in loads if not self.is_interrupted)
        return [each for each in runs if each]

    async def _run(self, load: Load) -> Json | None:
        """Makes one run, and returns its figures, or None if it was interrupted in its warm-up."""
        bar = tqdm(
            total=self._warm_up_s + self._duration_s,
            desc=report.title(_setting(load)),
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s",
            leave=False,
            disable=None,
        )
        now_s = perf_counter()
        start_s = now_s + self._warm_up_s
        tally = Tally(start_s, start_s + self._duration_s, self._timeout_s)

        async def wait_until(moment_s: float) -> None:
            while not self.is_interrupted and (left_s := moment_s - perf_counter()) > 0:
                bar.update(max(moment_s - left_s - now_s - bar.n, 0))
                await asyncio.sleep(min(left_s, _POLL_S))

        load.start(now_s, tally)
        try:
            with bar:
                await wait_until(tally.start_s)
                if self.is_interrupted:
                    return None
                before = asyncio.create_task(asyncio.to_thread(self._model.rows_and_runs))
                cpu_start_s = process_time()
                await wait_until(tally.end_s)
                tally.end_s = min(tally.end_s, perf_counter())
                cpu_share = (process_time() - cpu_start_s) / (perf_counter() - tally.start_s)
                load.stop_sending()
                await self._drain(load)
        finally:
            await load.close()
        figures = _setting(load) | tally.figures() | {"client_cpu_share": round(cpu_share, 3)}
        if isinstance(load, FixedRate):
            figures |= _sending_figures(load)
        return figures | self._server_figures(await before)

    async def _drain(self, load: Load) -> None:
        wait_s = _DRAIN_S + (self._timeout_s or 0)
        deadline_s = perf_counter() + wait_s
        while load.unanswered and not self.is_interrupted and perf_counter() < deadline_s:
            await asyncio.sleep(_POLL_S)
        for due_s in [] if self.is_interrupted else load.unanswered:
            counted_s = max(due_s, load.tally.start_s)  # it has hung through the whole window
            load.tally.add_failure(counted_s, UNANSWERED, f"no answer {wait_s:g} s after the run")

    def _server_figures(self, before: tuple[int, int] | None) -> Json:
        figures: Json = {}
        if before and (after := self._model.rows_and_runs()) and after[1] > before[1]:
            figures["mean_batch_rows"] = round((after[0] - before[0]) / (after[1] - before[1]), 3)
        if memory := self._model.peak_memory():
            figures["memory"] = memory
        return figures


def _setting(load: Load) -> Json:
    if isinstance(load, FixedRate):
        return {"offered_per_s": load.rate_per_s}
    assert isinstance(load, ClosedLoop)
    return {"connections": load.count}


def _sending_figures(load: FixedRate) -> Json:
    figures = load.tally.sending_figures()
    is_prompt = (figures["send_lag_ms"]["p99"] or 0) <= _MAX_LAG_MS
    return figures | {
        "connections": load.most_connections,
        "lacked_connections": load.has_lacked_connections,
        "kept_rate": is_prompt and not load.tally.has_failed_as(UNSENT),
    }
