"""What a call to embed, rerank or classify asks, from OpenAI's, Cohere's and vLLM's bodies."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

from trtserve.protocol.json_data import show
from trtserve.repository.text.settings import MAX_PROMPT_CHARACTERS
from trtserve.tasks.text.fields import FieldError, Fields, agreed, unexpected

MAX_TEXTS = 2048  # in one call, as at OpenAI

_IS_LEFT = {"left": True, "right": False}
_IS_BASE64 = {"float": False, "base64": True}
# Cohere's words for `truncate`: whether it cuts, and whether on the left.
_TRUNCATE_WORDS = {"none": (False, None), "start": (True, True), "end": (True, False)}
# The names that models give to their two prompts for search, and services to those kinds of text.
_QUERY_NAMES = ("query", "search_query", "retrieval.query")
_DOCUMENT_NAMES = ("document", "passage", "corpus", "search_document", "retrieval.passage")
_MAX_LISTED_PROMPTS = 20


@dataclass(frozen=True)
class Truncate:
    is_on: bool | None  # None here and below: as the model's config and files say
    is_left: bool | None
    max_length: int | None
    max_length_key: str

    @classmethod
    def of(cls, fields: Fields) -> Self:
        def count(key: str) -> int | None:
            return -1 if fields.raw(key) == -1 else fields.count(key)  # vLLM's "the model's limit"

        given, is_left = fields.raw("truncate"), None
        if isinstance(given, str) and given[:8].lower() in _TRUNCATE_WORDS:
            given, is_left = _TRUNCATE_WORDS[given.lower()]
        elif not isinstance(given, bool | None):
            raise unexpected("truncate", given, "true or false, or NONE, START or END")
        _, is_on = agreed({"truncate": given, "truncation": fields.flag("truncation")})
        sides = {x: fields.choice(x, _IS_LEFT) for x in ("truncation_direction", "truncation_side")}
        _, is_left = agreed({"truncate": is_left, **sides})
        key, length = fields.any_of(count, "truncate_prompt_tokens", "max_tokens", "max_length")
        return cls(True if length else is_on, is_left, None if length == -1 else length, key)


@dataclass(frozen=True)
class Prompt:
    """The prompt that a call picks: by its text, by its name, or by the kind of text sent."""

    key: str | None = None  # None: the model's default
    value: str = ""

    @classmethod
    def of(cls, fields: Fields, *keys: str) -> Self:
        given = {x: value for x in keys if (value := fields.optional(x, str)) is not None}
        if len(given) > 1:
            raise FieldError(f"{' and '.join(given)} each pick a prompt. Send only one", keys[0])
        for key, value in given.items():
            if len(value) > MAX_PROMPT_CHARACTERS:
                raise unexpected(key, value, f"at most {MAX_PROMPT_CHARACTERS} characters")
            return cls(key, value)
        return cls()

    def text(self, prompts: Mapping[str, str], default: str) -> str:
        if self.key in (None, "prompt"):
            return self.value if self.key else default
        names = [self.value]
        if self.key != "prompt_name":
            names += next((x for x in (_QUERY_NAMES, _DOCUMENT_NAMES) if self.value in x), ())
        # sentence-transformers saves an empty `query` and `document` with every model.
        if texts := [prompts[each] for each in names if each in prompts]:
            return next(filter(None, texts), "")
        if "document" in names[1:] and not prompts.keys().isdisjoint(_QUERY_NAMES):
            return ""  # many models mark only their queries
        known = ", ".join(map(show, list(prompts)[:_MAX_LISTED_PROMPTS])) or "none"
        raise FieldError(
            f"{self.key}: the model has no prompt for {show(self.value)}. It has {known}. Leave "
            "this key out, or add the prompt to `text.prompts` in its config",
            self.key,
        )


@dataclass(frozen=True)
class Texts:
    """A call whose inputs are each run alone."""

    inputs: list[str] | list[list[Any]]  # token ids are checked when the vocabulary is known
    truncate: Truncate
    prompt: Prompt
    adds_special_tokens: bool


@dataclass(frozen=True)
class Embed(Texts):
    task: ClassVar = "embed"

    dimensions: int | None
    normalize: bool | None  # None: as the model does
    normalize_key: str
    is_base64: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        fields = Fields(body)
        inputs = _inputs(fields.raw("input"))
        read_encoding = partial(fields.choice, choices=_IS_BASE64)
        normalize_keys = ("normalize", "normalized", "normalize_embeddings", "use_activation")
        normalize_key, normalize = fields.any_of(fields.flag, *normalize_keys)
        call = cls(
            inputs,
            Truncate.of(fields),
            Prompt.of(fields, "prompt_name", "prompt", "input_type", "task"),
            fields.flag("add_special_tokens") is not False,
            fields.any_of(fields.count, "dimensions", "output_dimension", "truncate_dim")[1],
            normalize,
            normalize_key,
            bool(fields.any_of(read_encoding, "encoding_format", "embedding_type")[1]),
        )
        fields.refuse_the_rest()
        return call


@dataclass(frozen=True)
class Classify(Texts):
    """Its inputs are pictures, if that is what the model takes."""

    task: ClassVar = "classify"

    returns_logits: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        fields = Fields(body)
        if (given := fields.raw("input")) == []:
            raise unexpected("input", given, "at least one text or picture")
        inputs = _inputs(given)
        if isinstance(inputs[0], list) and isinstance(inputs[0][0], str):
            raise FieldError("input[0]: a pair of texts isn't supported. Send single ones", "input")
        call = cls(
            inputs,
            Truncate.of(fields),
            Prompt.of(fields, "prompt_name", "prompt"),
            fields.flag("add_special_tokens") is not False,
            _wants_logits(fields),
        )
        fields.refuse_the_rest()
        return call


@dataclass(frozen=True)
class Rerank:
    task: ClassVar = "rerank"

    query: str
    documents: list[str]
    truncate: Truncate
    prompt: Prompt  # it goes before the query
    max_query_length: int | None  # in tokens, like the next
    max_document_length: int | None
    top_n: int | None
    returns_documents: bool
    returns_logits: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        def limit(key: str) -> int | None:
            return fields.count(key) if fields.optional(key, int) else None  # to vLLM, 0 is none

        fields = Fields(body)
        query, documents = fields.required("query", str), fields.required("documents", list)
        _check_count("documents", documents)
        call = cls(
            query,
            [_document(each, index) for index, each in enumerate(documents)],
            Truncate.of(fields),
            Prompt.of(fields, "prompt_name", "prompt"),
            limit("max_tokens_per_query"),
            limit("max_tokens_per_doc"),
            fields.any_of(fields.count, "top_n", "top_k")[1],
            bool(fields.any_of(fields.flag, "return_documents", "return_text")[1]),
            _wants_logits(fields),
        )
        fields.refuse_the_rest()
        return call


TextCall = Embed | Classify | Rerank


def _wants_logits(fields: Fields) -> bool:
    is_raw = {"raw_scores": fields.flag("raw_scores")}
    for key in ("use_activation", "activation", "normalize"):
        is_raw[key] = None if (flag := fields.flag(key)) is None else not flag
    return bool(agreed(is_raw)[1])


def _inputs(given: Any) -> list[Any]:
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    inputs = [given] if is_one else given
    if not (inputs and isinstance(inputs, list)):
        expected = "a string, a list of strings, a list of token ids or a list of those"
        raise unexpected("input", given, expected)
    _check_count("input", inputs)
    kind = list if isinstance(inputs[0], list) else str
    for index, each in enumerate(inputs):
        if not isinstance(each, kind) or each == []:
            expected = "a string" if kind is str else "a list of at least one token id"
            raise FieldError(f"input[{index}]: got {show(each)}, expected {expected}", "input")
    return inputs


def _document(given: object, index: int) -> str:
    """Returns a document's text.

    Other keys beside `text` are the caller's own, except Jina's `image`, which it would rank.
    """
    text = given.get("text") if isinstance(given, dict) and not given.get("image") else given
    if not isinstance(text, str):
        raise FieldError(
            f'documents[{index}]: got {show(given)}, expected a string or {{"text": ...}}',
            "documents",
        )
    return text


def _check_count(key: str, texts: list[Any]) -> None:
    if len(texts) > MAX_TEXTS:
        raise FieldError(f"{key}: got {len(texts)} items, expected at most {MAX_TEXTS}", key)
