"""What a call for embeddings or for reranking asks, from OpenAI's and Cohere's bodies."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

from trtserve.errors import InvalidRequestError
from trtserve.protocol.json_data import show

T = TypeVar("T")

MAX_TEXTS = 2048  # in one call, as at OpenAI

_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list"}


class FieldError(InvalidRequestError):
    """One key of the body is at fault, which OpenAI's errors name."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code

    def within(self, subject: str) -> Self:
        return type(self)(f"{subject}: {self}", self.param, self.code)

    def again(self) -> Self:
        return type(self)(str(self), self.param, self.code)


@dataclass(frozen=True)
class Truncate:
    is_on: bool | None  # None: as the model's config says
    max_length: int | None = None


@dataclass(frozen=True)
class Embed:
    inputs: list[str] | list[list[Any]]  # token ids are checked when the vocabulary is known
    truncate: Truncate
    dimensions: int | None
    is_base64: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        given = body.get("input")
        is_one = isinstance(given, str) or (
            isinstance(given, list) and given and type(given[0]) is int
        )
        inputs = [given] if is_one else given
        if not (inputs and isinstance(inputs, list)):
            expected = "a string, a list of strings, a list of token ids or a list of those"
            raise _unexpected("input", given, expected)
        _check_count("input", inputs)
        kind = list if isinstance(inputs[0], list) else str
        for index, each in enumerate(inputs):
            if not isinstance(each, kind) or each == []:
                expected = "a string" if kind is str else "a list of at least one token id"
                raise FieldError(f"input[{index}]: got {show(each)}, expected {expected}", "input")
        if (encoding := body.get("encoding_format")) not in (None, "float", "base64"):
            raise _unexpected("encoding_format", encoding, "float or base64")
        return cls(inputs, _truncate(body), _count(body, "dimensions"), encoding == "base64")


@dataclass(frozen=True)
class Rerank:
    query: str
    documents: list[str]
    truncate: Truncate
    top_n: int | None
    returns_documents: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        query, given = required(body, "query", str), required(body, "documents", list)
        _check_count("documents", given)
        documents = []
        for index, each in enumerate(given):
            if not isinstance(text := each.get("text") if isinstance(each, dict) else each, str):
                raise FieldError(
                    f'documents[{index}]: got {show(each)}, expected a string or {{"text": ...}}',
                    "documents",
                )
            documents.append(text)
        returns_documents = bool(_optional(body, "return_documents", bool))
        return cls(query, documents, _truncate(body), _count(body, "top_n"), returns_documents)


def required(body: dict[str, Any], key: str, kind: type[T]) -> T:
    if (value := _optional(body, key, kind)) is None:
        raise _unexpected(key, None, _KINDS[kind])
    return value


def _optional(body: dict[str, Any], key: str, kind: type[T]) -> T | None:
    if (value := body.get(key)) is not None and type(value) is not kind:
        raise _unexpected(key, value, _KINDS[kind])
    return value


def _count(body: dict[str, Any], key: str) -> int | None:
    if (count := _optional(body, key, int)) is not None and count < 1:
        raise _unexpected(key, count, "at least 1")
    return count


def _truncate(body: dict[str, Any]) -> Truncate:
    """`truncate_prompt_tokens` is vLLM's, where -1 stands for the model's limit."""
    is_on, key = _optional(body, "truncate", bool), "truncate_prompt_tokens"
    if body.get(key) is None:
        return Truncate(is_on)
    return Truncate(True, None if body[key] == -1 else _count(body, key))


def _check_count(key: str, texts: list[Any]) -> None:
    if len(texts) > MAX_TEXTS:
        raise FieldError(f"{key}: got {len(texts)} items, expected at most {MAX_TEXTS}", key)


def _unexpected(key: str, value: object, expected: str) -> FieldError:
    got = "nothing" if value is None else show(value)
    return FieldError(f"{key}: got {got}, expected {expected}", key)
