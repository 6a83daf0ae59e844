"""The keys that a classifier has, whether it takes text or pictures."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PlainValidator

from trtserve.config.fields import AnyCase, Settings
from trtserve.spec.classes import Activation


def _labels(value: object) -> Path | tuple[str, ...]:
    if value and isinstance(value, str | Path):
        return Path(value)
    if value and isinstance(value, list | tuple) and all(type(x) in (str, int) for x in value):
        return tuple(map(str, value))
    raise ValueError(f"got {value!r:.200}, expected a list of names, or a file that has them")


Labels = Annotated[
    tuple[str, ...] | Path, PlainValidator(_labels, json_schema_input_type=list[str] | str)
]


class ClassifierConfig(Settings):
    output: str | None = Field(
        default=None, description="The model's output to use. By default, the usual one."
    )
    labels: Labels | None = Field(
        default=None,
        description="For `classify`: the classes in order, or a file with one on each line. By "
        "default, the output's `labels`, or the model's own.",
    )
    activation: Annotated[Activation, AnyCase] | None = Field(
        default=None,
        description="For `classify`: what makes probabilities of the output. By default, the "
        "model's own.",
    )

    @property
    def labels_path(self) -> Path | None:
        return self.labels if isinstance(self.labels, Path) else None

    def with_paths(self, found: Callable[[Path], Path]) -> Self:
        path = self.labels_path
        return self.model_copy(update={"labels": found(path)}) if path else self
