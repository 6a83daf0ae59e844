"""Puts ONNX models through the real TensorRT-RTX builder, and counts the refusals by cause.

The models are the `onnx` package's node cases that run on ONNX Runtime, or those of a repository,
such as exports.py writes. It needs no GPU.
"""

import argparse
import fnmatch
import json
import logging
import multiprocessing
import os
import pickle
import pkgutil
import re
import signal
import tempfile
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # this process forks, so it must have no threads
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx

from trtserve.backends.selection import open_compilers
from trtserve.cli.build import runtime_of
from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import TrtserveError
from trtserve.repository.artifact import compile_source
from trtserve.repository.catalog import Catalog

# The first that matches a refusal is its cause, in our words or in TensorRT's.
CAUSES = {
    "an input or output of a type that TensorRT lacks": r"backend lacks",
    "an operator that the library lacks": (
        r"lacks the operator|\): false|has no runners"
        r"|Plugin not found|plugin registry|failed to load \w+ plugin"
    ),
    "UINT8 inside the graph": r"UINT8|UInt8|remain the same adding",
    "axes, scales or sizes that aren't constants": (
        r"Axis input must|axis is not a constant|be an initializer|as an initializer|isInFlight"
        r"|is a shape tensor|decide a shape|with `scales` tensor"
    ),
    "a crash, or an internal error": r"without an answer|crashed|internal error|newNodeOrder",
    "a form of an operator that the library lacks": r"",
}
# What no refusal should hold, besides its cause.
NOISE = {
    "the driver's error": r"driver version|CUDA error 35",
    "an assertion, or a place in NVIDIA's source": r"(?i)assertion|\.cpp|CHECK\(|/_src/",
    "blame on the profile": r"min, opt and max shapes",
}


def write_node_cases(folder):
    """Each as a model, with its inputs' values beside it."""
    from onnx.backend.test.case.node import collect_testcases

    from tests.support.node_cases import as_array, expected_outputs, fits_the_protocol

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        graph = case.model.graph
        if not all(map(fits_the_protocol, [*graph.input, *graph.output])):
            continue
        pairs = zip(graph.input, case.data_sets[0][0], strict=True)
        inputs = {each.name: as_array(value) for each, value in pairs if value is not None}
        if isinstance(expected_outputs(case, inputs), dict):
            (folder / case.name / "1").mkdir(parents=True)
            onnx.save(case.model, folder / case.name / "1/model.onnx")
            (folder / case.name / "inputs.pickle").write_bytes(pickle.dumps(inputs))


def call_in_fork(function, *arguments, activity, environ=None):
    """Stands in for `call_in_child`, whose start of Python would take ten times the build."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            try:
                answer = pkgutil.resolve_name(function)(*arguments)
            except (TrtserveError, OSError) as error:
                answer = error
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(answer, pipe)
        except BaseException:
            logging.exception(activity)
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        content = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not content:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise TrtserveError(f"{activity} ended without an answer: {cause}")
    if isinstance(answer := pickle.loads(content), BaseException):
        raise answer
    return answer


def refusal(folder, compiler, config):
    """None if the model in that folder builds, as `trtserve build` would build it."""
    with tempfile.TemporaryDirectory() as scratch, closing(BuildCache(Path(scratch))) as cache:
        try:
            (source,) = Catalog([str(folder)], config, None).read_all()
            compile_source(source, runtime_of(compiler, cache, config))
        except TrtserveError as error:
            return str(error).replace(f"{folder}/", "")
    return None


def node_case_refusal(folder, compiler, config, *, as_constants):
    """With the ranges that the case's own inputs need, where the build asks for them."""
    inputs = pickle.loads((folder / "inputs.pickle").read_bytes())
    model = onnx.load(folder / "1/model.onnx")
    if as_constants:
        for value in [each for each in model.graph.input[1:] if each.name in inputs]:
            model.graph.input.remove(value)
            tensor = onnx.numpy_helper.from_array(inputs.pop(value.name), value.name)
            model.graph.initializer.append(tensor)
        model.ir_version = max(model.ir_version, 4)
    profile = {"shapes": {}, "values": {}}
    for value in model.graph.input:
        sizes = value.type.tensor_type.shape.dim
        if value.name in inputs and not all(each.HasField("dim_value") for each in sizes):
            profile["shapes"][value.name] = fixed(inputs[value.name].shape)
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, "m")).joinpath("1").mkdir(parents=True)
        onnx.save(model, copy / "1/model.onnx")
        while True:
            (copy / "config.yaml").write_text(json.dumps({"profiles": [profile]}))
            text = refusal(copy, compiler, config)
            asked = re.search(r"the values of (.*) decide the shapes", text or "")
            if not asked or profile["values"]:
                return text
            for name in re.findall(r"'(.*?)'", asked[1]):
                profile["values"][name] = fixed(np.ravel(inputs[name]).tolist())


def fixed(sizes):
    return {point: list(sizes) for point in ("min", "opt", "max")}


def survey(folders):
    """Yields a record for each model."""
    config = ServerConfig.model_validate({"device": "auto", "backend": "tensorrt-rtx"})
    with open_compilers(config, []) as (compiler,):
        for module in ("trtserve.backends.tensorrt.builder", "onnx.reference.ops"):
            pkgutil.resolve_name(module)  # once, for all the forks
        pkgutil.resolve_name("trtserve.backends.tensorrt.compiler").call_in_child = call_in_fork
        for folder in folders:
            record = {"name": folder.name}
            if not (folder / "inputs.pickle").exists():
                yield record | {"refusal": refusal(folder, compiler, config)}
                continue
            text = constant = node_case_refusal(folder, compiler, config, as_constants=False)
            if text and len(onnx.load(folder / "1/model.onnx").graph.input) > 1:
                constant = node_case_refusal(folder, compiler, config, as_constants=True)
            yield record | {"refusal": text, "with_constants": constant}


def report(records):
    for key in ("refusal", "with_constants"):
        if not (texts := [each[key] for each in records if key in each]):
            continue
        refusals = list(filter(None, texts))
        title = "as they are" if key == "refusal" else "with all inputs but the first as constants"
        print(f"{len(texts)} models, {title}\n{len(texts) - len(refusals):6} built")
        causes = (next(x for x in CAUSES if re.search(CAUSES[x], text)) for text in refusals)
        for cause, count in Counter(causes).most_common():
            print(f"{count:6} refused: {cause}")
        for noise, pattern in NOISE.items():
            print(f"{sum(bool(re.search(pattern, x)) for x in refusals):6} refusals hold {noise}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, nargs="?", help="by default, the node cases")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="models' names")
    parser.add_argument("--records", type=Path, help="write each model's refusal there")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        if (repository := arguments.repository) is None:
            writer = multiprocessing.Process(
                target=write_node_cases, args=[repository := Path(scratch)]
            )
            writer.start()
            writer.join()
        folders = [
            each
            for each in sorted(repository.resolve().iterdir())
            if any(fnmatch.fnmatch(each.name, glob) for glob in arguments.only)
        ]
        records = []
        with (arguments.records or Path(os.devnull)).open("w") as file:
            for record in survey(folders):
                records.append(record)
                print(json.dumps(record), file=file, flush=True)
    report(records)


if __name__ == "__main__":
    main()
