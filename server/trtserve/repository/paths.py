"""Takes the server's paths out of a message about a model, before a caller sees it."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

# A folder's name may have spaces. A dot or a comma before one shows that the sentence goes on.
_FOLDER = r"""/(?:[^\s/:'",.]++ )*+[^\s/:'"]++"""
# Unquoted, or with a suffix: an ONNX node's name looks like a path too.
_OTHER_PATH = re.compile(
    rf"""(?<![^\s(=,])(?:{_FOLDER})+/(?=[^\s/])"""
    r"""|(?<=['"])(?:/[^/'"\n]+)+/(?=[^/'"\n]+\.[a-z]\w+['"])"""
)


class PathHider:
    def __init__(self, known: Iterable[Path]) -> None:
        """Builds the patterns that strip the server's folders from paths.

        Paths inside the `known` ones will start at that one's name; others at their own.
        """
        paths = _forms(known)
        self._known = _leading(paths, r"(?={}(?![\w.-]))")
        # What has the shape of no path above still mustn't show where the server keeps things.
        usual = _forms([Path(tempfile.gettempdir(), "x"), Path(sys.prefix), Path("x")])
        self._beside = _leading(paths | usual, "")

    def hide(self, text: str) -> str:
        if os.sep not in text:  # as in a refusal under overload, which must be cheap
            return text
        return self._beside.sub("", _OTHER_PATH.sub("", self._known.sub("", text)))


def _forms(paths: Iterable[Path]) -> set[Path]:
    return {
        Path(form)
        for path in map(os.path.expanduser, paths)
        for form in (path, os.path.abspath(path), os.path.realpath(path))  # noqa: PTH100
    }


def _leading(paths: set[Path], then: str) -> re.Pattern[str]:
    """Makes a pattern for each path's parent folder, where `then` follows it.

    The path's name is put into `then`, and the longest folder comes first.
    """
    choices = [
        re.escape(f"{path.parent}{os.sep}") + then.format(re.escape(path.name))
        for path in sorted(paths, key=lambda each: -len(str(each.parent)))
        if str(path.parent) not in (".", os.sep)
    ]
    return re.compile(rf"(?<![\w/.-])(?:{'|'.join(choices) or '(?!)'})")
