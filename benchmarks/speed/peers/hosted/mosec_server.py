"""mosec, for a model with one FP32 input. It validates nothing."""

import json
import os

import numpy as np
import orjson
from mosec import Server, Worker
from runner import open_session, run_together

SETTINGS = json.loads(os.environ["BENCHMARK_SETTINGS"])


class JsonWorker(Worker):
    def __init__(self):
        super().__init__()
        self._session = open_session()
        self._row_shape = self._session.get_inputs()[0].shape[1:]

    def deserialize(self, data):
        return {
            each["name"]: np.array(each["data"], np.float32).reshape(each["shape"])
            for each in orjson.loads(data)["inputs"]
        }

    def forward(self, data):
        if isinstance(data, list):
            return run_together(self._session, data)
        return self._session.run(None, data)[0]

    def serialize(self, data):
        output = {"name": "y", "datatype": "FP32", "shape": data.shape, "data": data.ravel()}
        return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


class RawWorker(JsonWorker):
    resp_mime_type = "application/octet-stream"

    def deserialize(self, data):
        return {"x": np.frombuffer(data, np.float32).reshape(1, *self._row_shape)}

    def serialize(self, data):
        return data.tobytes()


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        JsonWorker if SETTINGS["encoding"] == "json" else RawWorker,
        max_batch_size=SETTINGS["batch"],
        max_wait_time=SETTINGS["delay_ms"],
        route=SETTINGS["route"],
    )
    server.run()
