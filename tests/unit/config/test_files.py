"""Reading config files, and placing their faults."""

import json

import pytest

from trtserve.config.files import locate, read_settings
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError

CLEAN = """\
strategy: on_profile_change
profiles:
  - name: short
    dims: {N: [1, 2, 8]}
batching: {max_delay: 1.5ms}
"""


def read(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_settings(path, ModelConfig)


CLEAN_DATA = {
    "strategy": "on_profile_change",
    "profiles": [{"name": "short", "dims": {"N": [1, 2, 8]}}],
    "batching": {"max_delay": "1.5ms"},
}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\xa0\xa0"),
        CLEAN.replace("on_profile_change", "kON_PROFILE_CHANGE"),
        CLEAN.replace("8]", "'8']").replace("1.5ms", "1500 us"),
        CLEAN + "queue:\n  # max_size: 5\n",
        CLEAN.replace(": ", ":\t").replace("short\n", "short\t# a note\n\t\n\t# another\n"),
        f"---\n{CLEAN}---\n",
        json.dumps({"$schema": "model.schema.json", **CLEAN_DATA}, indent="\t"),
        json.dumps(CLEAN_DATA, separators=(",", ":")),
        "x-range: &n [1, 2, 8]\n.wait: &wait {max_delay: 1.5ms}\n"
        + CLEAN.replace("[1, 2, 8]", "*n").replace("{max_delay: 1.5ms}", "{<<: *wait}"),
    ],
    ids=[
        "clean",
        "bom",
        "utf-16",
        "crlf",
        "no-break",
        "tensorrt",
        "quoted",
        "empty-section",
        "tabs",
        "markers",
        "json-tabs",
        "json-minified",
        "anchors",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    config = read(tmp_path, content)
    assert config.strategy == "on_profile_change"
    assert config.profiles[0].dims == {"N": (1, 2, 8)}
    assert (config.batching.max_delay_ns, config.queue.max_size) == (1_500_000, 1024)


BOMB = "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("contexts: 1\nstratgy: static", ":2: stratgy: unknown key. Did you mean 'strategy'?"),
        (CLEAN.replace("dims", "dim"), ":4: profiles[0].dim: unknown key. Did you mean 'dims'?"),
        ("queue: {zzz: }", "queue.zzz: unknown key. Choose from: max_size, timeout"),
        ("strategy: fast", "got 'fast', expected 'static', 'on_profile_change' or 'user_managed'"),
        (CLEAN.replace("1, 2, 8", "9, 2, 8"), ":4: profiles[0].dims.N: got min 9, opt 2, max 8"),
        (CLEAN.replace("1, 2, 8", "1, 8"), "expected [min, opt, max]"),
        (CLEAN.replace("1.5ms", "5"), "batching.max_delay: got '5', expected a duration with"),
        ("profiles: [{shapes: {x: {min: [1], max: [2]}}}]", "shapes.x.opt: is missing"),
        ("profiles: [{name: a}, {name: a}]", "two are named 'a'"),
        ("profiles: [{index: 1, name: a}, {name: b}]", "two have the index 1"),
        ("profiles: [{values: {x: {min: [2], opt: [1], max: [3]}}}]", "min <= opt <= max"),
        ("weight_streaming: half", "weight_streaming: got 'half', expected a size"),
        ("weight_streaming: 0", "expected a size or a share with its unit"),
        ("tolerance: 5", "got 5, which is 500%, expected less"),
        ("weight_streaming: 150%", "expected at most 100%"),
        ("options: {cuda_graph: true}", "Did you mean 'cuda_graphs'?"),
        ("profiles: {name: a}", "expected a list"),
        ("contexts: 0", "contexts: got 0, expected greater than or equal to 1"),
        ("warmup: [{count: 1000000, inputs: {}}]", "expected less than or equal to 10000"),
        (f"max_batch_size: {10**30}", "more rows than any tensor has"),
        (f"queue: {{timeout: {10**30}s}}", "expected less than 500,000 years"),
        ("contexts: true", "expected a whole number"),
        ("contexts: 1\ncontexts: 2", ":2: contexts: repeated key, first given on line 1"),
        ("queue:\n\tmax_size: 1", ":2: is not valid YAML: found a tab"),
        ("- a", "expected lines of `key: value`"),
        ("PINNED: true", "Did you mean 'pinned'?"),
        ("queue:\nmax_size: 1", ":2: max_size: unknown key. Did you mean 'queue.max_size'?"),
        ("pinned: 2", "got 2, expected true or false"),
        ("pinned: true\n---\ncontexts: 1", ":3: is a second document"),
        ("source: 'a\npinned: true\n", "quoted scalar from line 1"),
        ("source: !env PATH", ":1: is not valid YAML"),
        ("pinned: !!bool maybe", ":1: isn't a valid bool"),
        ("source: {{ path }}", ":1: expected a name as the key"),
        ("queue:\n  <<: 5", ":2: `<<` takes aliases"),
        ("pinned: 1\nprofiles: &p [*p]", ":2: &p holds an alias of itself"),
        ("queue: &q {<<: *q}", ":1: &q holds an alias of itself"),
        pytest.param(BOMB, "aliases expand to millions", id="bomb"),
        pytest.param("axes: " + "[" * 600, "is nested too deeply", id="deep"),
        (b"\n# caf\xe9", ":2: is not UTF-8"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_remedy(tmp_path, content, message):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, content)
    assert str(raised.value).startswith(str(tmp_path / "config.yaml"))
    assert message in str(raised.value)


def test_all_faults_are_reported_at_once(tmp_path):
    with pytest.raises(ConfigError, match=r"(?s):1: contexts.*:2: pined"):
        read(tmp_path, "contexts: many\npined: true")


def faults(tmp_path, content):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, content)
    return str(raised.value).replace(str(tmp_path / "config.yaml"), "").splitlines()


def test_repeated_keys_are_listed_with_the_rest_in_line_order(tmp_path):
    content = """\
options:
  cuda_graphs: true
  jit_level: 9
  comp_node_seq_record_level: 1
queue: {max_size: 0}
pined: true
queue: {timeout: 5}
profiles:
  - {name: a, dims: {N: -1}}
  - {name: a, dims: {N: [3, 2, 1]}}
"""
    expected = [
        ":3: options.jit_level: got 9",
        ":4: options.comp_node_seq_record_level: repeats 'cuda_graphs' on line 2",
        ":5: queue.max_size: got 0",
        ":6: pined: unknown key",
        ":7: queue.timeout: got '5'",
        ":7: queue: repeated key, first given on line 5",
        ":9: profiles[0].dims.N: got -1",
        ":10: profiles[1].dims.N: got min 3",
        ":10: profiles[1]: two are named 'a'",
    ]
    for fault, start in zip(faults(tmp_path, content), expected, strict=True):
        assert fault.startswith(start)


def test_faults_in_json_have_their_lines(tmp_path):
    assert faults(tmp_path, '{\n\t"contexts": 1,\n\t"pined": true,\n\t"contexts": 2\n}') == [
        ":3: pined: unknown key. Did you mean 'pinned'?",
        ":4: contexts: repeated key, first given on line 2. Give it only once",
    ]


def test_json_may_have_comment_lines(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('// a note\n{\n\t// "pinned": true,\n\t"source": "hf://a/b/c"\n}')
    assert read_settings(path, ModelConfig) == ModelConfig(source="hf://a/b/c")


def test_a_bad_item_is_one_fault(tmp_path):
    (fault,) = faults(tmp_path, "options: {fuse_preprocess: {x: {mean: [grey]}}}")
    assert "x.mean[0]: got 'grey'" in fault


MERGED = """\
x-one: &one
  max_size: 1
x-two: &two
  max_size: 2
  timeout: 2s
queue:
  <<: [*one, *two]
"""


def test_own_keys_beat_merged_ones_and_the_first_merge_beats_the_next(tmp_path):
    queue = read(tmp_path, MERGED).queue
    assert (queue.max_size, queue.timeout_ns) == (1, 2 * 10**9)
    assert read(tmp_path, MERGED.replace("  <<", "  max_size: 3\n  <<")).queue.max_size == 3


def test_a_merged_fault_is_placed_where_it_is_written(tmp_path):
    (fault,) = faults(tmp_path, MERGED.replace("timeout", "timout"))
    assert fault == ":5: queue.timout: unknown key. Did you mean 'timeout'?"


@pytest.mark.parametrize("name", ["2024-01-31", "no", "8"])
def test_a_name_stays_as_it_is_written(tmp_path, name):
    config = read(tmp_path, f"profiles: [{{name: {name}, dims: {{{name}: 08}}}}]")
    assert (config.profiles[0].name, config.profiles[0].dims) == (name, {name: (8, 8, 8)})


def test_locating_a_key_later(tmp_path):
    path = tmp_path / "config.yaml"
    assert locate(path, ("strategy",)) is None
    path.write_text(CLEAN)
    assert locate(path, ("profiles", 0, "dims", "N")) == f"{path}:4: profiles[0].dims.N"
    assert locate(path, ("profiles", 0, "values", "x")) == f"{path}:3: profiles[0].values.x"
    assert locate(path, ("profiles", 1)) == f"{path}:2: profiles[1]"
    assert locate(path, ("axes", "x")) is None
    path.write_text("strategy: [")
    assert locate(path, ("strategy",)) is None
