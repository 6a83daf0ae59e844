"""Links between the Markdown files, and mentions of the manual's pages elsewhere."""

import re

import pytest

from tests.support.paths import ROOT

FOLDERS = ["benchmarks", "configs", "deploy", "docs", "examples", "server", "tests", "tools"]
FILES = sorted([*ROOT.glob("*"), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))])
PAGES = [path for path in FILES if path.suffix == ".md"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_relative_link_resolves(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target for target, _ in links(index)}
    assert {page.resolve() for page in index.parent.rglob("*.md") if page != index} <= listed


def test_pages_that_code_and_configs_name_exist():
    missing = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in FILES
        if path.suffix in {".py", ".yaml", ".yml"} or path.name in {"Makefile", "Dockerfile"}
        for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))
        if not (ROOT / name).exists()
    ]
    assert not missing
