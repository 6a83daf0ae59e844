"""Coverage-guided fuzzing of the request decoders, judged by codec_oracle.py. It needs atheris.

    python -m tests.properties.fuzz_decoders CORPUS_FOLDER -max_total_time=360

Other flags are libFuzzer's. With a file in place of the folder, it runs that one input again.
An input's first byte chooses the decoder, and its second the size of a step.
"""

import gzip
import json
import math
import sys
import zlib
from pathlib import Path

import atheris
from tritonclient.grpc import service_pb2

with atheris.instrument_imports(include=["trtserve"]):
    from tests.support import codec_oracle as oracle
    from trtserve.spec.tensors import Axis, TensorSpec
    from trtserve.spec.views import TensorView, View

JSON, FRAMED, ANY_LENGTH, LIST, GZIP, DEFLATE, RAW, GRPC = range(8)
END_OF_JSON = b"\x1e"  # stands for the header, so that the length stays right as the JSON changes
DATATYPES = list(oracle.CODES)
RAW_SHAPES = [[], [1], [None], [2, 3], [None, 2], [None, None], [0, None]]
VALUES = {
    "BO": [True, False, True, True],
    "IN": [-128, 0, 127, 5],
    "UI": [0, 255, 17, 5],
    "FP": [math.nan, -math.inf, 1.5e-3, 7],
    "BF": [math.inf, -0.0, 1.5e30, 7],
    "BY": ['"data":[', "\\", "],é猫😀\n" * 4, ""],
}
TOKENS = [
    *('"data":[', '"parameters":{', '"binary_data_size":', '"shared_memory_region"', '"timeout":'),
    *("NaN", "-Infinity", "null", "true", "1e999", "-0", "18446744073709551616", "\ufeff"),
    *("[]", "],[", "{}", '""', '\\"', "\\\\", "\\ud83d", "\\ude00", "\\u0061", *DATATYPES),
]


def run(data):
    if len(data) < 3:
        return
    kind, step, body = data[0] % 8, data[1] + 1, data[2:]
    datatype, choice = DATATYPES[body[0] % len(DATATYPES)], body[0] // len(DATATYPES)
    if kind in (GZIP, DEFLATE):
        body = oracle.check_unpacking(body, b"gzip" if kind == GZIP else b"deflate", step)
        if body is not None and len(body) < 1 << 14:
            oracle.check_http(body, None, step)
    elif kind == JSON:
        oracle.check_http(body, None, step)
    elif kind == FRAMED:
        text, _, binary = body.partition(END_OF_JSON)
        oracle.check_http(text + binary, b"%d" % len(text), step)
    elif kind == ANY_LENGTH:
        header_length, _, body = body.partition(END_OF_JSON)
        oracle.check_http(body, header_length, step)
    elif kind == LIST:  # every mutation lands in `data`
        entry = b'"name":"x","datatype":"%s","shape":[%d]' % (datatype.encode(), choice)
        oracle.check_http(b'{"inputs":[{%s,"data":%s}]}' % (entry, body[1:]), None, step)
    elif kind == RAW:
        spec = TensorSpec("x", datatype, tuple(map(Axis, RAW_SHAPES[choice % len(RAW_SHAPES)])))
        oracle.check_raw(body[1:], View({"x": TensorView(spec)}, {}, 0, False, False))
    else:
        oracle.check_grpc_bytes(body, step)


def seeds(index, datatype):
    values = VALUES[datatype[:2]]
    elements = [oracle.from_json(datatype, each) for each in values]
    content, nested = oracle.to_binary(datatype, elements), [values[:2], values[2:]]
    entry = {"name": "x", "datatype": datatype, "shape": [2, 2]}
    rest = {
        "id": "a",
        "outputs": [{"name": "y", "parameters": {"binary_data": True, "classification": 2}}],
        "parameters": {"timeout": 5, "priority": 1, "explain": True, "data": [1, "a", [2]]},
    }
    flat = json.dumps({"inputs": [entry | {"data": values}]}, ensure_ascii=False).encode()
    yield JSON, flat
    yield JSON, json.dumps({"inputs": [{"data": nested} | entry]} | rest, indent=1).encode()
    yield GZIP, gzip.compress(flat[:9], mtime=0) + gzip.compress(flat[9:], mtime=0)
    yield DEFLATE, zlib.compress(flat)
    yield LIST, bytes([index + 4 * len(DATATYPES)]) + json.dumps(nested).encode()
    yield RAW, bytes([index + 2 * len(DATATYPES)]) + content
    in_binary = entry | {"name": "b", "parameters": {"binary_data_size": len(content)}}
    text = json.dumps({"inputs": [in_binary, entry | {"data": values}]}).encode()
    yield FRAMED, text + END_OF_JSON + content
    yield ANY_LENGTH, b"%d" % len(text) + END_OF_JSON + text + content

    message = service_pb2.ModelInferRequest(id="a", inputs=[entry], raw_input_contents=[content])
    message.parameters["timeout"].int64_param = 5
    message.outputs.add(name="y").parameters["classification"].int64_param = 2
    message.inputs[0].parameters["unread"].string_param = "a"
    yield GRPC, message.SerializeToString()
    if field := oracle.GRPC_FIELDS.get(datatype):
        contents = {field: elements if datatype == "BYTES" else values}
        message = service_pb2.ModelInferRequest(inputs=[entry | {"contents": contents}])
        yield GRPC, message.SerializeToString()


def main(program, corpus, *flags):
    if not (folder := Path(corpus)).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        for index, datatype in enumerate(DATATYPES):
            for number, (kind, body) in enumerate(seeds(index, datatype)):
                (folder / f"{datatype}-{number}").write_bytes(bytes([kind, 5 + index]) + body)
        words = ("".join(f"\\x{byte:02x}" for byte in each.encode()) for each in TOKENS)
        (tokens := folder.with_suffix(".dict")).write_text("".join(f'"{x}"\n' for x in words))
        flags = (f"-dict={tokens}", f"-artifact_prefix={folder}-", "-max_len=1024", *flags)
    # Instrumented, the process grows by some kilobytes a run. Without atheris it doesn't.
    limits = ["-timeout=10", "-rss_limit_mb=4096"]
    atheris.Setup([program, corpus, "-print_final_stats=1", *limits, *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv)
