"""Checks each model for `trtserve check`: it compiles engines, and imports Python models."""

from collections.abc import Sequence
from contextlib import closing
from textwrap import indent
from typing import Any

from trtserve.backends.contract import Compiler
from trtserve.backends.selection import open_compilers
from trtserve.cli.build import runtime_of
from trtserve.cli.check_facts import tokenizer_origin, worked_out
from trtserve.cli.summary import describe_precision, describe_ranges
from trtserve.cli.tables import table
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.compile import CompiledModel
from trtserve.compiler.resolve.declared import Interface
from trtserve.compiler.resolve.io_mapping import label_faults
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, NeedsRangesError, TrtserveError, UnsupportedModelError
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.repository.artifact import compile_source
from trtserve.repository.catalog import Found, are_all_onnx, sources_of
from trtserve.repository.described import Described
from trtserve.repository.discovery.sources import ModelSource, verify_checksums
from trtserve.repository.ensembles import EnsembleResolver, unknown_model
from trtserve.repository.pipelines import require_known_calls
from trtserve.repository.placement import compilers_for
from trtserve.repository.text.model import open_text
from trtserve.spec.tensors import TensorSpec
from trtserve.spec.views import View
from trtserve.tuner.prober import Prober, brief
from trtserve.units import format_size

_STATUSES: dict[type[TrtserveError], str] = {
    ConfigError: "invalid",
    UnsupportedModelError: "unsupported",
    NeedsRangesError: "needs ranges",
}

Report = dict[str, Any]
Rows = list[tuple[str, ...]]


def check_models(
    found: Found, config: ServerConfig, beside: Found | None = None
) -> tuple[Report, str]:
    """Returns the report, and the same as text. Steps are looked for among `beside` too."""
    readable = sources_of(found)
    configs = [each.config for each in readable]
    with (
        open_compilers(config, configs, needs_builder=are_all_onnx(readable)) as compilers,
        closing(BuildCache(config.cache_dir, config.max_cache_bytes)) as cache,
        closing(PythonRuntime(lambda *_: None, {}, config.run_timeout_ns)) as python,
    ):
        checker = _Checker((beside or {}) | found, config, compilers, cache, python)
        checked: list[tuple[Report, str]] = []
        for name, sources in found.items():
            if isinstance(sources, ConfigError):
                checked.append(_failure({"name": name}, name, sources))
            else:
                checked += map(checker.check, sources)
    models = [report for report, _ in checked]
    valid = all(model["status"] in ("serves", "untried") for model in models)
    errors = "\n".join(model["error"] for model in models if "error" in model)
    report = {"valid": valid, "models": models} | ({"error": errors} if errors else {})
    return report, "\n\n".join(text for _, text in checked)


class _Checker:
    def __init__(
        self,
        models: Found,
        config: ServerConfig,
        compilers: list[Compiler],
        cache: BuildCache,
        python: PythonRuntime,
    ) -> None:
        self._models = models
        self._config = config
        self._compilers = compilers
        self._cache = cache
        self._python = python
        self._resolver = EnsembleResolver(self._sources_of, self._interface)
        # For the ensembles, and so that trimming the cache spares the engines' entries.
        self._outcomes: dict[tuple[str, str], CompiledModel | Described | TrtserveError] = {}

    def check(self, source: ModelSource) -> tuple[Report, str]:
        report: Report = {
            "name": source.name,
            "version": source.version,
            "file": str(source.location),
        }
        title = f"{source.name} version {source.version}"
        ignored = source.triton.ignored if source.triton else []
        report |= {"ignored": ignored} if source.triton else {}
        try:
            if isinstance(model := self._examine(source), Described):
                own, rows, note = self._of_declared(model)
            else:
                own, rows, note = self._of_engine(source, model)
        except TrtserveError as error:
            return _failure(report, title, error)
        settings = source.config.model_dump(mode="json", by_alias=True)
        report |= {"status": "serves", **own, "config": settings}
        text = f"{title}: {report['status']}, from {source.location}\n{note}{table(rows)}"
        return report, text + describe_ignored(ignored, "    ")

    def _examine(self, source: ModelSource) -> CompiledModel | Described:
        if (key := (source.name, source.version)) not in self._outcomes:
            try:
                self._outcomes[key] = self._compile_or_describe(source)
            except TrtserveError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], TrtserveError):
            raise outcome
        return outcome

    def _compile_or_describe(self, source: ModelSource) -> CompiledModel | Described:
        """Only the backend can say if it takes every operator, and only Python if code imports."""
        verify_checksums(source)
        if source.config.ensemble:
            return self._resolver.describe(source)
        if source.config.backend:
            from trtserve.repository.python.loader import describe_python

            require_known_calls(source, list(self._models))
            return describe_python(source, self._config, self._python, imports=True)
        compiler = compilers_for(source, self._compilers)[0]
        return compile_source(source, runtime_of(compiler, self._cache, self._config))

    def _sources_of(self, name: str) -> Sequence[ModelSource]:
        if (found := self._models.get(name)) is None:
            raise unknown_model(name, list(self._models))
        if isinstance(found, ConfigError):
            raise found
        return found

    def _interface(self, source: ModelSource) -> Interface:
        model = self._examine(source)
        return model.interface if isinstance(model, Described) else Interface(model.recipe.view)

    def _of_engine(self, source: ModelSource, compiled: CompiledModel) -> tuple[Report, Rows, str]:
        recipe, signature = compiled.recipe, compiled.recipe.signature
        with source.locating_faults():
            if faults := list(label_faults(recipe.view, recipe.config, signature.outputs)):
                raise ConfigError.at(*faults)
        text_model = open_text(source, recipe, compiled.export)
        report, rows = _tensors(recipe.view)
        if source.triton:
            from trtserve.config.triton.message import to_json
            from trtserve.repository.triton_config import completed

            platform = compilers_for(source, self._compilers)[0].capabilities.platform
            report["triton_config"] = to_json(completed(source, recipe.view, platform))
        report["profiles"] = [
            {"name": each.name, "strategy": each.strategy, "ranges": each.ranges}
            for each in recipe.profiles
        ]
        report["precision"] = _precision(compiled)
        rows += [
            ("profile", each.name, each.strategy, describe_ranges(signature, each))
            for each in recipe.profiles
        ]
        for section, facts in worked_out(source, compiled, text_model).items():
            report[section] = {"facts": {key: each._asdict() for key, each in facts.items()}}
            if section == "text" and text_model:
                task, length = text_model.config.task, text_model.max_length
                tokenizer = tokenizer_origin(source, compiled, text_model)
                report["text"] |= {"task": task, "max_length": length, "tokenizer": tokenizer}
                rows.append(("text", str(task), f"{length} tokens", tokenizer))
            rows += [(section, key, x.value, f"from {x.origin}") for key, x in facts.items()]
        note = describe_precision(compiled)
        if reason := self._try_running(source, compiled):
            report |= {"status": "untried", "reason": reason}
            note += f"    it compiles, but {reason}\n"
        return report, rows, note

    def _try_running(self, source: ModelSource, compiled: CompiledModel) -> str | None:
        """Raises if it fails at a profile's largest shapes. Says why, if that can't be told."""
        if compiled.recipe.file.is_prebuilt:
            return None
        try:
            faults = Prober(compiled.recipe).profile_faults()
        except UnsupportedModelError as error:
            return f"nothing shows that it runs: {brief(str(error))}. `samples` may show it"
        if faults and compiled.recipe.file.sizing_inputs:
            return f"on made-up values, which decide its sizes, {faults[0][1]}"
        with source.locating_faults():
            if faults:
                raise ConfigError.at(*faults)
        return None

    def _of_declared(self, model: Described) -> tuple[Report, Rows, str]:
        from trtserve.config.triton.message import to_json
        from trtserve.repository.triton_config import declared_message

        source, config, view = model.completed, model.completed.config, model.declaration.view
        with source.locating_faults():
            if faults := list(label_faults(view, config)):
                raise ConfigError.at(*faults)
        report, rows = _tensors(view)
        report |= {"platform": config.own_platform, "decoupled": model.declaration.is_decoupled}
        if source.triton:
            report["triton_config"] = to_json(declared_message(source))
        for step in model.graph.steps if model.graph else ():
            taken, given = (
                ", ".join(x.tensor for x in step.inputs),
                ", ".join(step.outputs.values()),
            )
            rows.append(
                ("step", step.model, f"from {taken or 'nothing'}", f"to {given or 'nothing'}")
            )
        facts = [config.own_platform, *["decoupled"] * model.declaration.is_decoupled]
        if config.backend:
            facts.append(f"processes: {config.instances}")
            facts.append(f"memory: {format_size(config.memory_bytes or 0)}")
            facts.append("it has been imported, and not initialized")
        return report, rows, f"    {'; '.join(facts)}\n"


def _tensors(view: View) -> tuple[Report, Rows]:
    inputs, outputs = ([each.spec for each in x.values()] for x in (view.inputs, view.outputs))
    rows: Rows = [_tensor_row("input", spec) for spec in inputs]
    rows += [_tensor_row("output", spec) for spec in outputs]
    return {"inputs": list(map(_tensor, inputs)), "outputs": list(map(_tensor, outputs))}, rows


def _failure(report: Report, title: str, error: TrtserveError) -> tuple[Report, str]:
    status = _STATUSES.get(type(error), "failed")
    text = f"{title}: {status}\n{indent(str(error), '    ')}"
    return report | {"status": status, "error": str(error)}, text


def describe_ignored(fields: list[str], lead: str) -> str:
    return f"\n{lead}without effect here: {', '.join(fields)}" * bool(fields)


def _precision(model: CompiledModel) -> Report:
    if model.check is None or model.check.deviation is None:
        return {"name": model.precision}
    error = model.check.deviation.error
    return {"name": model.precision, "error": error, "checked_on": model.check.inputs}


def _tensor(spec: TensorSpec) -> Report:
    return {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": spec.wire_shape,
        "axes": [axis.name for axis in spec.axes or ()],
        "optional": spec.optional,
    }


def _tensor_row(role: str, spec: TensorSpec) -> tuple[str, str, str, str]:
    sizes = [
        str(axis.name or -1) if axis.size is None else str(axis.size) for axis in spec.axes or ()
    ]
    shape = "any shape" if spec.axes is None else f"[{', '.join(sizes)}]"
    return role, spec.name, spec.datatype, shape + (", optional" if spec.optional else "")
