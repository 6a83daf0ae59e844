"""`trtserve infer`: one request, sent or printed as a curl line."""

import argparse
import json
import shlex
import sys
import tempfile
import urllib.request
from pathlib import Path

from trtserve.cli.client.inputs import Inputs, parse_sources
from trtserve.cli.client.remote import (
    LOAD_TIMEOUT_S,
    Body,
    RemoteModel,
    decode_response,
    encode_request,
    find_model,
)
from trtserve.cli.endpoint import KEY_VARIABLE, Endpoint, Json, error_text, printable
from trtserve.cli.tables import table
from trtserve.errors import TrtserveError
from trtserve.protocol.image_files import media_type

# A terminal cuts a line that is pasted into a plain sh at 4,095 bytes.
_MAX_LINE_BYTES = 4000
_SHOWN_VALUES = 6
_SHOWN_CHARACTERS = 40


def infer(arguments: argparse.Namespace, key: str | None) -> None:
    sources = parse_sources(arguments.samples, arguments.files, arguments.shapes)
    model = find_model(Endpoint(arguments.url, key), arguments.model, arguments.model_version)
    inputs = sources.read(model)
    usual = "binary" if model.takes_binary and not arguments.curl else "json"
    is_binary = (arguments.encoding or usual) == "binary"
    body = encode_request(
        inputs.as_sent(is_binary=is_binary)[0],
        is_binary=is_binary,
        timeout_ns=arguments.timeout_ns,
        explain=not arguments.curl,
    )
    if arguments.curl:
        is_plain = not (arguments.encoding or arguments.timeout_ns)
        if is_plain and len(inputs.requests[0]) == len(inputs.images) == 1:
            print(_image_curl_line(model, inputs, sources.files[inputs.images[0]]))
        else:
            print(_curl_line(model, body, is_binary))
        return
    answer = model.endpoint.call(f"{model.path}/infer", *body, timeout_s=LOAD_TIMEOUT_S)
    if answer.status != 200:
        raise TrtserveError(
            f"the server answers {answer.status}: {error_text(answer.body)}{inputs.advice}"
        )
    response = decode_response(answer)
    if arguments.json:
        print(json.dumps(response))
        return
    if inputs.synthetic:
        print(f"Made up: {printable(inputs.describe_synthetic())}\n")
    print(_describe(response))


def _curl_start(model: RemoteModel, headers: dict[str, str]) -> str:
    endpoint = model.endpoint
    words = ["curl", "-sS", f"{endpoint.url}{model.path}/infer"]
    if endpoint.is_direct and urllib.request.getproxies().keys() - {"no"}:
        words += ["--noproxy", endpoint.host]
    for name, value in headers.items():
        words += ["-H", f"{name}: {value}"]
    line = shlex.join(words)
    if endpoint.key:
        line += f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
    return line


def _image_curl_line(model: RemoteModel, inputs: Inputs, path: Path) -> str:
    kind = media_type(inputs.requests[0][inputs.images[0]][0])
    line = _curl_start(model, {"Content-Type": str(kind)})
    return f"{line} --data-binary {shlex.quote(f'@{path.absolute()}')}"


def _curl_line(model: RemoteModel, body: Body, is_binary: bool) -> str:
    line = _curl_start(model, body.headers)
    if not is_binary and len(body.content) < _MAX_LINE_BYTES:
        inline = f"{line} -d {shlex.quote(body.content.decode())}"
        if inline.isprintable() and len(inline.encode()) < _MAX_LINE_BYTES:
            return inline
    path = _save(body.content, ".bin" if is_binary else ".json")
    print(f"The body can't be pasted, so it is in {path}", file=sys.stderr)
    return f"{line} --data-binary {shlex.quote(f'@{path}')}"


def _save(content: bytes, suffix: str) -> str:
    try:
        with tempfile.NamedTemporaryFile(prefix="trtserve-", suffix=suffix, delete=False) as file:
            file.write(content)
    except OSError as error:
        raise TrtserveError(
            f"the body needs a file, which can't be written: {error}. Name a folder in TMPDIR"
        ) from None
    return file.name


def _describe(response: Json) -> str:
    rows = [("output", "datatype", "shape", "values")]
    rows += [
        (str(each["name"]), str(each["datatype"]), str(each["shape"]), _shortened(each["data"]))
        for each in response["outputs"]
    ]
    text = table([[printable(cell) for cell in row] for row in rows])
    if isinstance(figures := response.get("parameters"), dict) and figures:
        text += "\n\n" + printable(", ".join(f"{key}: {value}" for key, value in figures.items()))
    return text


def _shortened(values: list[object]) -> str:
    shown = [_show(each) for each in values[:_SHOWN_VALUES]]
    if len(values) > _SHOWN_VALUES:
        shown.append(f"... ({len(values)} in all)")
    return " ".join(shown)


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        value = f"{value[:_SHOWN_CHARACTERS]}..."
    return json.dumps(value, ensure_ascii=False)
