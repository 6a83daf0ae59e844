"""The package works away from the checkout: from a wheel, built from the source distribution."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import psutil

from tests.support.harness import serving, write_model
from tests.support.paths import ROOT


def test_a_wheel_serves(package_index, tmp_path):
    root, site = ROOT, tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, root], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-any" not in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    path = write_model(tmp_path, "m", "g (float[N] x) => (float[N] y) {y = Neg(x)}")
    environ = os.environ | {"PYTHONPATH": str(site)}
    with serving(path.parents[1], env=environ, cwd=tmp_path) as server:
        assert server.infer("m", {"x": np.ones(1, np.float32)})[0]["y"].tolist() == [-1]
        assert server.http.get("/page/main.js").is_success
        mapped = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
    assert str(site / "trtserve/backends/onnxruntime/block_allocator.so") in mapped
