"""Models and large requests for overload, and a way to send one as fast as it is read."""

import gzip
import http.client
import json
import select
import socket
from contextlib import suppress

import numpy as np
import onnx
from tritonclient.grpc import service_pb2

from benchmarks.common.raw_http import HEADER_LENGTH, post, with_binary

MIB = 1 << 20
LIMIT_BYTES = 64 * MIB  # the server's default
QUEUE_SIZE = 1024  # likewise
RESPONSE_VALUES = 1 << 22
ANSWER_LIMIT_S = 60

_IMAGE, _PATH = (3, 224, 224), "/v2/models/image/infer"
_MODELS = {
    "image": """(float[batch, 3, 224, 224] x) => (float[batch, 3, 1, 1] y) {
        y = GlobalMaxPool(x)
    }""",
    "slow": """(float[1] x) => (float y) <int64[2] size = {1024, 1024}> {
        square = Expand(x, size)
        product = MatMul(square, square)
        y = ReduceMax<keepdims = 0>(product)
    }""",
    "wordy": f"""(float[1] x) => (float[{RESPONSE_VALUES}] y)
    <int64[1] size = {{{RESPONSE_VALUES}}}, int64 axis = {{0}}> {{
        same = Expand(x, size)
        y = CumSum(same, axis)
    }}""",
    "tiny": "(float[1] x) => (float[1] y) {y = Neg(x)}",
}


def write_repository(repository):
    for name, graph in _MODELS.items():
        (repository / name).mkdir(parents=True)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
        onnx.save(model, repository / name / "model.onnx")
    config = {"profiles": [{"dims": {"batch": [1, 1, 128]}}]}
    (repository / "image/config.yaml").write_text(json.dumps(config))


def small(model):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [0.37]}
    return post(f"/v2/models/{model}/infer", json.dumps({"inputs": [tensor]}).encode())


def _tensor(count):
    return {"name": "x", "datatype": "FP32", "shape": [count, *_IMAGE]}


def _image():
    return (np.random.default_rng(0).integers(0, 256, _IMAGE) / 255).astype(np.float32)


def _with_data(count, data):
    return post(
        _PATH, json.dumps({"inputs": [_tensor(count)]}).encode()[:-3] + b',"data":%s}]}' % data
    )


def _most(image_bytes):
    return (LIMIT_BYTES - 1024) // (image_bytes + 1)


def images(form, count=None):
    """With no count, as many as a body may hold. Numbers are written as Python's clients do."""
    image = _image()
    if form == "binary":
        content = image.tobytes() * (count := count or _most(image.nbytes))
        tensor = _tensor(count) | {"parameters": {"binary_data_size": len(content)}}
        return post(_PATH, *with_binary({"inputs": [tensor]}, content))
    if form == "nested JSON":
        text = json.dumps(image.tolist()).encode()
    else:
        text = json.dumps(image.ravel().tolist()).encode()[1:-1]
    count = count or _most(len(text))
    return _with_data(count, b"[%s]" % b",".join([text] * count))


def grpc_images(*, is_raw):
    """Serialised, as large as a message may be."""
    image = _image()
    count = _most(image.nbytes)
    message = service_pb2.ModelInferRequest(model_name="image", inputs=[_tensor(count)])
    if is_raw:
        message.raw_input_contents.append(image.tobytes() * count)
    else:
        one = service_pb2.InferTensorContents(fp32_contents=image.ravel().tolist())
        for _ in range(count):
            message.inputs[0].contents.MergeFrom(one)
    return message.SerializeToString()


def bomb():
    """It unpacks to 1 GiB."""
    return post(_PATH, gzip.compress(bytes(LIMIT_BYTES)) * 16, b"content-encoding: gzip\r\n")


def oversized():
    return post(_PATH, bytes(2 * LIMIT_BYTES))


def oversized_in_chunks():
    head = b"POST %s HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
    chunks = b"%x\r\n%s\r\n" % (MIB, bytes(MIB)) * (2 * LIMIT_BYTES // MIB)
    return head % _PATH.encode() + chunks + b"0\r\n\r\n"


def nested(depth):
    return _with_data(1, b"[" * depth + b"1" + b"]" * depth)


def huge_header():
    return post(_PATH, b"", b"%s: %s\r\n" % (HEADER_LENGTH, b"1" * LIMIT_BYTES))


def exchange(port, request):
    """Returns the status. As curl does, it stops sending once there is an answer."""
    with socket.create_connection(("127.0.0.1", port), ANSWER_LIMIT_S) as connection:
        left = memoryview(request)
        with suppress(ConnectionError):
            while left and not select.select([connection], [connection], [], ANSWER_LIMIT_S)[0]:
                left = left[connection.send(left[:MIB]) :]
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            while response.read(MIB):
                pass
            return response.status
