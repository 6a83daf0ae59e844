"""Reads a real function's signatures, in the notation of whichever tool bound it.

Types come back as that tool wrote them. None stands for a type that it does not state.
"""

import inspect
import re
from typing import NamedTuple


class Parameter(NamedTuple):
    name: str
    type: str | None
    optional: bool = False


class Signature(NamedTuple):
    parameters: list[Parameter]
    returns: str | None


def of(function: object) -> list[Signature]:
    """One for each overload, or none if the function does not say."""
    doc = function.__doc__ or ""
    if type(function).__module__ == "Boost.Python":
        return _boost(doc)
    if type(function).__name__ == "cython_function_or_method":
        return [_cython(function, doc)]
    if inspect.isfunction(function):
        return [Signature(_inspected(function), None)]
    return _pybind11(getattr(function, "__name__", ""), doc)


def split(text: str) -> list[str]:
    """At the commas outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([<") - (character in ")]>")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _inspected(function) -> list[Parameter]:
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        Parameter(stars.get(each.kind, "") + name, None, each.default is not each.empty)
        for name, each in inspect.signature(function).parameters.items()
    ]


def _pybind11(name: str, doc: str) -> list[Signature]:
    """`name(self: Class, size: int = 0) -> bool`, first in the docstring or in a numbered list."""
    start = r"^\d+\. " if "\nOverloaded function." in doc else r"\A"
    found = []
    for listed, returns in re.findall(rf"{start}(?:{name})?\((.*)\) -> (.+)$", doc, re.MULTILINE):
        parameters = []
        for text in split(listed):
            declared, _, default = text.partition(" = ")
            label, _, kind = declared.partition(": ")
            if label.lstrip("*").isidentifier():
                parameters.append(Parameter(label, kind or None, bool(default)))
        found.append(Signature(parameters, returns))
    return found


def _boost(doc: str) -> list[Signature]:
    """`name( (int)size [, (object)stream=None]) -> None :`, and then the same in C++."""
    found = []
    pattern = r"^\w*\((.*)\) -> (\w+) :\s+C\+\+ signature :\s+.*?\((.*)\)$"
    for listed, returns, native in re.findall(pattern, doc, re.MULTILINE):
        native_types = split(re.sub(r"[][]", "", native))
        required = listed.partition("[")[0].count(")")
        parameters = []
        for index, (kind, label) in enumerate(re.findall(r"\((\w+)\)(\w+)", listed)):
            # A device address is shown as an object, and only the C++ type tells it from a buffer.
            if native_types[index].startswith("unsigned long"):
                kind = "int"
            parameters.append(Parameter(label, kind, index >= required))
        found.append(Signature(parameters, returns))
    return found


def _cython(function, doc: str) -> Signature:
    """cuda-bindings gives types in the numpydoc sections, and returns a tuple of its results."""

    def section(title: str) -> list[tuple[str, str]]:
        body = re.search(rf"^{title}\n-+\n(.*?)(?=^\w[\w ]*\n-+$|\Z)", doc, re.M | re.S)
        text = re.sub(r":py:obj:`~\.(\w+)`", r"\1", body[1]) if body else ""
        return re.findall(r"^(?:(\w+) : )?(\S.*)$", text, re.MULTILINE)

    types = dict(section("Parameters"))
    parameters = [each._replace(type=types.get(each.name)) for each in _inspected(function)]
    results = [kind for _, kind in section("Returns")]
    return Signature(parameters, f"tuple[{', '.join(results)}]" if results else None)
