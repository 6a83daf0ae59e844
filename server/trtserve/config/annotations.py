"""Follows a document's keys through the settings' types, to say what is expected at each place."""

from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from trtserve.config.document import KeyPath
from trtserve.config.fields import Settings


def expected_at(schema: Any, keys: KeyPath) -> list[Any]:
    """Returns the types that the value at those keys may have; none for an unknown key."""
    types = list(_choices(schema))
    for key in keys:
        types = [choice for each in types for choice in _choices(_inner(each, key))]
    return types


def section_at(schema: Any, keys: KeyPath) -> type[Settings] | None:
    """Returns the settings model at those keys, if the value there is a section."""
    return next(filter(_is_section, expected_at(schema, keys)), None)


def is_text(types: list[Any]) -> bool:
    """Says whether these types take only text, as a name or a path does, or a list of such."""
    given = [each for each in types if each is not NoneType]
    return bool(given) and all(
        each in (str, Path) or (get_origin(each) is tuple and is_text(expected_at(each, (0,))))
        for each in given
    )


def _is_section(annotation: Any) -> bool:
    is_class = isinstance(annotation, type) and get_origin(annotation) is None
    return is_class and issubclass(annotation, Settings)


def _choices(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _choices(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for each in get_args(annotation):
            yield from _choices(each)
    elif annotation is not None:
        yield annotation


def _inner(annotation: Any, key: int | str) -> Any:
    """Returns the type of a section's key, a map's value or a list's item, or else None."""
    if _is_section(annotation):
        pairs = zip(annotation.key_names(), annotation.model_fields.values(), strict=True)
        return next((field.annotation for names, field in pairs if key in names), None)
    if get_origin(annotation) is dict:
        return get_args(annotation)[1]
    return get_args(annotation)[0] if get_origin(annotation) is tuple else None
