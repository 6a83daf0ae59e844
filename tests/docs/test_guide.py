"""Follows the guide as a reader would, and runs the example that opens each other page.

A page's code blocks are taken in order, in a folder of its own:

- `sh` and `python` blocks are run, and must succeed, unless they name a file as below.
- An `sh` block that starts a server leaves it running, in place of the page's last one. The server
  gets free loopback ports, which replace 8000 to 8002 in later blocks.
- A `text` block shows lines that the block before it must print, in that order. `...` stands for
  anything, and a number with a decimal point may be a tenth off.
- Any other block is saved as the file that a comment on its first line names.

`<!-- not run: REASON -->` on the line before a block leaves it out, and `<!-- needs: MODULE -->`
skips the rest of the page where that module isn't installed.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import hf_hub_download

from tests.support.harness import SERVE, TRITON, Server, run_command, serving
from tests.support.paths import ROOT

GUIDE = sorted(ROOT.glob("docs/guide/*.md"))
OTHER_PAGES = sorted([*ROOT.glob("docs/operations/*.md"), *ROOT.glob("docs/reference/*.md")])
LIMIT_S = 240  # of one command, and of a server's life

BLOCK = re.compile(r"(?ms)^(?:<!-- (not run|needs): ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$")
FILE_NAME = re.compile(r"# ([\w/.-]+)\n")
STARTS_SERVER = re.compile(r"(?m)^trtserve (serve|triton) (?!--help)(.*)")
CLIENT = re.compile(r"\btrtserve (infer|bench|status)\b")
DEFAULT_ADDRESS = re.compile(r"(?:127\.0\.0\.1|localhost):(800[012])")
NUMBER = r"-?\d+\.\d+(?:e[-+]\d+)?"


class Block(NamedTuple):
    mark: str
    reason: str
    language: str
    text: str


def blocks(page):
    text = page.read_text("utf-8")
    found = [Block(*groups) for groups in BLOCK.findall(text)]
    assert 2 * len(found) == text.count("```"), "a block is indented, or isn't closed"
    return found


def normalised(line):
    """Column widths and the lengths of bars may differ."""
    return re.sub(r"#+", "#", " ".join(line.split()))


def line_matches(shown, printed):
    # The separators land at the odd indexes.
    parts = re.split(rf"(\.\.\.|(?<![\d.]){NUMBER}(?![\d.]))", normalised(shown))
    numbers = [float(part) for part in parts[1::2] if part != "..."]
    pattern = "".join(
        re.escape(part) if index % 2 == 0 else ".*" if part == "..." else f"({NUMBER})"
        for index, part in enumerate(parts)
    )
    match = re.fullmatch(pattern, normalised(printed))
    return bool(match) and [float(x) for x in match.groups()] == pytest.approx(numbers, rel=0.1)


def first_missing_line(shown, printed):
    remaining = iter(printed.splitlines())
    for line in filter(str.strip, shown.splitlines()):
        if not any(line_matches(line, each) for each in remaining):
            return line
    return None


class Reader(ExitStack):
    """Does what a page's blocks say. On leaving, it stops the server that they started."""

    def __init__(self, folder, server=None):
        super().__init__()
        self.folder, self.server, self.printed = folder, server, ""
        for name in ("configs", "docs/images", "engines"):
            shutil.copytree(ROOT / name, folder / name)
        search_path = [str(Path(sys.executable).parent), *os.get_exec_path()]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(search_path),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "no_proxy": "127.0.0.1",
        }

    def follow(self, block):
        if block.mark == "not run":
            return
        if block.mark == "needs" and not importlib.util.find_spec(block.reason):
            pytest.skip(f"{block.reason} isn't installed")
        if "--backend" in block.text:  # it would conflict with the tests' default, the CPU
            self.environment.pop("TRTSERVE_DEVICE", None)
        match block.language:
            case "sh" if STARTS_SERVER.search(block.text):
                self.close()
                self.server = self.enter_context(self.started(block.text))
            case "sh":
                script = CLIENT.sub(r"\g<0> --url http://127.0.0.1:8000", block.text)
                self.run("bash", "-euo", "pipefail", "-c", self.with_real_ports(script))
            case "python" if not FILE_NAME.match(block.text):
                self.run(sys.executable, "-c", self.with_real_ports(block.text))
            case "text":
                missing = first_missing_line(self.with_real_ports(block.text), self.printed)
                assert missing is None, f"the output was:\n{self.printed[:4000]}"
            case _:
                self.save(block.text)

    def with_real_ports(self, text):
        def real_address(match):
            assert self.server, "the page calls a server that it hasn't started"
            key = {"8000": "url", "8001": "grpc", "8002": "metrics_url"}[match[1]]
            return re.search(r"127\.0\.0\.1:\d+", self.server.addresses[key])[0]

        return DEFAULT_ADDRESS.sub(real_address, text)

    def save(self, text):
        name = FILE_NAME.match(text)
        assert name, f"name this block's file on its first line, or mark it `not run`:\n{text}"
        path = self.folder / name[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")

    def run(self, *command):
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=LIMIT_S,
        )
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"
        self.printed = result.stdout

    @contextmanager
    def started(self, script):
        def on_free_ports(match):
            command = " ".join(SERVE if match[1] == "serve" else TRITON)
            flags = re.sub(r"(?<=-port )\d+", "0", match[2])
            return f"exec timeout --foreground {LIMIT_S} trtserve {command} {flags}"

        with subprocess.Popen(
            ["bash", "-euc", STARTS_SERVER.sub(on_free_ports, script)],
            cwd=self.folder,
            env=self.environment | {"TRTSERVE_LOG_FORMAT": "json"},
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                server = Server(process)
                server.wait_for_log("ready")
                records = (json.loads(line) for line in server.log if line.startswith("{"))
                self.printed = "\n".join(f"INFO {record['message']}" for record in records)
                draining = threading.Thread(target=server.log.extend, args=(process.stderr,))
                draining.start()
                with server.http:
                    yield server
            finally:
                process.terminate()
                process.wait()
            draining.join()
        assert process.returncode == 0, "".join(server.log)


@pytest.fixture(scope="module", autouse=True)
def _downloaded(program):
    """The pages' commands run offline, on the files that this leaves in the hub's cache."""
    program("curl", "Debian's curl")
    assert run_command("check", ROOT / "engines").returncode == 0
    assert run_command("check", "hf://Xenova/all-MiniLM-L6-v2").returncode == 0
    hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")  # which notes the branch too


@pytest.fixture(scope="module")
def example_server():
    """What `make serve` starts."""
    with serving(ROOT / "engines", "--streams", 2) as server:
        yield server


def page_id(page):
    return f"{page.parent.name}/{page.stem}"


@pytest.mark.parametrize("page", GUIDE, ids=page_id)
def test_a_page_of_the_guide_works_from_top_to_bottom(page, tmp_path):
    with Reader(tmp_path) as reader:
        for block in blocks(page):
            reader.follow(block)


def test_only_the_install_is_left_out_of_the_tutorial():
    (left_out,) = (block for block in blocks(ROOT / "docs/guide/tutorial.md") if block.mark)
    assert left_out.text.endswith("pip install -e .\n")


@pytest.mark.parametrize("page", OTHER_PAGES, ids=page_id)
def test_the_example_that_opens_a_page_works(page, tmp_path, example_server):
    example, *rest = blocks(page)
    with Reader(tmp_path, example_server) as reader:
        reader.follow(example)
        if rest and f"{example.text}```\n\n```text\n" in page.read_text("utf-8"):
            reader.follow(rest[0])


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("held  9.8 MiB ###\n\nin ... us", True),
        ("held 10.1 MiB #", True),
        ("held 19.6 MiB #", False),
        ("held 9.8 KiB #", False),
        ("held 9.8 MiB", False),
        ("in 13 us", False),
        ("in ... us\nheld ...", False),
    ],
)
def test_shown_output_must_be_printed(shown, matches):
    printed = "held 9.8 MiB #####\nother\nin 12 us"
    assert (first_missing_line(shown, printed) is None) == matches
