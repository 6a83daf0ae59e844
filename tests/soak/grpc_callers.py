"""The soak's gRPC callers. Each function takes one turn, on a stub that they share."""

import asyncio
import random

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from tests.soak.models import BUSY, DESERTED, PINNED
from tests.soak.tally import Question

STREAM_LENGTH = 12
_STATUSES = {grpc.StatusCode.NOT_FOUND: 404, grpc.StatusCode.UNAVAILABLE: 503}


def _message(question, input_name="x"):
    return service_pb2.ModelInferRequest(
        model_name=question.model.name,
        model_version=question.version,
        id=question.id,
        inputs=[{"name": input_name, "datatype": "INT32", "shape": question.shape}],
        raw_input_contents=[question.values.tobytes()],
    )


def _judge(tally, kind, question, response):
    (output,), (content,) = response.outputs, response.raw_output_contents
    names = response.id, response.model_name, response.model_version
    tally.answered(kind, question, *names, output.shape, np.frombuffer(content, np.float32))


async def unary(tally, stub):
    question = Question(random.choice(BUSY))
    try:
        _judge(tally, "gRPC", question, await stub.ModelInfer(_message(question)))
    except grpc.aio.AioRpcError as error:
        tally.refused("gRPC", question, _STATUSES.get(error.code(), error.code()), error.details())


async def stream(tally, stub):
    """One of its requests is bad, which must leave the others alone."""
    kind, bad = "gRPC stream", Question(PINNED)
    questions = [bad, *(Question(random.choice(BUSY)) for _ in range(STREAM_LENGTH - 1))]
    random.shuffle(questions)
    messages = [_message(each, "z" if each is bad else "x") for each in questions]
    responses = [each async for each in stub.ModelStreamInfer(iter(messages))]
    if len(responses) != len(questions):
        sort = "lost" if len(responses) < len(questions) else "extra"
        tally.fault(sort, kind, f"{len(responses)} answers to {len(questions)} requests")
    for question, response in zip(questions, responses, strict=False):
        if response.infer_response.id != question.id:
            tally.fault("wrong", kind, f"id {response.infer_response.id}, expected {question.id}")
        if question is bad:
            tally.count("bad", PINNED.name, "invalid")
            if "'z'" not in response.error_message:
                tally.fault("status", kind, f"a bad request got {response}")
        elif response.error_message:  # a stream has no statuses
            tally.refused(kind, question, 503 if question.version else 404, response.error_message)
        else:
            _judge(tally, kind, question, response.infer_response)


async def cancel(tally, stub):
    question = Question(random.choice(DESERTED))
    message = _message(question)
    is_stream = random.random() < 0.5
    call = stub.ModelStreamInfer(iter([message])) if is_stream else stub.ModelInfer(message)
    await asyncio.sleep(random.uniform(0, 0.03))
    call.cancel()
    tally.abandon("gRPC cancelled", question)
