"""Compiles the block allocator, the package's only C, into the wheel."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("trtserve/backends/onnxruntime/block_allocator.c")
# ctypes loads a library under any suffix, so one name serves every platform.
LIBRARY = SOURCE.with_suffix(".so")


def system_compiler() -> list[str] | None:
    for candidate in (os.environ.get("CC", ""), "cc", "gcc", "clang"):
        command = shlex.split(candidate, posix=os.name == "posix")
        if command and shutil.which(command[0]):
            return command
    return None


class CompileAllocator(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if system_compiler() else ["ziglang"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source_root = Path(self.root, "server")
        self._scratch = tempfile.TemporaryDirectory()
        built = Path(self._scratch.name, LIBRARY.name)
        compiler = system_compiler() or [sys.executable, "-m", "ziglang", "cc"]
        # -fexceptions: ONNX Runtime's C++ exceptions unwind through these frames.
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", "-fexceptions"]
        subprocess.run([*compiler, *flags, "-o", built, source_root / SOURCE], check=True)

        if version == "editable":
            # A running server has the old file mapped: replace it, never overwrite it.
            (source_root / LIBRARY).unlink(missing_ok=True)
            shutil.copy(built, source_root / LIBRARY)
        else:
            build_data["force_include"][str(built)] = LIBRARY.as_posix()
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
