"""Takes the server's paths out of a message about a model, before a caller sees it."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

# Unquoted, or with a suffix: an ONNX node's name looks like a path too.
_OTHER_PATH = re.compile(
    r"""(?<![^\s(=,])(?:/[^\s/:'"]+)+/(?=[^\s/])|(?<=['"])(?:/[^/'"\n]+)+/(?=[^/'"\n]+\.[a-z]\w+['"])"""
)


class PathHider:
    def __init__(self, known: Iterable[Path]) -> None:
        """A path in a known one keeps what follows from that one's name on; others, their name."""
        paths = [*known, Path(tempfile.gettempdir(), "x"), Path(sys.prefix), Path("x")]
        forms = {
            str(Path(form).parent)
            for path in map(os.path.expanduser, paths)
            for form in (path, os.path.abspath(path), os.path.realpath(path))  # noqa: PTH100
        }
        folders = sorted(forms - {".", os.sep}, key=len, reverse=True)
        choices = "|".join(map(re.escape, folders)) or "(?!)"
        self._known = re.compile(rf"(?<![\w/.-])(?:{choices}){re.escape(os.sep)}")

    def hide(self, text: str) -> str:
        return _OTHER_PATH.sub("", self._known.sub("", text))
