"""Reads YAML (and so JSON) into settings. Every fault is reported with its file, line and key."""

import codecs
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from trtserve.config.fields import Settings, suggest
from trtserve.errors import ConfigError

S = TypeVar("S", bound=Settings)
KeyPath = tuple[int | str, ...]

# Pydantic's words for these speak of Python's types.
_EXPECTED = {
    "dict_type": "keys and values",
    "model_type": "keys and values",
    "tuple_type": "a list",
}


class _Yaml(YAML):
    def official_plug_ins(self) -> list[str]:
        """It would search the disk for them, once for every file that is read."""
        return []


def read_settings(
    path: Path | None,
    schema: type[S],
    override: Callable[[dict[str, Any]], dict[KeyPath, str]] = lambda _: {},
) -> S:
    """`override` may change the file's data. It says where each value that it adds is from."""
    document = read_document(path) if path else {}
    data = {str(key): _plain(value) for key, value in document.items()}
    origins = override(data)

    def place(keys: KeyPath) -> str:
        return origins.get(keys) or _place(path or Path("the settings"), document, keys)

    return validate(data, schema, place)


def read_document(path: Path) -> dict[Any, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            document = _Yaml().load(_read_text(path))
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).replace("character '\\t'", "a tab (use spaces)")
        raise ConfigError(f"{path}{line}: is not valid YAML: {problem}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: is not valid YAML: {error}") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected lines of `key: value`")
    return document


def to_yaml(settings: object) -> str:
    """Innermost lists and maps go on one line, as people write them."""
    yaml, text = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 100
    yaml.dump(settings, text)
    return text.getvalue().rstrip()


def validate(data: object, schema: type[S], place: Callable[[KeyPath], str]) -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = [f"{place(each['loc'])}: {_explain(each, schema)}" for each in error.errors()]
        raise ConfigError("\n".join(dict.fromkeys(faults))) from None


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8. Save the file as UTF-8") from None
    # Text pasted from a web page has no-break spaces, which YAML would take for letters.
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _plain(node: object) -> object:
    """Without the YAML library's own container types, and with every key as text."""
    if isinstance(node, dict):
        return {str(key): _plain(value) for key, value in node.items()}
    return [_plain(item) for item in node] if isinstance(node, list) else node


def _place(path: Path, document: Any, keys: KeyPath) -> str:
    line, node = None, document
    for key in keys:
        try:
            line = (node.lc.item(key) if isinstance(key, int) else node.lc.key(key))[0] + 1
            node = node[key]
        except (AttributeError, KeyError, TypeError):
            break  # a missing or merged key: its parent's line is the nearest
    dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return ": ".join(filter(None, (f"{path}:{line}" if line else str(path), dotted[1:])))


def _explain(fault: ErrorDetails, schema: type[Settings]) -> str:
    match fault["type"]:
        case "extra_forbidden":
            *parents, key = fault["loc"]
            return f"unknown key. {suggest(str(key), _section(schema, parents).keys())}"
        case "missing":
            return "is missing"
        case "value_error":
            return str(fault["ctx"]["error"])
        case other:
            expected = _EXPECTED.get(other) or fault["msg"].removeprefix("Input should be ")
            return f"got {fault['input']!r}, expected {expected.split(', unable')[0]}"


def _section(schema: type[Settings], keys: list[int | str]) -> type[Settings]:
    """The settings model at that place in a document."""
    remaining = iter(keys)
    for key in remaining:
        annotation: Any = schema.model_fields[str(key)].annotation
        if held := get_args(annotation):  # a list or a map: skip the index or the name
            annotation = held[0] if held[-1] is ... else held[-1]
            next(remaining)
        schema = annotation
    return schema
