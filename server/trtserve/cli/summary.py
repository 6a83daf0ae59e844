"""Models and profiles as tables, for the start-up summary and for `check`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

from trtserve.profiles import Profile
from trtserve.repository.memory_report import ModelMemory, memory_report
from trtserve.repository.repository import Repository
from trtserve.scheduling.model import Model
from trtserve.tensors import Signature
from trtserve.units import format_size

logger = logging.getLogger(__name__)


def log_summary(repository: Repository, url: str) -> None:
    report = memory_report(repository)
    for memory in report.models:
        model = repository.entries[memory.model].ready_model(None)
        fields = asdict(memory) | {"batching": asdict(model.batching)}
        logger.info("%s", _describe_model(model, memory), extra={"fields": fields})
    for device in report.devices:
        logger.info(
            "device %s: %s committed, of a budget of %s",
            device.device,
            format_size(device.committed_bytes),
            format_size(device.budget_bytes),
            extra={"fields": {"device": device.device, "budget_bytes": device.budget_bytes}},
        )
    logger.info(
        "ready at %s (see /docs, /metrics, /v2/memory)", url, extra={"fields": {"url": url}}
    )


def describe_ranges(signature: Signature, profile: Profile) -> str:
    """Inputs with the same ranges are listed together."""
    names: dict[str, list[str]] = {}
    for spec in signature.required_inputs:
        names.setdefault(profile.describe(spec.name), []).append(spec.name)
    if len(names) == 1:
        return next(iter(names))
    return "; ".join(f"{', '.join(inputs)} {ranges}" for ranges, inputs in names.items())


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(f"    {line}" for line in lines)


def _describe_model(model: Model, memory: ModelMemory) -> str:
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
    return (
        f"model '{model.name}' version {memory.version}: {format_size(memory.weights_bytes)} of "
        f"weights; batching is {'on' if model.batching.enabled else 'off'}: "
        f"{model.batching.reason}\n{table(rows)}"
    )
