"""Triton's `checksum` repository agent."""

import hashlib
import json

import pytest

from tests.support.triton_models import NEGATE, add
from trtserve.errors import ConfigError, UnsupportedModelError


@pytest.fixture
def device():
    return "cpu"


def agent(parameters, name="checksum"):
    pairs = " ".join(f'parameters {{key: "{x}" value: "{y}"}}' for x, y in parameters.items())
    return f'model_repository_agents {{agents [{{name: "{name}" {pairs}}}]}}'


def test_files_are_verified_at_each_load(host):
    model, table = add(host.folder, "m", NEGATE, ""), host.folder / "m/table"
    table.write_text("abc")
    digests = {
        "MD5:1/model.onnx": hashlib.md5(model.read_bytes()).hexdigest().upper(),
        "md5:table": "900150983cd24fb0d6963f7d28e17f72",
    }
    add(host.folder, "m", NEGATE, agent(digests))
    served = host.start().model("m")

    table.write_text("abd")
    with pytest.raises(ConfigError, match="Mismatched MD5 hash for file table, expect: 900150"):
        host.repository.load("m").result()
    table.unlink()
    with pytest.raises(ConfigError, match="table: can't be read"):
        host.repository.load("m").result()
    assert host.model("m") is served


@pytest.mark.parametrize(
    ("pbtxt", "error", "message"),
    [
        (agent({"SHA1:table": "0"}), ConfigError, "'SHA1:table', expected MD5:FILE"),
        (agent({"table": "0"}), ConfigError, "expected MD5:FILE"),
        (agent({}, "relocation"), UnsupportedModelError, "'relocation' isn't supported"),
    ],
)
def test_other_algorithms_and_agents_are_refused(host, pbtxt, error, message):
    add(host.folder, "m", NEGATE, pbtxt)
    with pytest.raises(error, match=message):
        host.start()


def test_a_callers_config_has_no_file_outside_the_folder_hashed(host):
    add(host.folder, "m", NEGATE, "")
    agents = {"agents": [{"name": "checksum", "parameters": {"MD5:../other": "0"}}]}
    with pytest.raises(ConfigError, match="isn't a file inside the model's folder"):
        host.start().repository.load("m", json.dumps({"model_repository_agents": agents})).result()
