"""Asks one ONNX model which shapes it runs. The runs are made on the CPU, in a child process."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtserve import cancellation
from trtserve.backends.contract import Recipe
from trtserve.backends.onnx import locale
from trtserve.backends.onnx.file import table_lengths
from trtserve.child import call_in_child
from trtserve.compiler import synthetic
from trtserve.compiler.resolve.bounds import row_axes
from trtserve.errors import ConfigError, Fault, UnsupportedModelError
from trtserve.spec.profiles import Profile, Strategy
from trtserve.spec.tensors import describe
from trtserve.tuner.search import Refusal, Survey, Template, survey_of_traffic
from trtserve.tuner.space import Place, Shapes

_MAX_FAILURE_CHARACTERS = 300
_OUT_OF_RANGE = "indices element out of data bounds"  # ONNX Runtime's words, for a Gather


class Prober:
    """Probes a model. Its methods raise UnsupportedModelError if the CPU can't run it at all."""

    def __init__(self, recipe: Recipe) -> None:
        """The recipe's file is hashed, and has the edits that its config asks for."""
        self.recipe = recipe
        self.template = _template_of(recipe)
        self.open_profile = Profile(
            "", Strategy.USER_MANAGED, dict.fromkeys(recipe.profiles[0].ranges)
        )

    def survey(self, answered: Sequence[Shapes], doubtful: Sequence[Shapes]) -> Survey:
        """Finds its limits and costs. If it can't be run here, the answered shapes must do."""
        try:
            survey: Survey = self._call("survey", self.template, answered, doubtful)
        except UnsupportedModelError as error:
            if not answered:
                raise
            return survey_of_traffic(self.template, answered, str(error))
        return survey

    def failures(self, shapes: Sequence[Shapes]) -> list[str]:
        """Returns, for each of these, how the model fails on it, or nothing."""
        failures: list[str] = self._call("failures", shapes)
        return failures

    def refusals(self) -> list[Refusal | None]:
        """Tries each profile at its largest shapes, or at any that run if it is open-ended."""
        profiles, specs = self.recipe.profiles, self.recipe.signature.required_inputs
        corners = [list(self._corners(each)) for each in profiles]
        usual = [self._with_least_rows(x, synthetic.shapes_at(specs, x, "opt")) for x in profiles]
        refusals: list[Refusal | None] = self._call("refusals", self.template, corners, usual)
        return refusals

    def profile_faults(self) -> list[Fault]:
        pairs = zip(self.recipe.profiles, self.refusals(), strict=True)
        return [
            (("profiles", index), f"profile '{profile.name}' {_describe(refusal)}")
            for index, (profile, refusal) in enumerate(pairs)
            if refusal
        ]

    def require_indexes_in_range(self) -> None:
        """Refuses a profile that is longer than a table of the model's, such as its positions.

        TensorRT would read past that table, and answer wrongly. It refuses other bad shapes itself.
        """
        try:
            faults = [each for each in self.profile_faults() if _OUT_OF_RANGE in each[1]]
        except UnsupportedModelError:
            return
        if faults and (file := self.recipe.file).sizing_inputs:
            # Made-up values may have left a tensor too short, which says nothing of real ones.
            tables = [f"range [-{n},{n - 1}]" for n in table_lengths(file.read_path)]
            faults = [each for each in faults if any(table in each[1] for table in tables)]
        if faults:
            raise ConfigError.at(*faults)

    def _corners(self, profile: Profile) -> Iterator[Shapes]:
        """Yields its longest row, its most rows, and last both at once, which may take minutes."""
        specs = self.recipe.signature.required_inputs
        others = [x for x in self.template.open_places if x not in self.template.rows]
        if any(
            (profile.ranges[name] or [None] * (axis + 1))[axis] is None for name, axis in others
        ):
            return
        most = synthetic.shapes_at(specs, profile, "max")
        yield self._with_least_rows(profile, most)
        if self.template.rows and profile.is_bounded(most):
            usual = synthetic.shapes_at(specs, profile, "opt")
            yield usual | {x: (most[x][0], *usual[x][1:]) for x, _ in self.template.rows}
        yield most

    def _with_least_rows(self, profile: Profile, shapes: Shapes) -> Shapes:
        names = [name for name, _ in self.template.rows]
        rows = profile.row_range(names, 1).start
        return {x: (rows, *shape[1:]) if x in names else shape for x, shape in shapes.items()}

    def _call(self, function: str, *arguments: object) -> Any:
        cancellation.begin_step("probing its shapes on the CPU")
        recipe, file = self.recipe, self.recipe.file
        assert file.hashed is not None
        with tempfile.TemporaryDirectory(prefix="trtserve-") as folder, file.hashed.reading():
            if locale.OPERATOR in file.operators:  # which the child rewrites
                file = file.copied_to(Path(folder))
            return call_in_child(
                f"trtserve.tuner.cpu_runs:{function}",
                replace(recipe, file=file, profiles=(self.open_profile,)),
                *arguments,
                activity=f"{file.path}: probing it",
            )


def _template_of(recipe: Recipe) -> Template:
    """Takes an axis for fixed if the file or the clients' view has it so, or a picture needs it."""
    sizes, names, view = {}, dict[Place, str](), recipe.view
    own: list[int | None]
    for spec in recipe.signature.required_inputs:
        ranges = [each.ranges[spec.name] or () for each in recipe.profiles]
        own = (
            [axis.size for axis in spec.axes] if spec.axes is not None else [None] * len(ranges[0])
        )
        tensor = view.all_inputs[spec.name]
        declared = tensor.spec.wire_shape if tensor.model_shape is None else tensor.model_shape
        if len(declared) == len(own):
            own = [a if b == -1 else b for a, b in zip(own, declared, strict=True)]
        if spec.name in view.images and all(len(each) == len(own) for each in ranges):
            for axis, bounds in enumerate(zip(*ranges, strict=True)):
                ends = {end for each in bounds for end in each or (None,)}
                own[axis] = ends.pop() if len(ends) == 1 and own[axis] is None else own[axis]
        if spec.is_shape:
            own = [bounds.opt for bounds in ranges[0] if bounds]
        sizes[spec.name] = tuple(own)
        names |= {(spec.name, i): x.name for i, x in enumerate(spec.axes or ()) if x.name}
    rows = tuple((name, 0) for name in row_axes(recipe) if sizes[name][0] is None)
    return Template(sizes, names, rows, view.max_batch_size or None if view.limits_rows else None)


def describe_shapes(shapes: Shapes) -> str:
    """Describes shapes briefly: where all inputs have the same, it is given once."""
    if len(distinct := set(shapes.values())) == 1:
        return str(list(distinct.pop()))
    return describe(tuple(shapes.items()))


def brief(failure: str) -> str:
    """Shortens ONNX Runtime's message. Its start names the node, and its end the sizes."""
    if len(failure) <= _MAX_FAILURE_CHARACTERS:
        return failure
    half = _MAX_FAILURE_CHARACTERS // 2
    return f"{failure[:half].rpartition(' ')[0]} ... {failure[-half:].partition(' ')[2]}"


def _describe(refusal: Refusal) -> str:
    return (
        f"fails at its largest shape, {describe_shapes(refusal.shapes)}. "
        f"{describe_nearest(refusal)}. The model says: {brief(refusal.failure)}"
    )


def describe_nearest(refusal: Refusal) -> str:
    match [describe_shapes(each) for each in refusal.nearest]:
        case []:
            return "Lower its max, or let `trtserve tune` find ranges"
        case [only]:
            return f"The nearest that runs is {only}: make that its max"
        case several:
            return f"The nearest that run are {' and '.join(several)}: make one its max"
