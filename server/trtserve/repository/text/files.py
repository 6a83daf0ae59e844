"""Reads what a text model's own files say, as transformers and sentence-transformers read them.

It knows nothing of serving or of the config. Each fact comes with the file that gave it, and is
None where no file gives it. A file that can't be read is an error.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from trtserve.errors import ConfigError
from trtserve.repository.discovery.hub import ROOT, SCHEME, HubFile
from trtserve.repository.discovery.model_files import (
    EXPORT_FOLDER,
    Fact,
    JsonObject,
    Location,
    find,
    find_nearest,
    folder_of,
    inside,
    local_paths,
    model_folders,
    needing_the_hub,
)
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.text import modules
from trtserve.repository.text.layers import torch_class
from trtserve.repository.text.modules import Modules, find_modules
from trtserve.repository.text.tokenizer import ADDED_TOKEN_FLAGS, BERT_KEYS, Edits

T = TypeVar("T")
Side = Literal["left", "right"]

TOKENIZER_NAME = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MODEL_CONFIG = "config.json"
_SENTENCE_CONFIG = "config_sentence_transformers.json"
# The first is the usual one, and the others are from sentence-transformers' first releases.
_MODULE_CONFIGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
FILE_NAMES = (TOKENIZER_NAME, _TOKENIZER_CONFIG, _MODEL_CONFIG, _SENTENCE_CONFIG, *_MODULE_CONFIGS)

_NO_LIMIT = 1 << 30  # transformers writes about 1e30 where it knows of none
# Their positions count on from the id of the padding token, as in fairseq.
_OFFSET_MODEL_TYPES = frozenset(
    {"roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"}
    | {"mpnet", "longformer", "luke", "ibert", "data2vec-text", "esm", "markuplm", "lilt"}
)
# They look positions up in a table, unless `position_embedding_type` says otherwise.
_TABLE_MODEL_TYPES = _OFFSET_MODEL_TYPES | {
    *("bert", "distilbert", "albert", "electra", "ernie", "mobilebert", "megatron-bert"),
    *("big_bird", "convbert", "rembert", "squeezebert", "gpt2", "gpt_neo"),
}
# These use tokenizer.json as it is. The other classes rebuild it from tokenizer_config.json.
_PLAIN_TOKENIZER_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# For each task of the Transformer module, the output that it takes from the model.
_TASK_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_UNSUPPORTED_MODULE_KEYS = (
    *("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
)

_LAYOUT_NAMES = (modules.MODULES_NAME, modules.USUAL_POOLING, modules.USUAL_DENSE)
_MODULE_NAMES = (modules.MODULE_CONFIG_NAME, modules.WEIGHTS_NAME)


@dataclass(frozen=True)
class TextFiles:
    folders: tuple[Location, ...]  # in which its tokenizer.json is looked for
    modules: Modules | None
    model: JsonObject  # config.json
    sentence: JsonObject  # config_sentence_transformers.json
    transformer: JsonObject  # sentence_bert_config.json
    tokenizer_settings: tuple[JsonObject, ...]  # tokenizer_config.json, after what overrides it

    def tokenizer_fact(self, key: str, kind: type[T]) -> Fact[T] | None:
        return next(filter(None, (x.fact(key, kind) for x in self.tokenizer_settings)), None)

    def side(self, key: Literal["padding_side", "truncation_side"]) -> Fact[Side] | None:
        for settings in self.tokenizer_settings:
            match settings.raw(key):
                case "left" | "right" as side:
                    return Fact(side, settings.origin)
                case None:
                    continue
            raise settings.unexpected(key, "left or right")
        return None

    def max_length(self) -> Fact[int] | None:
        """Returns the number of tokens at which the model's own library cuts a text."""
        *overrides, tokenizer_config = self.tokenizer_settings
        chosen = [_limit(each, "max_length") for each in self._processing_settings()]
        chosen += [_limit(each, "model_max_length") for each in overrides]
        chosen.append(_limit(self.transformer, "max_seq_length"))
        if own := next(filter(None, chosen), None):
            limits = [own, self.max_positions()]
        else:
            limits = [
                _limit(tokenizer_config, "model_max_length") or _limit(tokenizer_config, "max_len"),
                self.max_positions() or _limit(self.model, "max_position_embeddings"),
            ]
        return min(filter(None, limits), key=lambda each: each.value, default=None)

    def max_positions(self) -> Fact[int] | None:
        """Returns how many tokens its table of positions has room for, if it has such a table."""
        usual_kind = "absolute" if self.model_type() in _TABLE_MODEL_TYPES else None
        kind = self.model.get("position_embedding_type", str) or usual_kind
        size = _limit(self.model, "max_position_embeddings") or _limit(self.model, "n_positions")
        if not (size and usual_kind and kind == "absolute"):
            return None
        first = self.first_position()
        return Fact(size.value - (first.value if first else 0), size.origin)

    def first_position(self) -> Fact[int] | None:
        """Returns the first token's value in `position_ids`."""
        if (model_type := self.model_type()) is None:
            return None
        if model_type not in _OFFSET_MODEL_TYPES:
            return Fact(0, self.model.origin)
        pad_id = None if model_type == "mpnet" else self.model.get("pad_token_id", int)
        if pad_id is not None and not 0 <= pad_id < _NO_LIMIT:
            raise self.model.unexpected("pad_token_id", "a token id")
        return Fact((1 if pad_id is None else pad_id) + 1, self.model.origin)

    def model_type(self) -> str | None:
        return self.model.get("model_type", str)

    def is_causal(self) -> bool:
        """Tells whether only its last token has seen the whole text."""
        first = next(iter(self.model.get("architectures", list) or ()), "")
        return str(first).endswith("ForCausalLM") and self.model.raw("is_causal") is not False

    def uses_token_types(self) -> bool:
        """Tells whether the second text of a pair gets the type that the tokenizer gives it."""
        names = self.tokenizer_fact("model_input_names", list)
        is_passed = names is None or "token_type_ids" in names.value
        return is_passed and self.model.get("type_vocab_size", int) != 1

    def tokenizer_edits(self) -> Edits:
        """Returns the settings of the other files that override those of tokenizer.json."""
        name = self.tokenizer_fact("tokenizer_class", str)
        is_plain = name is not None and name.value in _PLAIN_TOKENIZER_CLASSES
        bert_settings: dict[str, bool | None] = {}
        for key, own_key in () if is_plain else BERT_KEYS.items():
            if fact := self.tokenizer_fact(key, bool):
                bert_settings[own_key] = fact.value
        add_prefix_space = None if is_plain else self.tokenizer_fact("add_prefix_space", bool)
        added, added_tokens = self.tokenizer_settings[-1].section("added_tokens_decoder"), []
        for key in added.given_keys():
            if not re.fullmatch("[0-9]{1,9}", key):
                raise added.fault(key, "expected a token id as the key")
            token = added.section(key)
            flags = {x: token.get(x, bool) for x in ADDED_TOKEN_FLAGS if x in token.given_keys()}
            added_tokens.append({"id": int(key), "content": token.require("content", str), **flags})
        return Edits(
            bool(self.transformer.get("do_lower_case", bool)),
            bert_settings,
            add_prefix_space.value if add_prefix_space else None,
            added_tokens,
        )

    def pad_token(self) -> str | None:
        """Returns the padding token, which is written as a string or as an object."""
        config = self.tokenizer_settings[-1]
        if isinstance(config.raw("pad_token"), dict):
            return config.section("pad_token").get("content", str)
        return config.get("pad_token", str)

    def prompts(self) -> dict[str, Fact[str]]:
        prompts = self.sentence.section("prompts")
        return {
            name: Fact(prompts.get(name, str) or "", prompts.origin)
            for name in prompts.members or ()
        }

    def activation(self) -> Fact[str] | None:
        """Returns the name of the function that a cross-encoder applies to its logits."""
        fact = (
            self.sentence.fact("activation_fn", str)
            or self.model.section("sentence_transformers").fact("activation_fn", str)
            or self.model.fact("sbert_ce_default_activation_function", str)
        )
        return Fact(torch_class(fact.value), fact.origin) if fact else None

    def require_plain_text(self) -> None:
        """Refuses by name any setting by which a text is more than tokenised and run."""
        config = self.transformer
        if (task := config.get("transformer_task", str)) not in (None, *_TASK_OUTPUTS):
            raise config.unexpected("transformer_task", " or ".join(_TASK_OUTPUTS))
        for key in _UNSUPPORTED_MODULE_KEYS:
            if config.raw(key) is not None:
                raise config.fault(key, "this setting of Transformer isn't supported")
        modalities = config.section("modality_config")
        if modalities.raw("message") is not None:
            raise modalities.fault("message", "a chat template round the text isn't supported")
        output, text = _TASK_OUTPUTS[task or "feature-extraction"], modalities.section("text")
        for key, usual in (("method", "forward"), ("method_output_name", output)):
            if text.members and text.raw(key) != usual:
                raise text.unexpected(key, f"'{usual}', the only one that is supported")
        for settings in self._processing_settings():
            for key in settings.given_keys():
                is_usual = key == "truncation" and settings.raw(key) in (True, "longest_first")
                if not (is_usual or key in ("max_length", "padding", "pad_to_multiple_of")):
                    raise settings.fault(key, "this setting of the tokenizer isn't supported")
        for settings in self.tokenizer_settings:
            if settings.raw("split_special_tokens"):
                raise settings.fault("split_special_tokens", "this setting isn't supported")

    def _processing_settings(self) -> list[JsonObject]:
        return list(map(self.transformer.section("processing_kwargs").section, ("common", "text")))


def read_text_files(
    folders: Sequence[Location], tokenizer_folder: Location | None = None
) -> TextFiles:
    """Takes each file from the first folder that has it.

    `tokenizer_folder` is that of a tokenizer which may be another model's. It gives the
    tokenizer's own settings, and the length if the model has no modules.
    """
    borrowed = [tokenizer_folder] if tokenizer_folder else []
    modules = find_modules(folders)
    folders = _with_transformer_folder(list(dict.fromkeys(folders)), modules)

    def read(name: str, places: Sequence[Location] = folders) -> JsonObject:
        return JsonObject.read(find_nearest(places, name))

    if modules:
        transformer = next((x for x in map(read, _MODULE_CONFIGS) if x.members), JsonObject())
    else:
        transformer = read(_MODULE_CONFIGS[0], [*folders, *borrowed])
    overrides = map(transformer.section, ("tokenizer_args", "processor_kwargs"))
    return TextFiles(
        tuple(folders),
        modules,
        read(_MODEL_CONFIG),
        read(_SENTENCE_CONFIG),
        transformer,
        (*overrides, read(_TOKENIZER_CONFIG, [*borrowed, *folders])),
    )


def _with_transformer_folder(folders: list[Location], modules: Modules | None) -> list[Location]:
    """Adds the Transformer module's folder, before the root and an exporter's copies."""
    if modules is None:
        return folders
    root, own = modules.root, modules.transformer.folder
    nearer = [x for x in folders[: folders.index(root)] if x != inside(root, EXPORT_FOLDER)]
    return list(dict.fromkeys([*nearer, own, *folders]))


def _limit(config: JsonObject, key: str) -> Fact[int] | None:
    value = config.raw(key)
    if value is None or value == -1 or (type(value) in (int, float) and value >= _NO_LIMIT):
        return None
    if type(value) not in (int, float) or not value >= 1 or value % 1:
        raise config.unexpected(key, "a number of tokens")
    return Fact(int(value), config.origin)


def find_text_files(source: ModelSource) -> tuple[TextFiles, TextFiles | None]:
    """Reads the model's own files.

    If it has no modules and names a tokenizer elsewhere, the files there may be its own or another
    model's. The second result is then what they would make of it.
    """
    assert source.config.text is not None
    folders, is_used = model_folders(source), source.config.text.use_model_files
    if is_used is False:
        # A hub repository's root comes first, so that a cached tokenizer is found with no network.
        places = sorted(folders, key=lambda x: len(x.path) if isinstance(x, HubFile) else 0)
        return replace(read_text_files([]), folders=tuple(places)), None
    try:
        named = _named_tokenizer(source)
    except ConfigError as error:
        raise ConfigError.at((("text", "tokenizer"), str(error))) from None
    beside = folder_of(named) if named else None
    with needing_the_hub("text.use_model_files"):
        if beside and is_used:
            return read_text_files([*folders, beside], beside), None
        own = read_text_files(folders, beside)
        if beside is None or beside in folders or own.modules:
            return own, None
        return own, read_text_files([*folders, beside], beside)


def find_tokenizer(source: ModelSource, files: TextFiles, exported: Path | None) -> Location:
    """`exported` is the one that transformers made, which is what its library really uses."""
    places = [inside(each, TOKENIZER_NAME) for each in files.folders]
    if named := _named_tokenizer(source):
        places = [named]
    elif exported and source.pretrained:
        own = source.folder and source.folder.absolute()
        places = [own / TOKENIZER_NAME] if own and own != source.pretrained.root else []
        places.append(exported)
    if found := next(filter(find, places), None):
        return found
    raise ConfigError(
        f"there is no {' and no '.join(map(str, places))}. Name a {TOKENIZER_NAME} with "
        f"`text.tokenizer`: a path, or {SCHEME}OWNER/REPO/{TOKENIZER_NAME}"
    )


def tokenizer_paths(source: ModelSource) -> list[Path]:
    """Lists the files on this machine that could change what its text means, present or not.

    It never raises: a file that can't be read is for the model's load to report.
    """
    if source.config.text is None:
        return []
    folders, paths = model_folders(source), list[Path]()
    with suppress(ConfigError):
        if isinstance(named := _named_tokenizer(source), Path) and find(named):
            folders.append(named.parent)
        paths += [named] if isinstance(named, Path) else []
    for file in local_paths(folders, [modules.MODULES_NAME]):
        with suppress(ConfigError):
            first, *later = modules.read_module_list(file)
            folders.append(first.folder)
            paths += local_paths([each.folder for each in later], _MODULE_NAMES)
    if source.config.text.use_model_files is False:
        return paths + local_paths(folders, [TOKENIZER_NAME])
    return paths + local_paths(dict.fromkeys(folders), (*FILE_NAMES, *_LAYOUT_NAMES))


def _named_tokenizer(source: ModelSource) -> Location | None:
    if not (name := source.config.text and source.config.text.tokenizer):
        return None
    if name.startswith(SCHEME):
        named = HubFile.parse(name)
        return named.at(TOKENIZER_NAME) if named.path == ROOT else named
    path = Path(name).absolute()
    return path / TOKENIZER_NAME if os.path.isdir(path) else path  # noqa: PTH112, it can't raise
