"""`trtserve plan`: whether the models fit, and what each strategy would cost."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from trtserve.backends.selection import open_backends
from trtserve.cli.tables import bar, table
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.discovery.catalog import are_all_onnx
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.planning import Plan, ProfilePlan, make_plans
from trtserve.spec.profiles import Strategy
from trtserve.units import format_size

# A change of strategy isn't worth suggesting for less.
_WORTHWHILE_SAVING = 0.1


def plan(sources: Sequence[ModelSource], config: ServerConfig, as_json: bool) -> bool:
    if not sources:
        raise ConfigError("there is nothing to plan: the sources hold no models")
    configs = [each.config for each in sources]
    with open_backends(config, configs, needs_builder=are_all_onnx(sources)) as backends:
        plans = make_plans(sources, config, backends)
    advice = [" ".join(_recommend(each)) for each in plans]
    if as_json:
        pairs = zip(plans, advice, strict=True)
        print(
            json.dumps(_together([asdict(x) | {"recommendation": y} for x, y in pairs]), indent=2)
        )
    else:
        print(*map("{}\n\n{}".format, map(_describe, plans), advice), sep="\n\n\n")
    return all(each.fits for each in plans)


def _together(plans: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds up several devices' plans, and lists each one under `devices`."""
    if len(plans) == 1:
        return plans[0]
    return {
        "fits": all(each["fits"] for each in plans),
        **{key: sum(each[key] for each in plans) for key in ("budget_bytes", "total_bytes")},
        "by_strategy": {key: sum(each["by_strategy"][key] for each in plans) for key in Strategy},
        "models": [model for each in plans for model in each["models"]],
        "pipelines": [x | {"device": each["device"]} for each in plans for x in each["pipelines"]],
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
            activation, io = (
                "open-ended" if size is None else format_size(size)
                for size in (each.activation_bytes, each.io_bytes)
            )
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
        f"\n\n{table(bars)}"
    )


def _describe_pipelines(plan: Plan) -> str:
    rows = [("pipeline", "at least, with --load on-demand", "with no evictions", "its models")]
    rows += [
        (x.model, format_size(x.least_bytes), format_size(x.resident_bytes), ", ".join(x.models))
        for x in plan.pipelines
    ]
    return f"{table(rows)}\n\n" if plan.pipelines else ""


def _whole_mib(size_bytes: int) -> str:
    """Formats a size for `--memory-budget`, rounded up to whole MiB."""
    return f"{-(-size_bytes >> 20)}MiB"


def _batch(profile: ProfilePlan) -> str:
    if profile.optimal_batch_size is None:
        return ""
    return f"{profile.optimal_batch_size or 'none'} of {profile.max_batch_size}"


def _recommend(plan: Plan) -> Iterator[str]:
    budget, least = format_size(plan.budget_bytes), format_size(plan.least_bytes)
    # A switch reserves both blocks even where it holds only one, so the least can be the higher.
    most_bytes = max(plan.unconstrained_bytes, plan.least_bytes)
    costs = {key: max(plan.by_strategy[key], plan.least_by_strategy[key]) for key in Strategy}
    # On a tie, the one that scales best comes first.
    strategies = list(reversed(Strategy))
    leanest = min(strategies, key=plan.least_by_strategy.__getitem__)
    cheapest = min(strategies, key=costs.__getitem__)
    if not plan.is_bounded:  # a block of its own would grow with the traffic
        leanest = cheapest = Strategy.USER_MANAGED
    if plan.pool_limit_bytes and plan.least_bytes <= plan.budget_bytes and not plan.fits:
        yield (
            f"It doesn't fit: a run needs {format_size(plan.least_pool_bytes)} of the pool, which "
            f"may hold {format_size(plan.pool_limit_bytes)}. Recommendation: raise "
            f"device.memory_pool_size to {_whole_mib(plan.least_pool_bytes)}, or lower each "
            "profile's largest batch to its optimal one."
        )
    elif not plan.fits:
        yield f"It doesn't fit: it needs at least {least}, and the budget is {budget}."
        remedies = [f"raise --memory-budget to {_whole_mib(plan.least_bytes)}"]
        if plan.least_by_strategy[leanest] <= plan.budget_bytes:
            remedies.insert(0, f"make every profile {leanest}, which fits")
        profiles = [each for model in plan.models for each in model.profiles]
        if any(
            0 < (each.optimal_batch_size or 0) < (each.max_batch_size or 0) for each in profiles
        ):
            remedies.append("lower each profile's largest batch to its optimal one")
        if plan.load != "on-demand" and len(plan.models) > 1:
            remedies.append("try --load on-demand")
        yield f"Recommendation: {', or '.join(remedies)}."
    elif plan.unconstrained_bytes > plan.budget_bytes:
        effect = "models will be evicted, or " if plan.load == "on-demand" else ""
        yield f"It fits in {budget}, but under heavy traffic {effect}runs will wait for memory."
        other = f", or make every profile {cheapest}" * (costs[cheapest] <= plan.budget_bytes)
        yield f"Recommendation: to avoid that, allow {_whole_mib(most_bytes)}{other}."
    else:
        yield f"It fits: {format_size(most_bytes)} of {budget}."
        saving_bytes = most_bytes - costs[cheapest]
        if saving_bytes > plan.unconstrained_bytes * _WORTHWHILE_SAVING:
            yield f"Recommendation: {cheapest} throughout would save {format_size(saving_bytes)}."
        else:
            yield "Recommendation: serve it as it is."
    if any(not (model.profiles or model.declared_bytes) for model in plan.models):
        yield "What a Python model takes is left out, unless it declares `memory`."
    if not plan.is_bounded:
        yield (
            "An open-ended profile takes what its requests need, up to the budget, which these "
            "figures leave out. Give it ranges to have it planned."
        )
