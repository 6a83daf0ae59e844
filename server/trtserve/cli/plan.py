"""`trtserve plan`: whether the models fit, and what each strategy would cost."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trtserve.backends.selection import open_backends
from trtserve.cli.tables import bar, table
from trtserve.cli.verdict import verdict
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.catalog import are_all_onnx
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.planning import make_plans
from trtserve.repository.plans import ModelPlan, Plan, ProfilePlan, fits_together
from trtserve.spec.profiles import Strategy
from trtserve.units import format_size


def plan(sources: Sequence[ModelSource], config: ServerConfig, as_json: bool) -> bool:
    """Prints the plan. Returns False only if the models are known not to fit."""
    if not sources:
        raise ConfigError("there is nothing to plan: the sources hold no models")
    configs = [each.config for each in sources]
    with open_backends(config, configs, needs_builder=are_all_onnx(sources)) as backends:
        plans = make_plans(sources, config, backends)
    fits = fits_together(plans)
    verdicts = [verdict(each, is_one_of_several=len(plans) > 1) for each in plans]
    # Those of the devices that decide the answer.
    overall = "\n\n".join(x for x, each in zip(verdicts, plans, strict=True) if each.fits is fits)
    if as_json:
        pairs = zip(plans, verdicts, strict=True)
        bodies = [asdict(x) | {"recommendation": y} for x, y in pairs]
        print(
            json.dumps(bodies[0] if len(plans) == 1 else _together(bodies, fits, overall), indent=2)
        )
        return fits is not False
    # Figures that leave something out must not be read before that is said.
    parts = [overall] if fits is None else []
    for each, own in zip(plans, verdicts, strict=True):
        is_said = fits is None and each.fits is None
        parts.append(_describe(each) if is_said else f"{_describe(each)}\n\n{own}")
    print(*parts, sep="\n\n\n")
    return fits is not False


def _together(plans: list[dict[str, Any]], fits: bool | None, overall: str) -> dict[str, Any]:
    """Adds up several devices' plans, and lists each one under `devices`."""
    return {
        "fits": fits,
        **{key: sum(each[key] for each in plans) for key in ("budget_bytes", "total_bytes")},
        "by_strategy": {key: sum(each["by_strategy"][key] for each in plans) for key in Strategy},
        "models": [model for each in plans for model in each["models"]],
        **{
            key: [x | {"device": each["device"]} for each in plans for x in each[key]]
            for key in ("pipelines", "unknowns")
        },
        "recommendation": overall,
        "devices": plans,
    }


def _describe(plan: Plan) -> str:
    rows: list[tuple[str, ...]] = [
        (
            "model",
            "weights",
            "contexts",
            "overhead",
            "profile",
            "strategy",
            "activation",
            "I/O",
            "optimal batch",
        )
    ]
    for model in plan.models:
        name = model.model if model.version == "1" else f"{model.model} v{model.version}"
        name += f" ({model.precision})" * (model.precision != "native")
        kept = model.weights_bytes, model.contexts_bytes, model.overhead_bytes
        lead = name, *map(format_size, kept)
        if not model.profiles:
            declared = f"declares {format_size(model.declared_bytes)}"
            rows.append((name, declared if model.declared_bytes else "declares none", *[""] * 7))
        for each in model.profiles:
            activation, io = (_size(x, each, model) for x in (each.activation_bytes, each.io_bytes))
            rows.append((*lead, each.profile, each.strategy, activation, io, _batch(each)))
            lead = "", "", "", ""

    totals = [("as configured", plan.least_bytes, plan.unconstrained_bytes)]
    totals += [
        (f"all {key}", plan.least_by_strategy[key], plan.by_strategy[key]) for key in Strategy
    ]
    totals = [(name, least, max(least, most)) for name, least, most in totals]
    # A budget far above them would flatten their bars.
    largest_bytes = max(most for _, _, most in totals)
    scale_bytes = max(largest_bytes, min(plan.budget_bytes, 2 * largest_bytes))
    bars = [("", "at least", "at most", "")]
    bars += [
        (name, format_size(least), format_size(most), bar(most, scale_bytes))
        for name, least, most in totals
    ]
    budget_bar = bar(min(plan.budget_bytes, scale_bytes), scale_bytes)
    beyond = "..." * (plan.budget_bytes > scale_bytes)
    bars.append(("budget", "", format_size(plan.budget_bytes), budget_bar + beyond))
    return (
        f"Measured on {plan.device} ({plan.device_name}) with {plan.backend}, for {plan.lanes} "
        f"streams and --load {plan.load}. The figures hold for this device only.\n\n"
        f"{table(rows)}\n\n{_describe_pipelines(plan)}"
        "At least: the smallest budget that admits them. At most: with every stream at its largest."
        f"{' Both leave out what is unknown.' * bool(plan.unknowns)}\n\n{table(bars)}"
    )


def _describe_pipelines(plan: Plan) -> str:
    rows = [("pipeline", "at least, with --load on-demand", "with no evictions", "its models")]
    rows += [
        (x.model, format_size(x.least_bytes), format_size(x.resident_bytes), ", ".join(x.models))
        for x in plan.pipelines
    ]
    return f"{table(rows)}\n\n" if plan.pipelines else ""


def _batch(profile: ProfilePlan) -> str:
    if profile.optimal_batch_size is None:
        return ""
    return f"{profile.optimal_batch_size or 'none'} of {profile.max_batch_size}"


def _size(size_bytes: int | None, profile: ProfilePlan, model: ModelPlan) -> str:
    if size_bytes is None:
        return "open-ended" if profile.failure is None else "fails"
    is_unknown = model.sizing_inputs and not profile.measured_count
    return "by values" if is_unknown else format_size(size_bytes)
