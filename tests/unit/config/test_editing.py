"""Setting one key in a user's file, and writing the file back."""

import errno
import json
import os
import stat
from pathlib import Path

import pytest

from trtserve.config.editing import edited, write_whole
from trtserve.config.files import parse_settings
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, TrtserveError

VALUE = [{"name": "common", "dims": {"N": [1, 1, 8]}}]
ITEMS = "  - name: common\n    dims:\n      N: [1, 1, 8]\n"
NEW = f"profiles:\n{ITEMS}"
ITEM = json.dumps(VALUE[0])


def edit(tmp_path, content, value=VALUE, name="config.yaml", key="profiles"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    result = edited(path, key, value, ModelConfig)
    return result.decode() if isinstance(content, str) else result


def indented(text):
    return "".join(f"   {line}" for line in text.splitlines(keepends=True))


BLOCKS = {
    "empty": ("", NEW),
    "only comments": ("# a\n", f"# a\n{NEW}"),
    "only markers": ("---\n# a\n...\n", f"---\n# a\n{NEW}...\n"),
    "null": ("# a\nnull\n", f"# a\n{NEW}"),
    "added": ("queue:\n  # max_size: 5\n", f"queue:\n  # max_size: 5\n{NEW}"),
    "added before the end": ("---\npinned: 'no'\n...\n", f"---\npinned: 'no'\n{NEW}...\n"),
    "added before an empty document": ("pinned: no\n---\n", f"pinned: no\n{NEW}---\n"),
    "added to an indented root": (indented("pinned: no\n"), indented(f"pinned: no\n{NEW}")),
    "indented root": (indented("profiles:\n- {}\npinned: no\n"), indented(f"{NEW}pinned: no\n")),
    "a word": ("profiles: auto  # a\npinned: no\n", f"profiles:  # a\n{ITEMS}pinned: no\n"),
    "no value": ("profiles:\n\n# a\npinned: no\n", f"{NEW}\n# a\npinned: no\n"),
    "tabs": ("profiles:\t[]\t# a\n\t\npinned:\tno\n", f"profiles:\t# a\n{ITEMS}\t\npinned:\tno\n"),
    "quoted key": ('"profiles" : !!seq []\n', f'"profiles" :\n{ITEMS}'),
    "explicit key": ("? profiles\n: - {}\n  - {}\n", f"? profiles\n:\n{ITEMS}"),
    "explicit key alone": ("? profiles # a\n", f"? profiles # a\n:\n{ITEMS}"),
    "alias as the key": ("x-k: &k profiles\n*k : []\n", f"x-k: &k profiles\n*k :\n{ITEMS}"),
    "alias": ("x-p: &p [{}]\nprofiles: *p\n", f"x-p: &p [{{}}]\n{NEW}"),
    "merge": ("x-b: &b {profiles: []}\n<<: *b\n", f"x-b: &b {{profiles: []}}\n<<: *b\n{NEW}"),
    "same key deeper": ("parameters:\n  profiles: a\n", f"parameters:\n  profiles: a\n{NEW}"),
    "anchor used inside": ("profiles:\n- dims: &d {N: 1}\n- dims: *d\n", NEW),
    "anchor given again": ("profiles: &p []\nx-a: [&p 1, *p]\n", f"{NEW}x-a: [&p 1, *p]\n"),
    "comments": (
        "# a\nprofiles: # b\n\n # c\n- name: 'x # no' # d\n  # e\n\n- name: y#no # f\n"
        "  # g\n\n# h\npinned: no\n",
        f"# a\nprofiles: # b\n\n # c\n  # d\n  # e\n  # f\n{ITEMS}  # g\n\n# h\npinned: no\n",
    ),
    "comments in brackets": (
        "profiles: [ # a\n  {}, # b\n] # c\n# d\n",
        f"profiles: # a\n  # b\n  # c\n{ITEMS}# d\n",
    ),
    "folded text": (
        "profiles:\n- name: >- # a\n    # no\n\n# b\npinned: no\n",
        f"profiles:\n  # a\n{ITEMS}\n# b\npinned: no\n",
    ),
    "text over lines": ("profiles: 'a\n  b' # c\n", f"profiles:\n  # c\n{ITEMS}"),
}
FLOWS = {
    "empty": ("{}\n", f'{{"profiles": [{ITEM}]}}\n'),
    "added": ("{pinned: no}\n", f'{{pinned: no, "profiles": [{ITEM}]}}\n'),
    "added after no value": ("{queue: }\n", f'{{queue: , "profiles": [{ITEM}] }}\n'),
    "added after a comma": ("{pinned: no,}\n", f'{{pinned: no, "profiles": [{ITEM}]}}\n'),
    "added after a comment": (
        "{\n  pinned: no # a\n}\n",
        f'{{\n  pinned: no, # a\n  "profiles": [\n    {ITEM}\n  ]\n}}\n',
    ),
    "replaced": ("{profiles: [{}, {}], pinned: no}\n", f"{{profiles: [{ITEM}], pinned: no}}\n"),
    "no value": ("{profiles: , pinned: no}\n", f"{{profiles: [{ITEM}] , pinned: no}}\n"),
    "no colon": ("{queue, profiles}\n", f"{{queue, profiles: [{ITEM}]}}\n"),
    "comments": (
        "{\n  profiles: [ # a\n    {}], # b\n}\n",
        f"{{\n  profiles:\n  # a\n  [\n    {ITEM}\n  ], # b\n}}\n",
    ),
}
CASES = BLOCKS | {f"flow, {name}": case for name, case in FLOWS.items()}


@pytest.mark.parametrize("name", CASES)
def test_only_the_value_changes(tmp_path, name):
    before, after = CASES[name]
    assert edit(tmp_path, before) == after
    assert edit(tmp_path, after) == after


@pytest.mark.parametrize("name", [name for name, (before, _) in CASES.items() if before])
def test_line_breaks_stay(tmp_path, name):
    before, after = CASES[name]
    for newline in ("\r\n", "\r"):
        assert edit(tmp_path, before.replace("\n", newline)) == after.replace("\n", newline)
    assert edit(tmp_path, before.removesuffix("\n")) == after.removesuffix("\n")


@pytest.mark.parametrize("mark", ["", "\N{BOM}"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_encoding_stays(tmp_path, mark, encoding):
    head = f"{mark}# é \N{ROCKET}\n"
    assert edit(tmp_path, f"{head}profiles: []\n".encode(encoding)) == (head + NEW).encode(encoding)


def test_a_missing_file_gives_just_the_key(tmp_path):
    assert edited(tmp_path / "config.yaml", "profiles", VALUE, ModelConfig) == NEW.encode()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("indent", [None, 0, 4, "\t"])
@pytest.mark.parametrize("data", [None, {}, {"pinned": True}, {"profiles": [{}], "pinned": True}])
def test_json_stays_json(tmp_path, data, indent):
    result = edit(tmp_path, json.dumps(data, indent=indent), name="config.json")
    assert json.loads(result) == (data or {}) | {"profiles": VALUE}


def test_comment_lines_in_json_stay(tmp_path):
    result = edit(tmp_path, '{\n\t"profiles": [\n\t\t// a\n\t\t{}\n\t]\n}', name="config.json")
    assert result == f'{{\n\t"profiles":\n\t// a\n\t[\n\t\t{ITEM}\n\t]\n}}'


@pytest.mark.parametrize("before", ["pinned: no\r\n", "{}"])
@pytest.mark.parametrize(
    "name",
    [
        *("null", "1.0", "<<", "*a", "a: b", "a #b", "input:0", "?", " ", "'\"\\", "\N{ROCKET}"),
        *("a\tb", "a\xa0b", "a\n\nb", "a\r", "\x00\x7f\x85\u2028", "long  name " * 30),
    ],
)
def test_any_text_can_be_a_name(tmp_path, before, name):
    result = edit(tmp_path, before.encode(), [{"name": name, "dims": {name: [1, 1, 8]}}])
    (profile,) = parse_settings(Path("config.yaml"), result, ModelConfig).profiles
    assert (profile.name, list(profile.dims)) == (name, [name])


def test_a_list_given_twice_gets_no_anchor(tmp_path):
    shape = (1, 3)
    result = edit(tmp_path, "", [{"shapes": {"x": {"min": shape, "opt": shape, "max": shape}}}])
    assert result.count("[1, 3]") == 3


def test_a_short_value_goes_on_the_keys_line(tmp_path):
    assert edit(tmp_path, "profiles: # a\n- {}\n", []) == "profiles: [] # a\n"
    assert edit(tmp_path, "replicas: 1 # a\n", 2, key="replicas") == "replicas: 2 # a\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("profiles:\n- &p {}\nx-a: *p\n", r":3: \*p has its anchor in `profiles`.*Write its value"),
        # Without the second anchor, the alias would quietly mean the first.
        ("x-a: &n 1\nprofiles: [index: &n 2]\nreplicas: *n\n", r":3: \*n has its anchor"),
        ("profiles: [\n", "is not valid YAML"),
        ("profiles: []\nprofiles: []\n", ":2: profiles: repeated key"),
        ("profiles: []\npined: true\n", ":2: pined: unknown key"),
        ("- a\n", "expected lines of `key: value`"),
        (b"# caf\xe9\n", "is not UTF-8"),
        ("parameters:\n  a: |\n    b", "`parameters` would read differently.*line break"),
    ],
)
def test_an_unsafe_edit_is_refused(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        edit(tmp_path, content)


def test_an_invalid_value_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"(?s)wouldn't be valid.*two are named 'common'"):
        edit(tmp_path, "", VALUE * 2)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_bytes(b"old")
    return path


def test_a_write_keeps_the_link_the_mode_and_the_owner(path):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    (link := path.with_name("link.yaml")).symlink_to(path.name)
    write_whole(link, b"new")
    status = path.stat()
    assert (link.is_symlink(), path.read_bytes()) == (True, b"new")
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (0o640, *owner)
    assert set(path.parent.iterdir()) == {path, link}


def test_a_new_file_has_the_usual_mode(path):
    write_whole(new := path.with_name("new.yaml"), b"new")
    assert (new.read_bytes(), new.stat().st_mode) == (b"new", path.stat().st_mode)


def test_a_full_disk_leaves_the_old_file_and_no_other(path, monkeypatch):
    seen = []

    def fail(_):
        seen.extend(each.name for each in path.parent.iterdir() if each != path)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(TrtserveError, match="No space left on device"):
        write_whole(path, b"new")
    assert [name[0] for name in seen] == ["."]
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_read_only_file_is_refused(path):
    path.chmod(0o444)
    with pytest.raises(TrtserveError, match="it is read-only"):
        write_whole(path, b"new")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_what_can_be_no_file_is_refused(path):
    with pytest.raises(TrtserveError, match="not a regular file"):
        write_whole(path.parent, b"new")
    with pytest.raises(TrtserveError, match="No such file or directory"):
        write_whole(path.parent / "gone" / "config.yaml", b"new")
