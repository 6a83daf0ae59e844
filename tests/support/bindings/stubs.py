"""Prints a type stub of a real module: `python -m tests.support.bindings.stubs MODULE`.

Where the module does not state a result's type it becomes `Any`, whose use usage.py reports.
"""

import ctypes
import importlib
import inspect
import keyword
import re
import sys
from collections.abc import Iterator
from types import ModuleType

from tests.support.bindings import signatures
from tests.support.bindings.signatures import Parameter, Signature

HEADER = "import builtins as _b, collections.abc as _c, typing as _t, typing_extensions as _e\n"
SPECIAL_METHODS = {"__init__", "__int__", "__index__", "__len__", "__getitem__"}
INTEGER = re.compile(r"(unsigned |long |int ?)+|long|size_t|Supports(Int|Index)|cuuint\d+_t")
BUILTINS = {"bool", "bytes", "dict", "float", "list", "set", "slice", "str", "tuple"}


class Stub:
    def __init__(self, module: ModuleType) -> None:
        self.classes: dict[type, str] = {}
        self._find_classes(module, "")
        self.by_name = {cls.__name__: cls for cls in self.classes}
        self.nvml = module.__name__ == "pynvml"
        lines = [*self._members(module, ""), *(self._nvml_result() if self.nvml else ())]
        self.text = HEADER + "\n".join(lines) + "\n"

    def _nvml_result(self) -> Iterator[str]:
        """pynvml states no types. A result is taken for text, a number, a list or a structure."""
        fields = {field[0] for cls in self.classes for field in getattr(cls, "_fields_", ())}
        yield "class _Result(_b.str):"
        yield "    def __iter__(self) -> _c.Iterator[_Result]: ..."
        yield "    def __truediv__(self, other: _b.int) -> _b.float: ..."
        yield from (f"    {name}: _b.int" for name in sorted(fields) if not keyword.iskeyword(name))

    def _find_classes(self, owner: object, prefix: str) -> None:
        for name, value in vars(owner).items():
            is_public_class = isinstance(value, type) and value.__name__ == name and name[0] != "_"
            if is_public_class and value not in self.classes:
                self.classes[value] = prefix + name
                self._find_classes(value, f"{prefix}{name}.")

    def _members(self, owner: object, prefix: str) -> Iterator[str]:
        for name, value in vars(owner).items():
            is_private = name[0] == "_" and name not in SPECIAL_METHODS
            if is_private or keyword.iskeyword(name) or not name.isidentifier():
                continue
            if isinstance(value, type) and value in self.classes:
                path = self.classes[value]
                yield from self._class(value) if path == prefix + name else [f"{name} = {path}"]
            elif isinstance(value, property):
                yield from self._property(name, value)
            elif inspect.isgetsetdescriptor(value):
                stated = re.search(rf"^\s*{name} : (\w+)$", owner.__doc__ or "", re.MULTILINE)
                yield f"{name}: {self._type(stated and stated[1])}"
            elif callable(value):
                static = isinstance(value, staticmethod)
                yield from self._function(name, getattr(owner, name), bool(prefix), static)
            else:
                yield f"{name}: {self.classes.get(type(value)) or self._type(type(value).__name__)}"
        if not prefix and hasattr(owner, "__version__"):
            yield "__version__: _b.str"

    def _class(self, cls: type) -> Iterator[str]:
        path = self.classes[cls]
        bases = [self.classes[base] for base in cls.__bases__ if base in self.classes]
        bases = bases or [f"_b.{base.__name__}" for base in (int, Exception) if base in cls.__mro__]
        body = list(self._members(cls, f"{path}."))
        if hasattr(cls, "__members__"):
            body.append(f"__members__: _t.ClassVar[_b.dict[_b.str, {path}]]")
        if issubclass(cls, int):
            body += ["name: _b.str"] * hasattr(cls, "name")
            body += ["value: _b.int"] * hasattr(cls, "value")
        # Python iterates over anything with indices, which mypy does not allow for.
        if indexers := signatures.of(getattr(cls, "__getitem__", None)):
            body.append(
                f"def __iter__(self) -> _c.Iterator[{self._type(indexers[0].returns)}]: ..."
            )
        if _exports_buffer(cls):
            body.append("def __buffer__(self, flags: _b.int, /) -> _b.memoryview: ...")
        yield f"class {cls.__name__}({', '.join(bases)}):"
        yield from (f"    {line}" for line in body or ["..."])

    def _property(self, name: str, value: property) -> Iterator[str]:
        getters = signatures.of(value.fget)
        kind = self._type(getters[0].returns if getters else None)
        if type(value).__name__ == "pybind11_static_property":
            yield f"{name}: _t.ClassVar[{kind}]"
            return
        # One that can only be written is given a type with which nothing can be done.
        yield from (
            "@_b.property",
            f"def {name}(self) -> {kind if value.fget else '_b.object'}: ...",
        )
        if value.fset is not None:
            setters = signatures.of(value.fset)
            kind = self._type(setters[0].parameters[-1].type if setters else None, given=True)
            yield from (f"@{name}.setter", f"def {name}(self, value: {kind}) -> None: ...")

    def _function(self, name: str, value: object, member: bool, static: bool) -> Iterator[str]:
        overloads = signatures.of(value)
        if not overloads and name == "__init__" and "cuda.bindings" in repr(value):
            overloads = [Signature([Parameter("self", None), Parameter("arg1", "int", True)], None)]
        if not overloads and name in ("__int__", "__index__"):
            overloads = [Signature([Parameter("self", None)], "int")]
        if not overloads and name != "__init__":
            yield f"{name}: _b.object"
        for parameters, returns in overloads:
            yield from ["@_t.overload"] * (len(overloads) > 1) + ["@_b.staticmethod"] * static
            listed = ["self"] if member and not static else []
            listed += [self._parameter(each) for each in parameters[len(listed) :]]
            returns = {"__init__": "None", "__index__": "int"}.get(name, returns)
            yield f"def {name}({', '.join(_with_defaults(listed))}) -> {self._type(returns)}: ..."

    def _parameter(self, parameter: Parameter) -> str:
        name, kind, optional = parameter
        # Unnamed parameters are listed as arg0 and so on, but cannot be passed by those names.
        if re.fullmatch(r"arg\d+", name) or keyword.iskeyword(name):
            name = f"__{name}"
        return f"{name}: {self._type(kind, given=True)}" + " = ..." * optional

    def _type(self, text: str | None, given: bool = False) -> str:
        """`given` is for an argument, to which the bindings' implicit conversions apply."""
        unstated = "_b.object" if given else "_Result" if self.nvml else "_t.Any"
        if text in (None, "Any"):
            return unstated
        if generic := re.fullmatch(r"(?:\w+\.)*(\w+)\[(.*)\]", text):
            outer, inner = generic[1].lower(), signatures.split(generic[2])
            inner = ", ".join(self._type(each, given) for each in inner)
            if outer in ("list", "sequence"):
                return f"_c.Sequence[{inner}]" if given else f"_b.list[{inner}]"
            return f"_b.tuple[{inner or '()'}]" if outer == "tuple" else unstated
        if len(options := re.split(r" or | \| ", text)) > 1:
            return " | ".join(self._type(each, given) for each in options)
        name = re.split(r"\.|::", text)[-1]
        # A class that is bound after its use appears under its C++ name, such as IParserError.
        if "::" in text and name not in self.by_name:
            name = name.removeprefix("I")
        if INTEGER.fullmatch(name):
            return "_t.SupportsIndex" if given else "_b.int"
        if name in BUILTINS:
            return f"_b.{name}"
        if name not in self.by_name:
            return _foreign_type(name) or unstated
        if given and name == "Dims":
            return "Dims | _c.Sequence[_t.SupportsIndex]"
        cls = self.by_name[name]
        # cuda-bindings takes an integer for any of its handles.
        if given and "getPtr" in vars(cls):
            return f"{name} | _b.int"
        # pybind11 does not say which pointers may be null. With Any, a test for None is reachable
        # code without being demanded, and the class's members are checked all the same.
        if "pybind11" in repr(type(cls)) and name != "Dims" and not hasattr(cls, "__members__"):
            return f"{self.classes[cls]} | {'None' if given else '_t.Any'}"
        return self.classes[cls]


def _foreign_type(name: str) -> str | None:
    if re.fullmatch(r"cuda\w+_t", name):
        return "_t.Never"  # The runtime API's handles. Unstated, they would let any argument fit.
    known = {"None": "None", "buffer": "_e.Buffer", "Buffer": "_e.Buffer"}
    return (known | {"FallbackString": "_b.str", "SupportsFloat": "_b.float"}).get(name)


def _with_defaults(listed: list[str]) -> list[str]:
    """pybind11 allows a default before a required parameter. Python's syntax does not."""
    last = max((i for i, text in enumerate(listed) if not text.endswith("...")), default=0)
    return [text.removesuffix(" = ...") for text in listed[:last]] + listed[last:]


def _exports_buffer(cls: type) -> bool:
    get_slot, bf_getbuffer = ctypes.pythonapi.PyType_GetSlot, 1
    get_slot.restype = ctypes.c_void_p
    return bool(get_slot(ctypes.py_object(cls), bf_getbuffer))


if __name__ == "__main__":
    sys.stdout.write(Stub(importlib.import_module(sys.argv[1])).text)
