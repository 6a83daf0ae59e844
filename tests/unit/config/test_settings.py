"""The settings: their values, conflicts, presets and precedence."""

import json
import pickle
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from trtserve.config.device import DeviceSettings
from trtserve.config.files import to_yaml
from trtserve.config.flags import load_server_config
from trtserve.config.model import ModelConfig
from trtserve.config.options import EngineOptions
from trtserve.config.presets import PRESETS
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.catalog import Catalog
from trtserve.units import parse_duration_ns

EVERY_FORM = ROOT / "tests/every_form.yaml"


def load(tmp_path, content, environ=None, **flags):
    path = tmp_path / "server.yaml"
    path.write_text(content)
    return load_server_config(path, flags, environ or {})


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text("port: 1\nhost: file\nstrategy: static\ndevice: {batch_size: 7}\ncache_dir: c")
    flags = {"port": "3", "host": None, "strategy": None, "streams": "5", "device": "CPU"}
    config = load_server_config(path, flags, {"TRTSERVE_PORT": "2", "TRTSERVE_HOST": "variable"})
    assert (config.port, config.host, config.strategy) == (3, "variable", "static")
    assert (config.device.kind, config.device.stream_count, config.device.batch_size) == (
        "cpu",
        5,
        7,
    )
    assert config.cache_dir == tmp_path / "c"


def test_kubernetes_service_variables_are_ignored():
    environ = {"TRTSERVE_PORT": "tcp://127.0.0.1:80", "TRTSERVE_SERVICE_PORT": "80"}
    assert load_server_config(None, {"port": None}, environ).port == 8000
    with pytest.raises(ConfigError, match="TRTSERVE_PORT: got 'eighty'"):
        load_server_config(None, {"port": None}, {"TRTSERVE_PORT": "eighty"})


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("2GB", 2 * 10**9),
        ("2GiB", 2 << 30),
        ("2g", 2 << 30),
        ("1.5 kb", 1500),
        ("80%", 800),
        (None, 90),
    ],
)
def test_the_budget(text, size_bytes):
    config = load_server_config(None, {"memory_budget": text}, {})
    assert config.budget_bytes(total_bytes=1000, free_bytes=100) == size_bytes


@pytest.mark.parametrize("text", ["0", "-1g", "101%", "2 apples", "1,5GB"])
def test_a_bad_budget(text):
    with pytest.raises(ConfigError, match="--memory-budget: got"):
        load_server_config(None, {"memory_budget": text}, {})


@pytest.mark.parametrize(
    ("text", "duration_ns"),
    [
        ("500us", 500_000),
        ("500 µs", 500_000),
        ("1.5S", 15 * 10**8),
        ("2 minutes", 120 * 10**9),
        ("0.00", 0),
    ],
)
def test_durations(text, duration_ns):
    assert parse_duration_ns(text) == duration_ns


@pytest.mark.parametrize(
    ("word", "is_on"),
    [
        ("1", True),
        ("'1'", True),
        ("Y", True),
        ("ON", True),
        ("0", False),
        ("'0'", False),
        ("n", False),
    ],
)
def test_booleans(tmp_path, word, is_on):
    model = f"pinned: {word}, batching: {{enabled: {word}}}, options: {{cuda_graphs: {word}}}"
    config = load(tmp_path, f"models: {{a: {{{model}}}}}").models["a"]
    assert config.pinned is config.batching.enabled is config.options.cuda_graphs is is_on


def test_entries_with_nothing_after_them_have_their_defaults(tmp_path):
    config = load(tmp_path, "device:\nmodels:\n  a:\noptions:\n  fuse_preprocess:\n    x:\n")
    assert config.models == {"a": ModelConfig()}
    assert config.options.fuse_preprocess["x"].datatype == "uint8"


@pytest.mark.parametrize("word", ["auto", "AUTO", "null", ""])
def test_auto_leaves_a_key_to_the_preset(tmp_path, word):
    device = f"device:\n  stream_count: {word}\n  memory_pool_size: {word}"
    config = load(tmp_path, f"preset: High-Performance\n{device}")
    assert (config.device.stream_count, config.device.memory_pool_size) == (8, None)
    assert not config.device.model_fields_set


def test_faults_of_flags_and_conflicts_are_reported_with_the_rest(tmp_path):
    content = """\
device:
  batch_size: 0
  memory_pool_size: 2g
  kernel_cache_size: -1
  preferred_gpu_ids: [1, 1]
memory_budget: 1g
idle_timeout: 5s
options:
  force_output_dynamic_alloc: 1
  force_output_use_user_specified_memory: 1
"""
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, content, streams="0")
    expected = [
        "--streams: got '0'",
        ":2: device.batch_size: got 0",
        ":3: device.memory_pool_size: got 2g, above the memory_budget of 1g",
        ":4: device.kernel_cache_size: got -1",
        ":5: device.preferred_gpu_ids: got GPU 1 twice",
        ":7: idle_timeout: needs --load on-demand",
        ":10: options.force_output_use_user_specified_memory: conflicts",
    ]
    for fault, part in zip(str(raised.value).splitlines(), expected, strict=True):
        assert part in fault


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("enable_multi_gpu: 1, preferred_gpu_ids: []", "got no GPU"),
        ("preferred_gpu_ids: '0,1'", "Add `enable_multi_gpu: true`"),
        ("enable_multi_gpu: 1, device_id: 2, preferred_gpu_ids: [0, 1]", "lacks device_id 2"),
        ("device_id: one, preferred_gpu_ids: [1]", "expected a whole number"),
        ("memory_pool_size: 0", "expected more than zero"),
        ("memory_pool_size: 1001MB", "above the memory_budget"),
    ],
)
def test_a_bad_device_setting_is_one_fault(tmp_path, device, message):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, f"memory_budget: 1GB\ndevice: {{{device}}}")
    (fault,) = str(raised.value).splitlines()
    assert message in fault


def test_the_file_beats_a_preset_even_with_the_plain_default(tmp_path):
    content = (
        "preset: debug\nstrategy: user_managed\noptions: {cuda_graphs: 0}\ndevice: {batch_size: 32}"
    )
    config = load(tmp_path, content, {"TRTSERVE_PRESET": "high_performance"}, preset=None)
    assert (config.strategy, config.options.cuda_graphs) == ("user_managed", False)
    assert (config.device.batch_size, config.device.stream_count) == (32, 8)


@pytest.mark.parametrize(
    "passed_on",
    [
        lambda config: config,
        ServerConfig.model_validate,
        lambda config: config.model_copy(deep=True),
        lambda config: pickle.loads(pickle.dumps(config)),
    ],
    ids=["itself", "validated", "copied", "pickled"],
)
def test_a_preset_holds_without_counting_as_given(tmp_path, passed_on):
    config = passed_on(load(tmp_path, "preset: high_performance\ndevice: {batch_size: 7}"))
    assert (config.strategy, config.options.cuda_graphs) == ("static", True)
    assert (config.device.batch_size, config.device.stream_count) == (7, 8)
    assert config.model_fields_set == {"preset", "device"}
    assert config.device.model_fields_set == {"batch_size"}
    assert not config.options.model_fields_set


def test_a_preset_changes_no_object_that_it_is_given():
    device = DeviceSettings(kernel_cache_size=2)
    assert ServerConfig(preset="debug", device=device).device.batch_size == 1
    assert ServerConfig(preset="high_performance").device.batch_size == 64
    assert device.batch_size == ServerConfig.model_fields["device"].default.batch_size == 32
    assert PRESETS["debug"].device.kernel_cache_size == 64


def test_a_models_way_for_outputs_beats_the_servers_and_gives_no_other_key():
    own = EngineOptions(force_output_use_user_specified_memory=True)
    merged = own.with_defaults(EngineOptions(force_output_dynamic_alloc=True))
    assert (merged.force_output_dynamic_alloc, merged.force_output_use_user_specified_memory) == (
        False,
        True,
    )
    assert own.with_defaults(EngineOptions()).model_fields_set == own.model_fields_set


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", [to_yaml, json.dumps])
def test_what_check_prints_reads_back_the_same(tmp_path, monkeypatch, write):
    monkeypatch.chdir(EVERY_FORM.parent)
    config = load_server_config(Path(EVERY_FORM.name), {}, {})
    printed = config.model_dump(mode="json", by_alias=True)
    again = load(tmp_path, write(printed))
    assert again.model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("preset", "values", "others"),
    [
        ("default", (32, 4, "user_managed", "balanced"), set()),
        ("high_performance", (64, 8, "static", "performance"), {"graphs"}),
        ("memory_optimized", (16, 1, "user_managed", "balanced"), {"trims"}),
        ("debug", (1, 1, "static", "debug"), {"synchronous", "unmixed", "verbose"}),
    ],
)
def test_the_example_of_each_preset(preset, values, others):
    path = ROOT / f"configs/{preset}.yaml"
    config = load_server_config(path, {}, {})
    device = config.device
    assert (config.preset, device.kind, device.precision_mode) == (preset, "auto", "native")
    assert (
        device.batch_size,
        device.stream_count,
        config.strategy,
        device.optimization_level,
    ) == values
    found = {
        "graphs": config.options.cuda_graphs,
        "trims": device.pool_idle_timeout_ns,
        "synchronous": not device.enable_async_execution,
        "unmixed": not device.enable_mixed_precision,
        "verbose": config.log_level == "debug",
    }
    assert {name for name, is_so in found.items() if is_so} == others
    (model,) = Catalog([], config, path).read_all()
    assert model.name == "all-MiniLM-L6-v2"
