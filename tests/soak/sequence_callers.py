"""The soak's callers with sequences. Each turn has one, and may spoil one of its chunks.

An answer must be the fold of all the chunks so far. After an error, every later chunk must fail.
"""

import itertools
import random
import time

import numpy as np
import orjson
from tritonclient.grpc import service_pb2

from benchmarks.common.raw_http import post
from tests.soak.pipeline_callers import KILLED, has_killed_since
from tests.support import sequence_models as models
from tests.support.harness import write_model

NAMES = ENGINE, BY_ID, BY_PLACE = "fold", "fold-by-id", "fold-by-place"
ENDED, WHOLE = "chunks refused after an error", "whole sequences"
_GONE = "the process that had its earlier chunks has gone"
_NOT_STARTED = "must specify the START flag"
# By how a chunk is spoiled: what its error must say.
_ERRORS = {"datatype": "INT64", "timeout": "timeout expired", "value": "that value is refused"}
# They come round again, since one of the models never forgets an id.
_ids = itertools.cycle([x for each in range(1, 1000) for x in (each, f"s{each}")])
_in_use = set()


def write_repository(repository):
    write_model(repository, ENGINE, models.HASH, {"sequences": models.STATES})
    # They have fewer slots than there are callers, so that some sequences wait for one.
    config = f"max_batch_size: 2 {models.TENSORS} sequence_batching {{ %s }}"
    patient = "max_sequence_idle_microseconds: 60000000"
    oldest = f"{patient} oldest {{ max_candidate_sequences: 3 }}"
    models.write_python(repository, BY_ID, models.BY_ID, config % oldest)
    direct = f"{patient} {models.START_AND_READY}"
    models.write_python(repository, BY_PLACE, models.BY_PLACE, config % direct)


class _Sequence:
    def __init__(self):
        self.model, self.started_s = random.choice(NAMES), time.monotonic()
        self.id = next(each for each in _ids if each not in _in_use)
        self.values = [random.randrange(1000) for _ in range(random.randint(1, 10))]
        flaws = [None] * 6 + ["datatype", "timeout"] + ["value"] * (self.model != ENGINE)
        self.flaw, self.spoiled = random.choice(flaws), random.randrange(len(self.values))
        self.has_failed = False

    def __enter__(self):
        _in_use.add(self.id)
        return self

    def __exit__(self, *failure):
        _in_use.remove(self.id)

    def chunks(self):
        """Yields each one's datatype, value and parameters."""
        for index, value in enumerate(self.values):
            flaw = self.flaw if index == self.spoiled else None
            parameters = {"sequence_id": self.id, "sequence_start": index == 0}
            parameters["sequence_end"] = index == len(self.values) - 1
            if flaw == "timeout":
                parameters["timeout"] = int(10 ** random.uniform(1, 4))
            datatype = "INT64" if flaw == "datatype" else "INT32"
            yield datatype, -1 if flaw == "value" else value, parameters

    def judge(self, tally, kind, index, answer):
        """`answer` is the output's values, or the error's text."""
        tally.count(kind)
        flaw = self.flaw if index == self.spoiled else None
        where = f"chunk {index} of sequence {self.id} to {self.model}, spoiled by {flaw},"
        if not isinstance(answer, str):
            if self.has_failed or flaw in ("datatype", "value"):
                tally.fault("wrong", kind, f"{where} has {answer}, expected an error")
            elif answer != [expected := models.folded(self.values[: index + 1])]:
                tally.fault("wrong", kind, f"{where} has {answer}, expected {expected}")
            tally.calls[WHOLE] += index == len(self.values) - 1
            return
        causes = [_ERRORS[flaw]] if flaw else []
        if self.has_failed:
            causes.append(_NOT_STARTED)
            tally.calls[ENDED] += 1
        elif self.model != ENGINE and has_killed_since(self.started_s):
            causes += KILLED, _GONE
        if not any(each in answer for each in causes):
            tally.fault("status", kind, f"{where} got: {answer}")
        self.has_failed = True


async def over_http(tally, connection):
    with _Sequence() as sequence:
        for index, (datatype, value, parameters) in enumerate(sequence.chunks()):
            x = {"name": "x", "datatype": datatype, "shape": [1, 1], "data": [value]}
            body = orjson.dumps({"inputs": [x], "parameters": parameters})
            response = await connection.send(post(f"/v2/models/{sequence.model}/infer", body))
            document = orjson.loads(response.body)
            answer = document["outputs"][0]["data"] if response.status == 200 else document["error"]
            sequence.judge(tally, "sequence", index, answer)


async def over_grpc(tally, stub):
    """It sends all the chunks before any answer, so the server must keep them in order."""
    kind, fields = "sequence, gRPC", {bool: "bool_param", int: "int64_param", str: "string_param"}
    with _Sequence() as sequence:
        messages = [
            service_pb2.ModelInferRequest(
                model_name=sequence.model,
                id=str(index),
                parameters={key: {fields[type(x)]: x} for key, x in parameters.items()},
                inputs=[{"name": "x", "datatype": datatype, "shape": [1, 1]}],
                raw_input_contents=[np.array(value, datatype.lower()).tobytes()],
            )
            for index, (datatype, value, parameters) in enumerate(sequence.chunks())
        ]
        responses = [each async for each in stub.ModelStreamInfer(iter(messages))]
        if (ids := [x.infer_response.id for x in responses]) != [x.id for x in messages]:
            tally.fault("wrong", kind, f"{len(messages)} chunks got the answers {ids}")
        for index, each in enumerate(responses):
            contents = each.infer_response.raw_output_contents
            answer = each.error_message or np.frombuffer(contents[0], np.int32).tolist()
            sequence.judge(tally, kind, index, answer)
