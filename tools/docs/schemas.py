"""JSON Schemas for editors: pydantic's, widened to the spellings that the reader takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

from trtserve.config.document import IGNORED_KEYS
from trtserve.config.fields import BOOLEAN_WORDS, Settings
from trtserve.config.server import MetricGroup
from trtserve.spec.tensors import DTYPES
from trtserve.units import DURATION_UNITS, SIZE_UNITS

Schema = dict[str, Any]


class Form(NamedTuple):
    """What a key takes."""

    words: str
    schemas: list[Schema]  # alternatives


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flag for it."""
    letters = {c: f"[{c}{c.upper()}]" for c in "abcdefghijklmnopqrstuvwxyz"}
    table = str.maketrans(letters | {"-": "[-_]", "_": "[-_]", "μ": "[μµ]"})
    return f"({'|'.join(word.translate(table) for word in words)})"


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _words(offered: list[str], *others: str) -> list[Schema]:
    """Editors complete from the enum."""
    return [{"enum": offered}, _text(_any_case([*offered, *others]))]


def _list_or_one(item: list[Schema], **limits: int) -> list[Schema]:
    return [{"type": "array", "items": {"anyOf": item}, **limits}, *item]


_DECIMAL = r"(\d+\.?\d*|\.\d+)"
_PERCENTAGE = _text(rf"{_DECIMAL}\s*%")
_SIZE: list[Schema] = [
    {"type": "integer", "minimum": 1},
    _text(rf"{_DECIMAL}\s*{_any_case(SIZE_UNITS)}"),
]
_NATURAL: list[Schema] = [{"type": "integer", "minimum": 0}, _text(r"\d+")]
_BOOLEAN: list[Schema] = [{"type": "boolean"}, {"enum": [0, 1]}, _text(_any_case(BOOLEAN_WORDS))]
_DEVICE = [*_words(["auto", "cpu", "cuda"]), _text(rf"{_any_case(['cuda'])}:\d+")]
_NUMBER: list[Schema] = [{"type": "number"}, _text(rf"[-+]?{_DECIMAL}([eE][-+]?\d+)?(\s*/\s*\d+)?")]
_OFF: list[Schema] = [
    {"enum": [False, 0]},
    _text(_any_case(w for w, on in BOOLEAN_WORDS.items() if not on)),
]

_DURATION = Form(
    "a duration", [{"const": 0}, _text(rf"0+(\.0*)?|{_DECIMAL}\s*{_any_case(DURATION_UNITS)}")]
)
_SIZE_OR_SHARE = Form("a size or a share", [*_SIZE, _PERCENTAGE])
_NUMBERS = Form("a number or a list", _list_or_one(_NUMBER, minItems=1))
_PATHS = Form("a path or a list", _list_or_one([{"type": "string"}]))
_GROUP = _any_case(get_args(MetricGroup))
_RANGE = {"anyOf": _list_or_one(_NATURAL, minItems=3, maxItems=3)}

# The fields whose validators take forms that their types don't show.
_FORMS = {
    "ServerConfig.sources": _PATHS._replace(words="a SOURCE or a list"),
    "ServerConfig.memory_budget": _SIZE_OR_SHARE,
    "ServerConfig.device": Form("keys, or text", [{"$ref": "#/$defs/DeviceSettings"}, *_DEVICE]),
    "DeviceSettings.memory_pool_size": _SIZE_OR_SHARE,
    "DeviceSettings.preferred_gpu_ids": Form(
        "a list, or `0,1`",
        [*_list_or_one(_NATURAL, minItems=1, uniqueItems=True), _text(r"\d+(\s*,\s*\d+)*")],
    ),
    "ModelConfig.versions": Form(
        "a word or a list",
        [
            *_words(["latest", "all"]),
            _text(rf"{_any_case(['latest'])}\s+\d+"),
            *_list_or_one(_NATURAL, minItems=1),
        ],
    ),
    "ServerConfig.exit_on_error": Form(
        "a boolean or `preloaded`", [*_BOOLEAN, *_words(["preloaded"])]
    ),
    "ServerConfig.preload": _PATHS._replace(words="a name or a list"),
    "ServerConfig.triton_metrics": Form(
        "a boolean or a list", [*_BOOLEAN, *_list_or_one([_text(rf"{_GROUP}(\s*,\s*{_GROUP})*")])]
    ),
    "ModelConfig.gpus": Form(
        "`all` or a list",
        [*_words(["all"]), *_list_or_one(_NATURAL, minItems=1), _text(r"\d+(\s*,\s*\d+)*")],
    ),
    "ModelConfig.max_batch_size": Form("0 or more, or `auto`", [*_NATURAL, *_words(["auto"])]),
    **{
        f"{name}.datatype": Form("a datatype", _words([each.lower() for each in DTYPES]))
        for name in ("InputConfig", "OutputConfig", "WarmupInput", "ControlConfig", "StateConfig")
    },
    "ModelConfig.device": Form("`auto`, `cpu`, `cuda` or `cuda:N`", _DEVICE),
    "ModelConfig.tolerance": Form(
        "a number or a share",
        [{"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, _NUMBER[1], _PERCENTAGE],
    ),
    "ModelConfig.profiles": Form(
        "a list, or `auto`",
        [{"type": "array", "items": {"$ref": "#/$defs/ProfileConfig"}}, *_words(["auto"])],
    ),
    "ControlConfig.values": Form(
        "two numbers",
        [{"type": "array", "items": {"anyOf": _NUMBER}, "minItems": 2, "maxItems": 2}],
    ),
    "ModelConfig.plugins": _PATHS,
    "ModelConfig.calls": _PATHS._replace(words="a name or a list"),
    "ModelConfig.weight_streaming": Form(
        "a size, a share or a boolean",
        [{"type": "boolean"}, _BOOLEAN[2], _SIZE[1], _PERCENTAGE],
    ),
    "ProfileConfig.dims": Form(
        "ranges by name", [{"type": "object", "additionalProperties": _RANGE}]
    ),
    "BatchingConfig.enabled": Form(
        "`auto`, `by_graph` or a boolean", [*_words(["auto", "by_graph"]), *_BOOLEAN]
    ),
    "PadConfig.values": Form(
        "values by name",
        [{"type": "object", "additionalProperties": {"type": ["number", "boolean", "string"]}}],
    ),
    "Preprocess.scale": Form("a number or a fraction", _NUMBER),
    "Preprocess.mean": _NUMBERS,
    "Preprocess.std": _NUMBERS,
    **{
        f"{name}.labels": Form("a list, or a path", _list_or_one([{"type": ["string", "number"]}]))
        for name in ("TextConfig", "ImageConfig")
    },
    "ImageConfig.task": Form("`classify`", _words(["classify"])),
    "ImageConfig.size": Form("a number or a pair", _list_or_one(_NATURAL, minItems=2, maxItems=2)),
    "ImageConfig.crop_share": Form("a number or a fraction", _NUMBER),
    "ImageConfig.scale": Form("a number or a fraction", _NUMBER),
    "ImageConfig.mean": _NUMBERS,
    "ImageConfig.std": _NUMBERS,
    "ImageConfig.fill": Form("a level or three", _RANGE["anyOf"]),
    "ImageConfig.background": Form("a level or three", _RANGE["anyOf"]),
}
# Further spellings of an enum's values, by its first.
_SYNONYMS = {
    "native": ["fp32", "identity"],
    "uint8": ["float16", "float32"],
    "mean": ["cls"],
    "stretch": ["center_crop", "centre_crop"],
    "rgb": ["gray"],
    "static": ["kstatic", "kon_profile_change", "kuser_managed"],
}


def forms(section: type[Settings]) -> dict[str, Form]:
    """By field name."""
    strict = section.model_json_schema()
    found = {}
    for name, keys in zip(section.model_fields, section.key_names(), strict=True):
        words, schemas = (
            _DURATION
            if name.endswith("_ns")
            else Form("a size", _SIZE)
            if name.endswith("_bytes")
            else _FORMS.get(f"{section.__name__}.{name}")
            or _widen(strict["properties"][keys[0]], strict.get("$defs", {}))
        )
        if name in section.auto_keys:
            words, schemas = f"{words}, or `auto`", [*schemas, *_words(["auto"])]
        elif name.endswith("_level") and schemas[0].get("type") == "integer":
            schemas = [*schemas, *_BOOLEAN]
        elif name == "fuse_preprocess":
            schemas = [*schemas, *_OFF]
        found[name] = Form(words, schemas)
    return found


def inner_section(annotation: Any) -> type[Settings] | None:
    """The settings that a field holds, alone or in a list or a map."""
    for each in (annotation, *get_args(annotation)):
        if isinstance(each, type) and issubclass(each, Settings):
            return each
    return None


def schema_of(root: type[Settings], title: str) -> Schema:
    definitions: dict[str, Schema] = {}
    top = _define(root, definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$comment": "Generated by `make docs`. Don't edit it.",
        "title": title,
        **top,
        "type": ["object", "null"],
        "patternProperties": {IGNORED_KEYS: {}},
        "$defs": definitions,
    }


def _define(section: type[Settings], definitions: dict[str, Schema]) -> Schema:
    properties, required = {}, []
    for (name, form), keys in zip(forms(section).items(), section.key_names(), strict=True):
        field = section.model_fields[name]
        if inner := inner_section(field.annotation):
            definitions[inner.__name__] = _define(inner, definitions)
        required += keys if field.is_required() else []
        schemas = form.schemas if field.is_required() else [*form.schemas, {"type": "null"}]
        for key in keys:
            properties[key] = {"description": field.description, "anyOf": schemas}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": required} if required else {})


def _widen(strict: Schema, definitions: dict[str, Schema]) -> Form:
    match strict:
        case {"anyOf": [inner, {"type": "null"}]}:
            # A field gets its null with all the others; a list's item needs it here.
            words, schemas = _widen(inner, definitions)
            return Form(words, schemas if "default" in strict else [*schemas, {"type": "null"}])
        case {"$ref": ref}:
            target = definitions[ref.rpartition("/")[2]]
            return _widen(target, {}) if "enum" in target else Form("keys", [{"$ref": ref}])
        case {"enum": choices}:
            others = _SYNONYMS.get(choices[0], [])
            return Form(", ".join(f"`{each}`" for each in choices), _words(choices, *others))
        case {"type": "boolean"}:
            return Form("a boolean", _BOOLEAN)
        case {"type": "integer"}:
            return _integer(strict)
        case {"type": "string"}:
            words = "a path" if strict.get("format") == "path" else "text"
            return Form(words, [{"type": ["string", "number"]}])
        case {"type": "array", "items": item}:
            items = {"anyOf": _widen(item, definitions).schemas}
            return Form("a list", [{"type": "array", "items": items}])
        case {"type": "object", "additionalProperties": value}:
            words, schemas = _widen(value, definitions)
            section = definitions.get(value.get("$ref", "").rpartition("/")[2])
            may_be_empty = section is not None and "required" not in section
            values = {"anyOf": [*schemas, {"type": "null"}] if may_be_empty else schemas}
            return Form(f"{words} by name", [{"type": "object", "additionalProperties": values}])
    raise NotImplementedError(f"No form for {strict}. Add its field to _FORMS")


def _integer(strict: Schema) -> Form:
    # After a validator, pydantic writes a bound under its own name for it.
    least = strict["ge"] if "ge" in strict else strict["minimum"]
    most = strict.get("le", strict.get("maximum"))
    number = {"type": "integer", "minimum": least} | ({} if most is None else {"maximum": most})
    is_open = most is None or most >= 1 << 63  # a bound that only a datatype sets
    words = f"{least} or more" if is_open else f"{least} to {most}"
    return Form(words, [number, _text(r"[-+]?\d+" if least < 0 else r"\d+")])
