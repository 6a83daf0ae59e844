"""Models and profiles as tables, for the start-up summary and for `check`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from trtserve.cli.tables import table
from trtserve.compiler.compile import CompiledModel
from trtserve.executor.declared import DeclaredInstance
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.instance import ModelInstance
from trtserve.observability.memory_report import ModelMemory, memory_report
from trtserve.repository.repository import Repository
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Signature
from trtserve.units import format_size

logger = logging.getLogger(__name__)


def log_listening(devices: Sequence[DeviceExecutor], addresses: Mapping[str, str]) -> None:
    described = (
        f"{each.backend.capabilities.name} {each.backend.capabilities.version} on {each.info.id} "
        f"(streams: {each.info.stream_count})"
        for each in devices
    )
    logger.info(
        "listening on %s, with %s",
        _listed(addresses),
        ", ".join(described),
        extra={"fields": addresses},
    )


def _listed(addresses: Mapping[str, str]) -> str:
    notes = {"url": "", "grpc": " for gRPC", "metrics_url": " for metrics"}
    return ", ".join(addresses[key] + note for key, note in notes.items() if key in addresses)


def log_summary(repository: Repository, addresses: Mapping[str, str]) -> None:
    report, config = memory_report(repository), repository.config
    for memory in report.models:
        if model := repository.servables[memory.model].loaded(memory.version):
            fields = asdict(memory) | {"batching": asdict(model.batching)}
            if isinstance(model, ModelInstance):
                text = _describe_model(model, memory)
            else:
                text = _describe_declared(model, memory)
            logger.info("%s", text, extra={"fields": fields})
    if config.load != "all":
        when = "its first request" if config.load == "on-demand" else "its load call"
        logger.info("found %d models; each loads at %s", len(repository.servables), when)
    for device in report.devices:
        logger.info(
            "device %s: %s committed, of a budget of %s",
            device.device,
            format_size(device.committed_bytes),
            format_size(device.budget_bytes),
            extra={"fields": {"device": device.device, "budget_bytes": device.budget_bytes}},
        )
    if reason := repository.why_not_ready:
        logger.warning("serving, but not ready: %s", reason, extra={"fields": addresses})
    else:
        hint = " (its status page; see also /docs and /metrics)" * ("url" in addresses)
        where = addresses.get("url") or addresses["grpc"]
        logger.info("ready at %s%s", where, hint, extra={"fields": addresses})


def describe_precision(model: CompiledModel) -> str:
    """Returns a line on a model's precision, or nothing if its config leaves that alone."""
    if model.check and model.check.deviation:
        found = f"checked on {model.check.inputs}, {model.check.deviation.detail}"
        return f"    precision {model.precision}: on the CPU, {found}\n"
    return "    precision native\n" * (model.recipe.config.precision != "native")


def describe_ranges(signature: Signature, profile: Profile) -> str:
    """Describes a profile's ranges. Inputs with the same ones are listed together."""
    names: dict[str, list[str]] = {}
    for spec in signature.required_inputs:
        names.setdefault(profile.describe(spec.name), []).append(spec.name)
    if len(names) == 1:
        return next(iter(names))
    return "; ".join(f"{', '.join(inputs)} {ranges}" for ranges, inputs in names.items())


def _describe_declared(model: DeclaredInstance, memory: ModelMemory) -> str:
    lead, config = f"model '{model.name}' version {memory.version}", model.declared.config
    if config.ensemble:
        return f"{lead}: an ensemble of {', '.join(config.step_models)}"
    used_bytes = sum(each.resident_bytes for each in memory.processes or ())
    declared = format_size(config.memory_bytes) if config.memory_bytes else "no memory"
    return (
        f"{lead} on {memory.device}: {config.backend}, in {config.instances} "
        f"process{'es' * (config.instances > 1)} with {format_size(used_bytes)} resident and "
        f"{declared} declared; batching is {'on' if model.batching.enabled else 'off'}: "
        f"{model.batching.reason}"
    )


def _describe_model(model: ModelInstance, memory: ModelMemory) -> str:
    rows = [("profile", "strategy", "input shapes", "largest run", "held now")]
    rows += [
        (
            profile.name,
            profile.strategy,
            describe_ranges(model.signature, profile),
            format_size(each.activation_bytes) if each.activation_bytes else "learned from traffic",
            format_size(each.committed_bytes),
        )
        for profile, each in zip(model.profiles, memory.profiles, strict=True)
    ]
    padding = f"; pads along {model.padding.axis}" if model.padding else ""
    return (
        f"model '{model.name}' version {memory.version} on {memory.device}: "
        f"{format_size(memory.weights_bytes)} of weights; "
        f"batching is {'on' if model.batching.enabled else 'off'}: "
        f"{model.batching.reason}{padding}\n{table(rows)}"
    )
