"""What loading a model has shown. It is kept beside the compiled model, for later loads."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from trtserve import __version__
from trtserve.backends.contract import DeviceInfo
from trtserve.compiler.cache.store import key_of
from trtserve.compiler.compile import CompiledModel
from trtserve.compiler.precision.accuracy import Deviation
from trtserve.locks import replace_if_writable
from trtserve.profiler.checks.batching import Batching
from trtserve.profiler.checks.padding import PaddingVerdict
from trtserve.profiler.coverage import Coverage, optional_inputs_to_run
from trtserve.profiler.needs import ProfileSizes
from trtserve.spec.costs import Timing

# Raise it when the fields or the trials change. Older files are then passed over, not misread.
_METHOD_VERSION = 4
# These change what a load finds, and not what is compiled.
_MEASURED_OPTIONS = {
    "weight_preprocess",
    "fake_next_exec",
    "var_sanity_check_first_run",
    "force_output_dynamic_alloc",
    "force_output_use_user_specified_memory",
}


@dataclass(frozen=True)
class Measured:
    weights_bytes: int
    state_bytes: int  # of each context, besides its block
    profiles: tuple[ProfileSizes, ...]
    batching: Batching
    warnings: tuple[str, ...]
    deviation: Deviation | None = None  # on this device, if its answers are checked
    padding: PaddingVerdict | None = None  # if it declares any
    timings: tuple[tuple[Timing, ...], ...] | None = None  # by profile. None: not yet taken
    coverage: tuple[Coverage, ...] = ()  # by profile. Older files have none.

    def coverage_of(self, profile: int) -> Coverage:
        return self.coverage[profile] if self.coverage else Coverage()


_ADAPTER = TypeAdapter(Measured)


def measured_path(compiled: CompiledModel, device: DeviceInfo, open_max_rows: int) -> Path:
    recipe = compiled.recipe
    conditions = [
        _METHOD_VERSION,
        __version__,
        device.name,
        [(profile.name, profile.ranges) for profile in recipe.profiles],
        [spec.is_shape for spec in recipe.signature.inputs],
        recipe.config.batching.enabled,
        recipe.config.weight_streaming,
        recipe.config.options.model_dump(include=_MEASURED_OPTIONS),
        compiled.check and compiled.check.cases.parent.name,
        open_max_rows,
    ]
    if recipe.config.max_batch_size is not None:  # only then, so that stored names stay valid
        conditions.append(recipe.config.max_batch_size)
    if recipe.config.batching.pad:
        conditions.append(recipe.config.batching.pad.model_dump())
    if recipe.padding:
        conditions.append([recipe.padding.input_axes, recipe.padding.output_axes])
    if recipe.config.samples and (recipe.file.sizing_inputs or recipe.file.is_prebuilt):
        conditions.append(["every sample", [repr(each) for each in recipe.config.warmup]])
    if any(optional_inputs_to_run(recipe, profile) for profile in recipe.profiles):
        conditions.append("optional inputs")
    if device.thread_count > 1 and "Conv" in recipe.file.operators:
        conditions.append(["threads", device.thread_count])  # it takes a buffer for each
    digest = key_of(compiled.sample_digests, json.dumps(conditions))[:16]
    return compiled.folder.parent / f"measured-{digest}.json"


def read_measured(path: Path) -> Measured | None:
    """Reads the stored findings, or returns None if they are absent, damaged or incomplete."""
    try:
        measured = _ADAPTER.validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None
    # In an older file, only a warning tells that a profile's largest shapes have failed.
    has_failed = any("at its largest shapes" in each for each in measured.warnings)
    return None if has_failed and not measured.coverage else measured


def write_measured(path: Path, measured: Measured) -> None:
    replace_if_writable(path, _ADAPTER.dump_json(measured, indent=1))
