"""What `tune` prints: each proposal beside the present config, as text or as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from textwrap import fill, indent
from typing import Any

from trtserve.cli.summary import describe_ranges
from trtserve.cli.tables import bar, table
from trtserve.cli.verdict import conditions
from trtserve.config.files import read_document, to_yaml
from trtserve.repository.plans import Plan, quoted
from trtserve.repository.tuning import Figures, Tuned, Tuning
from trtserve.spec.tensors import Shape
from trtserve.tuner.prober import describe_shapes
from trtserve.tuner.space import Point, elements
from trtserve.units import format_apart, format_size

_MAX_BARS = 10
_MAX_LEFT_OUT = 5
_WIDTH = 100
_LEGEND = (
    "The figures are activation memory. 'Between runs' is what the model's own contexts hold; the "
    "pool, which all models share, also keeps each stream's last block until it is needed or "
    "trimmed. 'At peak' has every stream at its largest. 'Measured' is from this device, 'from the "
    "builder' is TensorRT's own figure, and 'estimated' is scaled from unoptimised runs on the "
    "CPU. An open-ended profile is shown at its largest request so far, and can take more."
)


def as_text(tuning: Tuning) -> str:
    parts = ["\n\n".join(_describe(each)) for each in tuning.models]
    parts += [_wrapped(f"{name} isn't tuned: {why}.", "") for name, why in tuning.skipped.items()]
    return "\n\n".join([*parts, _wrapped(_LEGEND, ""), _wrapped(_verdict(tuning), "")])


def as_json(tuning: Tuning) -> dict[str, Any]:
    cramped = {x.source.name: tuning.why_unplanned for x in tuning.models if not x.proposal.choices}
    return {
        "models": [_model_json(each) for each in tuning.models if each.proposal.choices],
        "skipped": [
            {"model": name, "reason": why} for name, why in (tuning.skipped | cramped).items()
        ],
        "fits": tuning.fits,
        "verdict": _verdict(tuning),
    }


def _model_json(model: Tuned) -> dict[str, Any]:
    path = model.source.own_config_path
    own = read_document(path) if path and path.exists() else {}
    proposed = _figures_json(model.proposed or "")
    for profile, choice in zip(proposed["profiles"], model.proposal.choices, strict=True):
        profile["reason"] = choice.reason
    return {
        "model": model.source.name,
        "config": own | {"profiles": model.subject.entries(model.proposal)},
        "traffic": model.origin or None,
        "present": _figures_json(model.present),
        "proposed": proposed,
        "left_out": [{"inputs": x, "count": n, "reason": why} for x, n, why in _left_out(model)],
        "notes": list(_notes(model)),
    }


def _figures_json(figures: Figures | str) -> dict[str, Any]:
    if isinstance(figures, str):
        return {"error": figures}
    profiles = [
        {
            "name": each.profile.name,
            "strategy": each.profile.strategy,
            "share": each.share,
            "activation_bytes": each.block_bytes,
            "figure": each.origin,
        }
        for each in figures.profiles
    ]
    return {
        "held_bytes": figures.held_bytes,
        "peak_bytes": figures.peak_bytes,
        "profiles": profiles,
    }


def _describe(model: Tuned) -> Iterator[str]:
    variables = model.subject.space.variables
    origin = f"from {model.origin}" if model.origin else "by probing, since no traffic was given"
    limits = "; ".join(f"{each.name} {each.describe()}" for each in variables)
    yield f"{model.source.name}: tuned {origin}\n" + _wrapped(f"It runs {limits or 'one shape'}.")
    if rows := _histogram(model):
        yield table(rows)
    yield _sides(model)
    if isinstance(model.present, str):
        yield _wrapped(f"The present config can't be measured: {model.present.splitlines()[0]}")
    reasons = [
        f"{x.profile.name} is {x.profile.strategy}: {x.reason}." for x in model.proposal.choices
    ]
    left_out = _left_out(model)
    lines = [
        f"Left out: {describe_shapes(shapes)}, {count:,} of the requests: {why}."
        for shapes, count, why in left_out[:_MAX_LEFT_OUT]
    ]
    if len(left_out) > _MAX_LEFT_OUT:
        lines.append(
            f"{len(left_out) - _MAX_LEFT_OUT} more shapes are left out. --json lists them."
        )
    yield "\n".join(map(_wrapped, [*reasons, *lines, *_notes(model)]))
    if model.proposal.choices:
        yield indent(to_yaml({"profiles": model.subject.entries(model.proposal)}), "    ")


def _histogram(model: Tuned) -> list[tuple[str, ...]]:
    """Draws the traffic by its inputs' size, a doubling or more to a bar."""
    space, points = model.subject.space, {x: n for x, n in model.subject.points().items() if n}
    if not points:
        return []
    bits = {point: (elements(space.shapes_at(point)) - 1).bit_length() for point in points}
    width = -(-len(set(bits.values())) // _MAX_BARS)
    places = {size: index // width for index, size in enumerate(sorted(set(bits.values())))}
    bins: dict[int, list[Point]] = defaultdict(list)
    for point in sorted(points, key=bits.__getitem__):
        bins[places[bits[point]]].append(point)
    counts = [sum(points[each] for each in own) for own in bins.values()]
    rows = [(*(each.name for each in space.variables), "requests", "", "proposed profile")]
    for own, count in zip(bins.values(), counts, strict=True):
        sizes = (sorted({min(axis), max(axis)}) for axis in zip(*own, strict=True))
        names = dict.fromkeys(model.profile_of(each) or "none" for each in own)
        ranges = ("..".join(map(str, each)) for each in sizes)
        rows.append((*ranges, f"{count:,}", bar(count, max(counts)), ", ".join(names)))
    return rows


def _sides(model: Tuned) -> str:
    rows = [("", "profile", "strategy", "input shapes", "requests", "largest run", "")]
    totals: list[tuple[str, ...]] = [("", "between runs", "at peak", "")]
    has_traffic = any(model.subject.points().values())
    for side, figures in (("present", model.present), ("proposed", model.proposed)):
        if not isinstance(figures, Figures):
            continue
        for index, (profile, share, size_bytes, origin) in enumerate(figures.profiles):
            ranges = describe_ranges(figures.recipe.signature, profile)
            lead = "" if index else side, profile.name, profile.strategy, ranges
            rows.append((*lead, f"{share:.1%}" * has_traffic, *_size(size_bytes, origin)))
        if has_traffic and (rest := 1 - sum(each.share for each in figures.profiles)) > 1e-9:
            rows.append(("", "none", "", "", f"{rest:.1%}", "", ""))
        origins = " and ".join(sorted({each.origin for each in figures.profiles}))
        peak = _size(figures.peak_bytes, origins)
        totals.append((side, format_size(figures.held_bytes), *peak))
    return f"{table(rows)}\n\n{table(totals)}"


def _size(size_bytes: int, origin: str) -> tuple[str, str]:
    """An open-ended profile that no request has taken has no figure."""
    return (
        ("unknown", "")
        if not size_bytes and origin == "estimated"
        else (format_size(size_bytes), origin)
    )


def _left_out(model: Tuned) -> list[tuple[dict[str, Shape], int, str]]:
    subject, points = model.subject, model.subject.points()
    found = [
        (x.inputs, x.count, why)
        for x in subject.traffic
        if not x.was_answered and (why := subject.why_refused(x.inputs))
    ]
    for point, why in model.proposal.left_out.items():
        found.append((subject.space.shapes_at(point), points.get(point, 0), why))
    return sorted(found, key=lambda each: -each[1])


def _notes(model: Tuned) -> Iterator[str]:
    source, subject = model.source, model.subject
    if subject.survey.why_unprobed:
        yield (
            "Its ranges are only those of its traffic, with no headroom: it can't be probed, since "
            f"{subject.survey.why_unprobed}."
        )
    recipe = subject.prober.recipe
    if recipe.file.sizing_inputs and not source.config.samples:
        lead = f"Its memory depends on the values of {quoted(recipe.file.sizing_inputs)}"
        if recipe.config.samples:
            yield f"{lead}. Name that file under `samples` too, so that loads and `plan` use it."
        else:
            yield (
                f"{lead}, so a real request can need far more than these figures. Name a file of "
                "real ones under `samples`."
            )
    if source.triton:
        yield (
            "A config.pbtxt has no place for these profiles, and is never edited. They go in a "
            "config.yaml beside it, which trtserve lays over it and Triton ignores."
        )
    if source.config.strategy:
        yield f"Each profile has its own, so `strategy: {source.config.strategy}` won't count."
    if proposed := model.proposed:
        specs, profile = proposed.recipe.signature.inputs, proposed.recipe.profiles[0]
        if names := [each.name for each in specs if not profile.is_bounded([each.name])]:
            yield (
                f"The optional {quoted(names)} stays open-ended. For `plan` to give an answer, "
                "write a range for it under `shapes`."
            )


def _verdict(tuning: Tuning) -> str:
    sentences = list(map(_on_device, tuning.plans))
    if not tuning.plans and tuning.fits is False:
        other = ", or try --load on-demand" * (len(tuning.models) + len(tuning.skipped) > 1)
        sentences = [f"It doesn't fit: {tuning.why_unplanned}. Raise --memory-budget{other}."]
    elif not tuning.plans:
        sentences = [f"It builds. Whether it fits is unknown, since {tuning.why_unplanned}."]
    for model in (each for each in tuning.models if each.proposal.choices):
        points = model.subject.points()
        if count := sum(n for point, n in points.items() if model.profile_of(point) is None):
            sentences.append(
                f"But '{model.source.name}' would refuse {count:,} of its {sum(points.values()):,} "
                "requests, for which the budget has no room."
            )
    return " ".join(sentences)


def _on_device(plan: Plan) -> str:
    words = {True: "It fits", False: "It doesn't fit", None: "Whether it fits is unknown"}
    least, budget = format_apart(plan.least_bytes, plan.budget_bytes)
    text = (
        f"{words[plan.fits]} on {plan.device}, with {plan.lanes} streams and --load {plan.load}: "
        f"the models need at least {least} of a budget of {budget}."
    )
    if not plan.fits:
        return f"{text} Once it is written, `trtserve plan` says why." if plan.unknowns else text
    return " ".join([text, *(each for model in plan.models for each in conditions(model))])


def _wrapped(text: str, lead: str = "    ") -> str:
    hanging = lead + "  " * bool(lead)
    return fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
