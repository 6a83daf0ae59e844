"""Times a model at load: on each profile, rows of a few sizes, alone and in a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from trtserve.backends.contract import Recipe
from trtserve.compiler import synthetic
from trtserve.compiler.validation import with_rows
from trtserve.errors import DeviceError, InvalidRequestError, OutOfMemoryError
from trtserve.profiler.trials import Stopwatch, TrialRunner
from trtserve.spec.costs import Timing, row_elements
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Array, InputShapes, Sample, TensorSpec

_AXIS_SIZES = (8, 32, 128, 512, 2048)
# These bound the time that it adds to a model's first load.
_LONG_RUN_NS = 20_000_000  # after one, no larger rows are timed
_BATCH_NS = 40_000_000
# A pair of runs is repeated this often, as far as the repeats fit in this time. A short run needs
# them most, since any disturbance is a large share of it.
_REPEATS = 3
_REPEATS_NS = 30_000_000
_SLOW_PAIR_NS = 1_000_000_000  # a pair that is quicker is repeated at least once
_TRIES = 3
_NEAR_FACTOR = 1.1  # rows that differ by less in size take about the same time

_Make = Callable[[Mapping[str, tuple[int, ...]]], dict[str, Array]]


def time_profiles(
    recipe: Recipe, samples: Sequence[Sample], open_max_rows: int, trials: TrialRunner
) -> tuple[tuple[Timing, ...], ...]:
    """Times each profile of a model that is batched. What can't be timed is left out."""
    specs = recipe.signature.required_inputs
    makers = synthetic.makers(specs, next(iter(samples), None))
    found: list[tuple[Timing, ...]] = []
    for index, profile in enumerate(recipe.profiles):
        rows = profile.row_range([spec.name for spec in specs], open_max_rows)
        ladder = list(_ladder(specs, profile))
        # On the CPU all profiles run the same kernels, so one's timings hold for the next.
        known = list(chain(*found)) if trials.runs_on_thread else []
        time_it = partial(_time_profile, trials, index, ladder, makers, rows, known)
        found.append(())
        # These are many runs, so a device that fails one now and then may spoil several tries.
        for _ in range(_TRIES if len(rows) > 1 else 0):
            with suppress(DeviceError):
                found[-1] = time_it()
                break
    return tuple(found)


def _time_profile(
    trials: TrialRunner,
    profile: int,
    ladder: Sequence[InputShapes],
    makers: Sequence[_Make],
    rows: range,
    known: Sequence[Timing],
) -> tuple[Timing, ...]:
    timings: list[Timing] = []
    with suppress(OutOfMemoryError, InvalidRequestError), trials.stopwatch(profile) as watch:
        for shapes in ladder:
            timing = _near(known, shapes) or _time(watch, makers, shapes, rows)
            if timing and timing not in timings:
                timings.append(timing)
            if timings and timings[-1].fixed_ns + timings[-1].row_ns > _LONG_RUN_NS:
                break
    return tuple(timings)


def _near(known: Sequence[Timing], shapes: InputShapes) -> Timing | None:
    """Returns a timing of rows of about this size, if there is one."""
    size = row_elements(shapes)
    near = (x for x in known if size / _NEAR_FACTOR <= x.row_elements <= size * _NEAR_FACTOR)
    return next(near, None)


def _ladder(specs: Sequence[TensorSpec], profile: Profile) -> Iterator[InputShapes]:
    """Yields ever larger rows to time. Every axis grows at once, as far as the profile lets it."""

    def shape(name: str, size: int) -> tuple[int, ...]:
        ranges = profile.ranges[name] or ()
        return tuple(min(max(size, each.min), each.max) if each else size for each in ranges)

    steps = (tuple((x.name, shape(x.name, size)) for x in specs) for size in _AXIS_SIZES)
    for shapes in dict.fromkeys(with_rows(each, 1) for each in steps):
        if row_elements(shapes) <= synthetic.MAX_ROW_ELEMENTS or profile.is_bounded(dict(shapes)):
            yield shapes


def _time(
    watch: Stopwatch, makers: Sequence[_Make], shapes: InputShapes, rows: range
) -> Timing | None:
    """Times rows of one size, on the first kind of input that the model takes."""
    for make in makers:
        with suppress(InvalidRequestError):
            return _time_on(watch, make, shapes, rows)
    return None


def _time_on(watch: Stopwatch, make: _Make, shapes: InputShapes, rows: range) -> Timing | None:
    def run_ns(count: int) -> int | None:
        if not watch.has_room(sizes := with_rows(shapes, count)):
            return None
        inputs = make(dict(sizes))
        # Otherwise that cost would fall on the larger run, and so be counted for each of its rows.
        if watch.shapes_cost_time and watch.run_ns(inputs) is None:
            return None
        return watch.run_ns(inputs)

    few = rows.start
    if not (few_ns := run_ns(few)):
        return None
    if watch.shapes_cost_time:  # then a context's first runs are slow too
        few_ns = run_ns(few) or few_ns
    many = min(few * max(_BATCH_NS // few_ns, 2), rows[-1])
    while many > few and not (many_ns := run_ns(many)):
        many //= 2
    if many <= few or not many_ns:
        return None
    # In turns, so that both see the same machine. Whatever disturbs a run only makes it longer.
    pair_ns = few_ns + many_ns
    repeats = _REPEATS if watch.shapes_cost_time else max(_REPEATS_NS // pair_ns, 1)
    for _ in range(min(repeats, _REPEATS, _SLOW_PAIR_NS // pair_ns)):
        few_ns = min(few_ns, run_ns(few) or few_ns)
        many_ns = min(many_ns, run_ns(many) or many_ns)
    row_ns = max(many_ns - few_ns, 0) // (many - few)
    return Timing(row_elements(shapes), max(few_ns - few * row_ns, 0), row_ns)
