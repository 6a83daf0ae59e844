"""Reads a file into settings. Every fault is reported at once, with its file, line and key."""

import io
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trtserve.config.document import KeyPath, read_bytes
from trtserve.config.fields import Settings, section_at, suggest
from trtserve.errors import ConfigError

if TYPE_CHECKING:
    from trtserve.config.yaml_document import Document

S = TypeVar("S", bound=Settings)
Override = Callable[[dict[str, Any]], dict[KeyPath, str]]

_MAX_BYTES = 16 << 20
_MAX_FAULTS = 100
_MAX_SHOWN_CHARACTERS = 200

# Pydantic's words for these speak of Python's types.
_EXPECTED = {
    "dict_type": "keys and values",
    "model_type": "keys and values",
    "tuple_type": "a list",
    "path_type": "a path",
    "string_type": "text",
    "string_too_short": "some text",
    "too_short": "at least one value",
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
}


def read_settings(path: Path | None, schema: type[S], override: Override = lambda _: {}) -> S:
    """Reads and validates a file, or with no path, only what `override` gives.

    `override` may change the file's data. It says where each value that it adds is from.
    """
    if path is None:
        data: dict[str, Any] = {}
        origins = override(data)
        return validate(data, schema, lambda keys: origins.get(keys) or dotted(keys))

    return parse_settings(path, read_bytes(path, _MAX_BYTES, allows_pipe=True), schema, override)


def parse_settings(
    path: Path, content: bytes, schema: type[S], override: Override = lambda _: {}
) -> S:
    """Returns the settings in a file that has already been read."""
    document = _document(path, content, schema)
    settings, faults = _read(path, document, schema, override)
    if settings is not None and not document.repeats:
        return settings
    if document.repeats:
        with_last = _document(path, content, schema, prefer_last=True)
        faults += _read(path, with_last, schema, override)[1]
    for keys, line, first_line in document.repeats[:_MAX_FAULTS]:
        faults.append((line, f"{_place(path, line, keys)}: {_repeated(keys, first_line)}"))
    in_order = sorted(dict.fromkeys(faults), key=lambda fault: fault[0])
    raise ConfigError("\n".join(text for _, text in in_order))


def read_document(path: Path) -> dict[Any, Any]:
    """Returns a file's data, unchecked. A repeated key has its first value."""
    return _document(path, read_bytes(path, _MAX_BYTES)).data


def locate(path: Path, keys: KeyPath) -> str | None:
    """Returns `FILE:LINE: dotted.key` for a later fault, or None if the file lacks the key."""
    try:
        line = _document(path, read_bytes(path, _MAX_BYTES)).line(keys)
    except ConfigError:  # it has changed, or is a pipe, which can't be read a second time
        return None
    return _place(path, line, keys) if line else None


@contextmanager
def locating(
    places: Callable[[KeyPath], Iterable[tuple[Path | None, KeyPath]]],
    otherwise: Callable[[KeyPath], str] | None = None,
) -> Iterator[None]:
    """Leads each fault that is raised inside with its file and line, or `otherwise` with that.

    `places` gives the files in which a key may be written, each with the key as it is there.
    """
    try:
        yield
    except ConfigError as error:
        if not error.faults:
            raise
        lines = []
        for keys, text in error.faults[:_MAX_FAULTS]:
            found = (locate(path, there) for path, there in places(keys) if path)
            place = next(filter(None, found), (otherwise or dotted)(keys))
            lines.append(f"{place}: {text}")
        raise type(error)("\n".join(lines)) from None


def dotted(keys: KeyPath) -> str:
    joined = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return joined.removeprefix(".")


def to_yaml(settings: object) -> str:
    """Writes YAML with the innermost lists and maps on one line, as people write them."""
    from ruamel.yaml import YAML

    yaml, text = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 100
    yaml.dump(settings, text)
    return text.getvalue().rstrip()


def validate(data: object, schema: type[S], place: Callable[[KeyPath], str]) -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = [f"{place(keys)}: {text}" for keys, text in _faults(error, data, schema)]
        raise ConfigError("\n".join(dict.fromkeys(faults))) from None


def _document(
    path: Path, content: bytes, schema: type[Settings] | None = None, *, prefer_last: bool = False
) -> "Document":
    """Parses a file. The import is late, since a model that has no config needs no YAML."""
    from trtserve.config.yaml_document import Document

    return Document(path, content, schema, prefer_last=prefer_last)


def _read(
    path: Path, document: "Document", schema: type[S], override: Override
) -> tuple[S | None, list[tuple[int, str]]]:
    """Returns the settings, or their faults by line. A flag's faults come first, as line 0."""
    data = dict(document.data)
    origins = override(data)
    try:
        return schema.model_validate(data), []
    except ValidationError as error:
        faults = []
        for keys, text in _faults(error, data, schema, document.line):
            line = None if keys in origins else document.line(keys)
            faults.append((line or 0, f"{origins.get(keys) or _place(path, line, keys)}: {text}"))
        return None, faults


def _faults(
    error: ValidationError,
    data: object,
    schema: type[Settings],
    line_of: Callable[[KeyPath], int | None] = lambda _: None,
) -> Iterator[tuple[KeyPath, str]]:
    faults = error.errors(include_url=False)
    parents = {fault["loc"][:end] for fault in faults for end in range(len(fault["loc"]))}
    for fault in faults[:_MAX_FAULTS]:
        keys = _as_written(fault["loc"], data)
        if fault["type"] == "too_short" and fault["loc"] in parents:
            continue  # pydantic counts only a list's valid items
        if fault["type"] != "extra_forbidden":
            yield keys, _explain(fault)
            continue
        section, key = section_at(schema, fault["loc"][:-1]), str(fault["loc"][-1])
        if section is None:
            yield keys, "unknown key"
        elif names := next((names for names in section.key_names() if key in names), None):
            both = sorted(((*keys[:-1], name) for name in names), key=lambda one: line_of(one) or 0)
            where = f" on line {line}" if (line := line_of(both[0])) else ""
            yield both[-1], f"repeats '{both[0][-1]}'{where}, its other name. Give only one"
        else:
            yield keys, f"unknown key. {_nearest(key, section)}"


def _place(path: Path, line: int | None, keys: KeyPath) -> str:
    return ": ".join(filter(None, (f"{path}:{line}" if line else str(path), dotted(keys))))


def _repeated(keys: KeyPath, first_line: int) -> str:
    remedy = "Write `<<: [*one, *other]`" if keys[-1] == "<<" else "Give it only once"
    return f"repeated key, first given on line {first_line}. {remedy}"


def _as_written(keys: KeyPath, data: Any) -> KeyPath:
    """Cuts a key's path at an index that was never written, as one value stood for a list."""
    for depth, key in enumerate(keys):
        if isinstance(key, int) and not isinstance(data, list | tuple):
            return keys[:depth]
        try:
            data = data[key]
        except (LookupError, TypeError):
            break
    return keys


def _explain(fault: ErrorDetails) -> str:
    match fault["type"]:
        case "missing":
            return "is missing"
        case "value_error":
            return str(fault["ctx"]["error"])
        case other:
            expected = _EXPECTED.get(other) or fault["msg"].removeprefix("Input should be ")
            got = fault["input"]
            shown = reprlib.repr(got) if isinstance(got, list | dict) else repr(got)
            shown = shown[:_MAX_SHOWN_CHARACTERS]
            expected = expected.split(", unable")[0]
            return f"got {'nothing' if got is None else shown}, expected {expected}"


def _nearest(key: str, section: type[Settings]) -> str:
    """Suggests a key in place of an unknown one, which may only have lost its indentation."""
    for name, *_ in section.key_names():
        if (inner := section_at(section, (name,))) and key in inner.keys():  # noqa: SIM118
            return f"Did you mean '{name}.{key}'?"
    return suggest(key[:_MAX_SHOWN_CHARACTERS], section.keys())
