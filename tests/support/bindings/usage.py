"""Type-checks the adapter against stubs of the real bindings, and prints what it finds as JSON.

python -m tests.support.bindings.usage ADAPTER STUBS CACHE

mypy accepts anything of a value whose type it has lost, and skips code that it thinks unreachable.
Both would make the check pass for no reason, so both are reported too.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from mypy import build, nodes, types
from mypy.options import Options
from mypy.plugin import FunctionContext, Plugin
from mypy.server.subexpr import get_subexpressions

from tests.support.paths import ROOT

PACKAGE = "trtserve.backends.tensorrt"
LIBRARIES = ("tensorrt", "tensorrt_rtx", "pycuda", "cuda", "pynvml")
REPORTED = types.TypeOfAny.from_error


class OptionalNames(Plugin):
    """Checks `getattr(owner, "name", default)` as `owner.name`, in the releases that have it."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.found: dict[str, bool] = {}

    def get_function_hook(self, fullname: str):
        return self._look_up if fullname == "builtins.getattr" else None

    def _look_up(self, call: FunctionContext) -> types.Type:
        (owner,), (name,) = call.args[:2]
        checker = call.api
        if not checker.tree.fullname.startswith(PACKAGE) or not isinstance(name, nodes.StrExpr):
            return call.default_return_type
        access = nodes.MemberExpr(owner, name.value)
        # A module's members are resolved in an earlier pass, which this expression has missed.
        module = getattr(owner, "node", None)
        if isinstance(module, nodes.MypyFile) and (symbol := module.names.get(name.value)):
            access.node, access.kind = symbol.node, symbol.kind
        with checker.msg.filter_errors() as errors:
            member = checker.expr_checker.accept(access)
        place = f"{Path(checker.path).name}:{call.context.line}: {name.value}"
        self.found[place] = not errors.has_new_errors()
        absent = types.AnyType(REPORTED)
        return types.UnionType([member, absent]) if self.found[place] else absent


def check(adapter: Path, stubs: Path, cache: Path) -> dict:
    options = Options()
    options.mypy_path = [str(stubs), str(ROOT / "server")]
    options.cache_dir = str(cache)
    options.check_untyped_defs = options.export_types = options.preserve_asts = True
    # A callback is given plain ints where its base takes any integer. callbacks.py checks those.
    options.disable_error_code = ["override"]
    options.process_error_codes(error_callback=sys.exit)
    sources = [
        # Given as text, a file is never taken from the cache, which does not hold expressions.
        build.BuildSource(str(path), _module(path), _without_ignores(path.read_text()))
        for path in sorted(adapter.glob("*.py"))
    ]
    assert not list(adapter.glob("*/*.py")), "subpackages would go unchecked"
    optional = OptionalNames(options)
    result = build.build(sources, options, extra_plugins=[optional])
    # A type that a stub fails to resolve would let anything pass.
    unresolved = re.compile(r"\.pyi:\d+: error: .*\[(name-defined|valid-type)\]")
    assert not (broken := list(filter(unresolved.search, result.errors))), broken
    ours = re.compile(rf"(?:^|/){adapter.name}/(\w+\.py:\d+): error: (.*)")
    problems = [f"{m[1]}: {m[2]}" for m in map(ours.search, result.errors) if m]
    for source in sources:
        for line, text in _blind_spots(result.files[source.module], result.types):
            problems.append(f"{Path(source.path).name}:{line}: {text}")
    return {"problems": sorted(set(problems)), "optional": optional.found}


def _module(path: Path) -> str:
    return f"{PACKAGE}.{path.stem}".removesuffix(".__init__")


def _without_ignores(source: str) -> str:
    """They are there for `make lint`, which has no stubs."""
    return re.sub(r"# type: ignore.*", "", source)


def _blind_spots(tree: nodes.MypyFile, known: dict) -> Iterator[tuple[int, str]]:
    def is_lost(expression: nodes.Expression) -> bool:
        kind = types.get_proper_type(known.get(expression))
        if isinstance(kind, types.CallableType):
            return kind.is_ellipsis_args
        return isinstance(kind, types.AnyType) and (kind.source_any or kind).type_of_any != REPORTED

    def is_real(expression: nodes.Expression) -> bool:
        names = [getattr(expression, "fullname", "")]
        if isinstance(expression, nodes.MemberExpr):
            owner = known.get(expression.expr)
            owners = types.flatten_nested_unions([owner]) if owner else []
            names += [each.type.fullname for each in owners if isinstance(each, types.Instance)]
        return any(name.partition(".")[0] in LIBRARIES for name in names)

    for each in get_subexpressions(tree):
        if isinstance(each, nodes.MemberExpr) and is_lost(each.expr):
            yield each.line, f'"{each.name}" is taken from a value of unknown type'
        elif isinstance(each, nodes.CallExpr) and each.analyzed is None:
            if each not in known:
                yield each.line, "this call was not checked"
            elif is_lost(each.callee):
                yield each.line, "a function of unknown type is called"
            elif is_real(each.callee) and any(map(is_lost, each.args)):
                yield each.line, "an argument of unknown type is passed to the bindings"


if __name__ == "__main__":
    print(json.dumps(check(*map(Path, sys.argv[1:]))))
