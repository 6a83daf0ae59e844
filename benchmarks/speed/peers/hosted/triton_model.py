"""The model.py for Triton's Python backend."""

import triton_python_backend_utils as backend
from runner import open_session, run_together


class TritonPythonModel:
    def initialize(self, arguments):
        self._session = open_session()

    def execute(self, requests):
        feeds = [
            {each.name(): each.as_numpy() for each in request.inputs()} for request in requests
        ]
        return [
            backend.InferenceResponse([backend.Tensor("y", y)])
            for y in run_together(self._session, feeds)
        ]
