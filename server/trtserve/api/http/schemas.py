"""The bodies of the HTTP routes. Those of inference only describe it: protocol/ does the work."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trtserve.backends.support import Status
from trtserve.repository.servable import State
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES

_DATATYPE = Field(json_schema_extra={"enum": list(DTYPES)})
_BINARY_SIZE = Field(None, ge=0, description="In place of `data`: its bytes after the JSON.")


class Error(BaseModel):
    error: str


class Live(BaseModel):
    live: Literal[True] = True


class Ready(BaseModel):
    ready: Literal[True] = True


class ModelReady(Ready):
    name: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str = _DATATYPE
    shape: list[int] = Field(description="-1 is a dynamic axis.")


class BatchingMetadata(BaseModel):
    enabled: bool
    reason: str


class PrecisionMetadata(BaseModel):
    name: str = Field(description="What `adaptive` has chosen, once the model is compiled.")
    requested: str
    error: float | None = Field(None, description="Against the original, if it was checked.")
    checked_on: str | None = None


class InputRanges(BaseModel):
    """As clients send it. -1 is an open-ended axis, and an input of any rank has no ranges."""

    axes: list[str] | None = Field(None, description="Their names, each empty if it has none.")
    min: list[int] | None = None
    opt: list[int] | None = None
    max: list[int] | None = None
    holds_shape: bool = Field(description="The ranges bound its values, which are a shape.")


class ProfileMetadata(BaseModel):
    name: str
    strategy: Strategy
    inputs: dict[str, InputRanges]


class ImageMetadata(BaseModel):
    size: list[int] = Field(
        description="The tensor's height and width. -1: it follows the picture."
    )
    resize: str
    max_pixels: int


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    optional_inputs: list[TensorMetadata] = Field(description="A request may leave these out.")
    outputs: list[TensorMetadata]
    batching: BatchingMetadata
    padding: BatchingMetadata | None = Field(None, description="With `batching.pad`, or `text`.")
    images: dict[str, ImageMetadata] | None = Field(
        None, description="The inputs that also take JPEG, PNG and WebP files, if there are any."
    )
    commit: str | None = Field(
        None, description="For a model from the hub: the commit that it is pinned to."
    )
    precision: PrecisionMetadata
    profiles: list[ProfileMetadata]


class OptionSupport(BaseModel):
    status: Status
    reason: str


class BackendCapabilities(BaseModel):
    name: str
    version: str
    devices: list[str]
    datatypes: list[str]
    strategies: list[Strategy]
    materializers: list[str]
    options: dict[str, OptionSupport] = Field(description="Each device setting and engine option.")


class Capabilities(BaseModel):
    backends: list[BackendCapabilities]


class IndexRequest(BaseModel):
    ready: bool = False


class IndexRow(BaseModel):
    """A model that has never been loaded has only its name."""

    name: str
    version: str | None = None
    state: State | None = None
    reason: str | None = None


class ControlRequest(BaseModel):
    parameters: dict[str, Any] | None = Field(
        None, description="A load takes `config`: Triton's ModelConfig, as a string of JSON."
    )


class Trimmed(BaseModel):
    freed_bytes: int


class TensorParameters(BaseModel):
    binary_data_size: int | None = _BINARY_SIZE


class Tensor(BaseModel):
    name: str
    datatype: str = _DATATYPE
    shape: list[int]
    data: list[Any] | None = Field(
        None, description="Row-major; flat, or in a request nested. NaN and Infinity are bare."
    )
    parameters: TensorParameters | None = None


class OutputParameters(BaseModel):
    binary_data: bool = False
    classification: int = Field(0, ge=0, description="Its largest values, as `value:index:label`.")


class RequestedOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(BaseModel):
    binary_data_output: bool = Field(False, description="All outputs in binary, if none is listed.")
    explain: bool = Field(False, description="Say how the request was run.")
    timeout: int = Field(0, ge=0, description="Microseconds that it may wait in the queue.")
    priority: int = Field(0, ge=0, description="1 is the most urgent. 0: the model's default.")


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: RequestParameters | None = None
    inputs: list[Tensor]
    outputs: list[RequestedOutput] | None = Field(None, description="Absent or empty: all.")


class Explanation(BaseModel):
    """These come with `explain`. Each image adds `INPUT.INDEX.` and one of `width`, `height`,
    `scale_x`, `scale_y`, `offset_x` and `offset_y`."""

    model_config = ConfigDict(extra="allow")

    profile: str | None = None
    strategy: Strategy | None = None
    batch_rows: int | None = None
    queue_us: int | None = None
    compute_us: int | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: Explanation | None = None
    outputs: list[Tensor]
