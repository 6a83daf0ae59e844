"""The bodies of the HTTP routes. Those of inference only describe it: protocol/ does the work."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES
from trtserve.spec.traffic import ShapeCount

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


class IndexRequest(BaseModel):
    ready: bool = False


class ControlRequest(BaseModel):
    parameters: dict[str, Any] | None = Field(
        None, description="A load takes `config`: Triton's ModelConfig, as a string of JSON."
    )


class RegisterRequest(BaseModel):
    key: str = Field(description="The name of a POSIX shared-memory object, such as `/frames`.")
    offset: int = Field(0, ge=0, description="Where the region begins in that object.")
    byte_size: int = Field(ge=0)


class Shapes(BaseModel):
    shapes: list[ShapeCount]


class Trimmed(BaseModel):
    freed_bytes: int


class SharedMemoryParameters(BaseModel):
    shared_memory_region: str | None = Field(None, description="The region that holds the tensor.")
    shared_memory_offset: int = Field(0, ge=0)
    shared_memory_byte_size: int | None = Field(None, ge=0, description="Needed with a region.")


class TensorParameters(SharedMemoryParameters):
    binary_data_size: int | None = _BINARY_SIZE


class Tensor(BaseModel):
    name: str
    datatype: str = _DATATYPE
    shape: list[int]
    data: list[Any] | None = Field(
        None, description="Row-major; flat, or in a request nested. NaN and Infinity are bare."
    )
    parameters: TensorParameters | None = None


class OutputParameters(SharedMemoryParameters):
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
    """The response parameters that `explain` adds.

    Each image adds `INPUT.INDEX.` and one of `width`, `height`, `scale_x`, `scale_y`, `offset_x`
    and `offset_y`.
    """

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
