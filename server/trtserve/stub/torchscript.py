"""The built-in Python model that serves a TorchScript file, by Triton's rules for its tensors."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtserve.stub import backend_utils as utils
from trtserve.stub.responses import failure

_INDEXED = re.compile(r".+__([0-9]+)")

if not hasattr(torch.jit, "load"):
    raise utils.TritonModelException(
        f"torch {torch.__version__} no longer loads TorchScript. Name an interpreter with an older "
        "one, under `python:` in config.yaml, or export the model to ONNX"
    )


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = {key: each["string_value"] for key, each in config["parameters"].items()}
        if count := settings.get("INTRA_OP_THREAD_COUNT"):
            torch.set_num_threads(int(count))
        self._is_optimized = settings.get("DISABLE_OPTIMIZED_EXECUTION", "").lower() != "true"
        is_inference = settings.get("INFERENCE_MODE", "").lower() != "false"
        self._mode = torch.inference_mode if is_inference else torch.no_grad

        kind, ordinal = args["model_instance_kind"], args["model_instance_device_id"]
        is_on_gpu = kind != "CPU" and torch.cuda.is_available()
        if kind == "GPU" and not is_on_gpu:
            utils.Logger.log_warn(f"torch {torch.__version__} sees no GPU, so it runs on the CPU")
        self._device = f"cuda:{ordinal}" if is_on_gpu else "cpu"
        path = Path(utils.get_model_dir(), config["default_model_filename"])
        location = None if kind == "MODEL" and is_on_gpu else self._device
        self._module = torch.jit.load(str(path), map_location=location).eval()

        arguments = self._module.forward.schema.arguments[1:]
        self._takes_dict = len(arguments) == 1 and str(arguments[0].type).startswith("Dict[")
        self._inputs = [each["name"] for each in config["input"]]
        self._keywords = {each.name for each in arguments}.issuperset(self._inputs)
        if not (self._takes_dict or self._keywords):
            self._inputs = _in_order(self._inputs)
            least = sum(not each.has_default_value() for each in arguments)
            if not least <= len(self._inputs) <= len(arguments):
                raise utils.TritonModelException(
                    f"its config has {len(self._inputs)} inputs, and forward takes "
                    f"{', '.join(each.name for each in arguments) or 'none'}"
                )
        self._outputs = _indexes([each["name"] for each in config["output"]])
        self._datatypes = {each["name"]: each["data_type"] for each in config["output"]}
        self._merges = config["max_batch_size"] > 1
        self._checked_rows = 0

    def execute(self, requests: list[utils.InferenceRequest]) -> list[utils.InferenceResponse]:
        inputs = [{x.name(): self._value(x) for x in each.inputs()} for each in requests]
        with self._mode(), torch.jit.optimized_execution(self._is_optimized):
            shares = self._run_together(inputs) if len(inputs) > 1 and self._merges else None
            if shares is None:
                return [self._respond_alone(each) for each in inputs]
        return [self._response(each) for each in shares]

    def _value(self, tensor: utils.Tensor) -> Any:
        if tensor.triton_dtype() == utils.numpy_to_triton_type(object):
            return [each.decode() for each in tensor.as_numpy().flat]
        return torch.from_dlpack(tensor.to_dlpack()).to(self._device)

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._takes_dict:
            result = self._module(inputs)
        elif self._keywords:
            result = self._module(**inputs)
        else:
            result = self._module(*(inputs.get(name) for name in self._inputs))
        if isinstance(result, dict):
            return {name: result[name] for name in self._outputs}
        is_strings = isinstance(result, list) and all(isinstance(x, str) for x in result)
        values = result if isinstance(result, (tuple, list)) and not is_strings else [result]
        if (last := max(self._outputs.values())) >= len(values):
            raise utils.TritonModelException(
                f"its config names output {last}, and forward returned {len(values)}"
            )
        return {name: values[index] for name, index in self._outputs.items()}

    def _run_together(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Runs the requests as one batch. None: they must run apart.

        The first batch of each greater size is compared with its requests' own answers. If they
        differ, the model mixes rows, or was traced for one size, and is never merged again.
        """
        if not all(torch.is_tensor(value) for value in inputs[0].values()):
            return None
        rows = [len(next(iter(each.values()))) for each in inputs]
        try:
            whole = self._run({x: torch.cat([each[x] for each in inputs]) for x in inputs[0]})
            parts = {name: value.split(rows) for name, value in whole.items()}
            shares = [{name: parts[name][index] for name in parts} for index in range(len(rows))]
            if sum(rows) <= self._checked_rows:
                return shares
            alone = [self._run(each) for each in inputs]
        except Exception:  # one request may be at fault, and then fails by itself
            return None
        if all(_agree(x[name], y[name]) for x, y in zip(shares, alone) for name in x):
            self._checked_rows = sum(rows)
        else:
            self._merges = False
            utils.Logger.log_warn("batching is now off: a batch's answers weren't its requests'")
        return alone

    def _respond_alone(self, inputs: dict[str, Any]) -> utils.InferenceResponse:
        try:
            return self._response(self._run(inputs))
        except Exception as error:
            utils.Logger.log_error(f"PyTorch execute failure: {error}")
            cause = str(error).strip().rpartition("\n")[2]  # the rest quotes the model's source
            return failure(f"forward failed: {cause}")

    def _response(self, outputs: dict[str, Any]) -> utils.InferenceResponse:
        tensors = []
        for name, value in outputs.items():
            if torch.is_tensor(value):
                tensor = utils.Tensor.from_dlpack(name, value.detach().cpu().contiguous())
            else:
                tensor = utils.Tensor(name, np.array(value, object))
            datatype = "TYPE_" + tensor._datatype.replace("BYTES", "STRING")
            if datatype != self._datatypes[name]:
                text = f"output '{name}' is {datatype}, and its config has {self._datatypes[name]}"
                return failure(text)
            tensors.append(tensor)
        return utils.InferenceResponse(tensors)


def _indexes(names: list[str]) -> dict[str, int]:
    """Numbers tensors by their names, such as `OUTPUT__1`, or else by their place in the config."""
    found = [_INDEXED.fullmatch(name) for name in names]
    if all(found):
        return {each[0]: int(each[1]) for each in found if each}
    return {name: index for index, name in enumerate(names)}


def _in_order(names: list[str]) -> list[str]:
    indexes = _indexes(names)
    if sorted(indexes.values()) != list(range(len(names))):
        raise utils.TritonModelException(f"its inputs must be numbered from 0, and are {names}")
    return sorted(names, key=indexes.__getitem__)


def _agree(merged: Any, alone: Any) -> bool:
    """Compares two answers, allowing for the rounding that differs with a batch's size."""
    if merged.shape != alone.shape or not merged.is_floating_point():
        return bool(torch.equal(merged, alone))
    finite = alone.double().nan_to_num(0, 0, 0)
    share = max(1e-3, 8 * torch.finfo(alone.dtype).eps)
    slack = share * float(finite.abs().max()) if finite.numel() else 0
    return bool(torch.allclose(merged.double(), alone.double(), 0, slack, equal_nan=True))
