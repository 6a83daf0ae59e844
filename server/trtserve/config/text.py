"""`text:` in a model's config."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from trtserve.config.fields import AnyCase, Count, Settings


def _pooling(value: object) -> object:
    word = str(value).strip().lower()
    return "first" if word == "cls" else word


class TextConfig(Settings):
    task: Annotated[Literal["embed", "rerank"], AnyCase] = Field(
        description="Serves `/v1/embeddings`, or `/v1/rerank`."
    )
    tokenizer: str | None = Field(
        default=None,
        description="A `tokenizer.json`: a path or a hub file. By default, the model's own.",
    )
    max_length: Count | None = Field(
        default=None, description="In tokens, special ones included. By default, the model's own."
    )
    truncate: bool = Field(
        default=False, description="Cut longer text to `max_length`, instead of refusing it."
    )
    output: str | None = Field(
        default=None, description="The model's output to use. By default, its first."
    )
    pooling: Annotated[Literal["mean", "first"], BeforeValidator(_pooling)] = Field(
        default="mean",
        description="For `embed`, if that output has a vector a token. `cls` means `first`.",
    )
    normalize: bool = Field(default=True, description="For `embed`: give each vector length 1.")

    def with_path(self, found: Callable[[Path], Path]) -> Self:
        if not self.tokenizer or self.tokenizer.startswith("hf://"):
            return self
        return self.model_copy(update={"tokenizer": str(found(Path(self.tokenizer)))})
