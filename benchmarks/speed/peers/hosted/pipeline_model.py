"""The model.py of every model in the pipelines' rows. Its name says what it does."""

import json

import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments):
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._call_count = int(parameters["calls"]["string_value"])
        self._compute = {
            "double": lambda x: 2 * x,
            "shift": lambda x: x + 1,
            "mean": lambda x: x.mean((2, 3)),
            "calls": self._call,
        }[arguments["model_name"]]

    def execute(self, requests):
        inputs = (backend.get_input_tensor_by_name(each, "x").as_numpy() for each in requests)
        return [backend.InferenceResponse([backend.Tensor("y", self._compute(x))]) for x in inputs]

    def _call(self, x):
        for _ in range(self._call_count):
            inputs = [backend.Tensor("x", x)]
            request = backend.InferenceRequest(
                model_name="shift", inputs=inputs, requested_output_names=["y"]
            )
            x = backend.get_output_tensor_by_name(request.exec(), "y").as_numpy()
        return x
