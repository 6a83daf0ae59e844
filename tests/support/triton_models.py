"""Model folders as they are written for Triton, and what trtserve makes of them in this process."""

import asyncio

from tests.support.harness import write_model
from trtserve.config.triton.message import to_json

NEGATE = "g (float[N, 4] x) => (float[N, 4] y) {y = Neg(x)}"
SEQUENCES = "g (float[N, L] x) => (float[N, L] y) {y = Neg(x)}"


def add(repository, name, model, pbtxt, config=None, version=1):
    path = write_model(repository, name, model, config, version)
    (repository / name / "config.pbtxt").write_text(pbtxt)
    return path


def declare(role, name, dims, more="", datatype="FP32"):
    return f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}\n'


def warmup(dims, data="zero_data: true", batch_size=1, count=1, name="x", datatype="FP32"):
    return f"""model_warmup {{ name: "first" batch_size: {batch_size} count: {count} inputs {{
        key: "{name}" value {{ data_type: TYPE_{datatype} dims: {dims} {data} }} }} }}\n"""


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def accelerator(precision):
    return f"""optimization {{ execution_accelerators {{ gpu_execution_accelerator {{
        name: "tensorrt"
        parameters {{ key: "precision_mode" value: "{precision}" }}
        parameters {{ key: "max_workspace_size_bytes" value: "1073741824" }} }} }} }}\n"""


def config_of(host, name):
    """The body of its /config."""
    return to_json(asyncio.run(host.core.triton_config(name, None)))
