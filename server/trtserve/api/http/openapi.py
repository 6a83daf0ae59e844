"""Adds inference to the OpenAPI document. FastAPI can't: the route isn't one of its own.

Nor does it know the bodies of the repository's routes, which read them by hand. The groups, the
key and the examples of /docs are added here too.
"""

import re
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
# The examples are for the model that `make serve` serves. These are its tokens for "A cat."
_MODEL = "all-MiniLM-L6-v2"
_TOKENS = {
    "input_ids": [101, 1037, 4937, 1012, 102],
    "attention_mask": [1, 1, 1, 1, 1],
    "token_type_ids": [0, 0, 0, 0, 0],
}
_EXAMPLE = {
    "inputs": [
        {"name": name, "datatype": "INT64", "shape": [1, len(data)], "data": data}
        for name, data in _TOKENS.items()
    ]
}
_PATH_EXAMPLES = {"name": _MODEL, "version": "1", "region": "frames"}
# An embedding model neither reranks nor classifies, so these examples name models of the hub.
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SERVING = "For the example, install the `export` extra, and run `make serve ARGS=hf://{}`."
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
    EmbeddingRequest: {"model": _MODEL, "input": "A cat is sleeping on the sofa."},
    ClassifyRequest: {"model": _CLASSIFIER, "input": ["A fine film.", "A dull one."]},
    RerankRequest: {
        "model": _RERANKER,
        "query": "Where is the cat?",
        "documents": ["It rains.", "The cat is on the sofa."],
    },
}
_TEXT_DESCRIPTIONS: dict[type, str] = {
    EmbeddingRequest: "Gives a vector for each text, as OpenAI's API does.",
    ClassifyRequest: "Gives each text's or picture's classes. It needs a classifier. "
    + _SERVING.format(_CLASSIFIER),
    RerankRequest: "Sorts documents by their relevance to a query, as Cohere's API does. It needs "
    "a cross-encoder. " + _SERVING.format(_RERANKER),
}
_INTRODUCTION = (
    f"The examples are for `{_MODEL}`, which `make serve` serves, unless they say otherwise. "
    "If the server has keys, give one under **Authorize** first."
)
_KEY = {
    "type": "http",
    "scheme": "bearer",
    "description": "Needed only if the server was started with `--api-keys FILE`. Give the key "
    "alone, without its role. It is sent as `Authorization: Bearer KEY`. Load, unload, trim and "
    "shared memory need an `admin` key, liveness and readiness none, and the rest either role.",
}
# In the order of /docs: each group's description, and its paths. A path is in the first that fits.
_GROUPS = {
    "Inference": ("Run a model on tensors or pictures.", r".*/(infer|generate|generate_stream)"),
    "Text": (
        "Embed, rerank and classify, with OpenAI's and Cohere's clients.",
        r"/v1/.*|.*/rerank",
    ),
    "Monitoring": (
        "Who holds the memory, what has happened, and how the traffic fares.",
        r"/metrics|/v2/(status|memory|events|fleet)(/.*)?|/v2/models/(.*/)?(stats|shapes)",
    ),
    "Models": ("A model's inputs, outputs, config and readiness.", r"/v2/models/.*"),
    "Repository": ("List, load and unload models.", r"/v2/repository/.*"),
    "Shared memory": ("Regions that hold tensors, on this machine.", r"/v2/\w+sharedmemory/.*"),
    "Server": ("Its health, its extensions, and what its backends can do.", r".*"),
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
    document["components"]["securitySchemes"] = {"key": _KEY}
    document["security"] = [{}, {"key": []}]
    for path, model in _OPTIONAL_BODIES.items():
        document["paths"][path]["post"]["requestBody"] = {"content": _json(model, example={})}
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
    _arrange(document)


def _arrange(document: dict[str, Any]) -> None:
    """Puts each route in its group, and fills in its path for "Try it out"."""
    document["info"]["description"] = _INTRODUCTION
    document["tags"] = [{"name": name, "description": text} for name, (text, _) in _GROUPS.items()]
    for path, operations in document["paths"].items():
        group = next(name for name, (_, paths) in _GROUPS.items() if re.fullmatch(paths, path))
        for operation in operations.values():
            operation["tags"] = [group]
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "path" and parameter["name"] in _PATH_EXAMPLES:
                    parameter["example"] = _PATH_EXAMPLES[parameter["name"]]


def _text_operation(
    operation_id: str, request: type, response: type, error: type
) -> dict[str, Any]:
    content = _json(request, example=_TEXT_EXAMPLES[request])
    success = {"description": "The answer.", "content": _json(response)}
    return {
        "post": {
            "summary": operation_id.partition("_")[0].title(),
            "description": _TEXT_DESCRIPTIONS[request],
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
    request = {"application/json": flat | {"example": _TOKENS}}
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
            "description": "Runs a model on tensors, in JSON or binary, or on a picture's file.",
            "operationId": operation_id,
            "parameters": [*parameters, {"name": HEADER_LENGTH, "in": "header", **_JSON_LENGTH}],
            "requestBody": {"required": True, "content": request},
            "responses": {"200": success, **_failures(Error)},
        }
    }


def _json(model: type, **more: object) -> dict[str, Any]:
    schema = {"$ref": _REFERENCE.format(model=model.__name__)}
    return {"application/json": {"schema": schema, **more}}
