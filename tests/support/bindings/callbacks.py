"""Prints, as JSON, where our subclasses of TensorRT's interfaces miss what its C++ side calls.

python -m tests.support.bindings.callbacks ADAPTER MODULE

Only the names and parameters of our methods are taken, so none of the adapter's code runs.
"""

import ast
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tests.support.bindings import signatures

SAMPLES = {
    "str": "x",
    "bool": True,
    "Dims": [1],
    "None": None,
    "capsule": None,
    "CapsuleType": None,
}


def check(adapter: Path, trt: ModuleType) -> dict:
    trees = {path.name: ast.parse(path.read_text()) for path in sorted(adapter.glob("*.py"))}
    everything = [node for tree in trees.values() for node in ast.walk(tree)]
    used = {node.attr for node in everything if isinstance(node, ast.Attribute)}
    problems, interfaces = [], []
    for file, tree in trees.items():
        for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            for name in (ast.unparse(base) for base in cls.bases):
                # A base that is missing is the type check's to report.
                if name.startswith("trt.") and (base := getattr(trt, name[4:], None)):
                    interfaces.append(base.__name__)
                    found = _mismatches(trt, base, cls, used)
                    problems += [f"{file}:{cls.lineno}: {cls.name}: {text}" for text in found]
    return {"problems": problems, "interfaces": interfaces}


def _mismatches(trt: ModuleType, base: type, cls: ast.ClassDef, used: set[str]) -> Iterator[str]:
    methods = {
        node.name: node.args
        for node in cls.body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }
    called = {}
    for entry in vars(base):
        if entry.startswith("_") or not signatures.of(getattr(base, entry)):
            continue
        asked, reached = _call_through(trt, base, entry, methods)
        if asked and not reached:
            yield f"has no {' or '.join(asked)}"
        called |= reached
    for name, count in called.items():
        most = len(methods[name].posonlyargs + methods[name].args) - 1
        if count < most - len(methods[name].defaults) or (
            count > most and not methods[name].vararg
        ):
            yield f"{name} is called with {count} arguments"
    # What is left is called neither by us nor through the base, so it has to be another callback.
    extension = Path(sys.modules[base.__module__].__file__).read_bytes()
    for name in sorted(methods.keys() - called.keys() - used):
        if f"{name}\0".encode() not in extension:
            yield f"TensorRT never looks for {name}"


def _call_through(trt: ModuleType, base: type, entry: str, methods: dict) -> tuple[list, dict]:
    """Calls C++ on an object with these methods. Gives the names sought, and arguments counted."""
    asked, reached = [], {}

    def look_up(_, name: str):
        def method(*arguments):
            reached[name] = len(arguments)
            return 0 if "apsule" in signature.returns else _sample(trt, signature.returns)

        if name.startswith("_"):
            raise AttributeError(name)
        asked.append(name)
        if name not in methods:
            raise AttributeError(name)
        return method

    signature = signatures.of(getattr(base, entry))[0]
    # A new class each time, because pybind11 remembers which overrides a class lacks.
    probe = type("Probe", (base,), {"__getattribute__": look_up})()
    try:
        getattr(base, entry)(probe, *(_sample(trt, p.type) for p in signature.parameters[1:]))
    except RuntimeError:
        assert asked  # The complaint that a pure virtual function has no override.
    return asked, reached


def _sample(trt: ModuleType, kind: str) -> object:
    name = kind.replace("::", ".").rpartition(".")[2]
    if name in SAMPLES:
        return SAMPLES[name]
    return (getattr(trt, name, None) or getattr(trt.ILogger, name, int))(1)


if __name__ == "__main__":
    print(json.dumps(check(Path(sys.argv[1]), importlib.import_module(sys.argv[2]))))
