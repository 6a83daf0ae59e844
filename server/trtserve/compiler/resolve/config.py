"""Resolves a model's config: adds the server's defaults, and refuses what the backend lacks."""

import logging
from dataclasses import replace

from trtserve.backends.contract import Capabilities, Description, ModelFile, Recipe
from trtserve.backends.support import review
from trtserve.compiler.edits.pooling import plan_embedding, text_output
from trtserve.compiler.edits.preprocess import with_preprocessing
from trtserve.compiler.resolve.classes import with_classes
from trtserve.compiler.resolve.images import with_images
from trtserve.compiler.resolve.io_mapping import Declarations
from trtserve.compiler.resolve.padding import resolve_padding, token_padding
from trtserve.compiler.resolve.ranges import (
    adopt_profiles,
    fix_shapes,
    gpu_profiles,
    name_axes,
    noting,
    prefer_profiles,
    resolve_profiles,
)
from trtserve.compiler.resolve.sequences import with_sequences
from trtserve.config.model import ModelConfig
from trtserve.config.options import BUILD_OPTIONS, EngineOptions
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, Fault, UnsupportedModelError
from trtserve.spec.profiles import Strategy

logger = logging.getLogger(__name__)

_IS_BUILT = "a plan is already built. Serve the ONNX file, or leave this out"


def require_options(
    capabilities: Capabilities, file: ModelFile, config: ModelConfig, server: ServerConfig
) -> None:
    """Refuses or logs each key of the model's own that has no effect here."""
    found = review(capabilities.options, {"options": config.options})
    faults = found.faults(capabilities.name)
    if file.is_prebuilt:
        faults += [(("options", name), _IS_BUILT) for name in _build_options(config.options)]
        if config.precision not in (None, "native"):
            faults.append((("precision",), _IS_BUILT))
    elif faults:
        with noting(faults):  # so that the config's other faults come with these
            as_served(file, config, server)
    if faults:
        raise UnsupportedModelError.at(*dict(faults).items())

    gpu_keys = config.gpu_keys if capabilities.device_kind == "cpu" else []
    if keys := found.not_applicable + gpu_keys:
        logger.info("%s: these don't apply on the CPU: %s", file.path, ", ".join(keys))
    if keys := found.automatic:
        logger.info(
            "%s: %s decides these itself: %s", file.path, capabilities.name, ", ".join(keys)
        )
    if file.is_prebuilt:
        keys = [f"options.{name}" for name in _build_options(server.options)]
        if server.device.precision_mode != "native" and config.precision is None:
            keys.append("device.precision_mode")
        if keys:
            logger.info("%s: the server's %s can't change a plan", file.path, ", ".join(keys))


def for_device(capabilities: Capabilities, file: ModelFile, config: ModelConfig) -> ModelConfig:
    """Puts `gpu_precision` and `gpu_profiles` into effect, if the model is built for a GPU."""
    if capabilities.device_kind != "cuda" or file.is_prebuilt:
        return config
    if config.gpu_precision and not config.precision:
        config = config.model_copy(update={"precision": config.gpu_precision})
    if config.gpu_profiles and not (config.profiles or config.learns_profiles):
        config = config.model_copy(update={"profiles": gpu_profiles(file.signature, config)})
    return config


def with_defaults(file: ModelFile, config: ModelConfig, server: ServerConfig) -> ModelConfig:
    """Lays a model's config over the server's defaults. From here on, `precision` is never None."""
    options = config.options.with_defaults(server.options)
    precision = config.precision or server.device.precision_mode
    if file.is_prebuilt:
        unset = {name: getattr(EngineOptions(), name) for name in BUILD_OPTIONS}
        options, precision = options.model_copy(update=unset), "native"
    update = {
        "options": options,
        "precision": precision,
        "plugins": tuple(dict.fromkeys((*server.plugins, *config.plugins))),
        "allow_host_code": config.allow_host_code or server.allow_host_code,
    }
    return config.model_copy(update=update)


def as_served(
    file: ModelFile, own: ModelConfig, server: ServerConfig, plan: Description | None = None
) -> Recipe:
    """Returns a model's recipe: its signature, profiles and view.

    A prebuilt `plan` brings the first two.
    """
    config, faults = with_defaults(file, own, server), _conflicts(own)
    options = config.options
    strategy = Strategy.USER_MANAGED if options.force_dynamic_alloc else server.strategy
    signature = plan.signature if plan else file.signature
    embedding, read_as_text = None, None
    with noting(faults):
        embedding, pooling = plan_embedding(signature, config, is_plan=bool(plan))
        read_as_text = pooling.target if pooling else text_output(signature, config)
        if pooling:
            signature = replace(signature, outputs=(*signature.outputs, pooling.target))
    declared = Declarations(signature, config, faults, is_plan=bool(plan))
    signature = with_preprocessing(signature, options.fuse_preprocess, faults)
    signature = name_axes(signature, config, faults)
    if plan:
        profiles = adopt_profiles(plan.ranges, config, strategy, faults)
    else:
        profiles = tuple(
            map(declared.narrow, resolve_profiles(signature, config, strategy, faults))
        )
    profiles = prefer_profiles(profiles, config, faults, is_plan=bool(plan))
    if options.const_shape and not faults:
        signature, profile = fix_shapes(signature, profiles)
        profiles = (profile,)
    if faults:
        raise ConfigError.at(*faults)
    file = replace(file, signature=signature)
    view = declared.view(file, profiles, server.device.batch_size)
    view = with_sequences(view, config, signature, faults)
    view = with_images(view, config, profiles, faults)
    if read_as_text:
        view = replace(view, text_output=read_as_text.name)
    with noting(faults):
        view = with_classes(view, file, config)
    padding = token_padding(signature) if config.text else None
    if pad := config.batching.pad:
        padding = resolve_padding(signature, pad, faults)
    if faults:
        raise ConfigError.at(*faults)
    config = config.model_copy(update={"max_batch_size": declared.max_batch_size})
    return Recipe(file, config, profiles, view, padding=padding, embedding=embedding)


def open_max_rows(config: ModelConfig, server: ServerConfig) -> int:
    """Returns the size of the largest batch, for profiles that set none."""
    size = config.max_batch_size
    return size if size and isinstance(size, int) else server.device.batch_size


def _build_options(options: EngineOptions) -> list[str]:
    defaults = EngineOptions()
    return [name for name in BUILD_OPTIONS if getattr(options, name) != getattr(defaults, name)]


def _conflicts(config: ModelConfig) -> list[Fault]:
    if config.learns_profiles and config.options.const_shape:
        return [(("options", "const_shape"), "needs one profile of one shape, not `auto`")]
    named = {config.strategy, *(each.strategy for each in config.profiles)}
    if config.options.force_dynamic_alloc and (others := named - {None, Strategy.USER_MANAGED}):
        text = f"conflicts with the strategy {others.pop()}, which keeps a block. Use user_managed"
        return [(("options", "force_dynamic_alloc"), text)]
    return []
