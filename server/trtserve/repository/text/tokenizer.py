"""Turns text into token ids, the same way under `tokenizers` 0.x and 1.x.

The library only splits a text. Special tokens are added here, by a template that is learnt from it
at load, since in 0.x cutting and joining are settings of the whole tokenizer, and not of a call.
"""

import hashlib
import importlib
import json
import os
import resource
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from trtserve.child import call_in_child
from trtserve.errors import ConfigError, InvalidRequestError, TrtserveError

# The keys of tokenizer_config.json, and what BERT's normalizer calls them.
BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# A real multilingual tokenizer, whose file has 9 MB, takes 400 MiB and 3 s.
_TRIAL_BASE_BYTES = 512 << 20
_TRIAL_BYTES_PER_FILE_BYTE = 64
_TRIAL_BASE_CPU_S = 10
_TRIAL_CPU_S_PER_FILE_MIB = 3
_TRIAL_TEXTS = (*string.printable, "Où? Паром, 今天。🌫️ \0", "a" * 500, "The ferry left. " * 50)
_MAX_TOKEN_ID = (1 << 31) - 1
_MAX_REMEMBERED_TRIALS = 4096

# So that a load after an eviction is quick: the digests of the files that have passed their trial,
# each with whether its edits change it.
_passed: dict[bytes, bool] = {}


class Edits(NamedTuple):
    lowercases_first: bool  # before the tokenizer's own normalizer
    bert_settings: dict[str, bool | None]
    add_prefix_space: bool | None  # for a byte-level pre-tokenizer. None leaves it as it is.
    added_tokens: list[dict[str, Any]]  # each with its id, its content and some of its flags


def edited(content: bytes, edits: Edits) -> bytes | None:
    """Makes the edits that transformers and sentence-transformers make to a tokenizer.json.

    Returns None if they change nothing. They are made to the JSON, since that is the same for every
    release of `tokenizers`.
    """
    document = json.loads(content)
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    normalizer: Any = document.get("normalizer")
    pre_tokenizer: Any = document.get("pre_tokenizer")
    added_tokens = document.get("added_tokens") or []
    if _type_of(normalizer) == "BertNormalizer":
        normalizer = normalizer | edits.bert_settings
    if edits.lowercases_first:
        steps = [{"type": "Lowercase"}, *([normalizer] if normalizer else [])]
        normalizer = {"type": "Sequence", "normalizers": steps}
    if _type_of(pre_tokenizer) == "ByteLevel" and edits.add_prefix_space is not None:
        pre_tokenizer = pre_tokenizer | {"add_prefix_space": edits.add_prefix_space}
    changes = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    if (merged := _merged(added_tokens, edits.added_tokens)) != added_tokens:
        changes["added_tokens"] = sorted(merged, key=lambda token: token["id"])
    if all(document.get(key) == value for key, value in changes.items()):
        return None
    return json.dumps(document | changes).encode()


def _merged(own: list[dict[str, Any]], others: list[dict[str, Any]]) -> list[dict[str, Any]]:
    tokens = {token["content"]: token for token in own}
    for token in others:
        usual = dict.fromkeys(ADDED_TOKEN_FLAGS, False) | {"normalized": not token.get("special")}
        known = tokens.get(token["content"], usual | token)
        tokens[token["content"]] = known | token | {"id": known["id"]}
    return list(tokens.values())


def _type_of(component: Any) -> object:
    return component.get("type") if isinstance(component, dict) else None


@dataclass(frozen=True)
class Template:
    """The special tokens before, between and after the texts of one input."""

    specials: tuple[list[int], ...]  # one more than there are texts
    special_types: tuple[list[int], ...]
    text_types: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))

    def ids(self, texts: Sequence[list[int]]) -> list[int]:
        return _interleaved(self.specials, texts)

    def type_ids(self, texts: Sequence[list[int]]) -> list[int]:
        types = [[kind] * len(text) for kind, text in zip(self.text_types, texts, strict=True)]
        return _interleaved(self.special_types, types)


class Tokenizer:
    """A tokenizer for single texts or for pairs. Any thread may use it."""

    def __init__(self, content: bytes, text_count: int) -> None:
        self._makings = content, text_count
        library: Any = importlib.import_module("tokenizers")  # late: most servers don't need it
        editable = library.Tokenizer.from_str(content.decode("utf-8-sig"))
        padding, truncation = editable.padding, editable.truncation
        # Each is held to one thread, since the other cores are the streams'.
        if hasattr(editable, "compile"):
            library.set_max_threads(1)
            editable.padding = editable.truncation = None
            self._tokenizer = editable.compile()
            self._encode_batch = self._tokenizer.encode_batch
        else:
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
            editable.no_padding()
            editable.no_truncation()
            self._tokenizer = editable
            self._encode_batch = editable.encode_batch_fast  # `encode` would keep the GIL
        # The sides in the file itself. Its lengths are only those of whoever last used it.
        self.cuts_left = _setting(truncation, "direction") == "left"
        self.pads_left = _setting(padding, "direction") == "left"
        self.own_pad_id: int | None = _setting(padding, "pad_id")
        self.size: int = self._tokenizer.get_vocab_size()
        self.template = self._learn_template(text_count)

    def __reduce__(self) -> tuple[type, tuple[bytes, int]]:
        """A worker makes its own from the same file."""
        return Tokenizer, self._makings

    def split(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, with no special tokens added."""
        with _failures(InvalidRequestError, TrtserveError, "the model's tokenizer fails"):
            return [each.ids for each in self._encode_batch(texts, add_special_tokens=False)]

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def _learn_template(self, text_count: int) -> Template:
        """Finds where ordinary texts land among the special tokens."""
        ids = {self.size // 2, self.size - 1, *range(min(self.size, 16))}
        words = ["a", "b", *(self._tokenizer.id_to_token(each) or "" for each in sorted(ids))]
        empty = self._tokenizer.encode_batch([_input([""] * text_count)])[0].ids
        usable = []
        for word in words:
            try:
                (own,) = self.split([word])
            except InvalidRequestError:  # it has no token for unknown words
                continue
            if own and set(own).isdisjoint(empty):
                usable.append(word)
        if not usable:
            raise ValueError("it turns no ordinary word into tokens")
        texts = [usable[0], f"{usable[-1]} {usable[0]}"][:text_count]
        (whole,) = self._tokenizer.encode_batch([_input(texts)])
        spans, text_types, start = [], [], 0
        for own in self.split(texts):
            place = whole.ids.index(own[0], start) if own[0] in whole.ids[start:] else start
            spans.append(slice(start, place))
            text_types += whole.type_ids[place : place + 1]
            start = place + len(own)
        spans.append(slice(start, None))
        specials, types = (tuple(x[span] for span in spans) for x in (whole.ids, whole.type_ids))
        template = Template(specials, types, tuple(text_types))
        if template.ids(self.split(texts)) != whole.ids or template.size != len(empty):
            raise ValueError("its post-processor does more than put special tokens round the text")
        return template


def open_tokenizer(content: bytes, edits: Edits, text_count: Literal[1, 2]) -> Tokenizer:
    """Opens a tokenizer, after a trial in a child: on some broken files the library aborts."""
    digest = hashlib.sha256(content + ascii((edits, text_count)).encode()).digest()
    if (is_edited := _passed.get(digest)) is None:
        try:
            is_edited = call_in_child(
                f"{__name__}:try_tokenizer",
                content,
                edits,
                text_count,
                activity="a trial of it, with limits on memory and time,",
                environ={"RUST_BACKTRACE": "0"},
            )
        except TrtserveError as error:
            raise ConfigError(f"is not a valid tokenizer.json: {error}") from None
        if len(_passed) >= _MAX_REMEMBERED_TRIALS:
            _passed.clear()
        _passed[digest] = is_edited
    return Tokenizer((edited(content, edits) if is_edited else None) or content, text_count)


def try_tokenizer(content: bytes, edits: Edits, text_count: int) -> bool:
    """Builds a tokenizer, uses it and frees it. Returns whether the edits changed it.

    It puts limits on its process, so it is only for a child.
    """
    max_bytes = _TRIAL_BASE_BYTES + _TRIAL_BYTES_PER_FILE_BYTE * len(content)
    cpu_s = _TRIAL_BASE_CPU_S + _TRIAL_CPU_S_PER_FILE_MIB * (len(content) >> 20)
    limits = {resource.RLIMIT_DATA: max_bytes, resource.RLIMIT_CPU: cpu_s, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        soft, hard = resource.getrlimit(kind)
        if soft == resource.RLIM_INFINITY or soft > limit:
            resource.setrlimit(kind, (limit, hard))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic prints, and the log may be JSON
    with _failures(ConfigError, ConfigError, "it can't be used"):
        changed = edited(content, edits)
        tokenizer = Tokenizer(changed or content, text_count)
        ids = [each for specials in tokenizer.template.specials for each in specials]
        for text in _TRIAL_TEXTS:
            try:
                ids += tokenizer.split([text])[0]
            except InvalidRequestError:  # such a text will be refused
                continue
        is_small = all(0 <= each < 128 for each in tokenizer.template.type_ids([[0]] * text_count))
        if max(*ids, tokenizer.own_pad_id or 0, 0) > _MAX_TOKEN_ID or not is_small:
            raise ValueError("it gives a token id or a type id that is out of range")
        del tokenizer
    return changed is not None


@contextmanager
def _failures(
    kind: type[TrtserveError], on_panic: type[TrtserveError], lead: str
) -> Iterator[None]:
    """Catches what the library raises: in 0.x a bare Exception, and for a panic not even that."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        own_kind = kind if isinstance(error, Exception) else on_panic
        raise own_kind(f"{lead}: {str(error)[:300] or type(error).__name__}") from None


def _setting(settings: Any, name: str) -> Any:
    """Reads from the padding or the truncation, which is None, a dict in 0.x, or an object."""
    return settings[name] if isinstance(settings, dict) else getattr(settings, name, None)


def _input(texts: list[str]) -> str | tuple[str, ...]:
    return texts[0] if len(texts) == 1 else tuple(texts)


def _interleaved(outer: Sequence[list[int]], inner: Sequence[list[int]]) -> list[int]:
    joined = list(outer[0])
    for text, after in zip(inner, outer[1:], strict=True):
        joined += text
        joined += after
    return joined
