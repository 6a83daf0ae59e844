"""Which runs the event loop may make itself, since handing them to a stream takes as long.

Nothing can interrupt such a run, and nothing else is served meanwhile. So its time must be bounded
whatever values a caller sends: the model's time follows from its inputs' shapes, it takes and gives
no strings, and its last run had these shapes and was short.
"""

from trtserve.backends.contract import RunResult
from trtserve.profiler.engine import LoadedEngine
from trtserve.spec.profiles import Strategy

_MAX_RUN_NS = 250_000
_MAX_BYTES = 1 << 16


def may_ever_take(loaded: LoadedEngine) -> bool:
    recipe, signature = loaded.recipe, loaded.recipe.signature
    return (
        loaded.runs_on_thread
        and all(each.strategy is Strategy.USER_MANAGED for each in recipe.profiles)
        and not recipe.config.options.force_dynamic_alloc
        and recipe.file.is_timed_by_shapes
        and all(spec.datatype != "BYTES" for spec in (*signature.inputs, *signature.outputs))
    )


def is_short(result: RunResult, compute_ns: int) -> bool:
    return compute_ns < _MAX_RUN_NS and result.need.block_bytes + result.need.io_bytes < _MAX_BYTES
