"""Optimises a graph, in a child process. It imports little, since every compile starts one."""

from pathlib import Path

from trtserve.backends.onnxruntime.c_api import OrtError
from trtserve.backends.onnxruntime.environment import Environment, Tuning


def optimize(
    source: Path, target: Path, weights_name: str, tuning: Tuning, edits_locale: bool
) -> str | None:
    """Returns ONNX Runtime's words if it fails. With `edits_locale`, `source` is rewritten."""
    if edits_locale:
        from trtserve.backends.onnx.locale import use_portable_locale

        use_portable_locale(source)
    try:
        Environment().save_optimized(source, target, weights_name, tuning)
    except OrtError as error:
        return str(error)
    return None
