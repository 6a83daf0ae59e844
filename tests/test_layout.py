"""The rules by which tests are laid out."""

import ast

from tests.support.paths import ROOT


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_nothing_imports_a_test_file():
    """What two files share belongs in tests/support."""
    paths = [x for top in ("benchmarks", "tests", "tools") for x in (ROOT / top).rglob("*.py")]
    test_files = {path.stem for path in paths if path.match("test_*.py")} | {"conftest"}
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imported_names(path)
        if test_files.intersection(name.split("."))
    ]
    assert found == []


def test_each_folder_of_unit_tests_is_named_for_a_package():
    folders = {path.parent for path in (ROOT / "tests/unit").rglob("test_*.py")}
    names = [folder.relative_to(ROOT / "tests/unit") for folder in folders]
    assert [name for name in names if not (ROOT / "server/trtserve" / name).is_dir()] == []
