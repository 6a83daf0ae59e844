"""The base of every settings model, the field types that they share, and the type at each key."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from trtserve.config.document import KeyPath
from trtserve.spec.profiles import Strategy
from trtserve.units import parse_duration_ns, parse_share_bytes, parse_size_bytes

T = TypeVar("T")

_MAX_UINT64 = (1 << 64) - 1  # what Triton's config can hold, of counts and of microseconds

# The ones that pydantic takes for a `bool`.
BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
BOOLEAN_WORDS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    auto_keys: ClassVar[tuple[str, ...]] = ()  # those for which `auto` is as if left out

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, data: Any) -> Any:
        """Drops empty keys, such as a section all commented out, so that the default holds."""
        if not isinstance(data, dict):
            return data
        empty = {key for key, value in data.items() if value is None and key in cls.keys()}  # noqa: SIM118
        empty.update(key for key in cls.auto_keys if _lower(data.get(key)) == "auto")
        return {key: value for key, value in data.items() if key not in empty}

    @classmethod
    def keys(cls) -> list[str]:
        return [key for names in cls.key_names() for key in names]

    @classmethod
    def key_names(cls) -> list[list[str]]:
        """Lists, for each field, the keys that give it in a file."""
        return [
            list(map(str, field.validation_alias.choices))
            if isinstance(field.validation_alias, AliasChoices)
            else [field.alias or name]
            for name, field in cls.model_fields.items()
        ]

    def under(self, overlay: Self) -> Self:
        """Returns a copy in which each top-level key that the overlay gives replaces this one's."""
        given = {name: getattr(overlay, name) for name in overlay.model_fields_set}
        return self.model_copy(update=given) if given else self

    def merged_under(self, overlay: Self) -> Self:
        """Returns a copy with the overlay's keys. Sections and maps are merged key by key."""
        names = overlay.model_fields_set
        merged = {name: _merged(getattr(self, name), getattr(overlay, name)) for name in names}
        return self.model_copy(update=merged)


def _merged(own: object, overlay: object) -> object:
    if isinstance(own, Settings) and isinstance(overlay, Settings):
        return own.merged_under(overlay)
    if isinstance(own, dict) and isinstance(overlay, dict):
        return own | {key: _merged(own.get(key), value) for key, value in overlay.items()}
    return overlay


def suggest(word: str, choices: list[str]) -> str:
    """Returns the remedy for a name that isn't among the choices."""
    folded = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), folded, n=1):
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(choices)}" if choices else "There are none"


def validate_beside(
    handler: Callable[[Any], T], value: object, problems: Mapping[tuple[int | str, ...], str]
) -> T:
    """Validates a value, and reports these problems beside its own.

    Pydantic skips a check of the whole once a part has failed.
    """
    faults: list[Any] = [
        {"type": "value_error", "loc": keys, "input": value, "ctx": {"error": ValueError(problem)}}
        for keys, problem in problems.items()
    ]
    try:
        validated = handler(value)
    except ValidationError as error:
        raise ValidationError.from_exception_data(error.title, error.errors() + faults) from None
    if faults:
        raise ValidationError.from_exception_data("settings", faults)
    return validated


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _underscored(value: object) -> str:
    return str(_lower(value)).replace("-", "_")


def _strategy(value: object) -> object:
    """Accepts a strategy in any letter case, with hyphens, or as TensorRT spells it: kSTATIC."""
    return _underscored(value).removeprefix("k")


def _precision(value: object) -> object:
    return "native" if _lower(value) in ("fp32", "identity") else _lower(value)


def auto_or_boolean(value: object) -> object:
    """Turns words for true and false into booleans, and leaves all else as it is."""
    return BOOLEAN_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value


def _fill_empty_sections(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {name: {} if section is None else section for name, section in value.items()}


def _above_zero(text: str) -> str:
    if not parse_share_bytes(text, whole_bytes=1 << 40):
        raise ValueError(f"got {text!r}, expected more than zero")
    return text


def _duration_ns(value: object) -> int:
    if (duration_ns := parse_duration_ns(str(value))) // 1000 > _MAX_UINT64:
        raise ValueError(f"got {value}, expected less than 500,000 years")
    return duration_ns


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}, expected a whole number")
    return value


def header_pattern(text: str) -> re.Pattern[str]:
    """Compiles a pattern for headers' names. As in Triton, `(?-i)` before it makes case count."""
    pattern = text.removeprefix("(?-i)")
    try:
        return re.compile(pattern, re.IGNORECASE if pattern == text else 0)
    except re.error as error:
        raise ValueError(f"got {text!r}, which is no regular expression: {error}") from None


def _is_header_pattern(text: str) -> str:
    header_pattern(text)
    return text


Precision = Literal["native", "fp16", "mixed", "int8", "adaptive"]

AnyCase = BeforeValidator(_lower)
EmptySections = BeforeValidator(_fill_empty_sections)
Underscored = BeforeValidator(_underscored)
PrecisionName = Annotated[Precision, BeforeValidator(_precision)]
SizeOrShare = Annotated[str, AfterValidator(_above_zero)]
HeaderPattern = Annotated[str, AfterValidator(_is_header_pattern)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
StrategyName = Annotated[Strategy, BeforeValidator(_strategy)]
Natural = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, le=_MAX_UINT64)]
Int64 = Annotated[int, BeforeValidator(_not_boolean), Field(ge=-(1 << 63), lt=1 << 63)]
AxisSize = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=1 << 63)]
Count = Annotated[Natural, Field(ge=1)]
SizeBytes = Annotated[int, BeforeValidator(lambda value: parse_size_bytes(str(value))), Field(gt=0)]
DurationNs = Annotated[
    int,
    BeforeValidator(_duration_ns),
    PlainSerializer(lambda duration_ns: f"{duration_ns / 1e6:f}".rstrip("0").rstrip(".") + "ms"),
]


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
