"""The base of every settings model, and the field types that they share."""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from trtserve.profiles import Strategy
from trtserve.units import parse_duration_ns, parse_share_bytes, parse_size_bytes


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, data: Any) -> Any:
        """A key with nothing after it, such as a section all commented out, means the default."""
        if not isinstance(data, dict):
            return data
        known = cls.keys()
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @classmethod
    def keys(cls) -> list[str]:
        return [key for names in cls.key_names() for key in names]

    @classmethod
    def key_names(cls) -> list[list[str]]:
        """For each field, the keys that give it in a file."""
        return [
            list(map(str, field.validation_alias.choices))
            if isinstance(field.validation_alias, AliasChoices)
            else [field.alias or name]
            for name, field in cls.model_fields.items()
        ]

    def under(self, overlay: Self) -> Self:
        """Each top-level key that the overlay gives replaces this one's."""
        given = {name: getattr(overlay, name) for name in overlay.model_fields_set}
        return self.model_copy(update=given) if given else self


def suggest(word: str, choices: list[str]) -> str:
    """The remedy for a name that isn't among the choices."""
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}" if choices else "There are none"


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _underscored(value: object) -> str:
    return str(_lower(value)).replace("-", "_")


def _strategy(value: object) -> object:
    """Any letter case, hyphens, and TensorRT's kSTATIC spellings."""
    return _underscored(value).removeprefix("k")


def _precision(value: object) -> object:
    return "native" if _lower(value) in ("fp32", "identity") else _lower(value)


def auto_or_boolean(value: object) -> object:
    """Words for true and false become booleans, and all else stays for its own type to judge."""
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    return words.get(value.strip().lower(), value) if isinstance(value, str) else value


def _above_zero(text: str) -> str:
    if not parse_share_bytes(text, whole_bytes=1 << 40):
        raise ValueError(f"got {text!r}, expected more than zero")
    return text


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}, expected a whole number")
    return value


Precision = Literal["native", "fp16", "mixed", "int8", "adaptive"]

AnyCase = BeforeValidator(_lower)
Underscored = BeforeValidator(_underscored)
PrecisionName = Annotated[Precision, BeforeValidator(_precision)]
SizeOrShare = Annotated[str, AfterValidator(_above_zero)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
StrategyName = Annotated[Strategy, BeforeValidator(_strategy)]
Natural = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]
Int64 = Annotated[int, BeforeValidator(_not_boolean), Field(ge=-(1 << 63), lt=1 << 63)]
Count = Annotated[Natural, Field(ge=1)]
SizeBytes = Annotated[int, BeforeValidator(lambda value: parse_size_bytes(str(value))), Field(gt=0)]
DurationNs = Annotated[
    int,
    BeforeValidator(lambda value: parse_duration_ns(str(value))),
    PlainSerializer(lambda duration_ns: f"{duration_ns / 1e6:f}".rstrip("0").rstrip(".") + "ms"),
]
