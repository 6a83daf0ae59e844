"""Turns a call's texts into token ids that the model takes, in a thread."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from trtserve.errors import TooLargeError
from trtserve.protocol.json_data import show
from trtserve.repository.text.model import TextModel
from trtserve.spec.tensors import Array
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.parsing import MAX_CHARACTERS
from trtserve.tasks.text.requests import Rerank, TextCall, Texts

# Characters or ids for one turn in a thread. A call that is cancelled stops between two.
_CHUNK_SIZE = 1 << 17
_SMALL_SIZE = 1 << 13
_FIRST_CHARACTERS_PER_TOKEN = 8
# A word that is cut gives other tokens, so an excerpt must reach this far past what is kept of it.
_SPARE_TOKENS = 128
_REST_OF_WORD = re.compile(r"\S{0,4096}+")
_MAX_COUNTED_CHARACTERS = 1 << 16  # of a text that is too long, to give its length in the error
_MAX_COMPARED_TOKENS = 1 << 15
_MAX_CALL_TOKENS = 1 << 24

# Large chunks take turns here, and leave the loop's own threads to short texts and to /metrics.
_BULK_THREADS = ThreadPoolExecutor(2, "tokenizer")

# It is told of the host memory that the call is about to keep, and may refuse.
Hold = Callable[[int], None]


class Row(NamedTuple):
    ids: Array
    type_ids: Array | None = None  # None: all are 0
    skipped_count: int = 0  # of its first tokens, which are a prompt's that pooling leaves out

    @property
    def size_bytes(self) -> int:
        return self.ids.nbytes + (0 if self.type_ids is None else self.type_ids.nbytes)


async def tokenize(model: TextModel, call: TextCall, hold: Hold) -> list[Row]:
    """Tokenises a call's texts in worker threads, and returns a row of ids for each.

    With no documents, the query is paired with an empty one, so that it is checked as ever.
    """
    encoder, rows, token_count = _Encoder(model, call), list[Row](), 0
    items: Sequence[Any] = call.inputs if isinstance(call, Texts) else call.documents or [""]
    shared_size = len(encoder.prompt) + (0 if isinstance(call, Texts) else len(call.query))
    for chunk, size in _chunks(items, shared_size):
        rows += await asyncio.get_running_loop().run_in_executor(
            _BULK_THREADS if size > _SMALL_SIZE else None, encoder.encode, items[chunk], chunk.start
        )
        token_count += sum(len(row.ids) for row in rows[chunk])
        if token_count > _MAX_CALL_TOKENS:
            raise TooLargeError(
                f"its texts exceed the maximum allowed, {_MAX_CALL_TOKENS} tokens in all. Send "
                "fewer at once"
            )
        hold(sum(row.size_bytes for row in rows[chunk]))
    return rows


def _chunks(items: Sequence[Any], shared_size: int) -> Iterator[tuple[slice, int]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += len(item) + shared_size
        if size >= _CHUNK_SIZE or end == len(items):
            yield slice(start, end), size
            start, size = end, 0


class _Encoder:
    """Tokenises one call's texts, with its prompt and truncation. One thread at a time calls it."""

    def __init__(self, model: TextModel, call: TextCall) -> None:
        self._model, self._call, self._tokenizer = model, call, model.tokenizer
        self._key = "input" if isinstance(call, Texts) else "documents"
        self.prompt = call.prompt.text(model.prompts, model.default_prompt)
        _check_unicode(self.prompt, "prompt", "prompt")
        self._adds_specials = isinstance(call, Rerank) or call.adds_special_tokens
        self._special_count = model.tokenizer.template.size if self._adds_specials else 0
        asked = call.truncate
        self._cuts = model.config.truncate if asked.is_on is None else asked.is_on
        self._cuts_left = model.cuts_left if asked.is_left is None else asked.is_left
        cut_length = asked.max_length or model.own_max_length
        self._limit = min(cut_length, model.max_length)
        # Cutting a text sooner than was asked would give another answer, so it is refused instead.
        self._can_cut = cut_length == self._limit
        self._room = self._limit - self._special_count
        self._query_ids: list[int] | None = None
        if self._room < 1:
            raise FieldError(
                f"{asked.max_length_key}: got {self._limit}, expected more than the "
                f"{self._special_count} special tokens",
                asked.max_length_key,
            )

    def encode(self, items: Sequence[Any], first: int) -> list[Row]:
        """Turns texts or given ids into token rows. They start at index `first` of the call."""
        if isinstance(items[0], list):
            return [self._given(ids, index) for index, ids in enumerate(items, first)]
        places = [f"{self._key}[{index}]" for index in range(first, first + len(items))]
        if isinstance(self._call, Rerank):
            return self._pairs(self._call, items, places)
        texts, skipped_count = [self.prompt + each for each in items], self._skipped_count()
        split = self._split(texts, places, self._room + 1, from_end=self._cuts_left)
        rows = []
        for text, ids, place in zip(texts, split, places, strict=True):
            if len(ids) > self._room:
                self._require_cutting(place, [text])
            rows.append(self._row([self._cut(ids, self._room)], place, skipped_count))
        return rows

    def _pairs(self, call: Rerank, documents: Sequence[str], places: list[str]) -> list[Row]:
        query, room = self.prompt + call.query, self._room
        # Which of the two is the longer decides how they are cut, so both are read past the limit.
        most = max(_MAX_COMPARED_TOKENS if self._cuts else 0, room) + 1
        if self._query_ids is None:
            (self._query_ids,) = self._capped([query], ["query"], most, call.max_query_length)
        first, rows = self._query_ids, []
        split = self._capped(documents, places, max(len(first), room) + 1, call.max_document_length)
        for document, second, place in zip(documents, split, places, strict=True):
            if self._cuts and min(len(first), len(second)) >= most:
                raise self._too_long(place, f"over {most - 1} tokens, as has the query")
            if len(first) + len(second) > room:
                is_capped = call.max_query_length or call.max_document_length
                self._require_cutting(place, [] if is_capped else [query, document])
            lengths = _longest_first(len(first), len(second), room)
            rows.append(self._row(list(map(self._cut, (first, second), lengths)), place))
        return rows

    def _capped(
        self, texts: Sequence[str], places: list[str], wanted: int, cap: int | None
    ) -> list[list[int]]:
        """Returns each text's token ids, as `_split` does, but cut to `cap` if that is given."""
        if cap is None:
            return self._split(texts, places, wanted, from_end=self._cuts_left)
        wanted = cap if self._cuts_left else min(cap, wanted)
        return [ids[:cap] for ids in self._split(texts, places, wanted, from_end=False)]

    def _split(
        self, texts: Sequence[str], places: list[str], wanted: int, *, from_end: bool
    ) -> list[list[int]]:
        """Returns each text's ids: all of them, or at least the `wanted` at that end of it."""
        for text, place in zip(texts, places, strict=True):
            _check_unicode(text, place, place.partition("[")[0])
            if len(text) > MAX_CHARACTERS and (from_end or not self._cuts):  # its end wasn't kept
                raise self._too_many_characters(place)
        enough, split = wanted + _SPARE_TOKENS, dict[int, list[int]]()
        size = min(enough * _FIRST_CHARACTERS_PER_TOKEN, MAX_CHARACTERS)
        while left := [index for index in range(len(texts)) if index not in split]:
            excerpts = [_excerpt(texts[index], size, from_end=from_end) for index in left]
            found = zip(left, excerpts, self._tokenizer.split(excerpts), strict=True)
            for index, excerpt, ids in found:
                is_whole = len(excerpt) == len(texts[index]) <= MAX_CHARACTERS
                if is_whole or len(ids) >= enough:
                    split[index] = ids[-wanted:] if from_end else ids[:wanted]
                elif size == MAX_CHARACTERS:
                    raise self._too_many_characters(places[index])
            size = min(2 * size, MAX_CHARACTERS)
        return [split[index] for index in range(len(texts))]

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(len(ids) - length, 0) :] if self._cuts_left else ids[:length]

    def _row(self, texts: list[list[int]], place: str, skipped_count: int = 0) -> Row:
        model, template = self._model, self._tokenizer.template
        ids = template.ids(texts) if self._adds_specials else texts[0]
        if len(ids) <= skipped_count:
            raise FieldError(f"{place} has no tokens, and no special one is added", self._key)
        if (largest := max(ids)) >= model.id_count:
            raise FieldError(
                f"{place} has the token id {largest}, and the model's vocabulary ends at "
                f"{model.id_count - 1}. Its tokenizer may be another model's",
                self._key,
            )
        type_ids = np.array(template.type_ids(texts), np.int8) if model.uses_token_types else None
        return Row(np.array(ids, np.int32), type_ids, skipped_count)

    def _skipped_count(self) -> int:
        """Counts a prompt's tokens as sentence-transformers does: alone, but for a closing one."""
        vectors = self._model.vectors
        if not (self.prompt and vectors and vectors.settings.excludes_prompt):
            return 0
        if vectors.embedding.is_pooled:
            raise FieldError(
                "prompt: this model leaves a prompt out of its pooling, which takes one under "
                "`text.prompts` in its config",
                "prompt",
            )
        (ids,) = self._tokenizer.split([self.prompt])
        before, after = self._tokenizer.template.specials if self._adds_specials else ([], [])
        return len(before) + min(len(ids), self._room) + len(after[:-1])

    def _given(self, ids: list[Any], index: int) -> Row:
        """Takes a caller's own ids, if their special tokens show that they are this model's."""
        place, size = f"input[{index}]", min(self._tokenizer.size, self._model.id_count)
        before, after = self._tokenizer.template.specials
        has_specials = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        if self._adds_specials and not (has_specials and before and after):
            raise _foreign_ids(place, before, after)
        if self.prompt:
            raise FieldError(
                f'{place}: a prompt can\'t be put before token ids. Send text, or "prompt": ""',
                "input",
            )
        if len(ids) > self._limit:
            if not (self._cuts and self._can_cut):
                raise self._too_long(place, f"{len(ids)} tokens")
            if not has_specials or len(before) + len(after) >= self._limit:
                before, after = [], []
            text = ids[len(before) : len(ids) - len(after)]
            ids = before + self._cut(text, self._limit - len(before) - len(after)) + after
        for each in ids:
            if type(each) is not int or not 0 <= each < size:
                raise FieldError(
                    f"{place}: got {show(each)}, expected a token id of this model's vocabulary, "
                    f"from 0 to {size - 1}",
                    "input",
                )
        return Row(np.array(ids, np.int32))

    def _require_cutting(self, place: str, texts: list[str]) -> None:
        """Refuses an input that is too long, unless it is to be cut. `texts` give its length."""
        if self._cuts and self._can_cut:
            return
        length = f"over {self._limit} tokens"
        if texts and sum(map(len, texts)) <= _MAX_COUNTED_CHARACTERS:
            length = f"{sum(map(len, self._tokenizer.split(texts))) + self._special_count} tokens"
        raise self._too_long(place, length + " with the query" * (self._key == "documents"))

    def _too_many_characters(self, place: str) -> FieldError:
        return self._too_long(place, f"over {MAX_CHARACTERS} characters")

    def _too_long(self, place: str, length: str) -> FieldError:
        remedy = "Send less"
        if not self._can_cut:
            remedy += f', or have it cut there with "truncate_prompt_tokens": {self._limit}'
        elif not self._cuts:
            remedy += ', or add "truncate": true'
        return FieldError(
            f"{place} has {length}, and the limit is {self._limit} tokens. {remedy}",
            place.partition("[")[0],
            "context_length_exceeded",
        )


def _excerpt(text: str, size: int, *, from_end: bool) -> str:
    """Returns `size` characters from one end of a text, and the rest of the word that they cut."""
    if len(text) <= size:
        return text
    beyond = text[-size - 1 :: -1] if from_end else text[size:]
    rest = _REST_OF_WORD.match(beyond)
    size += rest.end() if rest else 0
    return text[-size:] if from_end else text[:size]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Shares the room as transformers does: the shorter text of a pair keeps up to half of it."""
    if first > second:
        second = min(second, room // 2)
        return room - second, second
    first = min(first, room // 2)
    return first, room - first


def _foreign_ids(place: str, before: list[int], after: list[int]) -> FieldError:
    if before and after:
        fault = f"lacks this model's special tokens, {before} before and {after} after"
    else:
        fault = "has token ids, and this model has no special tokens round them to know its own by"
    return FieldError(
        f"{place} {fault}, so it may come from another tokenizer. Send text: for LangChain's "
        "OpenAIEmbeddings, set check_embedding_ctx_length=False. To run this model's own ids as "
        'they are, add "add_special_tokens": false',
        "input",
    )


def _check_unicode(text: str, place: str, key: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FieldError(
            f"{place} is not valid Unicode: character {error.start} is half a surrogate pair", key
        ) from None
