"""The bodies of the text routes. Those of the calls only describe them: tasks/ does the work."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from trtserve.errors import NotFoundError, TrtserveError, UnauthorizedError
from trtserve.tasks.text_requests import MAX_TEXTS, FieldError

_Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
_SOME = Field(min_length=1, max_length=MAX_TEXTS)


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIErrorDetail


def error_field(path: str, status: int, message: str, error: TrtserveError | None = None) -> object:
    """What `error` holds in a failure's body: under /v1, OpenAI's object, and else the message."""
    if not f"{path}/".startswith("/v1/"):
        return message
    param = code = None
    if isinstance(error, FieldError):
        param, code = error.param, error.code
    elif isinstance(error, NotFoundError):
        param, code = "model", "model_not_found"
    elif isinstance(error, UnauthorizedError):
        code = "invalid_api_key"
    kind = "server_error" if status in (500, 503) else "invalid_request_error"
    return {"message": message, "type": kind, "param": param, "code": code}


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="When the server started, in Unix time.")
    owned_by: str = "trtserve"
    task: str = Field(json_schema_extra={"enum": ["embed", "rerank"]})


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class _TextRequest(BaseModel):
    truncate: bool | None = Field(
        None, description="Cut text to the model's limit. By default, as its config says."
    )
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut text to so many tokens. -1: to the model's limit."
    )


class EmbeddingRequest(_TextRequest):
    model: str
    input: str | Annotated[list[str], _SOME] | _Ids | Annotated[list[_Ids], _SOME] = Field(
        description="Texts, or token ids, to which no special tokens are added."
    )
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep only the first so many.")


class EmbeddingItem(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="In base64, it is little-endian FP32.")


class RerankUsage(BaseModel):
    total_tokens: int


class EmbeddingUsage(RerankUsage):
    prompt_tokens: int


class EmbeddingResponse(BaseModel):
    object: Literal["list"]
    model: str
    usage: EmbeddingUsage
    data: list[EmbeddingItem]


class RerankDocument(BaseModel):
    text: str


class RerankRequest(_TextRequest):
    model: str | None = Field(None, description="Needed unless only one model reranks.")
    query: str
    documents: list[str | RerankDocument] = Field(max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = False


class RerankResult(BaseModel):
    index: int
    relevance_score: float = Field(ge=0, le=1)
    document: RerankDocument | None = None


class RerankResponse(BaseModel):
    id: str
    model: str
    usage: RerankUsage
    results: list[RerankResult] = Field(description="The most relevant first.")
