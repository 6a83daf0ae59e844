"""Turns a call's texts into token ids that the model takes, in a thread."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trtserve.protocol.json_data import show
from trtserve.repository.text_model import TextModel
from trtserve.tasks.text_json import MAX_CHARACTERS
from trtserve.tasks.text_requests import Embed, FieldError, Rerank
from trtserve.tensors import Array

if TYPE_CHECKING:
    from tokenizers import Encoding

# Characters or ids for one turn in a thread. A call that is cancelled stops between two.
_CHUNK_SIZE = 1 << 17
_SMALL_SIZE = 1 << 13
_FIRST_CHARACTERS_PER_TOKEN = 8
# A word that is cut gives other tokens, so a text's start must reach this far past the limit.
_SPARE_TOKENS = 128
_MAX_QUERY_CHARACTERS = 1 << 26  # counted for each document, since it is tokenised with each

# Large chunks take turns here, and leave the loop's own threads to short texts and to /metrics.
_BULK_THREADS = ThreadPoolExecutor(2, "tokenizer")

# It is told of the host memory that the call is about to keep, and may refuse.
Hold = Callable[[int], None]


class Row(NamedTuple):
    ids: Array
    type_ids: Array | None = None  # None: all are 0

    @property
    def size_bytes(self) -> int:
        return sum(each.nbytes for each in self if each is not None)


async def tokenize(model: TextModel, call: Embed | Rerank, hold: Hold) -> list[Row]:
    """With no documents, the query is paired with an empty one, so that it is checked as ever."""
    encoder, rows = _Encoder(model, call), list[Row]()
    items: Sequence[Any] = call.inputs if isinstance(call, Embed) else call.documents or [""]
    query_size = 0 if isinstance(call, Embed) else len(call.query)
    for chunk, size in _chunks(items, query_size):
        rows += await asyncio.get_running_loop().run_in_executor(
            _BULK_THREADS if size > _SMALL_SIZE else None, encoder.encode, items[chunk], chunk.start
        )
        hold(sum(row.size_bytes for row in rows[chunk]))
    return rows


def _chunks(items: Sequence[Any], query_size: int) -> Iterator[tuple[slice, int]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += len(item) + query_size
        if size >= _CHUNK_SIZE or end == len(items):
            yield slice(start, end), size
            start, size = end, 0


class _Encoder:
    """For one call, and one thread at a time."""

    def __init__(self, model: TextModel, call: Embed | Rerank) -> None:
        self._tokenizer = model.tokenizer
        self._query = call.query if isinstance(call, Rerank) else None
        self._pair_count = len(call.documents) if isinstance(call, Rerank) else 0
        self._query_start: str | None = None
        self._key = "input" if self._query is None else "documents"
        self._cuts = model.config.truncate if call.truncate.is_on is None else call.truncate.is_on
        self._limit = min(call.truncate.max_length or model.max_length, model.max_length)
        if self._limit <= model.special_count:
            raise FieldError(
                f"truncate_prompt_tokens: got {self._limit}, expected more than the "
                f"{model.special_count} special tokens",
                "truncate_prompt_tokens",
            )

    def encode(self, items: Sequence[Any], first: int) -> list[Row]:
        """`first` is where they start in the call."""
        from tokenizers import Truncation

        if isinstance(items[0], list):
            return [self._given(ids, index) for index, ids in enumerate(items, first)]
        if self._query is not None and self._query_start is None:
            self._query_start = self._checked_start(self._query)
        for index, text in enumerate(items, first):
            _check_unicode(text, f"{self._key}[{index}]", self._key)
        starts = map(self._start, items)
        encodings = self._tokenizer.encode_batch(
            [x if self._query_start is None else (self._query_start, x) for x in starts],
            truncation=Truncation(self._limit) if self._cuts else None,
        )
        pairs = enumerate(zip(items, encodings, strict=True), first)
        return [self._row(text, encoding, index) for index, (text, encoding) in pairs]

    def _checked_start(self, query: str) -> str:
        _check_unicode(query, "query", "query")
        if len(start := self._start(query)) * self._pair_count > _MAX_QUERY_CHARACTERS:
            raise FieldError(
                f"query: {len(query)} characters are too many for {self._pair_count} documents",
                "query",
            )
        return start

    def _start(self, text: str) -> str:
        """All of it, or enough that the rest changes nothing within the limit."""
        enough = self._limit + _SPARE_TOKENS
        size = enough * _FIRST_CHARACTERS_PER_TOKEN
        while size < min(len(text), MAX_CHARACTERS):
            if len(self._tokenizer.encode(text[:size])) >= enough:
                return text[:size]
            size *= 4
        return text[:MAX_CHARACTERS]

    def _row(self, text: str, encoding: "Encoding", index: int) -> Row:
        is_whole = max(len(text), len(self._query or "")) <= MAX_CHARACTERS
        if not self._cuts and not is_whole:
            raise self._too_long(index, f"over {MAX_CHARACTERS} characters")
        if len(encoding) > self._limit:
            whole = self._tokenizer.encode(text if self._query is None else (self._query, text))
            raise self._too_long(index, f"{len(whole)} tokens")
        if not len(encoding):
            raise FieldError(
                f"{self._key}[{index}] has no tokens, and this model's tokenizer adds none",
                self._key,
            )
        type_ids = np.array(encoding.type_ids, np.int8) if self._query is not None else None
        return Row(np.array(encoding.ids, np.int32), type_ids)

    def _given(self, ids: list[Any], index: int) -> Row:
        """No special token is added. TensorRT would read outside its table for a wrong id."""
        if len(ids) > self._limit:
            if not self._cuts:
                raise self._too_long(index, f"{len(ids)} tokens")
            last, added = ids[-1], self._tokenizer.added_tokens
            is_special = type(last) is int and last in added and added[last].special
            ids = [*ids[: self._limit - 1], last if is_special else ids[self._limit - 1]]
        size = self._tokenizer.get_vocab_size()
        for each in ids:
            if type(each) is not int or not 0 <= each < size:
                raise FieldError(
                    f"input[{index}]: got {show(each)}, expected a token id of this model's "
                    f"vocabulary, from 0 to {size - 1}",
                    "input",
                )
        return Row(np.array(ids, np.int32))

    def _too_long(self, index: int, length: str) -> FieldError:
        company = "" if self._query is None else " with the query"
        return FieldError(
            f"{self._key}[{index}] has {length}{company}, and the limit is {self._limit} tokens. "
            'Send less, or add "truncate": true',
            self._key,
            "context_length_exceeded",
        )


def _check_unicode(text: str, place: str, key: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FieldError(
            f"{place} is not valid Unicode: character {error.start} is half a surrogate pair", key
        ) from None
