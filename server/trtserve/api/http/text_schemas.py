"""The bodies of the text routes. Those of the calls only describe them: tasks/ does the work."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from trtserve.errors import NotFoundError, TrtserveError, UnauthorizedError
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.requests import MAX_TEXTS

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
    """Returns the `error` of a failure's body: OpenAI's object under /v1, and else the message."""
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
    task: str = Field(json_schema_extra={"enum": ["embed", "rerank", "classify"]})
    root: str | None = Field(description="A hub model's full name, which names it here too.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class _TextRequest(BaseModel):
    prompt_name: str | None = Field(
        None, description="One of the model's prompts, to put before each text or the query."
    )
    prompt: str | None = Field(None, description="A prompt's own text, instead of its name.")
    truncate: bool | Literal["NONE", "START", "END"] | None = Field(
        None, description="Cut text to the model's limit. By default, as its config says."
    )
    truncation_direction: Literal["left", "right"] | None = Field(
        None, description="The end that is cut off. By default, as the model's files say."
    )
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut text to so many tokens. -1: to the model's limit."
    )


class EmbeddingRequest(_TextRequest):
    model: str
    input: str | Annotated[list[str], _SOME] | _Ids | Annotated[list[_Ids], _SOME] = Field(
        description="Texts, or this model's own token ids, with its special tokens."
    )
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep only the first so many.")
    input_type: str | None = Field(
        None, description="Picks the model's prompt for a `query` or a `document`."
    )
    normalize: bool | None = Field(None, description="Give each vector length 1.")
    add_special_tokens: bool | None = Field(
        True, description="If false, none are added to a text, or expected round token ids."
    )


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


class ClassifyRequest(_TextRequest):
    model: str
    input: str | Annotated[list[str], _SOME] | _Ids | Annotated[list[_Ids], _SOME] = Field(
        description="Texts or token ids; or for a model of pictures, `data:` URLs."
    )
    use_activation: bool | None = Field(True, description="If false, `probs` has the logits.")


class ClassifyItem(BaseModel):
    index: int
    label: str = Field(description="Of the most probable class.")
    probs: list[float] = Field(description="In the order of the labels in the model's metadata.")
    num_classes: int


class ClassifyResponse(BaseModel):
    id: str
    created: int
    object: Literal["list"]
    model: str
    usage: EmbeddingUsage
    data: list[ClassifyItem]


class RerankDocument(BaseModel):
    text: str


class RerankRequest(_TextRequest):
    model: str | None = Field(None, description="Needed unless only one model reranks.")
    query: str
    documents: list[str | RerankDocument] = Field(max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = False
    raw_scores: bool | None = Field(False, description="Give logits as the scores.")
    max_tokens_per_doc: int | None = Field(None, ge=0, description="Cut each document to this.")
    max_tokens_per_query: int | None = Field(None, ge=0, description="Cut the query to this.")


class RerankResult(BaseModel):
    index: int
    relevance_score: float = Field(description="From 0 to 1, or with `raw_scores` a logit.")
    document: RerankDocument | None = None


class RerankResponse(BaseModel):
    id: str
    model: str
    usage: RerankUsage
    results: list[RerankResult] = Field(description="The most relevant first.")
