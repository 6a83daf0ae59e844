"""Calls a server over HTTP or gRPC, and reduces its answers to what two servers can agree on.

Only these are levelled: times (to zero or not), the server's version, JSON floats (to their
datatype), the order of outputs, statistics and index rows, and the wording of errors.
"""

import http.client
import json
import re
import socket
import zlib
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

LIMIT_S = 60
HEADER_LENGTH = "Inference-Header-Content-Length"
# Clients and NVIDIA's examples match on these. One that Triton's message has, ours must have too.
FRAGMENTS = (
    "Request for unknown model",
    "has no available versions",
    "is not at ready state",
    "is not available",
    "Exceeds maximum queue size",
    "Request timeout expired",
    "unexpected shape for input",
    "input byte size mismatch",
    "batch-size must be <=",
    "unexpected inference input",
    "unexpected inference output",
    "already exists in request",
    "exceeds the maximum allowed",
    "explicit model load / unload is not allowed",
    "failed to load",
    "load failed for model",
)
_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_ABSENT = object()


class Message(str):
    """An error's text, of which only the fragments are compared."""


class Client(NamedTuple):
    http_port: int
    grpc_port: int
    metrics_port: int

    def http(self, method, path, body=None, headers=None):
        response, content = _exchange(self.http_port, method, path, body, headers)
        answer = {"status": response.status}
        if encoding := response.getheader("Content-Encoding"):
            answer["encoding"] = encoding
            content = zlib.decompress(content, {"gzip": 31, "deflate": 15}[encoding])
        if not content:
            return answer
        split = int(response.getheader(HEADER_LENGTH, len(content)))
        try:
            document = json.loads(content[:split])
        except ValueError:
            return answer | {"text": repr(content)}
        if response.status == 200:
            answer["type"] = response.getheader("Content-Type")
        if path.partition("?")[0].endswith("/infer") and "outputs" in document:
            answer["leftover"] = _attach_data(document["outputs"], content[split:])
        return answer | {"body": _levelled(document)}

    def events(self, path, body):
        response, content = _exchange(self.http_port, "POST", path, body)
        found = re.findall(rb"^data: (.*)$", content, re.M)
        documents = [_without_wording(json.loads(each)) for each in found or [content] if each]
        return {"status": response.status, "is_events": bool(found), "body": documents}

    def grpc(self, method, fields, deadline_s=LIMIT_S):
        name = _SERVICE.methods_by_name[method].input_type.name
        request = ParseDict(fields, getattr(service_pb2, name)())
        with self._channel() as channel:
            call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
            try:
                return {"status": "OK", "body": _plain(call(request, timeout=deadline_s))}
            except grpc.RpcError as error:
                return _failure(error)

    def stream(self, requests, metadata=()):
        """Answers go by their id, since Triton promises no order."""
        messages = (ParseDict(each, service_pb2.ModelInferRequest()) for each in requests)
        answers = []
        with self._channel() as channel:
            call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
            try:
                for each in call(messages, timeout=LIMIT_S, metadata=metadata):
                    error = {"error": Message(each.error_message)} if each.error_message else {}
                    answers.append(_plain(each.infer_response) | error)
            except grpc.RpcError as error:
                return _failure(error)
        return {"status": "OK", "body": sorted(answers, key=lambda each: each.get("id", ""))}

    def health(self, service):
        with self._channel() as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            return _plain(health_pb2_grpc.HealthStub(channel).Check(request, timeout=LIMIT_S))

    def metrics(self, model):
        """Each `nv_*` family's type, and its series for that model or for none."""
        response, content = _exchange(self.metrics_port, "GET", "/metrics")
        text = content.decode()
        types = re.findall(r"^# TYPE (nv_\w+) (\w+)$", text, re.M)
        families = {name: {"type": kind} for name, kind in types}
        for name, labels, value in re.findall(r"^(nv_\w+)(?:\{(.*)\})? (\S+)$", text, re.M):
            if f'model="{model}"' in labels or not labels:
                is_count = re.search(r"_(count|success|failure)$", name)
                key = ",".join(sorted(labels.split(","))) or "unlabelled"
                families[name][key] = float(value) if is_count else "a figure"
        return {"status": response.status, "body": families}

    def _channel(self):
        return grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", [("grpc.enable_http_proxy", 0)])


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in probes]


def differences(theirs, ours, place=""):
    """Lines of `place: Triton's -> ours`. If the statuses differ, the bodies aren't compared."""
    if isinstance(theirs, Message) and isinstance(ours, Message):
        yield from (f"{place}: lacks {x!r}" for x in FRAGMENTS if x in theirs and x not in ours)
    elif isinstance(theirs, dict) and isinstance(ours, dict):
        if theirs.get("status") != ours.get("status"):
            keys = ["status"]
        else:
            keys = sorted(theirs.keys() | ours.keys())
        for key in keys:
            pair = theirs.get(key, _ABSENT), ours.get(key, _ABSENT)
            yield from differences(*pair, f"{place}.{key}".lstrip("."))
    elif _are_objects(theirs) and _are_objects(ours) and len(theirs) == len(ours):
        for index, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(*pair, f"{place}.{index}")
    elif _shown(theirs) != _shown(ours):  # as text, so NaN equals itself and 1 isn't true
        yield f"{place}: {_shown(theirs)} -> {_shown(ours)}"


def _are_objects(value):
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _shown(value):
    return "absent" if value is _ABSENT else json.dumps(value, sort_keys=True)


def _exchange(port, method, path, body=None, headers=None):
    """With http.client, which can be kept from adding headers, and decodes nothing."""
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=LIMIT_S)) as connection:
        with suppress(BrokenPipeError):  # a refusal may come before the body's end
            connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response, response.read()


def _attach_data(outputs, binary):
    """Returns how many bytes belong to no output."""
    for each in outputs:
        if (size := each.get("parameters", {}).get("binary_data_size")) is not None:
            each["binary"], binary = binary[:size].hex(), binary[size:]
        elif each["datatype"] in ("FP32", "FP64"):
            each["data"] = np.array(each["data"], f"float{each['datatype'][2:]}").tolist()
    return len(binary)


def _failure(error):
    return {"status": error.code().name, "error": Message(error.details())}


def _plain(message):
    document = MessageToDict(message, preserving_proto_field_name=True)
    if document.pop("raw_output_contents", None):
        for each, content in zip(document["outputs"], message.raw_output_contents, strict=True):
            each["binary"] = content.hex()
    return _levelled(document)


def _levelled(document):
    if isinstance(document, list):  # the index, or regions of shared memory
        return _without_wording(_by_name(document))
    if "extensions" in document:
        document["version"] = bool(document["version"])
        document["extensions"] = dict.fromkeys(document["extensions"], True)
    if "model_name" in document and "y" not in document:  # which is `generate`'s
        document["outputs"] = _by_name(document.get("outputs", []))
    for key in document.keys() & {"model_stats", "models"}:
        document[key] = _by_name(document[key])
    return _without_wording(document)


def _by_name(rows):
    found = {}
    for row in rows:
        key = "/".join(row[key] for key in ("name", "version") if key in row)
        found[f"{key} again" if key in found else key] = row
    return found


def _without_wording(value, key=None):
    if isinstance(value, dict):
        return {key: _without_wording(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_wording(each) for each in value]
    if key in ("ns", "last_inference") and value not in (0, "0"):
        return f"some {type(value).__name__}"
    if key == "error" or (key == "reason" and value not in ("", "unloaded")):
        return Message(value)
    return value
