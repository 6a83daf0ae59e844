"""What a model needs to take text. It is read and checked at load, and goes with the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from trtserve.backends.contract import Recipe
from trtserve.compiler.export.cached import Export
from trtserve.config.text import TextConfig
from trtserve.errors import ConfigError
from trtserve.repository.discovery.model_files import Fact, Location, read_file
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.text.files import TextFiles, find_tokenizer
from trtserve.repository.text.inputs import TextInputs
from trtserve.repository.text.layers import Layer, read_layers
from trtserve.repository.text.settings import (
    CONFIG,
    DEFAULT,
    TextSettings,
    VectorSettings,
    settle_text,
)
from trtserve.repository.text.tokenizer import Tokenizer, open_tokenizer
from trtserve.spec.classes import Classes
from trtserve.spec.embedding import FINISHED_OUTPUT, Embedding
from trtserve.spec.tensors import FLOAT_DATATYPES, TensorSpec

_MAX_TOKENIZER_BYTES = 128 << 20
_TYPES = "token_type_ids"


@dataclass(frozen=True)
class Vectors:
    """The steps from an embedding model's output to its vectors."""

    settings: VectorSettings
    embedding: Embedding  # which says what the graph has done already
    layers: tuple[Layer, ...]


@dataclass(frozen=True, eq=False)
class TextModel:
    """A model's tokenizer, limits and pooling, ready to serve text. Any thread may use it."""

    config: TextConfig
    tokenizer: Tokenizer
    tokenizer_location: Location
    own_max_length: int  # where a longer text is cut, if it is to be cut
    max_length: int  # the longest that runs, which is less if its profiles end sooner
    cuts_left: bool
    pad_id: int
    id_count: int  # that the model has room for. TensorRT would read outside its table.
    first_position: int
    uses_token_types: bool
    prompts: Mapping[str, str]
    default_prompt: str  # its text
    inputs: TextInputs
    output: str
    vectors: Vectors | None  # for `embed`
    classes: Classes | None  # for `classify`
    facts: Mapping[str, Fact[str]]  # what was worked out and from which file, for `check`


def open_text(
    source: ModelSource, recipe: Recipe, export: Export | None = None
) -> TextModel | None:
    if (config := source.config.text) is None:
        return None
    with source.locating_faults():
        settings = settle_text(source)
        files, own_length = settings.files, settings.max_length
        with _at("text"):
            inputs = TextInputs.of(recipe)
        with _at("text", *["output"] * bool(config.output)):
            vectors = _vectors(config, settings.vectors, recipe) if settings.vectors else None
            if classes := recipe.view.classes:
                output = classes.output
            else:
                output = vectors.embedding.output if vectors else _score_output(files, recipe)
        with _at("text", *["tokenizer"] * bool(config.tokenizer)):
            location = find_tokenizer(source, files, export.tokenizer if export else None)
            tokenizer = _read_tokenizer(location, config, files)
        max_length = _max_length(config, own_length, inputs, tokenizer)
        with _at("text"):
            _require_harmless_padding(files, tokenizer, inputs, max_length, vectors, recipe)
            if not source.is_exported:  # an export takes what its library gives it
                _require_token_types(files, tokenizer, inputs)
            first_position = _first_position(files, tokenizer, inputs)
    side, id_count = files.side("truncation_side"), files.model.count("vocab_size")
    prompts = {name: prompt.value for name, prompt in settings.prompts.items()}
    return TextModel(
        config=config,
        tokenizer=tokenizer,
        tokenizer_location=location,
        own_max_length=max_length if own_length.origin == DEFAULT else own_length.value,
        max_length=max_length,
        cuts_left=side.value == "left" if side else tokenizer.cuts_left,
        pad_id=_pad_id(files, tokenizer, is_scorer=config.task != "embed"),
        id_count=id_count.value if id_count else tokenizer.size,
        first_position=first_position,
        uses_token_types=config.task != "embed" and files.uses_token_types(),
        prompts=prompts,
        default_prompt=prompts[settings.default_prompt.value] if settings.default_prompt else "",
        inputs=inputs,
        output=output,
        vectors=vectors,
        classes=classes,
        facts=_facts(settings, vectors, recipe),
    )


@contextmanager
def _at(*keys: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError.at((keys, str(error))) from None


def _read_tokenizer(location: Location, config: TextConfig, files: TextFiles) -> Tokenizer:
    content, edits = read_file(location, _MAX_TOKENIZER_BYTES), files.tokenizer_edits()
    try:
        tokenizer = open_tokenizer(content, edits, 2 if config.task == "rerank" else 1)
    except ConfigError as error:
        raise error.within(str(location)) from None
    # transformers 4 adds such a token and transformers 5 doesn't, so neither answer is sure.
    specials = tokenizer.template.specials
    for key, own in (("add_bos_token", specials[0]), ("add_eos_token", specials[-1])):
        if (fact := files.tokenizer_fact(key, bool)) and fact.value and not own:
            raise ConfigError(
                f"{fact.origin}: {key} is true, and {location} adds no such token. Change the one "
                "that is wrong"
            )
    return tokenizer


def _max_length(
    config: TextConfig, own: Fact[int], inputs: TextInputs, tokenizer: Tokenizer
) -> int:
    keys = ("text", *["max_length"] * (own.origin == CONFIG))
    max_length, special_count = min(own.value, inputs.max_length), tokenizer.template.size
    is_asked = config.truncate and "truncate" in config.model_fields_set
    if is_asked and max_length < own.value and own.origin != DEFAULT:
        text = (
            f"text is to be cut at {own.value} tokens, by {own.origin}, and the model's shapes or "
            f"profiles end at {max_length}. Add a longer profile, or set `max_length: {max_length}`"
        )
        raise ConfigError.at((keys, text))
    if max_length <= special_count:
        text = (
            f"a limit of {max_length} leaves no room for text beside the tokenizer's "
            f"{special_count} special tokens"
        )
        raise ConfigError.at((keys, text))
    return max_length


def _require_harmless_padding(
    files: TextFiles,
    tokenizer: Tokenizer,
    inputs: TextInputs,
    max_length: int,
    vectors: Vectors | None,
    recipe: Recipe,
) -> None:
    """Refuses a model whose answers padding would change.

    Text is padded on the right, wherever no profile takes its own length.
    """
    length = inputs.first_padded_length(range(max(tokenizer.template.size, 1), max_length + 1))
    if length is None:
        return
    lead = f"a text of {length} tokens would be padded to {inputs.run_length(length)}"
    remedy = "Export it with a dynamic length, and give it profiles for every length from 1"
    if "attention_mask" not in inputs.datatypes:
        raise ConfigError(
            f"{lead}, and the model has no input 'attention_mask', so the padding would count as "
            f"text. Export it with that input. Or else: {remedy.lower()}"
        )
    side = files.side("padding_side")
    pads_left = side.value == "left" if side else tokenizer.pads_left
    if pads_left and not (vectors and _has_tokens(vectors.embedding, recipe)):
        raise ConfigError(
            f"{lead} on the right, and the model, which pools in its own graph, has a "
            f"`padding_side` of left. {remedy}"
        )


def _require_token_types(files: TextFiles, tokenizer: Tokenizer, inputs: TextInputs) -> None:
    """Refuses an export that has lost the input by which the model tells a pair's texts apart."""
    has_types = (files.model.get("type_vocab_size", int) or 0) > 1 and files.uses_token_types()
    if has_types and any(tokenizer.template.text_types) and _TYPES not in inputs.datatypes:
        raise ConfigError(
            f"the model doesn't require an input '{_TYPES}', and by {files.model.origin} it needs "
            "one to tell the query from the document. Export it with that input"
        )


def _first_position(files: TextFiles, tokenizer: Tokenizer, inputs: TextInputs) -> int:
    if first := files.first_position():
        return first.value
    # RoBERTa, XLM-R and MPNet have this layout and count from 2. Other models with it count from 0.
    is_like_roberta = (tokenizer.id_of("<s>"), tokenizer.id_of("<pad>")) == (0, 1)
    if is_like_roberta and "position_ids" in inputs.datatypes:
        raise ConfigError(
            "the model has an input 'position_ids', and a tokenizer like RoBERTa's, whose "
            "positions start at 2. Put its config.json beside it, whose `model_type` tells"
        )
    return 0


def _pad_id(files: TextFiles, tokenizer: Tokenizer, *, is_scorer: bool) -> int:
    """A decoder's classifier finds a text's end by the id in its config.json, not by the mask."""
    named, own = files.pad_token(), files.model.get("pad_token_id", int) if is_scorer else None
    ids = [own, tokenizer.id_of(named) if named else None, tokenizer.own_pad_id]
    ids += map(tokenizer.id_of, ("[PAD]", "<pad>"))
    return next((each for each in ids if each is not None and 0 <= each < tokenizer.size), 0)


def _vectors(config: TextConfig, settings: VectorSettings, recipe: Recipe) -> Vectors:
    embedding, built = recipe.embedding, recipe.config.text
    assert embedding is not None
    assert built is not None
    if built.graph_steps != settings.graph_steps(config):
        raise ConfigError("the model's files changed while it was being loaded. Load it again")
    spec, own, modules = _output(recipe, embedding.source), settings.own_pooling, settings.layers
    width = spec.wire_shape[-1] if spec.axes and spec.wire_shape[-1] > 0 else None
    if _has_tokens(embedding, recipe):
        if own and width and own.token_width not in (None, width):
            raise ConfigError(
                f"output '{spec.name}' has {width} values a token, and {own.origin} says "
                f"{own.token_width}. Name the output that has the model's last hidden state"
            )
        pooled_width = width and width * len(settings.pooling.value)
        return Vectors(settings, embedding, read_layers(modules, pooled_width))
    lead = f"output '{spec.name}' has one vector a text"
    if settings.excludes_prompt and settings.has_prompts:
        raise ConfigError(
            f"{lead}, so a prompt can't be left out of the pooling, as `include_prompt` asks. Use "
            "an output with a vector for each token"
        )
    if spec.name != FINISHED_OUTPUT and modules:
        raise modules[0].fault(
            f"may or may not be in the graph: {lead}. Use an output with a vector for each token, "
            f"or one named '{FINISHED_OUTPUT}' that has been through all the modules"
        )
    if own and spec.name == "pooler_output" and config.output is None:
        raise ConfigError(
            f"{lead}, which is not pooled as {own.origin} says. Export the model with its last "
            "hidden state"
        )
    return Vectors(settings, embedding, ())


def _score_output(files: TextFiles, recipe: Recipe) -> str:
    spec = _output(recipe, recipe.view.text_output)
    if spec.datatype not in FLOAT_DATATYPES or spec.wire_shape[1:] not in ([], [-1], [1], [2]):
        raise ConfigError(
            f"output '{spec.name}' is {spec.datatype} {spec.wire_shape}, and `rerank` needs one or "
            "two logits a pair. Export the model with its classifier, or name another output"
        )
    # With Identity it gives logits, as `raw_scores` does. A relevance score is their probability.
    usual = ("Identity", "Softmax" if spec.wire_shape[1:] == [2] else "Sigmoid")
    if (activation := files.activation()) and activation.value not in usual:
        raise ConfigError(
            f"{activation.origin}: the activation {activation.value!r:.80} isn't supported: only "
            f"PyTorch's {' and '.join(usual)} are"
        )
    return spec.name


def _output(recipe: Recipe, name: str | None) -> TensorSpec:
    (spec,) = (each for each in recipe.signature.outputs if each.name == name)
    return spec


def _has_tokens(embedding: Embedding, recipe: Recipe) -> bool:
    """Tells whether the model's own output has a vector for each token."""
    return len(_output(recipe, embedding.source).axes or ()) == 3


def _facts(settings: TextSettings, vectors: Vectors | None, recipe: Recipe) -> dict[str, Fact[str]]:
    facts = {"max_length": Fact(str(settings.max_length.value), settings.max_length.origin)}
    if vectors:
        own = vectors.settings
        facts["pooling"] = Fact(" + ".join(own.pooling.value), own.pooling.origin)
        if not _has_tokens(vectors.embedding, recipe):
            facts["pooling"] = Fact("its own", f"output '{vectors.embedding.source}'")
        if modules := [layer.module for layer in vectors.layers]:
            facts["modules"] = Fact(", ".join(each.kind for each in modules), modules[0].origin)
        facts["normalize"] = Fact(str(own.normalize.value).lower(), own.normalize.origin)
        if own.truncate_dim:
            facts["truncate_dim"] = Fact(str(own.truncate_dim.value), own.truncate_dim.origin)
    if prompts := settings.prompts:
        origins = dict.fromkeys(each.origin for each in prompts.values())
        facts["prompts"] = Fact(", ".join(map(ascii, prompts)), " and ".join(origins))
    if default := settings.default_prompt:
        facts["default_prompt"] = Fact(ascii(default.value), default.origin)
    return facts
