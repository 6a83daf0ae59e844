"""Lays a model's `text:` section over what its own files say, and refuses what can't be done."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast, get_args

from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig
from trtserve.config.text import SettledTextConfig, TextConfig
from trtserve.errors import ConfigError
from trtserve.protocol.json_data import show
from trtserve.repository.discovery.model_files import Fact
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.text.files import TextFiles, find_text_files
from trtserve.repository.text.layers import require_supported
from trtserve.repository.text.modules import Module, PoolingConfig, read_pooling
from trtserve.spec.embedding import (
    FINISHED_OUTPUT,
    TOKEN_OUTPUTS,
    GraphPooling,
    GraphSteps,
    PoolingMode,
)

logger = logging.getLogger(__name__)

# The origins of what no file gave.
CONFIG = "the config"
DEFAULT = "the default"

MAX_PROMPT_CHARACTERS = 1 << 14  # it is tokenised with each text of a call

_DEFAULT_MAX_LENGTH = 512
_MODEL_TYPES = {
    "embed": "SentenceTransformer",
    "rerank": "CrossEncoder",
    "classify": "CrossEncoder",
}


@dataclass(frozen=True)
class VectorSettings:
    """The steps from a text's tokens to its vector, in their order."""

    pooling: Fact[tuple[PoolingMode, ...]]
    own_pooling: PoolingConfig | None  # the files', even where the config overrides its modes
    has_prompts: bool
    layers: tuple[Module, ...]  # without a Normalize at their end
    normalize: Fact[bool]
    truncate_dim: Fact[int] | None

    @property
    def excludes_prompt(self) -> bool:
        """Tells whether a prompt's tokens are left out of the pooling."""
        return bool(self.own_pooling and not self.own_pooling.includes_prompt)

    def graph_steps(self, config: TextConfig) -> GraphSteps:
        modes, skips_tokens = self.pooling.value, self.excludes_prompt and self.has_prompts
        is_simple = len(modes) == 1 and modes[0] in get_args(GraphPooling) and not skips_tokens
        # Where nothing says how to pool, a vector that the graph has finished is the best word.
        is_open = config.pooling is None
        return GraphSteps(
            cast(GraphPooling, modes[0]) if is_simple else None,
            is_simple and self.normalize.value and not self.layers,
            is_simple and not self.layers and not self.truncate_dim,
            TOKEN_OUTPUTS if self.own_pooling else (FINISHED_OUTPUT,) * is_open,
        )


@dataclass(frozen=True)
class TextSettings:
    files: TextFiles
    max_length: Fact[int]
    prompts: Mapping[str, Fact[str]]
    default_prompt: Fact[str] | None  # its name
    vectors: VectorSettings | None  # for `embed`


def with_text_files(source: ModelSource) -> ModelConfig:
    """Returns the model's config, with the steps that its own files add to its graph."""
    if (text := source.config.text) is None:
        return source.config
    with source.locating_faults():
        vectors = settle_text(source).vectors
    if vectors is None:
        return source.config
    own = vectors.own_pooling
    if own and own.modes != vectors.pooling.value:
        message = "model '%s': `text.pooling` overrides %s, which pools by %s"
        logger.warning(message, source.name, own.origin, " and ".join(own.modes))
    keys: dict[str, Any] = {**vars(text), "steps": vectors.graph_steps(text)}
    settled = SettledTextConfig.model_construct(text.model_fields_set, **keys)
    return source.config.model_copy(update={"text": settled})


def settle_text(source: ModelSource) -> TextSettings:
    """Reads the model's own files. A key of the config overrides the like fact of theirs."""
    config = source.config.text
    assert config is not None
    own, borrowed = find_text_files(source)
    settings = _settle(source, config, own)
    if borrowed:
        try:
            own_steps, other_steps = _steps(settings), _steps(_settle(source, config, borrowed))
            others = [
                f"{x}: {step[:200]}" for x, step in other_steps.items() if step != own_steps[x]
            ]
        except ConfigError as error:
            others = [str(error)]
        if others:
            text = (
                "the files beside it describe a model, which may not be this one: "
                f"{'; '.join(others)}. If they are this model's, set `text.use_model_files: true`. "
                "If not, copy the tokenizer's own files to the model's folder"
            )
            raise ConfigError.at((("text", "tokenizer"), text))
    return settings


def _steps(settings: TextSettings) -> dict[str, str]:
    """Returns what decides an answer, apart from the tokenizer and the graph."""
    prompts = {name: prompt.value for name, prompt in settings.prompts.items() if prompt.value}
    default = settings.default_prompt and prompts.get(settings.default_prompt.value)
    steps = {"prompts": ascii(sorted(prompts.items())), "default prompt": ascii(default)}
    if vectors := settings.vectors:
        left_out = " without the prompt" * (vectors.excludes_prompt and vectors.has_prompts)
        steps["pooling"] = " + ".join(vectors.pooling.value) + left_out
        steps["modules"] = ", ".join(each.kind for each in vectors.layers)
        steps["normalize"] = show(vectors.normalize.value)
        steps["truncate_dim"] = show(vectors.truncate_dim and vectors.truncate_dim.value)
    return steps


def _settle(source: ModelSource, config: TextConfig, files: TextFiles) -> TextSettings:
    assert config.task is not None
    files.require_plain_text()
    if files.sentence.get("model_type", str) not in (None, _MODEL_TYPES[config.task]):
        expected = f"'{_MODEL_TYPES[config.task]}', since `text.task` is {config.task}"
        raise files.sentence.unexpected("model_type", expected)
    prompts = files.prompts() | {name: Fact(x, CONFIG) for name, x in config.prompts.items()}
    for name, (prompt, origin) in prompts.items():
        if len(prompt) > MAX_PROMPT_CHARACTERS or any("\ud800" <= x <= "\udfff" for x in prompt):
            raise ConfigError(
                f"{source.config_origin if origin == CONFIG else origin}: the prompt {show(name)} "
                f"isn't valid Unicode of at most {MAX_PROMPT_CHARACTERS} characters"
            )
    vectors = None
    if config.task == "embed":
        vectors = _vector_settings(config, files, has_prompts=any(x for x, _ in prompts.values()))
    elif files.modules and files.modules.later and config.output is None:
        raise files.modules.later[0].fault(
            f"isn't supported for `{config.task}`. If the graph holds it, name the output that has "
            "the logits with `text.output`"
        )
    default_prompt = _default_prompt(config, files, list(prompts))
    return TextSettings(files, _max_length(config, files), prompts, default_prompt, vectors)


def _max_length(config: TextConfig, files: TextFiles) -> Fact[int]:
    if config.max_length is None:
        return files.max_length() or Fact(_DEFAULT_MAX_LENGTH, DEFAULT)
    if (positions := files.max_positions()) and config.max_length > positions.value:
        text = (
            f"got {config.max_length}, and the model has positions for {positions.value} tokens, "
            f"by {positions.origin}"
        )
        raise ConfigError.at((("text", "max_length"), text))
    return Fact(config.max_length, CONFIG)


def _default_prompt(config: TextConfig, files: TextFiles, names: list[str]) -> Fact[str] | None:
    if (name := config.default_prompt) is not None:
        if name not in names:
            text = f"there is no prompt of that name in `text.prompts`. {suggest(name, names)}"
            raise ConfigError.at((("text", "default_prompt"), text))
        return Fact(name, CONFIG)
    own = files.sentence.fact("default_prompt_name", str)
    if own and own.value not in names:
        raise files.sentence.unexpected("default_prompt_name", "the name of one of its prompts")
    return own


def _vector_settings(config: TextConfig, files: TextFiles, *, has_prompts: bool) -> VectorSettings:
    modules = files.modules
    later = [each for each in modules.later if each.kind != "Dropout"] if modules else []
    normalize = Fact(True, DEFAULT)
    if modules and modules.is_listed:
        normalize = Fact(bool(later) and later[-1].kind == "Normalize", modules.transformer.origin)
    own_pooling, layers = None, list[Module]()
    if modules and config.output != FINISHED_OUTPUT:  # which has been through them all
        own_pooling, layers = _split_at_pooling(later, modules.transformer)
    if config.normalize is not None:
        normalize = Fact(config.normalize, CONFIG)
    settings = VectorSettings(
        Fact(("mean",), DEFAULT),
        own_pooling,
        has_prompts,
        tuple(layers),
        normalize,
        files.sentence.count("truncate_dim"),
    )
    if config.pooling:
        return replace(settings, pooling=Fact((config.pooling,), CONFIG))
    if own_pooling:
        return replace(settings, pooling=Fact(own_pooling.modes, own_pooling.origin))
    if files.is_causal():
        return replace(settings, pooling=Fact(("last",), files.model.origin))
    return settings


def _split_at_pooling(
    later: Sequence[Module], transformer: Module
) -> tuple[PoolingConfig, list[Module]]:
    if not later:
        raise transformer.fault("has no Pooling after it, so the model gives no vector for a text")
    pooling, *layers = later
    if pooling.kind != "Pooling":
        raise pooling.fault(
            "isn't supported before Pooling. Export the model with all its modules, and name that "
            f"output: `output: {FINISHED_OUTPUT}`"
        )
    require_supported(layers)
    while layers and layers[-1].kind == "Normalize":
        layers.pop()
    return read_pooling(pooling), layers
