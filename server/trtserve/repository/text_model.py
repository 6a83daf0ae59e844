"""What a model needs to take text. It is read and checked at load, and goes with the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.backends.contract import Recipe
from trtserve.config.document import read_text
from trtserve.config.text import TextConfig
from trtserve.embedding import Embedding
from trtserve.errors import ConfigError
from trtserve.repository.sources import ModelSource
from trtserve.repository.text_inputs import TextInputs
from trtserve.repository.tokenizer_files import Location, find_tokenizer, own_max_length
from trtserve.tensors import FLOAT_DATATYPES

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer


@dataclass(frozen=True, eq=False)
class TextModel:
    """Any thread may use it."""

    config: TextConfig
    tokenizer: "CompiledTokenizer"  # which neither pads nor cuts
    tokenizer_location: Location
    pad_id: int
    special_count: int  # of the tokens that it adds to a text, or for `rerank` to a pair
    max_length: int
    inputs: TextInputs
    output: str
    embedding: Embedding | None


def open_text(source: ModelSource, recipe: Recipe) -> TextModel | None:
    if (config := source.config.text) is None:
        return None
    with source.locating_faults():
        with _at("text"):
            inputs = TextInputs.of(recipe)
        with _at("text", *["output"] * bool(config.output)):
            output = recipe.embedding.output if recipe.embedding else _score_output(recipe)
        with _at("text", *["tokenizer"] * bool(config.tokenizer)):
            location, path = find_tokenizer(source)
            tokenizer, pad_id = _read_tokenizer(path, location)
        max_length = min(config.max_length or own_max_length(location), inputs.max_length)
        special_count = len(tokenizer.encode("" if config.task == "embed" else ("", "")))
        if max_length <= special_count:
            raise ConfigError.at(
                (
                    ("text", *["max_length"] * (max_length == config.max_length)),
                    f"a limit of {max_length} leaves no room for text beside the tokenizer's "
                    f"{special_count} special tokens",
                )
            )
    return TextModel(
        config,
        tokenizer,
        location,
        pad_id,
        special_count,
        max_length,
        inputs,
        output,
        recipe.embedding,
    )


@contextmanager
def _at(*keys: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError.at((keys, str(error))) from None


def _read_tokenizer(path: Path, location: Location) -> tuple["CompiledTokenizer", int]:
    """With its padding token. The import is late, since most servers have no use for it."""
    import tokenizers

    tokenizers.set_max_threads(1)  # the other cores are the lanes'
    content = read_text(path)
    if content.startswith("version https://git-lfs"):
        raise ConfigError(f"{location}: is a Git LFS pointer. Run `git lfs pull` for the file")
    try:
        editable = tokenizers.Tokenizer.from_str(content)
        padding, editable.padding, editable.truncation = editable.padding, None, None
        tokenizer = editable.compile()
    except ValueError as error:
        raise ConfigError(f"{location}: is not a valid tokenizer.json: {error}") from None
    usual_id = tokenizer.token_to_id("[PAD]") or tokenizer.token_to_id("<pad>") or 0
    return tokenizer, padding.pad_id if padding else usual_id


def _score_output(recipe: Recipe) -> str:
    (spec,) = (each for each in recipe.signature.outputs if each.name == recipe.view.text_output)
    if spec.datatype not in FLOAT_DATATYPES or spec.wire_shape[1:] not in ([], [-1], [1], [2]):
        raise ConfigError(
            f"output '{spec.name}' is {spec.datatype} {spec.wire_shape}, and `rerank` needs one or "
            "two logits a pair. Export the model with its classifier, or name another output"
        )
    return spec.name
