"""Follows the Dockerfile with no Docker engine. A folder stands for each stage's file system.

The base image is this machine: its Python, compiler and C library. USER isn't applied.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from docker.utils.build import exclude_paths

from tests.support.paths import ROOT

_ABSOLUTE_PATH = re.compile(r"(?<![\w./}*])/(?!dev/)(?=[a-z])")
_ONLY_DESCRIBE = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "USER", "VOLUME")


def stages():
    """By name, in order: the stage's base, and its instructions as (word, text)."""
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    found, instructions = {}, []
    for word, text in (each.split(maxsplit=1) for each in lines if each[:1].isalpha()):
        if word == "FROM":
            base, _, name = text.split()
            found[name] = base, (instructions := [])
        else:
            instructions.append((word, text))
    return found


def described(stage):
    """The last of each instruction that only describes the image, with those it inherits."""
    base, instructions = stages()[stage]
    own = {word: text for word, text in instructions if word in _ONLY_DESCRIBE}
    return (described(base) if base in stages() else {}) | own


def copy_context(source, folder):
    """What .dockerignore admits, by the rules of Docker's own client."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    patterns = [each for each in lines if each and not each.startswith("#")]
    for name in exclude_paths(str(source), patterns):
        if (source / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, folder / name)
    return folder


@dataclass
class Image:
    root: Path
    environ: dict[str, str]
    described: dict[str, str] = field(default_factory=dict)

    def mapped(self, text):
        return _ABSOLUTE_PATH.sub(f"{self.root}/", text)

    def path(self, text):
        return Path(self.mapped(text))

    def command(self, *arguments):
        """As `docker run IMAGE ARGUMENTS` would have it. The shell form isn't JSON, and fails."""
        words = json.loads(self.described["ENTRYPOINT"])
        return [*map(self.mapped, [*words, *(arguments or json.loads(self.described["CMD"]))])]

    def health_command(self):
        return [*map(self.mapped, json.loads(self.described["HEALTHCHECK"].partition("CMD")[2]))]

    def run(self, command, **variables):
        options = {"env": self.environ | variables, "cwd": self.root, "timeout": 900}
        return subprocess.run(command, capture_output=True, text=True, **options)


class Builder:
    def __init__(self, folder):
        self._folder = folder
        self._context = copy_context(ROOT, folder / "context")
        self._sources = {}
        # Only the interpreter, so that no command of the tests' own environment is found.
        python = folder / "bin/python"
        python.parent.mkdir()
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)

    def build(self, stage):
        base, instructions = stages()[stage]
        if base in stages():
            image = self.build(base)
        else:
            image = Image(self._folder / stage, {"PATH": f"{self._folder}/bin:/usr/bin:/bin"})
            image.root.mkdir()
        for word, text in instructions:
            if word == "RUN":
                done = image.run(["sh", "-c", image.mapped(text)], **_pip_settings())
                assert done.returncode == 0, f"{text}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
            elif word == "COPY":
                self._copy(image, text.split())
            elif word == "ENV":
                for name, value in (each.split("=", 1) for each in shlex.split(text)):
                    image.environ[name] = Template(image.mapped(value)).substitute(image.environ)
            else:
                assert word in _ONLY_DESCRIBE, f"{word} isn't followed here"
        image.described = described(stage)
        return image

    def _copy(self, image, words):
        flags = dict(each.split("=") for each in words if each.startswith("--"))
        *sources, target = words[len(flags) :]
        root = self._context
        if stage := flags.get("--from"):
            if stage not in self._sources:
                self._sources[stage] = self.build(stage).root
            root = self._sources[stage]
        for source in (root / each.lstrip("/") for each in sources):
            if source.is_dir():
                shutil.copytree(source, image.path(target), dirs_exist_ok=True)
            else:
                assert target.endswith("/"), "a file is copied only into a folder here"
                image.path(target).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, image.path(target))


def _pip_settings():
    """How this machine reaches its index. Bytecode is left until it is imported, to save time."""
    wanted = re.compile(r"PIP_.*|SSL_CERT_.*|.*_CA_BUNDLE|.*_PROXY|HOME", re.IGNORECASE)
    given = {name: value for name, value in os.environ.items() if wanted.fullmatch(name)}
    return given | {"PIP_COMPILE": "false"}
