"""A model on a device: its engine, contexts, accounts and queue."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trtserve.backends.contract import MAX_BLOCK_PADDING_BYTES, Context, Use
from trtserve.compiler import synthetic
from trtserve.compiler.samples import read_samples
from trtserve.compiler.validation import Fit, Fitter, Leeway
from trtserve.errors import DeviceFullError, InvalidRequestError, OutOfMemoryError
from trtserve.executor import shortcut
from trtserve.memory.budget import Block, Reservation, Reserve, Span
from trtserve.memory.ledger import Account, Kind
from trtserve.profiler.checks.batching import Batching
from trtserve.profiler.engine import LoadedEngine, with_reservation
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import RunNeeds
from trtserve.profiler.profile_run import run_synthetic
from trtserve.profiler.trials import Subject, TrialRunner
from trtserve.scheduler.batcher import RequestQueue
from trtserve.scheduler.contexts import ContextGroup, Slot
from trtserve.scheduler.footprint import Footprint, group_profiles
from trtserve.scheduler.requests import Batch
from trtserve.scheduler.stats import ModelStats
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Array, InputShapes, Sample

if TYPE_CHECKING:
    from trtserve.executor.executor import Device


class Model:
    """Owns the engine and its contexts. Once it serves, it changes under its device's lock."""

    def __init__(
        self,
        name: str,
        version: str,
        device: "Device",
        loaded: LoadedEngine,
        measured: Measured,
        footprint: Footprint,
        open_max_rows: int,
        stats: ModelStats,
    ) -> None:
        config = loaded.recipe.config
        context_count = config.contexts or device.info.stream_count
        self.name = name
        self.version = version
        self.device = device
        self.pinned = config.pinned
        self.frees_leases = config.options.force_dynamic_alloc
        self.first_run = loaded.first_run
        self.stats = stats
        self.engine = loaded.engine
        self.signature = loaded.recipe.signature
        self.view = loaded.recipe.view
        self.profiles = loaded.recipe.profiles
        self.needs = loaded.needs
        self.batching = measured.batching
        declared, verdict = loaded.recipe.padding, measured.padding
        self.padding = verdict.apply(declared) if declared and verdict else None
        self.max_output_bytes = loaded.recipe.max_output_bytes
        self.footprint = footprint
        self.wanted_run_bytes = footprint.run_bytes  # more, once traffic has asked for more
        self.account = loaded.account
        self.profile_accounts = [Account(self.account) for _ in self.profiles]
        self.takes_requests = True
        self.is_draining = False  # its batches no longer wait for company
        self.running_requests = 0
        self.may_take_shortcut = shortcut.may_ever_take(loaded)
        self.short_shapes: InputShapes | None = None  # of its last run, if that could have taken it
        self.used_ns = time.monotonic_ns()  # its load, or the last request that it took
        self.last_used_s: float | None = None  # its last run, in Unix time
        self.has_slow_setup = loaded.has_slow_setup
        self.is_suspect = False  # a request has failed on it, and the loader is to find out why
        self._loaded = loaded
        self._overhead: Block | None = None

        profile_bytes = [sizes.block_bytes for sizes in self.needs.sizes]
        # For each profile, the block that a context on it owns. A static one is for the largest
        # of all profiles, whichever it serves: that is TensorRT's rule.
        self.own_block_bytes = [
            {Strategy.STATIC: max(profile_bytes), Strategy.ON_PROFILE_CHANGE: size_bytes}.get(
                profile.strategy, 0
            )
            for profile, size_bytes in zip(self.profiles, profile_bytes, strict=True)
        ]
        groups: dict[int, ContextGroup] = {}
        for indexes in group_profiles(self.profiles):
            groups |= dict.fromkeys(indexes, self._new_group(indexes[0], context_count))
        self.groups = [groups[index] for index in range(len(self.profiles))]
        self._new_fitter = partial(
            Fitter, self.signature, self.profiles, profile_bytes, open_max_rows, self.view
        )
        # Whoever sets a delay has asked for full batches.
        self._leeway = Leeway(
            self.padding,
            self.batching.enabled,
            measured.timings or (),
            config.batching.max_delay_ns > 0,
            self.batching.max_rows,
        )
        self.fitter = self._new_fitter(self._leeway)
        self.queue = RequestQueue(config.queue, config.batching, self.fitter.choose_profile)

    @property
    def in_flight(self) -> int:
        return self.queue.depth + self.queue.retry_count + self.running_requests

    def fit(self, inputs: Mapping[str, Array]) -> Fit:
        """How a request would run. It shares a run with longer ones only where that is proven."""
        fit = self.fitter.fit(inputs)
        if not (fit.family and (padding := self.padding)):
            return fit
        is_tried = padding.max_length is None or fit.run_length <= padding.max_length
        if is_tried and padding.hides_padding(inputs, padding.at_length(fit.shapes, fit.length)):
            return fit
        return fit._replace(key=(fit.key, "never padded"), family=None)

    def stop_batching(self, reason: str) -> None:
        """Splitting rests on the same finding, so it stops too."""
        self.batching = Batching(False, reason)
        self.fitter = self._new_fitter(self._leeway._replace(splits=False))

    def is_as_loaded(self, slot: Slot) -> bool:
        """By what it really holds too: a library may keep a larger block than it was asked for."""
        if slot.load_block_bytes is None or slot.block_bytes != slot.load_block_bytes:
            return False
        if not (slot.context and slot.context.blocks):
            return True
        most_bytes = (
            slot.load_block_bytes + self.engine.context_state_bytes + MAX_BLOCK_PADDING_BYTES
        )
        return slot.held_bytes <= most_bytes

    def idle_slot(self, batch: Batch, stream: int) -> Slot | None:
        return self.groups[batch.profile].best_idle(batch.profile, stream, batch.shapes)

    def create_contexts(self, reserve: Reserve) -> None:
        for slot in self._slots_made_at_load:
            self._context_at_load(slot, reserve)

    def run_contexts(self, trials: TrialRunner, sample: Sample | None) -> None:
        """Runs each once before it serves, since a context's first run is slow and may fail."""
        recipe, runs = self._loaded.recipe, []
        for slot in self._slots_made_at_load:
            profile = self.profiles[slot.profile]
            shapes = synthetic.shapes_at(self.signature.required_inputs, profile, "opt")
            get = partial(self._context_at_load, slot, trials.reserve)
            subject = Subject(get, slot.close, profile.strategy is Strategy.USER_MANAGED)
            trials.query(slot.profile, shapes, subject)  # so that one pair of blocks serves all
            runs.append((slot, shapes, subject))
        for slot, shapes, subject in runs:
            with suppress(InvalidRequestError):  # the model may take no made-up input
                run_synthetic(recipe, trials, slot.profile, shapes, sample, subject)
            for block in subject.get().blocks:  # some may have come only with that run
                block.move_to(self.profile_accounts[slot.profile])

    def try_running(self, reserve: Reserve) -> None:
        """Runs each profile on a context of its own, beside the traffic.

        Raises if the device fails one, or has no memory even for the smallest.
        """
        needs = RunNeeds(self.needs.sizes, are_told=True)  # its own are the dispatcher's by now
        loaded, recipe = replace(self._loaded, needs=needs), self._loaded.recipe
        sample = min(read_samples(recipe), key=lambda each: each.size_bytes, default=None)
        indexes = sorted(range(len(self.profiles)), key=lambda x: needs.sizes[x].block_bytes)
        with TrialRunner(loaded, self.device.budget.ledger, reserve) as trials:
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

        For whoever has taken the slot, who needs no lock.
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
                slot.close()
                raise
            for block in slot.context.blocks:
                block.move_to(self.profile_accounts[profile])
        slot.profile = profile

    def close(self) -> None:
        with self.device.backend.stream():
            for group in dict.fromkeys(self.groups):
                for slot in group.slots:
                    slot.close()
            self.engine.close()
        overhead, self._overhead = self._overhead, None
        if overhead:
            overhead.free()

    @property
    def _slots_made_at_load(self) -> list[Slot]:
        slots = (slot for group in dict.fromkeys(self.groups) for slot in group.slots)
        return [slot for slot in slots if slot.load_block_bytes is not None]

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

    def _new_group(self, profile: int, count: int) -> ContextGroup:
        """They start on that profile.

        Of user-managed ones only the first is made at load, or where that is slow, as many as can
        run at once.
        """
        strategy = self.profiles[profile].strategy
        if strategy is Strategy.USER_MANAGED:  # for graphs, it gets further contexts
            made_count = min(count, self.device.info.stream_count) if self.has_slow_setup else 1
            sizes, use = [0 if index < made_count else None for index in range(count)], Use.PLAIN
        else:
            sizes = [self.own_block_bytes[profile]] * count
            use = Use.REPLAYING if self.engine.replays else Use.PLAIN
        slots = [Slot(profile, size_bytes, use) for size_bytes in sizes]
        return ContextGroup(strategy, slots, keeps_shapes=self.has_slow_setup)
