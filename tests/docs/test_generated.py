"""The pages and the JSON Schemas that `make docs` writes."""

import json
import re
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from tests.support.paths import ROOT
from trtserve.backends.onnxruntime.backend import SUPPORT
from trtserve.backends.tensorrt.bindings import LIBRARIES
from trtserve.backends.tensorrt.support import support_of
from trtserve.config.device import DeviceSettings
from trtserve.config.files import read_settings
from trtserve.config.model import ModelConfig
from trtserve.config.options import EngineOptions
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

EVERY_FORM = ROOT / "tests/every_form.yaml"
NAMES = {*DeviceSettings.model_fields, *EngineOptions.model_fields} - {
    "kind",
    "cuda_layer",
    "enable_express_stream",
    "enable_intra_op_threads",
    "pool_idle_timeout_ns",
}


def schema_of(kind):
    return json.loads((ROOT / f"configs/{kind}.schema.json").read_text("utf-8"))


def schema_faults(kind, data):
    return [each.json_path for each in Draft202012Validator(schema_of(kind)).iter_errors(data)]


def parse(content):
    return YAML(typ="safe", pure=True).load(content)


def test_the_generated_files_are_up_to_date(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/docs/generate.py", tmp_path], check=True)
    written = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")]
    assert len(written) == 4
    stale = [
        str(name)
        for name in written
        if (tmp_path / name).read_text("utf-8") != (ROOT / name).read_text("utf-8")
    ]
    assert not stale, "Run `make docs`"


@pytest.mark.parametrize("backend", ["onnxruntime", *LIBRARIES])
def test_each_backend_has_a_status_for_exactly_the_36_names(backend):
    table = support_of(LIBRARIES[backend]) if backend in LIBRARIES else SUPPORT
    assert table.keys() == NAMES
    assert len(table) == 36


def test_the_page_has_one_row_for_each_name():
    page = (ROOT / "docs/reference/backends.md").read_text("utf-8")
    tables = page[page.index("## Device settings") : page.index("## TensorRT-RTX")]
    assert sorted(re.findall(r"(?m)^\| `(\w+)`", tables)) == sorted(NAMES)


@pytest.mark.parametrize("kind", ["server", "model"])
def test_a_schema_is_valid_and_offers_its_words_for_completion(kind):
    schema = schema_of(kind)
    Draft202012Validator.check_schema(schema)
    words = {"enum": ["static", "on_profile_change", "user_managed"]}
    assert words in schema["properties"]["strategy"]["anyOf"]


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("configs/*.yaml")), *ROOT.glob("engines/*/config.yaml"), EVERY_FORM],
    ids=lambda path: path.stem,
)
def test_the_schemas_take_the_examples_and_what_check_prints_of_them(path):
    kind, section = ("model", ModelConfig) if path.stem == "config" else ("server", ServerConfig)
    assert schema_faults(kind, parse(path)) == []
    printed = read_settings(path, section).model_dump(mode="json", by_alias=True)
    assert schema_faults(kind, printed) == []


@pytest.mark.parametrize(
    "content",
    [
        "",
        "device: CUDA:1",
        "device:\noptions:\nmodels:",
        "$schema: x",
        "models: {a: {batching: {enabled: by_graph}}}",
    ],
)
def test_the_schema_takes_short_forms(content):
    assert schema_faults("server", parse(content)) == []


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("server", "prot: 1"),
        ("server", "port: 70000"),
        ("server", "device: {streams: 1}"),
        ("server", "device: {batch_size: 0}"),
        ("server", "device: {preferred_gpu_ids: [0, 0]}"),
        ("server", "device: cpu:1"),
        ("server", "memory_budget: 2 apples"),
        ("server", "models: {a: {x-anchors: 1}}"),
        ("server", "options: {fuse_preprocess: {x: {form: uint8}}}"),
        ("model", "strategy: statically"),
        ("model", "pinned: 2"),
        ("model", "queue: {timeout: 5}"),
        ("model", "options: {cuda_graphs: 3}"),
        ("model", "profiles: [{dim: {N: 1}}]"),
        ("model", "profiles: [{dims: {N: [1, 2]}}]"),
        ("model", "profiles: [{shapes: {x: {min: [1]}}}]"),
    ],
)
def test_a_schema_rejects_what_the_reader_does(tmp_path, kind, content):
    assert schema_faults(kind, parse(content))
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(ConfigError):
        read_settings(tmp_path / "bad.yaml", ServerConfig if kind == "server" else ModelConfig)
