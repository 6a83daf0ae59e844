"""What holds for every section and every name in the configs, found by walking their schemas."""

import itertools
import json
from pathlib import Path
from typing import get_args, get_origin

import pytest

from trtserve.config.fields import expected_at, section_at
from trtserve.config.files import dotted, read_settings, validate
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

NAMES = ["007", "1.10", "1e3", "0x1F", "1_000", "+1", ".inf", "true", "False", "2024-01-31", "1:30"]


def places(schema, keys=()):
    """Yields the keys of every place in a document, with one name in a map and item in a list."""
    yield keys
    for kind in expected_at(schema, keys):
        if get_origin(kind) is dict:
            yield from places(schema, (*keys, "1"))
        elif get_origin(kind) is tuple and get_args(kind)[-1] is ...:
            yield from places(schema, (*keys, 0))
    if section := section_at(schema, keys):
        for name, *_ in section.key_names():
            yield from places(schema, (*keys, name))


def nested(keys, value):
    for key in reversed(keys):
        value = [value] if isinstance(key, int) else {key: value}
    return value


def read(tmp_path, text, schema=ModelConfig):
    (path := tmp_path / "config.yaml").write_text(text)
    return read_settings(path, schema)


def sections(schema):
    return [keys for keys in places(schema) if section_at(schema, keys)]


@pytest.mark.parametrize("schema", [ModelConfig, ServerConfig])
def test_the_walk_reaches_every_section_that_pydantic_knows(schema):
    definitions = schema.model_json_schema()["$defs"]
    expected = {name for name, each in definitions.items() if "properties" in each}
    assert {section_at(schema, keys).__name__ for keys in sections(schema)} >= expected


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        pytest.param(schema, keys, id=f"{schema.__name__}.{dotted(keys)}")
        for schema in (ModelConfig, ServerConfig)
        for keys in sections(schema)
    ],
)
def test_a_typo_in_any_section_gets_the_nearest_key(tmp_path, schema, keys):
    key = max(section_at(schema, keys).keys(), key=len)
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, json.dumps(nested((*keys, key + "x"), 1)), schema)
    expected = f":1: {dotted((*keys, key + 'x'))}: unknown key. Did you mean '{key}'?"
    assert expected in str(raised.value)


@pytest.mark.parametrize("schema", [ModelConfig, ServerConfig])
def test_a_value_of_any_type_at_any_place_is_at_worst_a_config_error(schema):
    values = [None, "", "a\0b", "²", -1, 10**400, 1e308, True, [], [[]], [None], {}, {"": {}}]
    own_places = [keys for keys in places(schema) if keys[:2] != ("models", "1")]
    refused = 0
    for keys, value in itertools.product(own_places, values):
        try:
            validate(nested(keys, value), schema, dotted)
        except ConfigError:
            refused += 1
    assert refused > len(own_places)


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_as_they_are_typed(tmp_path, name):
    text = """
preload: [NAME, null]
sources: NAME
triton_config_name: NAME
cache_dir: NAME
models:
  NAME:
    source: NAME
    filename: NAME
    axes: {NAME: [NAME, null]}
    outputs: {NAME: {labels: NAME}}
    profiles: [{name: NAME, dims: {NAME: 007}}]
    batching: {pad: {axis: NAME}}
    text: {task: embed, output: NAME}
"""
    server = read(tmp_path, text.replace("NAME", name), ServerConfig)
    assert (server.preload, server.sources) == ((name, "null"), (name,))
    assert (server.triton_config_name, server.cache_dir) == (name, Path(name))
    model = server.models[name]
    assert {model.source, model.filename, model.batching.pad.axis, model.text.output} == {name}
    assert (model.axes, model.outputs[name].labels) == ({name: (name, None)}, Path(name))
    assert (model.profiles[0].name, model.profiles[0].dims) == (name, {name: (7, 7, 7)})


def test_an_anchor_may_be_a_name_in_one_place_and_a_number_in_another(tmp_path):
    config = read(tmp_path, "contexts: &n 010\nfilename: *n\nsource: null")
    assert (config.contexts, config.filename, config.source) == (10, "010", None)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [('"a\tb\xa0c"', "a\tb\xa0c"), ("'a\tb'", "a\tb"), (r'"\ud83d\ude00"', "\N{GRINNING FACE}")],
)
def test_quoted_text_is_kept_exactly(tmp_path, typed, meant):
    assert read(tmp_path, f"filename:\t{typed}").filename == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nprofiles: [{name: "\\ud800"}]', ":2: holds an escape that is only half"),
        ("\n\npinned: \0", ":3: holds the control character U+0000"),
        ('filename: "\\UFFFFFFFF"', "is not valid YAML"),
        ("%YAML 1.9\n---\npinned: true", "is not valid YAML"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, text)
    assert message in str(raised.value)
