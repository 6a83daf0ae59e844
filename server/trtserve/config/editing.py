"""Sets one top-level key in a user's file, and leaves every other byte as it is.

It splices by the marks of tokens, since an alias's node has its anchor's marks, and a block's node
runs on over the comments that lead the next key.
"""

import json
import os
import re
import secrets
import stat
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from ruamel.yaml import tokens as t

from trtserve.config.document import MAX_CONFIG_BYTES, decode, read_bytes, too_large
from trtserve.config.fields import Settings
from trtserve.config.files import parse_settings, to_yaml
from trtserve.config.yaml_document import Document
from trtserve.errors import ConfigError, TrtserveError

_MAPS = t.BlockMappingStartToken | t.FlowMappingStartToken
_STARTS = _MAPS | t.BlockSequenceStartToken | t.FlowSequenceStartToken
_ENDS = t.BlockEndToken | t.FlowMappingEndToken | t.FlowSequenceEndToken

_Span = tuple[int, int]
_Splice = tuple[int, int, str]  # a span, and the text that takes its place


def edited(path: Path, key: str, value: object, schema: type[Settings]) -> bytes:
    """Returns the file's content with that key set. The old value needn't be valid."""
    content = read_bytes(path, MAX_CONFIG_BYTES) if os.path.lexists(path) else b""
    # Faults are looked for first, while their lines are still those that the user sees.
    parse_settings(path, content, schema, lambda data: data.update({key: None}) or {})
    old = Document(path, content, schema)
    value = json.loads(json.dumps(value))  # a list that is there twice would get an anchor
    result = _encode_like(content, _with_key(path, decode(content, path), old, key, value))
    if len(result) > MAX_CONFIG_BYTES:
        raise too_large(path, len(result), MAX_CONFIG_BYTES)
    try:
        parse_settings(path, result, schema)
    except ConfigError as error:
        raise ConfigError(
            f"{path}: wouldn't be valid with the new `{key}`. Set it by hand:\n{error}"
        ) from None
    got, expected = Document(path, result, schema).data, old.data | {key: value}
    if changed := [name for name in got | expected if got.get(name) != expected.get(name)]:
        raise ConfigError(
            f"{path}: `{changed[0]}` would read differently once `{key}` is set. End the file with "
            f"a line break if it has none, or set `{key}` by hand"
        )
    return result


def write_whole(path: Path, content: bytes) -> None:
    """Replaces a file, or the one that it links to, so that no reader sees a part of it."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.tmp")  # the poller skips hidden files
    try:
        old = target.stat() if os.path.lexists(target) else None
        if old and not stat.S_ISREG(old.st_mode):
            raise OSError("it is not a regular file")
        # A rename asks only the folder's leave, and root has access whatever the mode.
        if old and not (old.st_mode & 0o222 and os.access(target, os.W_OK)):
            raise OSError("it is read-only. Make it writable, or work on a copy")
        with partial.open("xb") as file:
            if old:
                for owner in ((-1, old.st_gid), (old.st_uid, -1)):  # one may be allowed alone
                    with suppress(OSError, AttributeError):  # Windows has no owners to set
                        os.fchown(file.fileno(), *owner)
                partial.chmod(stat.S_IMODE(old.st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        where = f" in {target.parent}" if error.strerror else ""
        raise TrtserveError(f"{path}: can't be written{where}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _with_key(path: Path, text: str, document: Document, key: str, value: object) -> str:
    tokens, keys = document.tokens(), document.own_keys()
    root = next((each for each in tokens if isinstance(each, _MAPS)), None)
    if root is None:  # it has at most comments, markers and `null`
        kinds = t.ScalarToken | t.DocumentEndToken | t.StreamEndToken
        spot = next(each for each in tokens if isinstance(each, kinds))
        is_json = path.suffix.lower() == ".json"
        new = _json({key: value}, "") if is_json else f"{key}:{_block(value, '')}"
        end = _end(spot) if isinstance(spot, t.ScalarToken) else _start(spot)
        return _spliced(text, (_start(spot), end, _as_lines(text, _start(spot), end, new)))

    entries, close = _entries(tokens[tokens.index(root) :])
    is_flow = isinstance(root, t.FlowMappingStartToken)
    # In brackets the value is JSON, which suits YAML too. A root on one line stays on one.
    lead = re.search(r"[\r\n]([ \t]*)\S", text[_end(root) : _end(close)])
    flow_indent = lead[1] if lead else None
    indent = flow_indent or "" if is_flow else " " * root.start_mark.column
    if key not in keys and not is_flow:
        at, new = _start(close), f"{indent}{key}:{_block(value, indent)}"
        return _spliced(text, (at, at, _as_lines(text, at, at, new)))
    if key not in keys:
        last, at = tokens[tokens.index(close) - 1], len(text[: _start(close)].rstrip())
        comma = " ," if isinstance(last, t.ValueToken) else ","
        comma = "" if last is root or isinstance(last, t.FlowEntryToken) else comma
        new = f"\n{indent}" if lead else " " * bool(entries)
        new += f"{json.dumps(key)}: {_json(value, flow_indent)}"
        return _spliced(text, (_end(last), _end(last), comma), (at, at, new))

    entry = entries[keys.index(key)]
    colon = next((each for each in entry if isinstance(each, t.ValueToken)), None)
    if colon is None:  # `{key}` or `? key`
        at = _end(entry[-1]) if is_flow else _line_end(text, _end(entry[-1]))
        new = f": {_json(value, flow_indent)}" if is_flow else f"\n{indent}:{_block(value, indent)}"
        return _spliced(text, (at, at, new))
    old = entry[entry.index(colon) + 1 :]
    _refuse_used_anchors(path, tokens, set(old), key)
    spans = [span for each in old for span in _spans(text, each)]
    if not is_flow:
        return _spliced(text, *_in_block(text, _end(colon), spans, indent, value))
    start, end = (spans[0][0], spans[-1][1]) if spans else (_end(colon), _end(colon))
    new = " " * (not spans) + _json(value, flow_indent)
    if comments := _comments(text, spans):
        new = "".join(f"\n{indent}{line}" for line in (*comments, new))
        start = len(text[:start].rstrip())
    return _spliced(text, (start, end, new))


def _in_block(
    text: str, after_colon: int, spans: list[_Span], indent: str, value: object
) -> list[_Splice]:
    """Replaces a value. The key's line keeps its comment, and so do the lines above the value."""
    key_end = _line_end(text, after_colon)
    cut = max([after_colon, *(end for start, end in spans if start < key_end)])
    end = _line_end(text, spans[-1][1] if spans else key_end)
    start = max(cut, key_end)
    if spans and spans[0][0] > key_end:
        above = text[: spans[0][0]].rstrip(" \t\N{NO-BREAK SPACE}")
        start = len(above.removesuffix("\n").removesuffix("\r"))
    below = [(start, start), *(span for span in spans if span[0] >= start), (end, end)]
    new = _block(value, indent, _comments(text, below))
    if new.startswith(" "):
        return [(after_colon, cut, new), (start, end, "")]
    return [(after_colon, cut, ""), (start, end, new)]


def _entries(tokens: list[t.Token]) -> tuple[list[list[t.Token]], t.Token]:
    """Splits the mapping that these start with into its entries, and returns its end too."""
    entries: list[list[t.Token]] = []
    depth = 0
    for before, token in pairwise(tokens):
        is_top = depth == 0
        if (depth := depth + isinstance(token, _STARTS) - isinstance(token, _ENDS)) < 0:
            break
        if is_top and isinstance(token, t.FlowEntryToken):
            continue
        # In brackets, a key that has no value has no key token either.
        is_next = isinstance(before, t.FlowEntryToken) or isinstance(token, t.KeyToken)
        if is_top and (is_next or not entries):
            entries.append([])
        if _start(token) < _end(token):
            entries[-1].append(token)
    return entries, token


def _refuse_used_anchors(path: Path, tokens: list[t.Token], old: set[t.Token], key: str) -> None:
    is_lost: dict[str, bool] = {}  # a name may be given again, and then means the later value
    for token in tokens:
        if isinstance(token, t.AnchorToken):
            is_lost[token.value] = token in old
        elif isinstance(token, t.AliasToken) and is_lost[token.value] and token not in old:
            raise ConfigError(
                f"{path}:{token.start_mark.line + 1}: *{token.value} has its anchor in `{key}`, "
                "which would be replaced. Write its value out here, or move the anchor under a key "
                "such as `x-shared`"
            )


def _spans(text: str, token: t.Token) -> list[_Span]:
    start, end = _start(token), _end(token)
    if not (isinstance(token, t.ScalarToken) and token.style in ("|", ">")):
        return [(start, end)]
    # Such a token takes in the comment on its first line, and the line breaks after its last.
    head, body = start + len(text[start:end].split()[0]), _line_end(text, start)
    return [(start, head), (body, body + len(text[body:end].rstrip()))]


def _comments(text: str, spans: list[_Span]) -> list[str]:
    """Lists what lies between tokens, where all but space is a comment."""
    gaps = (text[end:start] for (_, end), (start, _) in pairwise(spans))
    return [comment for gap in gaps for comment in re.findall(r"\S[^\r\n]*", gap)]


def _block(value: object, indent: str, comments: Sequence[str] = ()) -> str:
    """Returns what follows the colon of a key that has this indent."""
    text = to_yaml(value).removesuffix("\n...")
    if not _reads_as(text, value):  # the library leaves some text bare, such as a no-break space
        text = _json(value, "")
    if not (comments or "\n" in text or (value and isinstance(value, list | dict))):
        return f" {text}"
    return "".join(f"\n{indent}  {line}" for line in (*comments, *text.split("\n")))


def _reads_as(text: str, value: object) -> bool:
    with suppress(ConfigError):
        content = "key:\n  " + text.replace("\n", "\n  ")
        return bool(Document(Path(), content.encode()).data["key"] == value)
    return False


def _json(value: object, indent: str | None) -> str:
    """Writes JSON with each item on a line, or with no indent, all on one."""
    if indent is None or not (value and isinstance(value, list | dict)):
        return json.dumps(value)
    if isinstance(value, list):
        opening, items, closing = "[", [json.dumps(each) for each in value], "]"
    else:
        opening, items, closing = "{", [json.dumps({k: v})[1:-1] for k, v in value.items()], "}"
    lines = ",".join(f"\n{indent}{indent or '  '}{item}" for item in items)
    return f"{opening}{lines}\n{indent}{closing}"


def _as_lines(text: str, start: int, end: int, new: str) -> str:
    """Adds the line breaks that new lines need here. A file that has no last one gets none."""
    if start and text[start - 1] not in "\r\n":
        return f"\n{new}"
    return f"{new}\n" if start == end else new


def _spliced(text: str, *splices: _Splice) -> str:
    newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    for start, end, new in reversed(splices):
        text = text[:start] + new.replace("\n", newline) + text[end:]
    return text


def _encode_like(content: bytes, text: str) -> bytes:
    encoding = json.detect_encoding(content)
    if encoding in ("utf-16", "utf-32"):  # these would write the host's byte order
        return f"\N{BOM}{text}".encode(encoding + ("-le" if content[0] == 0xFF else "-be"))
    return text.encode(encoding)


def _line_end(text: str, index: int) -> int:
    return index + len(re.split(r"[\r\n]", text[index:], maxsplit=1)[0])


def _start(token: t.Token) -> int:
    return int(token.start_mark.index)


def _end(token: t.Token) -> int:
    return int(token.end_mark.index)
