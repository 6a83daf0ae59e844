"""Makes pictures' files, sends them, and reads what the models echo."""

import base64
import io
import struct
import time
import zlib

import numpy as np
from PIL import Image

from tests.support.harness import tensor
from trtserve.compiler.resolve.images import with_images
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError
from trtserve.spec.profiles import Profile, Strategy
from trtserve.spec.tensors import DTYPES, Axis, TensorSpec
from trtserve.spec.views import TensorView, View
from trtserve.tasks.images import decoding
from trtserve.tasks.images.memory import DecodingMemory

RED, WHITE = (200, 40, 10), (255, 255, 255)
MEMORY = DecodingMemory(1 << 30)


def echo(shape="N,3,8,8"):
    return f"g (float[{shape}] x) => (float[{shape}] y) {{y = Identity(x)}}"


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour=RED, size=(8, 8), kind="PNG"):
    return encoded(Image.new("RGB", size, colour), kind)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def settled(shape, datatype="UINT8", **image):
    spec = TensorSpec("x", datatype, tuple(Axis(None if x < 0 else x) for x in shape))
    view, faults = View({"x": TensorView(spec)}, {}, 0, False, False), []
    profiles = [Profile("any", Strategy.USER_MANAGED, {"x": None})]
    view = with_images(view, ModelConfig(images={"x": image}), profiles, faults)
    if faults:
        raise ConfigError.at(*faults)
    return view.images["x"]


def decoded(content, shape=(-1, 8, 8, 3), datatype="UINT8", **image):
    target = settled(shape, datatype, **image)
    row = np.full(target.row_shape, 77, DTYPES[datatype])
    return row, decoding.decode_into(row, content, target, MEMORY)


def colours(response):
    """Of each row's first pixel."""
    assert response.status_code == 200, response.text
    output = response.json()["outputs"][0]
    rows = np.reshape(output["data"], (-1, *output["shape"][-3:]))
    return [tuple(np.rint(row[:, 0, 0] * 255)) for row in rows]


def as_text(*files, shape=None):
    texts = [x if isinstance(x, str) else base64.b64encode(x).decode() for x in files]
    return tensor("x", "BYTES", shape or [len(files)], texts)


def send(server, model, *inputs, **parameters):
    body = {"inputs": inputs, "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/infer", json=body)


def send_file(server, model, content, kind="image/png"):
    path = f"/v2/models/{model}/infer"
    return server.http.post(path, content=content, headers={"Content-Type": kind})


def refusal(response):
    return response.status_code, response.json()["error"]


def until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.001)
