"""Reads the keys of a text call's body, under the names that the usual services give them.

A key that would change the answer is honoured or refused. Those here are from OpenAI, Cohere,
Jina, Voyage, Text Embeddings Inference, vLLM and sentence-transformers.
"""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from trtserve.errors import InvalidRequestError
from trtserve.protocol.json_data import show

T = TypeVar("T")

_MAX_KEYS = 64
_MAX_KEY_CHARACTERS = 40
_MISSPELLING_SIMILARITY = 0.85
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list"}

# They say who calls or when to run, and nothing about the answer.
_HARMLESS_KEYS = frozenset({"model", "user", "priority", "request_id", "cache_salt"})
_FLOATS = ("float", "float32")
# Keys that ask for what this server doesn't do, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # The form of a vector.
    **dict.fromkeys(("output_dtype", "embed_dtype", "precision", "encoding_type"), _FLOATS),
    "embedding_types": (["float"],),
    "endianness": ("native", "little"),
    "output_value": ("sentence_embedding",),
    # Other kinds of answer.
    **dict.fromkeys(("return_multivector", "return_tokenized_input"), (False,)),
    **dict.fromkeys(("return_embeddings", "return_sparse", "return_colbert_vecs"), (False,)),
    **dict.fromkeys(("late_chunking", "enable_auto_chunking"), (False,)),
    **dict.fromkeys(("relevant_spans", "max_chunks_per_doc", "pooling", "pooling_type"), ()),
    **dict.fromkeys(("pooling_mode", "embd_normalize", "score_threshold", "dimensionality"), ()),
    **dict.fromkeys(("task_type", "text_type", "max_seq_length", "truncate_input_tokens"), ()),
    **dict.fromkeys(("function_to_apply", "labels", "candidate_labels"), ()),
    # Other kinds of input.
    "rank_fields": (["text"], []),
    "modality": ("text",),
    **dict.fromkeys(("messages", "text_pair", "images", "inputs", "texts", "chat_template"), ()),
    **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({},)),
    **dict.fromkeys(("instruction", "instruct", "prefix"), ("",)),
    # Keys of one route that another lacks.
    **dict.fromkeys(("dimensions", "output_dimension", "input_type", "task"), ()),
    **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
    "add_special_tokens": (True,),
}
_REMEDIES = {
    **dict.fromkeys(("instruction", "instruct", "prefix"), "Send it as `prompt`"),
    **dict.fromkeys(("task_type", "text_type"), "Send it as `input_type`"),
    **dict.fromkeys(("max_seq_length", "truncate_input_tokens"), "Send it as `max_tokens`"),
    "dimensionality": "Send it as `dimensions`",
    "rank_fields": "Join those fields into each document's text",
    "max_chunks_per_doc": 'Split long documents yourself, or add "truncate": true',
}


class FieldError(InvalidRequestError):
    """One key of the body is at fault, which OpenAI's errors name."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code

    def within(self, subject: str) -> Self:
        return type(self)(f"{subject}: {self}", self.param, self.code)

    def again(self) -> Self:
        return type(self)(str(self), self.param, self.code)


class Fields:
    """A body, which notes the keys that have been read so that the rest can be judged."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        if len(body) > _MAX_KEYS:
            raise FieldError(f"the body has {len(body)} keys, expected at most {_MAX_KEYS}")
        self._body = body
        self._known_keys = set(_HARMLESS_KEYS)

    def raw(self, key: str) -> Any:
        self._known_keys.add(key)
        return self._body.get(key)

    def required(self, key: str, kind: type[T]) -> T:
        return required({key: self.raw(key)}, key, kind)

    def optional(self, key: str, kind: type[T]) -> T | None:
        return None if self.raw(key) is None else self.required(key, kind)

    def flag(self, key: str) -> bool | None:
        return self.optional(key, bool)

    def count(self, key: str) -> int | None:
        if (count := self.optional(key, int)) is not None and count < 1:
            raise unexpected(key, count, "at least 1")
        return count

    def choice(self, key: str, choices: Mapping[str, T]) -> T | None:
        """Returns what the key's word stands for, in any letter case."""
        if (word := self.raw(key)) is None:
            return None
        if not (isinstance(word, str) and word[:_MAX_KEY_CHARACTERS].lower() in choices):
            raise unexpected(key, word, " or ".join(choices))
        return choices[word.lower()]

    def any_of(self, read: Callable[[str], T | None], *keys: str) -> tuple[str, T | None]:
        """Reads keys that mean the same. Returns the one that was given, and its value."""
        return agreed({key: read(key) for key in keys})

    def refuse_the_rest(self) -> None:
        """Refuses an unread key that is known to change an answer, or is like one that does."""
        for key, value in self._body.items():
            if key in self._known_keys or value is None:
                continue
            if key in _UNSUPPORTED:
                if not any(type(value) is type(x) and value == x for x in _UNSUPPORTED[key]):
                    remedy = _REMEDIES.get(key, "Leave it out")
                    raise FieldError(f"{key}: {show(value)} isn't supported. {remedy}", key)
            elif len(key) <= _MAX_KEY_CHARACTERS:
                meaningful = sorted({*self._known_keys, *_UNSUPPORTED} - _HARMLESS_KEYS)
                if near := difflib.get_close_matches(
                    key.lower(), meaningful, 1, _MISSPELLING_SIMILARITY
                ):
                    raise FieldError(f"there is no key {show(key)}. Did you mean '{near[0]}'?")


def agreed(values: Mapping[str, T | None]) -> tuple[str, T | None]:
    """Returns the first key that has a value, with that value. The others must not differ."""
    given = [(key, value) for key, value in values.items() if value is not None]
    for key, value in given:
        if value != given[0][1]:
            raise FieldError(f"{given[0][0]} and {key} disagree. Send only one", key)
    return given[0] if given else (next(iter(values)), None)


def required(body: Mapping[str, Any], key: str, kind: type[T]) -> T:
    if type(value := body.get(key)) is not kind:
        raise unexpected(key, value, _KINDS[kind])
    return value


def unexpected(key: str, value: object, expected: str) -> FieldError:
    got = "nothing" if value is None else show(value)
    return FieldError(f"{key}: got {got}, expected {expected}", key)
