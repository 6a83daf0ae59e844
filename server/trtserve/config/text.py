"""`text:` in a model's config."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from trtserve.config.classes import ClassifierConfig
from trtserve.config.fields import AnyCase, Count
from trtserve.spec.embedding import GraphPooling, GraphSteps


def _pooling(value: object) -> object:
    word = str(value).strip().lower()
    return {"cls": "first", "lasttoken": "last"}.get(word, word)


class TextConfig(ClassifierConfig):
    task: Annotated[Literal["embed", "rerank", "classify"], AnyCase] | None = Field(
        default=None,
        description="Serves `/v1/embeddings`, `/v1/rerank` or `/v1/classify`. Only a pretrained "
        "model may leave it out.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="A `tokenizer.json`: a path or a hub file. By default, the model's own.",
    )
    max_length: Count | None = Field(
        default=None, description="In tokens, special ones included. By default, the model's own."
    )
    truncate: bool = Field(
        default=False,
        description="Cut longer text to `max_length`, instead of refusing it. For a pretrained "
        "model the default is true.",
    )
    pooling: Annotated[GraphPooling, BeforeValidator(_pooling)] | None = Field(
        default=None,
        description="For `embed`. `cls` means `first`. By default, the model's own, or `mean`.",
    )
    normalize: bool | None = Field(
        default=None,
        description="For `embed`: give each vector length 1. By default, as the model's "
        "`modules.json` says, or true.",
    )
    prompts: dict[str, str] = Field(
        default={},
        description="Prefixes for the text, by name, besides the model's own. A request picks one "
        "with `prompt_name`.",
    )
    default_prompt: str | None = Field(
        default=None,
        description="The name of the prompt for a request that picks none. By default, the "
        "model's own.",
    )
    use_model_files: bool | None = Field(
        default=None,
        description="`false` leaves all the model's files unread but its tokenizer. `true` counts "
        "those beside `tokenizer` among them.",
    )

    @property
    def graph_steps(self) -> GraphSteps:
        """The steps that these keys ask for, before the model's own files are read."""
        return GraphSteps(self.pooling or "mean", self.normalize is not False)

    def with_paths(self, found: Callable[[Path], Path]) -> Self:
        own = super().with_paths(found)
        if not self.tokenizer or self.tokenizer.startswith("hf://"):
            return own
        return own.model_copy(update={"tokenizer": str(found(Path(self.tokenizer)))})


class SettledTextConfig(TextConfig):
    """A `text:` section, with the steps that it and the model's own files add to the graph."""

    steps: GraphSteps

    @property
    def graph_steps(self) -> GraphSteps:
        return self.steps
