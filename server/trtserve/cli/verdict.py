"""Words a plan's answer: whether the models fit, what that rests on, and what to do."""

from collections.abc import Iterator

from trtserve.repository.plans import ModelPlan, Plan, quoted
from trtserve.spec.profiles import Strategy
from trtserve.units import format_apart, format_size, format_whole_mib

# A change of strategy isn't worth suggesting for less.
_WORTHWHILE_SAVING = 0.1
_MAX_LISTED_UNKNOWNS = 30
# By the cause of an unknown.
_REMEDIES = {
    "open_ended": (
        "An open-ended profile takes whatever its requests need. Give it ranges: "
        "`trtserve tune SOURCE` proposes them."
    ),
    "fails": (
        "Give a profile that fails a largest shape that the model runs: `trtserve tune SOURCE` "
        "proposes ranges. If the model refuses only made-up values, give it `samples`."
    ),
    "values": (
        "Where the need depends on values, name a file of real requests with `samples` in the "
        "model's config. Include the most demanding ones, for each profile."
    ),
    "undeclared": "Declare such a Python model's `memory`, or set `device: cpu` if it uses no GPU.",
    "device_full": "Free the device's memory, or plan with a --memory-budget that it has.",
    "overhead": "Raise --memory-budget to that.",
}


def verdict(plan: Plan, *, is_one_of_several: bool) -> str:
    """Returns one device's verdict. One of several never reads as the answer for all."""
    where = f" on {plan.device}" * is_one_of_several
    if plan.fits is None:
        least, budget = format_apart(plan.least_bytes, plan.budget_bytes)
        lead = (
            f"Unknown: the models{where} may or may not fit in {budget}. They need at least "
            f"{least}, and this is in doubt:"
        )
        return "\n".join([lead, *_unknowns(plan), *_python_note(plan)])
    if plan.fits:
        subject = f"The part on {plan.device}" if is_one_of_several else "It"
        return " ".join([*_fitting(plan, subject), *_python_note(plan)])
    text = " ".join([*_not_fitting(plan, where), *_python_note(plan)])
    if not plan.unknowns:
        return text
    return "\n".join([text, "Even that may not be enough:", *_unknowns(plan)])


def _name(model: str, version: str | None) -> str:
    return f"'{model}'" if version == "1" else f"'{model}' v{version}"


def _unknowns(plan: Plan) -> Iterator[str]:
    yield ""
    for each in plan.unknowns[:_MAX_LISTED_UNKNOWNS]:
        subject = f"model {_name(each.model, each.version)}" if each.model else plan.device
        subject += f", profile '{each.profile}'" if each.profile else ""
        yield f"    {subject}: {each.reason.strip()}"
    if (count := len(plan.unknowns) - _MAX_LISTED_UNKNOWNS) > 0:
        yield f"    and {count} more, which --json lists under `unknowns`"
    yield ""
    yield from dict.fromkeys(_REMEDIES[each.cause] for each in plan.unknowns)


def _python_note(plan: Plan) -> Iterator[str]:
    is_said = any(each.cause == "undeclared" for each in plan.unknowns)
    if not is_said and any(not (each.profiles or each.declared_bytes) for each in plan.models):
        yield "What a Python model takes is left out, unless it declares `memory`."


def conditions(model: ModelPlan) -> Iterator[str]:
    """Yields the limits of what a model's figures hold for."""
    name, profiles = _name(model.model, model.version), model.profiles
    if model.sizing_inputs:
        count = sum(each.measured_count for each in profiles)
        total = sum(each.sample_count for each in profiles)
        part = f" ({count} of the {total} were run)" * (count < total)
        yield (
            f"For model {name} that holds for inputs like its samples{part}, since its need "
            f"depends on the values of {quoted(model.sizing_inputs)}."
        )
        if short := [each.profile for each in profiles if not each.has_largest_sample]:
            yield (
                f"No sample is as large as profile {quoted(short)} allows, so a larger request "
                "may need more."
            )
    if names := list(dict.fromkeys(x for each in profiles for x in each.unmeasured_inputs)):
        yield f"For model {name} that holds for requests without the optional {quoted(names)}."


def _fitting(plan: Plan, subject: str) -> Iterator[str]:
    # A switch reserves both blocks even where it holds only one, so the least can be the higher.
    most_bytes = max(plan.unconstrained_bytes, plan.least_bytes)
    costs = {key: max(plan.by_strategy[key], plan.least_by_strategy[key]) for key in Strategy}
    # On a tie, the one that scales best comes first.
    cheapest = min(reversed(plan.admitting_strategies), key=costs.__getitem__, default=None)
    most, budget = format_apart(most_bytes, plan.budget_bytes)
    if plan.unconstrained_bytes > plan.budget_bytes:
        effect = "models will be evicted, or " if plan.load == "on-demand" else ""
        effect += "runs will wait for memory"
        yield f"{subject} fits in {budget}, but under heavy traffic {effect}."
        advice = f"to avoid that, allow {format_whole_mib(most_bytes)}"
        if cheapest and costs[cheapest] <= plan.budget_bytes:
            advice += f", or make every profile {cheapest}"
    else:
        yield f"{subject} fits: {most} of {budget}."
        saving_bytes = most_bytes - costs[cheapest] if cheapest else 0
        advice = "serve it as it is"
        if saving_bytes > plan.unconstrained_bytes * _WORTHWHILE_SAVING:
            advice = f"{cheapest} throughout would save {format_size(saving_bytes)}"
    for model in plan.models:
        yield from conditions(model)
    yield f"Recommendation: {advice}."


def _not_fitting(plan: Plan, where: str) -> Iterator[str]:
    faults, raises = [], []
    if (lacking_bytes := plan.least_bytes - plan.budget_bytes) > 0:
        least, budget = format_apart(plan.least_bytes, plan.budget_bytes)
        faults.append(
            f"it needs at least {least}, and the budget is {budget}, which is "
            f"{format_size(lacking_bytes)} too little"
        )
        raises.append(
            f"--memory-budget to {format_whole_mib(plan.least_bytes + plan.margin_bytes)}"
        )
    pool_bytes = plan.pool_limit_bytes or plan.least_pool_bytes
    if is_pool_short := plan.least_pool_bytes > pool_bytes:
        lease, limit = format_apart(plan.least_pool_bytes, pool_bytes)
        faults.append(
            f"a run needs {lease} of the pool, which may hold {limit}, or "
            f"{format_size(plan.least_pool_bytes - pool_bytes)} too little"
        )
        raises.append(f"device.memory_pool_size to {format_whole_mib(plan.least_pool_bytes)}")
    yield f"It doesn't fit{where}: {'; and '.join(faults)}."

    remedies = [f"raise {' and '.join(raises)}"]
    outcome = "which fits"
    if plan.unknowns or any(any(conditions(each)) for each in plan.models):
        outcome = "which is enough for what was measured"
    # Where runs may need more than was measured, a block of its own would grow with the traffic.
    strategies = [
        each
        for each in reversed(plan.admitting_strategies)
        if each is Strategy.USER_MANAGED or not plan.unknowns
    ]
    if leanest := min(strategies, key=plan.least_by_strategy.__getitem__, default=None):
        remedies.insert(0, f"make every profile {leanest}, {outcome}")
    batches = [(x.optimal_batch_size, x.max_batch_size) for y in plan.models for x in y.profiles]
    if any(0 < (best or 0) < (most or 0) for best, most in batches):
        remedies.append("lower each profile's largest batch to its optimal one")
    if plan.least_on_demand_bytes + plan.margin_bytes <= plan.budget_bytes and not is_pool_short:
        remedies.append(f"use --load on-demand, {outcome}")
    yield f"Recommendation: {', or '.join(remedies)}."
