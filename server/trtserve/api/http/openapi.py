"""Adds inference to the OpenAPI document. FastAPI can't: the route isn't one of its own.

Nor does it know the bodies of the repository's routes, which read them by hand.
"""

from typing import Any

from pydantic.json_schema import models_json_schema

from trtserve.api.http.schemas import (
    ControlRequest,
    Error,
    IndexRequest,
    InferenceRequest,
    InferenceResponse,
    RegisterRequest,
)
from trtserve.api.http.text_schemas import (
    ClassifyRequest,
    ClassifyResponse,
    EmbeddingRequest,
    EmbeddingResponse,
    OpenAIError,
    RerankRequest,
    RerankResponse,
)
from trtserve.protocol.request import HEADER_LENGTH

_REFERENCE = "#/components/schemas/{model}"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_BINARY = {"application/octet-stream": _FILE}
_IMAGES = {"image/jpeg": _FILE, "image/png": _FILE, "image/webp": _FILE}
_JSON_LENGTH = {
    "description": "With binary tensors: the length of the JSON. Their bytes follow it, in order. "
    "0: the body is the one input's bytes.",
    "schema": {"type": "integer", "minimum": 0},
}
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1.5]}]}
_ERRORS = {
    "400": "The request is malformed, or the model refused it.",
    "401": "The server has keys, and the request has none of them.",
    "403": "The caller may not make this call, or use shared memory.",
    "404": "No such model or version is ready, or no such region is registered.",
    "413": "The body, or its images' tensors, are larger than --max-request-size.",
    "500": "The server failed.",
    "501": "The request uses an extension that the server lacks, or has turned off.",
    "503": "The queue is full, the timeout passed, or the memory budget is too small.",
}
_OPTIONAL_BODIES = {
    "/v2/repository/index": IndexRequest,
    "/v2/repository/models/{name}/load": ControlRequest,
    "/v2/repository/models/{name}/unload": ControlRequest,
}
_TEXT_EXAMPLES: dict[type, object] = {
    EmbeddingRequest: {"model": "all-MiniLM-L6-v2", "input": "A cat is sleeping on the sofa."},
    ClassifyRequest: {"model": "sentiment", "input": ["A fine film.", "A dull one."]},
    RerankRequest: {"query": "Where is the cat?", "documents": ["It rains.", "On the sofa."]},
}


def add_inference(document: dict[str, Any]) -> None:
    models = (
        InferenceRequest,
        InferenceResponse,
        Error,
        IndexRequest,
        ControlRequest,
        RegisterRequest,
        EmbeddingRequest,
        EmbeddingResponse,
        RerankRequest,
        RerankResponse,
        ClassifyRequest,
        ClassifyResponse,
    )
    _, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=_REFERENCE,
    )
    document["components"]["schemas"] |= definitions["$defs"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"key": []}]
    for path, model in _OPTIONAL_BODIES.items():
        document["paths"][path]["post"]["requestBody"] = {"content": _json(model)}
    register = document["paths"]["/v2/systemsharedmemory/region/{region}/register"]["post"]
    register["requestBody"] = {"required": True, "content": _json(RegisterRequest)}
    document["paths"]["/v2/models/{name}/infer"] = _operation("infer", ["name"])
    document["paths"]["/v2/models/{name}/versions/{version}/infer"] = _operation(
        "infer_version", ["name", "version"]
    )
    for lead, names in (("{name}", ["name"]), ("{name}/versions/{version}", ["name", "version"])):
        for route in ("generate", "generate_stream"):
            document["paths"][f"/v2/models/{lead}/{route}"] = _generate_operation(route, names)
    document["paths"] |= {
        "/v1/embeddings": _text_operation(
            "embed", EmbeddingRequest, EmbeddingResponse, OpenAIError
        ),
        "/v1/classify": _text_operation("classify", ClassifyRequest, ClassifyResponse, OpenAIError),
        "/v1/rerank": _text_operation("rerank", RerankRequest, RerankResponse, OpenAIError),
        "/v2/rerank": _text_operation("rerank_v2", RerankRequest, RerankResponse, Error),
    }


def _text_operation(
    operation_id: str, request: type, response: type, error: type
) -> dict[str, Any]:
    content = _json(request, example=_TEXT_EXAMPLES[request])
    success = {"description": "The answer.", "content": _json(response)}
    return {
        "post": {
            "summary": operation_id.partition("_")[0].title(),
            "operationId": operation_id,
            "requestBody": {"required": True, "content": content},
            "responses": {"200": success, **_failures(error)},
        }
    }


def _failures(body: type) -> dict[str, Any]:
    return {code: {"description": text, "content": _json(body)} for code, text in _ERRORS.items()}


def _in_path(names: list[str]) -> list[dict[str, Any]]:
    return [
        {"name": x, "in": "path", "required": True, "schema": {"type": "string"}} for x in names
    ]


def _generate_operation(route: str, path_parameters: list[str]) -> dict[str, Any]:
    flat = {"schema": {"type": "object"}}
    success = {"description": "A key for each output.", "content": {"application/json": flat}}
    failures = _failures(Error)
    if route == "generate_stream":
        event = {"type": "object", "properties": {"data": {"type": "string"}}}
        events = {"text/event-stream": {"schema": event}}
        success = {"description": "An event for each response.", "content": events}
        failures = {key: x | {"content": x["content"] | events} for key, x in failures.items()}
    request = {"application/json": flat | {"example": {"text_input": "Hello", "max_tokens": 8}}}
    return {
        "post": {
            "summary": route.replace("_", " ").title(),
            "description": "A key that names an input is that tensor. Any other is a parameter.",
            "operationId": "_".join([route, *path_parameters[1:]]),
            "parameters": _in_path(path_parameters),
            "requestBody": {"required": True, "content": request},
            "responses": {"200": success, **failures},
        }
    }


def _operation(operation_id: str, path_parameters: list[str]) -> dict[str, Any]:
    parameters = _in_path(path_parameters)
    success = {
        "description": "The outputs.",
        "headers": {HEADER_LENGTH: _JSON_LENGTH},
        "content": _json(InferenceResponse) | _BINARY,
    }
    request = _json(InferenceRequest, example=_EXAMPLE) | _BINARY | _IMAGES
    return {
        "post": {
            "summary": "Infer",
            "operationId": operation_id,
            "parameters": [*parameters, {"name": HEADER_LENGTH, "in": "header", **_JSON_LENGTH}],
            "requestBody": {"required": True, "content": request},
            "responses": {"200": success, **_failures(Error)},
        }
    }


def _json(model: type, **more: object) -> dict[str, Any]:
    schema = {"$ref": _REFERENCE.format(model=model.__name__)}
    return {"application/json": {"schema": schema, **more}}
