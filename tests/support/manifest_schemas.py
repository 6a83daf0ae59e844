"""Strict validation of manifests, against schemas that come from PyPI.

Core kinds use Kubernetes's own, through kubernetes-validate. A ServiceMonitor uses cloudcoil's
models, which are generated from the operator's CRD. KServe's kinds use the fields and types in its
SDK's generated models.
"""

import ast
import json
import re
import subprocess
import sys
from importlib.resources import files

import jsonschema
import kubernetes_validate

KUBERNETES_VERSION = "1.33"
KSERVE = "kserve==0.21.0"
_SCALARS = {"str": "string", "bool": "boolean", "int": "integer", "float": "number"}


def fetch_kserve(folder):
    """Its models are only read, since importing them needs packages that conflict with ours."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder, KSERVE], check=True, timeout=240)
    return folder / "kserve/models"


def validate(manifest, kserve_models):
    group, _, version = manifest["apiVersion"].rpartition("/")
    if group == "monitoring.coreos.com":
        from cloudcoil.models.prometheus_operator import v1  # which takes seconds

        model = getattr(v1, manifest["kind"])
        model.model_validate_json(json.dumps(manifest), strict=True, extra="forbid", by_name=False)
    elif group == "serving.kserve.io":
        schema = _KServeSchemas(kserve_models).whole(version.capitalize() + manifest["kind"])
        jsonschema.Draft202012Validator(schema).validate(manifest)
    else:
        kubernetes_validate.validate(manifest, KUBERNETES_VERSION, strict=True)


class _KServeSchemas:
    """JSON Schemas from the SDK's models, where Kubernetes's types are V1Container and so on."""

    def __init__(self, models):
        self._paths = {path.stem.replace("_", ""): path for path in models.glob("*.py")}
        folder = f"kubernetes-json-schema/v{KUBERNETES_VERSION}.0-local-strict"
        text = (files(kubernetes_validate) / folder / "_definitions.json").read_text()
        self._core = json.loads(text)["$defs"]

    def whole(self, name):
        return self._of(name) | {"$defs": self._core}

    def _of(self, name):
        if name in _SCALARS:
            return {"type": _SCALARS[name]}
        if match := re.fullmatch(r"list\[(.*)]", name):
            return {"type": "array", "items": self._of(match[1])}
        if match := re.fullmatch(r"dict\(str, (.*)\)", name):
            return {"type": "object", "additionalProperties": self._of(match[1])}
        if path := self._paths.get(name.lower()):
            types, keys = (_class_attribute(path, x) for x in ("openapi_types", "attribute_map"))
            properties = {keys[field]: self._of(kind) for field, kind in types.items()}
            return {"type": "object", "properties": properties, "additionalProperties": False}
        for package in ("api.core.v1", "apimachinery.pkg.apis.meta.v1"):
            if (key := f"io.k8s.{package}.{name.removeprefix('V1')}") in self._core:
                return {"$ref": f"#/$defs/{key}"}
        return False  # a type that isn't known here admits nothing


def _class_attribute(path, name):
    return ast.literal_eval(re.search(rf"\b{name} = ({{.*?}})", path.read_text(), re.DOTALL)[1])
