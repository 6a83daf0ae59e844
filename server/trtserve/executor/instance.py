"""A model instance: one version of a model, loaded on one device."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from trtserve.backends.contract import Backend, Context
from trtserve.compiler import synthetic
from trtserve.compiler.samples import read_samples
from trtserve.compiler.validation import Fit, Fitter, Leeway
from trtserve.errors import DeviceFullError, InvalidRequestError, OutOfMemoryError
from trtserve.executor.stats import ModelStats
from trtserve.memory.budget import Block, Reservation, Reserve, Span
from trtserve.memory.ledger import Kind, Ledger
from trtserve.profiler.checks.batching import Batching
from trtserve.profiler.engine import LoadedEngine, with_reservation
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import RunNeeds
from trtserve.profiler.profile_run import run_synthetic
from trtserve.profiler.trials import Subject, TrialRunner
from trtserve.scheduler.footprint import Footprint
from trtserve.scheduler.model import ScheduledModel, Slot
from trtserve.scheduler.requests import Batch
from trtserve.scheduler.timings import TrafficTimings
from trtserve.spec.messages import Split
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Array, InputShapes, Sample


class ModelInstance(ScheduledModel):
    """A loaded engine, with its queue and its contexts. It makes and closes those contexts."""

    holds_memory = True

    def __init__(
        self,
        name: str,
        version: str,
        revision: int,
        backend: Backend,
        loaded: LoadedEngine,
        measured: Measured,
        footprint: Footprint,
        open_max_rows: int,
        stats: ModelStats,
    ) -> None:
        recipe, config = loaded.recipe, loaded.recipe.config
        self.version = version
        self.revision = revision
        self.lineage = revision  # which its loader sets, where a rebuild needn't change it
        self.device_info = backend.device
        self.engine = loaded.engine
        self.signature = recipe.signature
        self.view = recipe.view
        self.pinned = config.pinned
        self.first_run = loaded.first_run
        self.stats = stats
        self.batching = measured.batching
        declared, verdict = recipe.padding, measured.padding
        self.padding = verdict.apply(declared) if declared and verdict else None
        self.footprint = footprint
        self.wanted_run_bytes = footprint.run_bytes  # more, once traffic has asked for more
        self.takes_requests = True
        has_strings = any(each.datatype == "BYTES" for each in self.signature.inputs)
        self.is_sized_by_shapes = recipe.file.is_timed_by_shapes and not has_strings
        self.may_run_inline = _may_run_inline(loaded)
        self.short_shapes: InputShapes | None = None  # of its last run, if that was very short
        self.last_used_s: float | None = None  # its last run, in Unix time
        self.is_suspect = False  # a request has failed on it, and the repository is to find out why
        self._backend = backend
        self._loaded = loaded
        self._overhead: Block | None = None

        profile_bytes = [sizes.block_bytes for sizes in loaded.needs.sizes]
        self._new_fitter = partial(
            Fitter, self.signature, recipe.profiles, profile_bytes, open_max_rows
        )
        # Whoever sets a delay has asked for full batches.
        self._leeway = Leeway(
            self.padding,
            self.batching.enabled,
            measured.timings or (),
            config.batching.max_delay_ns > 0,
            self.batching.max_rows,
        )
        self.fitter = self._new_fitter(self.view, self._leeway)
        self._traffic_timings = TrafficTimings(self._leeway.timings)
        self._slice_fitter: Fitter | None = None  # which few models ever need
        super().__init__(
            name,
            config,
            recipe.profiles,
            loaded.engine,
            loaded.needs,
            loaded.account,
            self.fitter.choose_profile,
            stream_count=backend.device.stream_count,
            has_slow_setup=loaded.has_slow_setup,
        )
        self.merges_requests, self.used_ns = self.batching.enabled, time.monotonic_ns()

    def fit(self, inputs: Mapping[str, Array]) -> Fit:
        """Validates a request. It may share a run with longer ones only where that is proven."""
        fit = self.fitter.fit(inputs)
        if not (fit.family and (padding := self.padding)):
            return fit
        is_tried = padding.max_length is None or fit.run_length <= padding.max_length
        if is_tried and padding.hides_padding(inputs, padding.at_length(fit.shapes, fit.length)):
            return fit
        return fit._replace(key=(fit.key, "never padded"), family=None)

    def split(self, whole: Fit, arrived_ns: int) -> Split:
        """Says how to slice a request that has more rows than any profile holds."""
        last = self.fitter.piece(whole, whole.rows % whole.piece_rows or whole.piece_rows)
        return Split(whole.shapes, whole.piece_rows, last.rows, self.revision, arrived_ns)

    def fit_slice(self, inputs: Mapping[str, Array]) -> Fit:
        """Validates a slice, which has the model's own shapes and always runs alone."""
        if self._slice_fitter is None:
            self._slice_fitter = self._new_fitter(None, Leeway(self.padding))
        fit = self._slice_fitter.fit(inputs)
        return fit._replace(key=fit.shapes, max_rows=0)

    def stop_batching(self, reason: str) -> None:
        """Turns batching off. Splitting rests on the same finding, so it stops too."""
        self.batching, self.merges_requests = Batching(False, reason), False
        self._revise(splits=False)

    def note_time(self, batch: Batch, run_ns: int) -> None:
        """Revises its timings, by runs that others were waiting behind. Under the device's lock.

        Only then is there a choice of batches, and a lone run may have had more cores.
        """
        if not (self.queue.depth and self.merges_requests):
            return
        if timings := self._traffic_timings.record(batch.profile, batch.shapes, batch.rows, run_ns):
            self._revise(timings=timings)

    def create_contexts(self, reserve: Reserve) -> None:
        for slot in self._slots_made_at_load:
            self._context_at_load(slot, reserve)

    def run_contexts(self, trials: TrialRunner, sample: Sample | None) -> None:
        """Runs each context once before it serves, since a first run is slow and may fail."""
        recipe, runs = self._loaded.recipe, []
        for slot in self._slots_made_at_load:
            profile = self.profiles[slot.profile]
            shapes = synthetic.shapes_at(self.signature.required_inputs, profile, "opt")
            get = partial(self._context_at_load, slot, trials.reserve)
            is_leased = profile.strategy is Strategy.USER_MANAGED
            subject = Subject(get, partial(close_context, slot), is_leased)
            trials.query(slot.profile, shapes, subject)  # so that one pair of blocks serves all
            runs.append((slot, shapes, subject))
        for slot, shapes, subject in runs:
            with suppress(InvalidRequestError):  # the model may take no synthetic input
                run_synthetic(recipe, trials, slot.profile, shapes, sample, subject)
            for block in subject.get().blocks:  # some may have come only with that run
                block.move_to(self.profile_accounts[slot.profile])

    def try_running(self, ledger: Ledger, reserve: Reserve) -> None:
        """Runs each profile on a context of its own, beside the traffic.

        Raises if the device fails one, or has no memory even for the smallest.
        """
        needs = RunNeeds(self.needs.sizes, are_told=True)  # its own are the scheduler's by now
        loaded, recipe = replace(self._loaded, needs=needs), self._loaded.recipe
        sample = min(read_samples(recipe), key=lambda each: each.size_bytes, default=None)
        indexes = sorted(range(len(self.profiles)), key=lambda x: needs.sizes[x].block_bytes)
        with TrialRunner(loaded, ledger, reserve) as trials:
            for index in indexes:
                shapes = synthetic.shapes_at(
                    self.signature.required_inputs, self.profiles[index], "opt"
                )
                excused = (DeviceFullError, OutOfMemoryError) if index != indexes[0] else ()
                with suppress(InvalidRequestError, *excused):
                    run_synthetic(recipe, trials, index, shapes, sample)

    def charge_overhead(self, reservation: Reservation, size_bytes: int) -> None:
        self._overhead = reservation.adopt(size_bytes, Kind.OVERHEAD)
        self.footprint = replace(self.footprint, overhead_bytes=size_bytes)

    def prepare(self, slot: Slot, profile: int, block_bytes: int, reservation: Reservation) -> None:
        """Gives the slot a context that is on the profile, with a block of its own of that size.

        It is for whoever has taken the slot, who needs no lock.
        """
        if slot.context is None:
            strategy = self.profiles[profile].strategy
            slot.context = self.engine.create_context(
                strategy, profile, block_bytes, reservation, slot.use
            )
        elif slot.profile != profile or slot.context.block_bytes != block_bytes:
            try:
                slot.context.select_profile(profile, block_bytes, reservation)
            except BaseException:
                close_context(slot)
                raise
            for block in slot.context.blocks:
                block.move_to(self.profile_accounts[profile])
        slot.profile = profile

    def close(self) -> None:
        with self._backend.stream():
            for slot in self.slots:
                close_context(slot)
            self.engine.close()
        overhead, self._overhead = self._overhead, None
        if overhead:
            overhead.free()

    def _revise(self, **changes: Any) -> None:
        self._leeway = self._leeway._replace(**changes)
        self.fitter = self._new_fitter(self.view, self._leeway)

    @property
    def _slots_made_at_load(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.load_block_bytes is not None]

    def _context_at_load(self, slot: Slot, reserve: Reserve) -> Context:
        if slot.context is None:
            profile, block_bytes = self.profiles[slot.profile], slot.load_block_bytes or 0
            with_reservation(
                partial(self.prepare, slot, slot.profile, block_bytes),
                partial(reserve, span=Span.RUN),
                self.profile_accounts[slot.profile],
                f"a {profile.strategy} context for profile '{profile.name}'",
                block_bytes + self.engine.creation_bytes(profile.strategy, slot.profile),
            )
        assert slot.context is not None
        return slot.context


def close_context(slot: Slot) -> None:
    if context := slot.detach():
        context.close()


def _may_run_inline(loaded: LoadedEngine) -> bool:
    """Says whether the event loop may ever make this model's runs itself, to spare a hand-over.

    Nothing can interrupt such a run, and nothing else is served meanwhile. So its time must follow
    from its inputs' shapes, whatever values a caller sends.
    """
    recipe, signature = loaded.recipe, loaded.recipe.signature
    return (
        loaded.runs_on_thread
        and all(each.strategy is Strategy.USER_MANAGED for each in recipe.profiles)
        and not recipe.config.options.force_dynamic_alloc
        and recipe.file.is_timed_by_shapes
        and all(spec.datatype != "BYTES" for spec in (*signature.inputs, *signature.outputs))
    )
