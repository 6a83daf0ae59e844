"""Triton's statistics extension. perf_analyzer needs every key that is here."""

from contextlib import suppress

from pydantic import BaseModel, Field

from trtserve.errors import InvalidRequestError, NotFoundError, TrtserveError, UnavailableError
from trtserve.executor.stats import RunTimes
from trtserve.protocol.json_data import show
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable


class Duration(BaseModel):
    count: int = 0
    ns: int = 0


class RunStatistics(BaseModel):
    compute_input: Duration = Field(description="Getting a context and its memory.")
    compute_infer: Duration = Field(description="The run, with its copies.")
    compute_output: Duration = Field(description="Splitting the outputs among the requests.")


class BatchStatistics(RunStatistics):
    batch_size: int


class RequestStatistics(RunStatistics):
    success: Duration
    fail: Duration
    queue: Duration
    cache_hit: Duration = Field(default=Duration(), description="There is no response cache.")
    cache_miss: Duration = Duration()


class MemoryUsage(BaseModel):
    type: str
    id: int
    byte_size: int


class ModelStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Unix time, in milliseconds.")
    inference_count: int = Field(description="Rows.")
    execution_count: int
    inference_stats: RequestStatistics
    response_stats: dict[str, Duration] = Field(default={}, description="For streaming models.")
    batch_stats: list[BatchStatistics]
    memory_usage: list[MemoryUsage]


class Statistics(BaseModel):
    model_stats: list[ModelStatistics]


def all_statistics(repository: Repository) -> Statistics:
    found = []
    for name in sorted(repository.servables):
        with suppress(TrtserveError):
            found += model_statistics(repository, name, None).model_stats
    return Statistics(model_stats=found)


def model_statistics(repository: Repository, name: str, version: str | None) -> Statistics:
    try:
        servable, _ = repository.find_available(name, version)
    except (NotFoundError, UnavailableError):
        raise _not_available(repository.servables.get(name), name, version) from None
    versions = [version] if version else servable.sources
    return Statistics(model_stats=[_of_version(servable, each) for each in versions])


def _not_available(
    servable: Servable | None, name: str, version: str | None
) -> InvalidRequestError:
    """Returns the refusal in Triton's words, which clients match on."""
    if version and servable and servable.is_in_service:
        return InvalidRequestError(
            f"requested model version is not available for model {show(name)}: got {show(version)}"
        )
    return InvalidRequestError(f"requested model {show(name)} is not available")


def _of_version(servable: Servable, version: str) -> ModelStatistics:
    stats = servable.stats_of(version)
    success_count = stats.outcomes["success"]
    return ModelStatistics(
        name=servable.name,
        version=version,
        last_inference=int((stats.last_run_s or 0) * 1000),
        inference_count=stats.batch_rows.total,
        execution_count=sum(stats.batch_rows.counts),
        inference_stats=RequestStatistics(
            success=Duration(count=success_count, ns=stats.request_ns.total),
            fail=Duration(count=stats.failure_count, ns=stats.failed_ns),
            queue=Duration(count=success_count, ns=stats.queue_ns.total),
            **_steps(stats.request_times),
        ),
        batch_stats=[
            BatchStatistics(batch_size=rows, **_steps(times))
            for rows, times in sorted(stats.batch_times.copy().items())
        ],
        memory_usage=[
            MemoryUsage(
                type="CPU" if model.device_info.ordinal is None else "GPU",
                id=model.device_info.ordinal or 0,
                byte_size=model.account.committed.now,
            )
            for model in servable.instances
            if model.version == version
        ],
    )


def _steps(times: RunTimes) -> dict[str, Duration]:
    return {
        "compute_input": Duration(count=times.count, ns=times.input_ns),
        "compute_infer": Duration(count=times.count, ns=times.infer_ns),
        "compute_output": Duration(count=times.count, ns=times.output_ns),
    }
