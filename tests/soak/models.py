"""The soak's models, and what each must answer.

Each looks its input up in a table of its own, which gives `x + ROWS * tag`. The tag names the
model, the version and the revision of the file, so an answer says whose weights made it.
"""

import json
from dataclasses import dataclass, field

import numpy as np
import onnx

ROWS, COLUMNS = 1 << 14, 16
REVISIONS = 32  # then they repeat, which keeps every answer exact in FP32
MAX_ROWS, SHORT, LONG, LARGE = 16, 16, 64, 2048

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
lookup (int32[batch, length] x) => (float[batch, length] y) <int64[1] last = {2}> {
    picked = Gather(table, x)
    y = ReduceSum<keepdims = 0>(picked, last)
}"""
PBTXT = f"""
max_batch_size: {MAX_ROWS}
input {{ name: "x" data_type: TYPE_INT32 dims: [-1] }}
output {{ name: "y" data_type: TYPE_FP32 dims: [-1] }}
version_policy {{ all {{}} }}
dynamic_batching {{ priority_levels: 3 default_priority_level: 2 }}
"""


@dataclass(eq=False)
class Model:
    name: str
    config: dict | str
    versions: tuple[str, ...] = ("1",)
    number: int = field(init=False)
    written: int = 0  # the revision on disk
    loaded: int = 0  # the last that a load call has confirmed
    # It counts up as an unload is sent, is answered, and as the load is sent and answered.
    phase: int = 0

    @property
    def limits_rows(self):
        """A config.pbtxt does, by its max_batch_size."""
        return isinstance(self.config, str)

    @property
    def splits(self):
        """Whether it takes more rows than its profiles hold."""
        return not self.limits_rows and self.config.get("batching", {}).get("enabled", True)

    def tag(self, version, revision):
        return (2 * self.number + int(version) - 1) * REVISIONS + revision % REVISIONS

    def file(self, repository, version):
        return repository / self.name / version / "model.onnx"

    def write(self, repository):
        for version in self.versions:
            table = np.ones((ROWS, COLUMNS), np.float32)
            table[:, 0] = np.arange(ROWS) + ROWS * self.tag(version, self.written) - (COLUMNS - 1)
            model = onnx.parser.parse_model(GRAPH)
            model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
            replace(self.file(repository, version), model.SerializeToString())


def replace(path, content):
    """In one step, since a request may make the server read it at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_bytes(content)
    draft.replace(path)


def _config(short, long, longest=LONG, **keys):
    def profile(name, strategy, low, high):
        dims = {"batch": [1, 4, MAX_ROWS], "length": [low, high, high]}
        return {"name": name, "strategy": strategy, "dims": dims}

    profiles = [profile("short", short, 1, SHORT), profile("long", long, SHORT + 1, longest)]
    return {"profiles": profiles, **keys}


_STATIC, _SWITCHING, _MANAGED = "static", "on_profile_change", "user_managed"
PINNED = Model("pinned", _config(_STATIC, _MANAGED, LARGE, pinned=True))
# Its requests wait for company, which leaves time to disconnect, to time out and to fill it.
HELD = Model(
    "held", _config(_MANAGED, _MANAGED, batching={"max_delay": "50ms"}, queue={"max_size": 8})
)
BUSY = [
    PINNED,
    Model("switching", _config(_SWITCHING, _SWITCHING)),
    Model("triton", PBTXT, ("1", "2")),
]
RARE = [
    Model("static", _config(_STATIC, _STATIC)),
    Model("managed", _config(_MANAGED, _MANAGED, versions="all"), ("1", "2")),
    Model("mixed", _config(_SWITCHING, _STATIC)),
    Model("unbatched", _config(_MANAGED, _SWITCHING, batching={"enabled": False})),
]
# Callers leave only these, so that the counters of the others must agree exactly.
DESERTED = [HELD, RARE[0]]
MODELS = [*BUSY, HELD, *RARE]
for _number, _model in enumerate(MODELS):
    _model.number = _number


def write_repository(repository):
    for model in MODELS:
        model.write(repository)
        if isinstance(model.config, str):
            (repository / model.name / "config.pbtxt").write_text(model.config)
        else:
            (repository / model.name / "config.yaml").write_text(json.dumps(model.config))
