"""A model on a running server: what its routes tell of it, and the bodies sent to and from it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import orjson

from trtserve.cli.endpoint import Answer, Endpoint, Json
from trtserve.config.fields import suggest
from trtserve.errors import ConfigError, InvalidRequestError, TrtserveError
from trtserve.protocol import binary_data, json_data, json_text
from trtserve.protocol.request import HEADER_LENGTH
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import DATATYPES, DTYPES, Array, Axis, Signature, TensorSpec

# The first call for a model that loads on demand may wait for a download and a build.
LOAD_TIMEOUT_S = 3600
_ODD_DOCUMENT = (KeyError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class RemoteModel:
    endpoint: Endpoint
    name: str
    version: str | None
    path: str
    signature: Signature  # its inputs, as clients send them
    profiles: tuple[Profile, ...]  # at least one
    takes_binary: bool
    image_inputs: frozenset[str] = frozenset()  # those that also take pictures

    @property
    def is_undescribed(self) -> bool:
        """Whether the server lists no inputs, as with MLServer if its settings declare none."""
        return not (self.signature.inputs or self.profiles[0].name)

    def input(self, name: str) -> TensorSpec:
        specs = {spec.name: spec for spec in self.signature.inputs}
        if name not in specs:
            raise ConfigError(f"the model has no input '{name}'. {suggest(name, [*specs])}")
        return specs[name]

    def rows_and_runs(self) -> tuple[int, int] | None:
        """Reads the rows and runs since the server started, from Triton's statistics extension."""
        with suppress(*_ODD_DOCUMENT):
            versions = self.endpoint.read_if_there(f"{self.path}/stats")["model_stats"]
            return (
                sum(int(each["inference_count"]) for each in versions),
                sum(int(each["execution_count"]) for each in versions),
            )
        return None

    def peak_memory(self) -> list[Json]:
        """Reads the peak memory on each device that holds the model. Only trtserve tells."""
        with suppress(*_ODD_DOCUMENT):
            report = self.endpoint.read_if_there("/v2/memory")
            peaks = {each["device"]: each["peak_committed_bytes"] for each in report["devices"]}
            copies = [each for each in report["models"] if each["model"] == self.name]
            version = self.version or max((each["version"] for each in copies), key=int)
            return [
                {
                    "device": each["device"],
                    "model_peak_bytes": each["peak_committed_bytes"],
                    "device_peak_bytes": peaks[each["device"]],
                }
                for each in copies
                if each["version"] == version
            ]
        return []


def find_model(endpoint: Endpoint, name: str, version: str | None) -> RemoteModel:
    parts = ["models", name, "versions", version] if version else ["models", name]
    path = "/v2/" + "/".join(quote(each, safe="", errors="surrogateescape") for each in parts)
    extensions = endpoint.read("/v2").get("extensions")
    extensions = extensions if isinstance(extensions, list) else []
    metadata = endpoint.read(path, LOAD_TIMEOUT_S)
    try:
        specs = [_spec(each) for each in metadata.get("inputs") or []]
        if profiles := metadata.get("profiles"):
            specs = _with_ranges(specs, metadata["optional_inputs"], profiles[0]["inputs"])
        elif "model_configuration" in extensions:
            specs = _with_config(specs, endpoint.read_if_there(f"{path}/config"))
        known = tuple(map(_profile, profiles or [])) or (_open_profile(specs),)
        image_inputs = frozenset(metadata.get("images") or ())
    except _ODD_DOCUMENT:
        raise TrtserveError(
            f"{endpoint.url}{path} doesn't answer with the Open Inference Protocol's metadata"
        ) from None
    signature = Signature(tuple(specs), ())
    takes_binary = "binary_tensor_data" in extensions
    return RemoteModel(endpoint, name, version, path, signature, known, takes_binary, image_inputs)


def _spec(tensor: Json) -> TensorSpec:
    name, datatype = str(tensor["name"]), tensor["datatype"]
    if datatype not in DTYPES:
        raise TrtserveError(f"input '{name}' has the datatype {datatype!r}, which can't be sent")
    sizes = map(int, tensor["shape"])
    return TensorSpec(name, datatype, tuple(Axis(size if size >= 0 else None) for size in sizes))


def _with_ranges(listed: list[TensorSpec], optional: list[Json], ranges: Json) -> list[TensorSpec]:
    """Adds what only trtserve's metadata says."""
    specs = {spec.name: spec for spec in listed}
    specs |= {each["name"]: replace(_spec(each), optional=True) for each in optional}
    for name, spec in specs.items():
        if ranges[name]["holds_shape"]:
            specs[name] = replace(spec, is_shape=True)
        elif (names := ranges[name].get("axes")) is None:
            specs[name] = replace(spec, axes=None)
        else:
            pairs = zip(spec.axes or (), names, strict=True)
            specs[name] = replace(spec, axes=tuple(Axis(x.size, y or None) for x, y in pairs))
    return list(specs.values())


def _with_config(specs: list[TensorSpec], config: Json) -> list[TensorSpec]:
    """Marks the inputs that Triton's config calls optional, since its metadata doesn't say."""
    optional = {each["name"] for each in config.get("input", []) if each.get("optional")}
    return [replace(spec, optional=spec.name in optional) for spec in specs]


def _profile(profile: Json) -> Profile:
    ranges = {
        name: tuple(
            AxisRange(*bounds) if bounds != (-1, -1, -1) else None
            for bounds in zip(each["min"], each["opt"], each["max"], strict=True)
        )
        if "min" in each
        else None
        for name, each in profile["inputs"].items()
    }
    return Profile(profile["name"], Strategy(profile["strategy"]), ranges)


def _open_profile(specs: list[TensorSpec]) -> Profile:
    ranges = {spec.name: (None,) * len(spec.axes or ()) for spec in specs}
    return Profile("", Strategy.USER_MANAGED, ranges)


class Body(NamedTuple):
    content: bytes
    headers: dict[str, str]


def encode_request(
    inputs: Mapping[str, Array], *, is_binary: bool, timeout_ns: int | None, explain: bool = False
) -> Body:
    entries: list[Json] = []
    binary: list[bytes | memoryview] = []
    for name, array in inputs.items():
        datatype = DATATYPES[array.dtype]
        entries.append({"name": name, "datatype": datatype, "shape": array.shape})
        if is_binary:
            binary.append(binary_data.encode(array, datatype))
            entries[-1]["parameters"] = {"binary_data_size": len(binary[-1])}
            continue
        try:
            entries[-1]["data"] = json_data.with_nonfinite_tokens(json_data.encode(array, datatype))
        except InvalidRequestError:
            raise ConfigError(
                f"input '{name}' holds bytes that aren't UTF-8, which JSON can't carry. Use "
                "--encoding binary"
            ) from None
    wanted = {
        "binary_data_output": is_binary,
        "timeout": (timeout_ns or 0) // 1000,
        "explain": explain,
    }
    document: Json = {"inputs": entries}
    if parameters := {key: value for key, value in wanted.items() if value}:
        document["parameters"] = parameters
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if not is_binary:
        return Body(text, {"Content-Type": "application/json"})
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return Body(b"".join([text, *binary]), headers)


def decode_response(answer: Answer) -> Json:
    """Decodes a response into its JSON form, in which each output has a flat list of `data`."""
    try:
        offset = int(answer.headers.get(HEADER_LENGTH) or len(answer.body))
        response: Json = json_text.parse(answer.body[:offset], "it")
        for output in response["outputs"]:
            _, datatype, shape = (output[key] for key in ("name", "datatype", "shape"))
            size_bytes = (output.get("parameters") or {}).pop("binary_data_size", None)
            if size_bytes is None:
                output["data"] = np.array(output["data"], object).ravel().tolist()
                continue
            content = memoryview(answer.body)[offset : offset + size_bytes]
            offset += size_bytes
            output["data"] = _values(binary_data.decode(content, datatype, math.prod(shape)))
            if not output["parameters"]:
                del output["parameters"]
    except (KeyError, TypeError, ValueError, AttributeError, InvalidRequestError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TrtserveError(f"the answer is not an inference response: {cause}") from None
    return response


def _values(flat: Array) -> list[object]:
    if (datatype := DATATYPES[flat.dtype]) == "BYTES":
        return [each.decode(errors="backslashreplace") for each in flat]
    # Through text, for the shortest digits of each float: tolist() would give those of an FP64.
    encoded = json_data.with_nonfinite_tokens(json_data.encode(flat.copy(), datatype))
    return list(json_text.parse(orjson.dumps(encoded, option=orjson.OPT_SERIALIZE_NUMPY)))
