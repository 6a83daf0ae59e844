"""A YAML (and so JSON) file as plain data, with the line of each key."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.tokens import Token

from trtserve.config.document import IGNORED_KEYS, KeyPath, decode
from trtserve.config.fields import expected_at, is_text
from trtserve.errors import ConfigError

# These are about sound YAML, such as a reused anchor. `catch_warnings` isn't safe among threads.
warnings.filterwarnings("ignore", category=YAMLWarning)

_MAX_CHARACTERS_FROM_ALIASES = 2_000_000
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {_TAG + name for name in ("str", "timestamp", "value", "merge")}
_GUESSED_TAGS = {_TAG + name for name in ("int", "float", "bool", "null")}


class Repeat(NamedTuple):
    keys: KeyPath
    line: int
    first_line: int


class _Entry(NamedTuple):
    line: int
    value: Node


class _Yaml(YAML):
    def official_plug_ins(self) -> list[str]:
        """Lists no plug-ins: the library would search the disk for them at every file."""
        return []


class Document:
    """A parsed YAML file.

    It works on the library's nodes, whose own loader would stop at the first repeated key.
    """

    def __init__(
        self, path: Path, content: bytes, schema: Any = None, *, prefer_last: bool = False
    ) -> None:
        """Parses a file's content. Where `schema` expects text, a value stays as it was typed.

        `prefer_last` says which value of a repeated key is taken.
        """
        self.repeats: list[Repeat] = []
        self._path, self._schema, self._prefer_last = path, schema, prefer_last
        self._yaml = _Yaml(typ="safe", pure=True)
        self._maps: dict[Node, dict[str, _Entry]] = {}
        self._text = decode(content, path)
        try:
            self._root = self._compose(_as_yaml(self._text, path))
            data = self._plain(self._root, ())
        except MarkedYAMLError as error:
            raise ConfigError(f"{path}{_describe(error)}") from None
        except ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            problem = f"holds the control character U+{error.character:04X}. Remove it"
            raise ConfigError(f"{path}:{line}: {problem}") from None
        except (YAMLError, ValueError, OverflowError, AssertionError) as error:
            raise ConfigError(f"{path}: is not valid YAML: {error}") from None
        except RecursionError:
            raise ConfigError(f"{path}: is nested too deeply") from None
        self.data: dict[str, Any] = {
            key: value for key, value in data.items() if not re.match(IGNORED_KEYS, key)
        }

    def line(self, keys: KeyPath) -> int | None:
        """Returns the line of the last of these keys that is given, or of an alias's anchor."""
        line, node = None, self._root
        for key in keys:
            if entry := self._maps.get(node, {}).get(str(key)):
                line, node = entry
            elif isinstance(node, SequenceNode) and key in range(len(node.value)):
                node = node.value[key]
                line = _line(node)
            else:
                break
        return line

    def own_keys(self) -> list[str]:
        """Lists the top-level keys as written: in order, with `<<` and not what it merges."""
        return [self._text_of(key) for key, _ in self._root.value]

    def tokens(self) -> list[Token]:
        """Returns its tokens, whose marks are places in the decoded text."""
        return list(_Yaml(typ="safe", pure=True).scan(_as_yaml(self._text, self._path)))

    def _compose(self, text: str) -> Node:
        roots: list[Node] = [
            root for root in self._yaml.compose_all(text) if root.tag != _TAG + "null"
        ]
        if not roots:
            return MappingNode(_TAG + "map", [])
        if len(roots) > 1:
            raise self._fault(roots[1], "is a second document. Remove the `---` above it")
        if not isinstance(roots[0], MappingNode):
            raise self._fault(roots[0], "expected lines of `key: value`")
        self._measure(roots[0], {}, len(text) * 2 + _MAX_CHARACTERS_FROM_ALIASES)
        return roots[0]

    def _measure(self, node: Node, sizes: dict[Node, int | None], limit: int) -> int:
        """Estimates a node's length with its aliases written out, and refuses a huge one."""
        if isinstance(node, ScalarNode):
            return len(node.value) + 1
        if node not in sizes:
            sizes[node] = None
            pairs = node.value if isinstance(node, MappingNode) else [node.value]
            sizes[node] = 1 + sum(self._measure(one, sizes, limit) for two in pairs for one in two)
        if (size := sizes[node]) is None:
            raise self._fault(node, f"&{node.anchor} holds an alias of itself. Remove that alias")
        if size > limit:
            raise self._fault(node, "its aliases expand to millions of characters. Use fewer")
        return size

    def _plain(self, node: Node, keys: KeyPath) -> Any:
        if isinstance(node, MappingNode):
            entries = self._entries(node, keys).items()
            return {key: self._plain(entry.value, (*keys, key)) for key, entry in entries}
        if isinstance(node, SequenceNode):
            return [self._plain(item, (*keys, index)) for index, item in enumerate(node.value)]
        if node.tag in _TEXT_TAGS or self._is_name(node, keys):
            return self._text_of(node)
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise self._fault(node, f"isn't a valid {str(node.tag).removeprefix(_TAG)}") from None

    def _is_name(self, node: Node, keys: KeyPath) -> bool:
        """Says whether what YAML takes for a number, a boolean or null is text at this place."""
        if node.tag not in _GUESSED_TAGS:
            return False
        types = expected_at(self._schema, keys)
        if node.tag == _TAG + "null":  # after a key it means the default, so only in a list
            return bool(node.value) and types in ([str], [Path]) and isinstance(keys[-1], int)
        return is_text(types)

    def _text_of(self, node: Node) -> str:
        text: str = node.value
        typed = self._text[node.start_mark.index : node.end_mark.index]
        if typed.startswith(("'", '"')) and re.search("[\t\N{NO-BREAK SPACE}]", typed):
            text = _Yaml(typ="safe", pure=True).load(typed)  # inside quotes, those are meant
        try:
            # JSON escapes some characters as two halves, which the library leaves apart.
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._fault(node, "holds an escape that is only half of a character") from None

    def _entries(self, node: Node, keys: KeyPath) -> dict[str, _Entry]:
        """Returns a mapping's entries.

        Its own keys beat merged ones, and an earlier merge beats a later.
        """
        if node in self._maps:
            return self._maps[node]
        own: dict[str, _Entry] = {}
        merged: dict[str, _Entry] = {}
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._fault(key, "expected a name as the key. Quote it, if it is one")
            name = self._text_of(key)
            if is_repeat := name in first_lines:
                self.repeats.append(Repeat((*keys, name), _line(key), first_lines[name]))
            first_lines.setdefault(name, _line(key))
            if key.tag == _TAG + "merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode):
                        raise self._fault(key, "`<<` takes aliases of keys and values: `<<: *name`")
                    merged = self._entries(source, keys) | merged
            elif self._prefer_last or not is_repeat:
                own[name] = _Entry(_line(key), value)
        self._maps[node] = merged | own
        return self._maps[node]

    def _fault(self, node: Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}:{_line(node)}: {problem}")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _describe(error: MarkedYAMLError) -> str:
    line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
    problem = str(error.problem).replace("character '\\t'", "a tab (use spaces)")
    # An unclosed quote or bracket is noticed only lines later.
    if (
        error.context_mark
        and error.problem_mark
        and error.context_mark.line != error.problem_mark.line
    ):
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return f"{line}: is not valid YAML: {problem}"


def _as_yaml(text: str, path: Path) -> str:
    """Returns the text with the spacing that the library accepts. No character changes place."""
    # Text pasted from a web page has no-break spaces, which YAML would take for letters.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    if path.suffix.lower() == ".json":  # editors allow comment lines in their own settings
        text = re.sub(r"(?m)^[ \t]*//", lambda found: "#" * len(found[0]), text)
    # YAML forbids a tab only as indentation. The library refuses it nearly everywhere.
    return re.sub(r"(?m)(^[ \t]++(?=[^#\r\n]))|\t", lambda found: found[1] or " ", text)
