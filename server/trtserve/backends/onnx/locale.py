"""Lets StringNormalizer run on a host that lacks the locale it names, as small images do.

ONNX Runtime uses the locale, by default en_US.UTF-8, only to change the case of letters. glibc has
one table for that, which C.UTF-8 shares with all but the Turkic languages.
"""

import re
import sys
from pathlib import Path

import onnx

from trtserve.backends.onnx.graph import all_nodes

OPERATOR = "StringNormalizer"
_PORTABLE_LOCALE = "C.UTF-8"
_OWN_CASE_LANGUAGES = frozenset({b"az", b"crh", b"ku", b"tr", b"tt"})  # for the dotless i


def use_portable_locale(path: Path) -> None:
    """Gives a model's StringNormalizer nodes a locale that every Linux has, where that is safe.

    It rewrites the file, which must be a private copy. Its external weights aren't read.
    """
    if sys.platform != "linux":
        return
    model = onnx.load(path, "protobuf", load_external_data=False)
    nodes = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    for node in (each for each in all_nodes(nodes) if each.op_type == OPERATOR):
        locale = next((each for each in node.attribute if each.name == "locale"), None)
        if locale is None:
            node.attribute.append(onnx.helper.make_attribute("locale", _PORTABLE_LOCALE))
        elif not locale.ref_attr_name and _has_usual_case(locale.s):
            locale.s = _PORTABLE_LOCALE.encode()
    path.write_bytes(model.SerializeToString())


def _has_usual_case(locale: bytes) -> bool:
    language = re.match(rb"[a-z]*", locale)
    assert language is not None
    return not locale or bool(language[0] and language[0] not in _OWN_CASE_LANGUAGES)
