"""The changes that transformers and sentence-transformers make to a tokenizer.json as they load it.

They are made to the JSON, since that is the same for every release of `tokenizers`.
"""

import json
from typing import Any, NamedTuple

# The keys of tokenizer_config.json, and what BERT's normalizer calls them.
BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Edits(NamedTuple):
    lowercases_first: bool  # before the tokenizer's own normalizer
    bert_settings: dict[str, bool | None]
    add_prefix_space: bool | None  # for a byte-level pre-tokenizer. None leaves it as it is.
    added_tokens: list[dict[str, Any]]  # each with its id, its content and some of its flags


def edited(content: bytes, edits: Edits) -> bytes | None:
    """Returns the file with the edits made, or None if they change nothing."""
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
