"""Python models beside engines on GPUs. On the double, only the ledger and the routing are real."""

import numpy as np
import pytest

from tests.support.devices import ON_CUDA
from tests.support.python_models import each_request, write_chain, write_python

MIB = 1 << 20
PLACE = "def initialize(self, args):\n    self.args = args\n" + each_request("""
    is_on_gpu = self.args["model_instance_kind"] == "GPU"
    return answer([is_on_gpu, int(self.args["model_instance_device_id"])])
""")
NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.mark.parametrize("device", ON_CUDA)
def test_it_is_told_its_gpu_and_its_memory_is_reserved_there(host):
    write_python(host.folder, "on_gpu", PLACE, memory="8MiB")
    write_python(host.folder, "calls", each_request("return answer(y_of(to('negate', x).exec()))"))
    host.add("negate", NEGATE, profiles=[{"dims": {"n": [1, 2, 4]}}])
    write_chain(host.folder, "steps", "on_gpu", "negate", "calls", "negate")
    host.start()
    assert host.infer("steps", x=np.float32([0])).outputs["y"].tolist() == [-1, 0]
    memory = host.memory("on_gpu")
    assert (memory.device, memory.committed_bytes) == ("cuda:0", 8 * MIB)


@pytest.mark.parametrize("device", ["double"])
def test_one_for_the_cpu_loads_later_on_a_server_that_has_opened_only_a_gpu(host):
    host.add("negate", NEGATE, profiles=[{"dims": {"n": [1, 2, 4]}}])
    host.start()
    write_python(host.folder, "on_cpu", PLACE)
    (host.folder / "on_cpu/config.pbtxt").write_text("instance_group { kind: KIND_CPU }")
    host.repository.load("on_cpu").result()
    assert host.infer("on_cpu", x=np.float32([0])).outputs["y"].tolist() == [0, 0]
    assert [each.info.id for each in host.devices] == ["cuda:0"]
