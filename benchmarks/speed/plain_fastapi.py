"""The baseline: an inference handler as FastAPI and pydantic are usually written."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from fastapi import FastAPI
from pydantic import BaseModel


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[float]


class Request(BaseModel):
    inputs: list[Tensor]


class Response(BaseModel):
    model_name: str
    outputs: list[Tensor]


options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(os.environ["BENCHMARK_MODEL"], options)
app = FastAPI()


@app.get("/v2/health/ready")
def ready():
    return {"ready": True}


@app.post("/v2/models/{name}/infer")
def infer(name: str, request: Request) -> Response:
    """Not `async`: a model's run blocks, so it belongs in FastAPI's thread pool."""
    feeds = {
        tensor.name: np.array(tensor.data, np.float32).reshape(tensor.shape)
        for tensor in request.inputs
    }
    (y,) = session.run(None, feeds)
    output = Tensor(name="y", datatype="FP32", shape=y.shape, data=y.ravel().tolist())
    return Response(model_name=name, outputs=[output])


@app.post("/inline/v2/models/{name}/infer")
async def infer_inline(name: str, request: Request) -> Response:
    """Faster for a tiny model, but any real one would stall the event loop."""
    return infer(name, request)
